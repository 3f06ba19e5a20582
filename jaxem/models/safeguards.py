"""What an M step of online EM may not conclude from the few rows that it has seen. EM could never undo it."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxem.engine.model import Params
from jaxem.families.mass import RARE

# A full covariance has about as many directions as the root of its numbers, and needs a few rows for each.
_ROWS_PER_DIRECTION = 2


def fewest_own_rows(components: Params, size: int) -> float:
    """For an M step that a component is not likely to collapse in. A single one would recover."""
    numbers = sum(leaf.size for leaf in jax.tree.leaves(components)) / size
    return _ROWS_PER_DIRECTION * (numbers**0.5 + 2) if size > 1 else 0


def waiting(components: Params, mass: Array, foretold: Array, n_rows: Array) -> Bool[Array, " components"]:
    """A component waits for more rows while it has few, as the start `foretold` with its share.

    One that the start gave many is in the wrong place, and must move.
    """
    return jnp.maximum(mass / mass.sum(), foretold) * n_rows < fewest_own_rows(components, len(mass))


def within_reach(new: Array, old: Array, waiting: Bool[Array, " components"], n_rows: Array) -> Array:
    """Probabilities along the last axis. A `waiting` component keeps one row's worth, or others would take its rows."""
    raised = jnp.maximum(new, waiting * jnp.minimum(old, 1 / n_rows))
    return raised / raised.sum(-1, keepdims=True)


def off_zero(new: Array, old: Any) -> Array:
    """A zero in the `old` probabilities is part of the model."""
    return jnp.maximum(new, RARE * (old > 0))
