"""A group of restarts: how it begins, how a race thins it out, and how its winner joins those of other groups."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxem.data.checks import are_shares
from jaxem.engine.loop import Group
from jaxem.engine.model import Params
from jaxem.engine.passes import reported
from jaxem.engine.plan import Plan
from jaxem.engine.race import Race
from jaxem.engine.ranking import Entry, judge, levelled, winner
from jaxem.engine.result import Restarts, Status
from jaxem.engine.run import RUNNING, begin
from jaxem.engine.schedule import each_restart
from jaxem.engine.setup import Setup
from jaxem.trees import choose, take, typed_like, working_dtype

# Of the restarts that lose, this many passes are kept.
_RECORDED_PASSES = 10_000


class Standings(NamedTuple):
    """The best restart so far, how each has ended, and the bounds of its first passes."""

    best: Entry
    summary: Restarts
    histories: Array


def open_group(plan: Plan, setup: Setup, first: Array, starts: Params | None = None) -> Group:
    """The restarts from number `first` on, before their first pass. It makes their `starts`, unless it gets them."""
    (params_like, stats_like), n_init = plan.shapes, plan.settings.n_init
    numbers, rules = first + jnp.arange(plan.group), plan.rules(setup, jnp.zeros(()))
    if starts is None:
        starts = each_restart(setup.start, jnp.minimum(numbers, n_init - 1), plan.widths[0])
    runs = jax.vmap(partial(begin, stats_like=stats_like, rules=rules))(numbers, typed_like(params_like, starts))
    status = jnp.where(numbers >= n_init, jnp.int32(Status.DROPPED), runs.status)
    outweighed = are_shares(setup.totals.weight, setup.totals.rows) & getattr(setup.model, "counts_rows", False)
    runs = runs._replace(status=jnp.where(setup.totals.valid & ~outweighed, status, jnp.int32(Status.INVALID_INPUT)))
    return Group(runs, jnp.full((plan.group, rules.max_iter), jnp.nan, working_dtype()))


def cut(plan: Plan, setup: Setup, group: Group) -> Group:
    """Drops all but the survivors of a race."""
    assert isinstance(plan.settings.race, Race)
    entries = _judged(plan, setup, group)
    beaten = jnp.argsort(jnp.lexsort((-entries.summary.lower_bound, entries.tier))) >= plan.settings.race.survivors
    return _dropping(group, beaten)


def crown(plan: Plan, setup: Setup, group: Group, standings: Standings | None) -> Standings:
    """The standings after a group has ended. What is still running in it has been given up."""
    entries, weight = _judged(plan, setup, _dropping(group, True)), setup.totals.weight
    best = take(entries, winner(entries, weight))
    if group.runs.newton is not None and hasattr(setup.model, "rotated"):  # Its M steps were unrotated.
        best = best._replace(kept=best.kept._replace(params=setup.model.rotated(best.kept.params)))
    records, n_init = (entries.summary, entries.history[:, :_RECORDED_PASSES]), plan.settings.n_init
    if standings is None:
        summary, histories = take(records, np.arange(n_init) % plan.group)
    else:
        pair = jax.tree.map(lambda a, b: jnp.stack([a, b]), standings.best, best)
        best = choose((entries.number[0] == 0) | (winner(pair, weight) == 1), best, standings.best)
        summary, histories = jax.tree.map(
            lambda old, new: old.at[entries.number].set(new, mode="drop"), standings[1:], records
        )
    bounds = levelled(summary.lower_bound, best.summary.lower_bound, weight)
    return Standings(best, summary._replace(lower_bound=bounds), histories)


def _dropping(group: Group, which: Array | bool) -> Group:
    status = jnp.where(which & (group.runs.status == RUNNING), jnp.int32(Status.DROPPED), group.runs.status)
    return group._replace(runs=group.runs._replace(status=status))


def _judged(plan: Plan, setup: Setup, group: Group) -> Entry:
    """A run whose parameters still rule out a row has failed."""
    model, health, (runs, history) = setup.model, None, group
    if hasattr(model, "diagnose"):
        health = each_restart(lambda p: model.diagnose(p.params, p.stats, setup.totals.rows), runs.kept, plan.widths[0])
    shown = partial(jax.vmap(partial(reported, model, totals=setup.totals)), runs.kept.params)
    kept = runs.kept._replace(bound=shown(runs.kept.bound), data_bound=shown(runs.kept.data_bound))
    status = jnp.where(kept.bound == -jnp.inf, jnp.int32(Status.NON_FINITE), runs.status)
    return judge(runs._replace(kept=kept, status=status), history, health)
