"""Judges finished restarts, and picks the winner."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxem.engine.model import Health
from jaxem.engine.result import Restarts, Status, has_failed
from jaxem.engine.run import Point, Run
from jaxem.engine.stopping import rounding_error, slack

# Two fits of one optimum have marks that agree far more closely than this, even in float32.
_SAME_MARK = 1e-4


class Entry(NamedTuple):
    """One finished restart. A lower tier beats any bound."""

    tier: Int[Array, ""]
    number: Int[Array, ""]
    kept: Point
    summary: Restarts
    history: Float[Array, " max_iter"]
    health: Health | None


def judge(runs: Run, history: Float[Array, "restarts max_iter"], health: Health | None) -> Entry:
    """Gives each restart its final status, and a tier: sound, at the floor, collapsed, failed, or without a fit."""
    status, tier = runs.status, jnp.zeros_like(runs.status)
    if health is not None:
        ended, collapsed = (status == Status.CONVERGED) | (status == Status.MAX_ITER), health.collapsed.any(-1)
        status = jnp.where(ended & health.empty.any(-1), jnp.int32(Status.EMPTY_COMPONENT), status)
        status = jnp.where(ended & collapsed, jnp.int32(Status.COLLAPSED), status)
        tier = jnp.where(collapsed, 2, health.floored.any(-1))
    tier = jnp.where(has_failed(status), 3, tier)
    tier = jnp.where(jnp.isnan(runs.kept.bound), 4, tier)
    summary = Restarts(runs.kept.bound, status, jnp.minimum(runs.passes, history.shape[-1]))
    return Entry(tier, runs.number, runs.kept._replace(stats=None), summary, history, health)


def winner(entries: Entry, weight: Array) -> Int[Array, ""]:
    """The first of the best. Restarts often reach one optimum with their components in different orders, and
    rounding must not choose between them, or the labels would change with the chunks or the devices."""
    bounds, eligible = entries.summary.lower_bound, entries.tier == entries.tier.min()
    best = jnp.argmax(jnp.where(eligible, bounds, -jnp.inf))
    # A form that cancels errs by more than the bound's own rounding. Equal parameters show that this is all it was.
    twins = bounds[best] - bounds <= slack(bounds[best], weight)
    for leaf in jax.tree.leaves(entries.kept.params):
        marks = jnp.sqrt(jnp.abs(leaf)).sum(tuple(range(1, leaf.ndim)))  # The same for any order of the components.
        twins &= jnp.isclose(marks, marks[best], _SAME_MARK, 0)
    return jnp.argmax(eligible & (twins | _is_tie(bounds, bounds[best], weight)))


def levelled(bounds: Array, won: Array, weight: Array) -> Array:
    """The restarts' bounds, with the winner's in place of those that it tied with."""
    just_above = (bounds > won) & (bounds - won <= slack(won, weight))
    return jnp.where(just_above | _is_tie(bounds, won, weight), won, bounds)


def _is_tie(bounds: Array, best: Array, weight: Array) -> Array:
    return jnp.abs(bounds - best) <= 2 * rounding_error(best, weight)
