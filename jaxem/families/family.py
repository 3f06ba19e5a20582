"""The distribution of a model's components, as a user writes it."""

from abc import abstractmethod
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxem.engine.model import Params, Stats

PerComponent = Float[Array, " components"]
Table = Float[Array, "rows dims"]
Responsibilities = Float[Array, "rows components"]


class Family(Protocol):
    """A distribution for the components of a `Mixture` or an `HMM`. Its parameters are one pytree for all K.

    Write a frozen dataclass with `init`, `log_prob`, `statistics` and `m_step`. Add `sample` to draw
    from the mixture, and `chart(params, weights) -> Chart` for acceleration. `ExponentialFamily` needs less, and is
    faster.
    """

    @abstractmethod
    def init(self, x: Table, resp: Responsibilities) -> Params:
        """Starting parameters, from a sample of the rows and each row's weight in each component."""

    @abstractmethod
    def log_prob(self, params: Params, x: Table) -> Float[Array, "rows components"]:
        """ln p(x | θ_k), with all constants."""

    @abstractmethod
    def statistics(self, params: Params, x: Table, resp: Responsibilities) -> Stats:
        """Sums over the rows, each times its entry in `resp`, which includes the row's weight."""

    @abstractmethod
    def m_step(self, params: Params, mass: PerComponent, stats: Stats) -> Params:
        """The parameters that maximise the expected log joint. `mass` is the sum of `resp` over all rows."""

    def sample(self, params: Params, key: Array, labels: Int[Array, " rows"]) -> Any:
        """One row from the component of each label."""
        message = f"{type(self).__name__} needs a method sample(params, key, labels)."
        raise NotImplementedError(message)

    def n_parameters(self, params: Params) -> int:
        """The number of free parameters. By default, all numbers in `params`."""
        return sum(jnp.size(leaf) for leaf in jax.tree.leaves(params))

    def rebase(self, mass: PerComponent, stats: Stats, old: Params, new: Params) -> Stats:
        """For online EM: statistics that were measured from the parameters `old`, as if from `new`."""
        return stats

    def take(self, params: Params, index: Any) -> Params:
        """The parameters of these components."""
        return jax.tree.map(lambda leaf: leaf[index] if leaf.shape[:1] == index.shape else leaf, params)
