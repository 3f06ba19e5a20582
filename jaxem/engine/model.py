"""What the engine asks of a model, and the optional hooks that it uses where a model has them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

Params = Any
Stats = Any


@runtime_checkable
class Model(Protocol):
    """A latent-variable model: a frozen dataclass with three pure methods.

    The M step sees the data only through statistics that add over rows. That is all the engine needs to give any
    model chunks, shards, weights and restarts. Register the dataclass as a pytree if it holds arrays.

    A model may also have any of these, which `docs/models.md` describes:

    - `chart(params) -> Chart`: for acceleration, and for stopping early.
    - `sweep(params, rows) -> (stats, bound)`: an E step that does its set-up once for all chunks.
    - `prepare(sample, rows) -> model`: a copy that has measured the data, once for the whole fit.
    - `runs_alone(params) -> bool`: whether a restart here would slow down others in a batch with it.
    - `leeway(params) -> float`: how far a sound M step may lower the bound, per unit of weight.
    - `diagnose(params, stats, n_rows) -> Health`: which components are degenerate.
    - `nth_init(key, data, sample_weight, index)`, `init_rows`: starts of several kinds, and their sample size.
    - `tabular`, `check_data(dataset)`, `check_params(params, dataset)`: errors before the fit.
    """

    def init(self, key: Array, data: Any, sample_weight: Float[Array, " rows"]) -> Params:
        """Starting parameters, from a bounded sample of the rows."""
        ...

    def e_step(self, params: Params, data: Any, sample_weight: Float[Array, " rows"]) -> tuple[Stats, Float[Array, ""]]:
        """Statistics and the lower bound. Both are sums over the given rows, each times its weight."""
        ...

    def m_step(self, params: Params, stats: Stats) -> Params:
        """Parameters that raise the bound, from the statistics of all rows at `params`."""
        ...


class Chart(NamedTuple):
    """Coordinates around some parameters, which lie at zero, and the way back.

    Half the squared length of `to_free(other)` should approximate the KL divergence per row between the two
    complete-data models. It is then what an M step gains, whatever the data's units. `from_free` must give valid
    parameters, or ones whose bound is NaN.
    """

    to_free: Callable[[Params], Any]
    from_free: Callable[[Any], Params]


class Health(NamedTuple):
    """How degenerate a fit is.

    Attributes:
        floored: Per component, the directions at the variance floor, beyond the `flat` ones.
        collapsed: Per component, whether it is at the floor in all directions or rests on too few rows.
        empty: Per component, whether it holds no rows.
        flat: The directions in which the whole data set is constant. They are at the floor in every component.
    """

    floored: Int[Array, " components"]
    collapsed: Bool[Array, " components"]
    empty: Bool[Array, " components"]
    flat: Int[Array, ""]


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    value: Any


def freeze(model: Model) -> Any:
    """The model as an argument of `jit`: arrays and floats are traced, and all else selects the compiled program."""
    if not isinstance(model, Model) or isinstance(model, type):
        raise TypeError(f"A model is an object with methods init, e_step and m_step, which {model!r} is not.")

    def wrap(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array | np.ndarray | np.floating | float):
            return leaf
        try:
            hash(leaf)
        except TypeError as error:
            raise TypeError(
                f"{type(leaf).__name__} is neither a pytree nor hashable. Make the model a frozen dataclass, and "
                "register it with jax.tree_util.register_dataclass."
            ) from error
        return _Static(leaf)

    return jax.tree.map(wrap, model)


def thaw(frozen: Any) -> Any:
    def is_static(node: Any) -> bool:
        return isinstance(node, _Static)

    return jax.tree.map(lambda leaf: leaf.value if is_static(leaf) else leaf, frozen, is_leaf=is_static)
