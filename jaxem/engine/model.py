"""What the engine asks of a model, and the optional hooks that it uses where a model has them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxem.trees import Static

Params = Any
Stats = Any

# The most rows that a start sees, unless the model has its own `init_rows`.
INIT_ROWS = 8192


@runtime_checkable
class Model(Protocol):
    """A latent-variable model: a frozen dataclass with three pure methods.

    The M step sees the data only through statistics that add over rows. That is all the engine needs to give any
    model chunks, shards, weights and restarts. Register the dataclass as a pytree if it holds arrays.

    A model may also have the optional hooks that `docs/models.md` lists: for acceleration, priors, approximate
    E steps, generalised M steps and diagnosis.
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
    parameters, or ones whose bound is NaN. Where lengths have no such meaning, set `calibrated` to False: the chart
    then serves for acceleration and gradients, but not for stopping.
    """

    to_free: Callable[[Params], Any]
    from_free: Callable[[Any], Params]
    calibrated: bool = True

    @classmethod
    def of_parts(cls, parts: Sequence["Chart"], join: Callable[[list], Params]) -> "Chart":
        """The chart of a tuple of parameters, from that of each entry."""
        return cls(
            lambda other: [part.to_free(own) for part, own in zip(parts, other, strict=True)],
            lambda free: join([part.from_free(own) for part, own in zip(parts, free, strict=True)]),
            all(part.calibrated for part in parts),
        )

    @classmethod
    def through(
        cls, params: Params, unconstrain: Callable[[Params], Any], constrain: Callable[[Any], Params]
    ) -> "Chart":
        """The chart at `params` from a map onto unconstrained numbers, such as `jnp.log`, and its inverse."""
        origin = unconstrain(params)
        return cls(
            # A parameter on its boundary is infinite here, and stays where it is.
            lambda other: jax.tree.map(_difference, unconstrain(other), origin),
            lambda free: constrain(jax.tree.map(jnp.add, origin, free)),
            calibrated=False,
        )

    @classmethod
    def identity(cls, params: Params) -> "Chart":
        """Integers and flags have no coordinates, and stay as they are."""
        moves = jax.tree.map(lambda leaf: jnp.issubdtype(jnp.result_type(leaf), jnp.inexact), params)

        def floats(other: Params) -> Params:
            return jax.tree.map(lambda move, leaf: leaf if move else None, moves, other)

        return cls.through(
            params, floats, lambda free: jax.tree.map(lambda old, new: old if new is None else new, params, free)
        )


def chart_of(model: Model, params: Params) -> Chart:
    """For derivatives. A model that has no chart for long steps may still have constraints."""
    return getattr(model, "chart", getattr(model, "plain_chart", Chart.identity))(params)


def _difference(a: Array, b: Array) -> Array:
    return jnp.where(jnp.isinf(a) | jnp.isinf(b), 0, a - b)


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

    def take(self, components: Any) -> "Health":
        return Health(self.floored[components], self.collapsed[components], self.empty[components], self.flat)


def init_rows(model: Model) -> int:
    return getattr(model, "init_rows", INIT_ROWS)


def unrotated(model: Model) -> Model:
    """The model without any M step's choice among equally good rotations, which is no part of a gradient."""
    return model.unrotated() if hasattr(model, "unrotated") else model


def is_stochastic(model: Model) -> bool:
    return getattr(model, "stochastic", False)


def is_exact(model: Model) -> bool:
    """Whether the bound, less any prior, is the log-likelihood."""
    return getattr(model, "exact", not is_stochastic(model))


def is_generalised(model: Model) -> bool:
    return hasattr(model, "expected_log_joint")


def freeze(model: Any) -> Any:
    """The model as an argument of `jit`: arrays and floats are traced, and all else selects the compiled program."""
    if not isinstance(model, Model) or isinstance(model, type):
        raise TypeError(f"A model is an object with methods init, e_step and m_step, which {model!r} is not.")

    def wrap(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array | np.ndarray | np.floating | float):
            return leaf
        try:
            hash(leaf)
        except TypeError as error:
            if hasattr(leaf, "__array__"):  # Such as a pandas Series.
                return np.asarray(leaf)
            raise TypeError(
                f"{type(leaf).__name__} is neither a pytree nor hashable. Make the model a frozen dataclass, and "
                "register it with jax.tree_util.register_dataclass."
            ) from error
        return Static(leaf)

    return jax.tree.map(wrap, model)


def thaw(frozen: Any) -> Any:
    def is_static(node: Any) -> bool:
        return isinstance(node, Static)

    return jax.tree.map(lambda leaf: leaf.value if is_static(leaf) else leaf, frozen, is_leaf=is_static)
