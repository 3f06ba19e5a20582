"""One turn of the loop over rows that are out of core. All unfinished restarts share its one pass."""

from typing import Any

import jax
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxem.data.blocks import Blocks
from jaxem.data.rows import Rows
from jaxem.engine.loop import Group, runs_alone, side_by_side, waiting
from jaxem.engine.passes import local_sums
from jaxem.engine.plan import Plan
from jaxem.engine.run import Run, advance
from jaxem.engine.setup import Setup
from jaxem.trees import take


def streamed_turn(blocks: Blocks, plan: Plan, setup: Setup, tol: Any, group: Group, until: Any) -> tuple[Group, bool]:
    """The group after the pass, and whether any restart needed one."""
    live, alone = jax.device_get(blocks.compute(_queue, plan, setup, tol, group, until))
    teams = _teams(np.flatnonzero(live & ~alone), plan.widths[0]) + _teams(np.flatnonzero(live & alone), 1)
    if teams:
        totals = blocks.totals(_sums, lambda block: [(setup, group.runs, team, np.uint32(block)) for team in teams])
        for team, sums in zip(teams, totals, strict=True):
            group = blocks.compute(_advance, plan, setup, tol, group, team, sums)
    return group, bool(teams)


def _teams(members: np.ndarray, width: int) -> list[np.ndarray]:
    """Teams of `width`, with repeats to fill the last. If that would be half empty, its members go one by one."""
    parts = [members[start : start + width] for start in range(0, len(members), width)]
    return [team for part in parts for team in ([np.resize(part, width)] if 2 * len(part) > width else part[:, None])]


def _queue(plan: Plan, setup: Setup, tol: Array, group: Group, until: Array) -> tuple[Array, Any]:
    alone = plan.widths[0] > 1 and lax.map(lambda run: runs_alone(setup.model, run), group.runs)
    return waiting(group, plan.rules(setup, tol), until), alone


def _sums(rows: Rows, setup: Setup, runs: Run, team: Array, block: Array) -> Any:
    def sums(rows: Rows, run: Run) -> Any:
        key = setup.pass_key(run.number, run.passes)
        return local_sums(setup.model, run.params, rows, None if key is None else jax.random.fold_in(key, block))

    return side_by_side(sums, rows, take(runs, team))


def _advance(plan: Plan, setup: Setup, tol: Array, group: Group, team: Array, sums: Any) -> Group:
    rules, before = plan.rules(setup, tol), take(group.runs, team)
    after, entries = lax.map(lambda pair: advance(setup.model, None, rules, pair[0], *pair[1]), (before, sums))
    runs = jax.tree.map(lambda old, new: old.at[team].set(new), group.runs, after)
    history = group.history.at[team, before.passes].set(entries, mode="drop") if rules.max_iter else group.history
    return Group(runs, history)
