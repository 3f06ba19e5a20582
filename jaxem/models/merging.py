"""Joins the parts of too fine a partition, two at a time, by the likelihood of a diagonal Gaussian for each.

Unlike k-means, this has no preference for groups of one width or size.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxem.families.family import Table
from jaxem.models.kmeans import Labels, part_means, part_sums, varying
from jaxem.trees import divide_or

# Each part's scatter gets this share of the pooled variance, so that a single row has a width.
_POOLED_SHARE = 0.1
# Each variance gets this share of the part's mean variance, or columns of few values would decide every merger.
_EVEN_SHARE = 0.1
# A part with fewer rows follows its nearest neighbour and has no say. Outliers would otherwise keep parts of their own,
# on which a component collapses.
_FEWEST_ROWS = 3.5
# Whole groups are taken to have this many times the variance of their parts.
_WIDENING = 2


class _Parts(NamedTuple):
    mass: Float[Array, "*parts 1"]
    means: Float[Array, "*parts dims"]
    scatter: Float[Array, "*parts dims"]

    def joined_with(self, index: Array) -> "_Parts":
        """What each part would be if it took in this one."""
        mass, gap = self.mass + self.mass[index], self.means[index] - self.means
        share = divide_or(jnp.broadcast_to(self.mass[index], mass.shape), mass, 0)
        return _Parts(mass, self.means + share * gap, self.scatter + self.scatter[index] + self.mass * share * gap**2)


def merge(
    z: Table, weights: Array, labels: Labels, room: int, n_parts: Array | int, wanted: Array | int, alike: bool
) -> Labels:
    """From labels below `n_parts`, which is at most `room`, to labels below `wanted`.

    If the components are `alike`, so are the Gaussians. None can then collapse, or widen to take in outliers.
    """
    mass, means = part_means(z, weights, labels, room)
    scatter, places = part_sums(labels, jnp.square(z - means[labels]), weights, room)[1], jnp.arange(room)
    stray = (not alike) & (mass < _FEWEST_ROWS) & ((mass < mass.T).sum(1, keepdims=True) >= wanted)
    gaps = jnp.where(stray.T | (mass.T == 0), jnp.inf, jnp.square(means[:, None] - means).sum(2))
    homes = jnp.where(stray[:, 0], jnp.argmin(gaps, axis=1), places)
    parts = _Parts(mass * ~stray, means, scatter * ~stray)
    varies = varying(z)
    dims = jnp.maximum(varies.sum(), 1)
    pooled = scatter.sum() / (dims * mass.sum()) + jnp.finfo(z.dtype).eps ** 2

    def cost(parts: _Parts) -> Float[Array, " parts"]:
        """Minus the log-likelihood of each part's rows and labels. One imagined row has the part's mean variance."""
        mass = jnp.where(parts.mass > 0, parts.mass, 1)
        if alike:
            return parts.scatter.sum(1) / (2 * _WIDENING * pooled) - parts.mass[:, 0] * jnp.log(mass[:, 0])
        added = (_EVEN_SHARE + 1 / mass) * parts.scatter.sum(1, keepdims=True) / dims + _POOLED_SHARE * pooled
        variances = (parts.scatter + added) / (mass + 1)
        return parts.mass[:, 0] * (jnp.where(varies, jnp.log(variances), 0).sum(1) / 2 - jnp.log(mass[:, 0]))

    def step(turn: Array, carry: tuple[_Parts, Array, Labels]) -> tuple[_Parts, Array, Labels]:
        """The first turns fill in a row of the losses each. A later one makes the best merger, and renews its row."""
        parts, losses, owners = carry
        merging, best = turn >= n_parts, jnp.argmin(losses)
        kept, gone = jnp.where(merging, best // room, turn), jnp.where(merging, best % room, room)
        grown = (merging & (places == kept))[:, None]
        parts = _Parts(*(jnp.where(grown, *pair) for pair in zip(parts.joined_with(gone), parts, strict=True)))
        owners, own = jnp.where(owners == gone, kept, owners), cost(parts)
        empty = parts.mass[:, 0] == 0
        row = jnp.where(empty | empty[kept], -jnp.inf, cost(parts.joined_with(kept)) - own - own[kept])
        live = (owners == places) & (places < n_parts)
        losses = jnp.where(places[:, None] == kept, row, jnp.where(places == kept, row[:, None], losses))
        return parts, jnp.where(live & live[:, None] & (places[:, None] < places), losses, jnp.inf), owners

    owners = lax.fori_loop(0, 2 * n_parts - wanted, step, (parts, jnp.zeros((room, room), z.dtype), places))[2]
    return (jnp.cumsum(owners == places) - 1)[owners[homes]][labels]
