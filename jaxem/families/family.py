"""What a mixture asks of the distribution of its components."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxem.data.dataset import Dataset, Labelled
from jaxem.data.rows import Rows
from jaxem.engine.model import Health, Params, Stats
from jaxem.kernels.xla.layout import Layout
from jaxem.trees import one_hot, working_dtype

T = TypeVar("T")
PerComponent = Float[Array, " components"]
Table = Float[Array, "rows dims"]
Responsibilities = Float[Array, "rows components"]

# A component with fewer rows than this is reported as empty.
EMPTY_ROWS = 0.01
ROWS_FIRST = Layout(rows_first=True)


def say(weights: PerComponent) -> PerComponent:
    """How much each component counts in a chart: its weight, and a little more so that a small one is not ignored."""
    return weights + 0.01 / len(weights)


class Family(Protocol):
    """A distribution for the components of a `Mixture`. Its parameters are one pytree for all K components.

    Subclass it as a frozen dataclass, and write `init`, `log_prob`, `statistics` and `m_step`. Add `sample` to draw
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

    # What follows takes internal types. Built-in families override it for speed and for their own checks.

    def constrained(self, fixed: tuple[str, ...], prior: Any) -> "Family":
        """A copy whose M step holds the `fixed` fields, and includes the prior."""
        if fixed or prior is not None:
            raise ValueError(f"{type(self).__name__} has no M step for fixed fields or a prior on its components.")
        return self

    def log_prior(self, params: Params) -> Array | float:
        return 0.0

    def survey(self, sample: Rows, rows: Rows) -> Any:
        return None

    def prepare(self, sample: Rows, found: Any, n_components: int) -> "Family":
        return self

    def start(self, x: Table, weights: Array, labels: Array, n_components: int) -> Params:
        """Parameters from a hard partition. The weights average one, and a part may be empty."""
        # One more row, spread over the whole sample, keeps each start off the boundary, where EM would stay.
        return self.init(x, (one_hot(labels, weights, n_components) + weights / weights.sum()).T)

    def sweep(self, params: Params, log_weights: PerComponent, rows: Rows) -> tuple[PerComponent, Stats, Array]:
        """Each component's mass, the statistics and the log-likelihood."""
        if rows.implementation == "mosaic":
            raise ValueError(f'{type(self).__name__} has no Mosaic kernel for this data. Use implementation="auto".')

        def sums(chunk: Any, weights: Array) -> tuple[Array, Stats, Array]:
            x, logits = self._log_joint(params, log_weights, chunk)
            resp, log_likelihood = ROWS_FIRST.softmax(logits, weights)
            return resp.sum(0), self.statistics(params, x, resp), log_likelihood

        return rows.sum(sums, *rows.guess_cost(params))

    def scores(self, params: Params, log_weights: PerComponent, rows: Rows, reduce: Callable[[Array], T]) -> T:
        """`reduce` of each chunk's log joint (K, n), joined along the rows."""
        return rows.map(lambda x: reduce(self._log_joint(params, log_weights, x)[1].T), sum(rows.guess_cost(params)))

    def rebase(self, mass: PerComponent, stats: Stats, old: Params, new: Params) -> Stats:
        """Statistics that were measured from the parameters `old`, as if from `new`."""
        return stats

    def runs_alone(self, params: Params, log_weights: PerComponent) -> Array:
        return jnp.asarray(False)

    def leeway(self, params: Params, weights: PerComponent) -> Array | float:
        return 0.0

    def diagnose(self, params: Params, mass: PerComponent, stats: Stats, n_rows: Array) -> Health:
        none = jnp.zeros(len(mass), int)
        return Health(none, none > 0, mass / mass.sum() * n_rows < EMPTY_ROWS, none[0])

    def check_data(self, dataset: Dataset) -> None:
        return None

    def check_params(self, params: Params, n_components: int, dims: int | None) -> Params:
        """The parameters as arrays, or an error."""
        return jax.tree.map(jnp.asarray, params)

    def _log_joint(self, params: Params, log_weights: PerComponent, chunk: Any) -> tuple[Table, Array]:
        """The chunk as a table, and its log joint. A known label rules out the other components."""
        x, labels = chunk if isinstance(chunk, Labelled) else (chunk, None)
        x = ROWS_FIRST.read(x, working_dtype())
        log_prob, shape = self.log_prob(params, x), (len(x), len(log_weights))
        if log_prob.shape != shape:
            raise ValueError(f"log_prob must have shape (rows, components), here {shape}, not {log_prob.shape}.")
        if labels is None:
            return x, log_prob + log_weights
        possible = (labels[:, None] == jnp.arange(len(log_weights))) | ((labels == -1) | jnp.isnan(labels))[:, None]
        return x, jnp.where(possible, log_prob + log_weights, -jnp.inf)
