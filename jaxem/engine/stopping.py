"""When a run has converged.

A small change in the bound says little: where EM is slow, many small changes are still to come. A run stops when
its M step gains next to nothing, or when the bound has stood still for a long time, whichever comes first.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxem.trees import inner

# Steps that each gain this share of tol add up to less than tol, unless EM's rate is above 0.9999.
_GAIN_SHARE = 1e-4
# The bound must stand still for this many passes, or for a third of the run if that is longer.
_PATIENCE = 20


def has_settled(step: Any, tol: Array) -> Bool[Array, ""]:
    """Whether an M step, in chart coordinates, gains next to nothing. This is far less noisy than the bound."""
    return 0.5 * inner(step, step) < _GAIN_SHARE * tol


class Watch(NamedTuple):
    """The range in which the bound has stayed since the pass `since`."""

    high: Float[Array, ""]
    low: Float[Array, ""]
    since: Int[Array, ""]

    def see(self, bound: Array, fell: Array, margin: Array, index: Array) -> "Watch":
        """Notes a new high, or a new low while a regulariser is still pulling the bound down."""
        rose, sank = bound > self.high + margin, fell & (bound < self.low - margin)
        moved = rose | sank
        return Watch(
            jnp.where(rose, bound, self.high), jnp.where(moved, bound, self.low), jnp.where(moved, index, self.since)
        )

    def has_stalled(self, index: Array) -> Bool[Array, ""]:
        return index - self.since >= jnp.maximum(_PATIENCE, index // 3)
