"""One turn of the loop with the E step added up on the host: over blocks from out of core, or a CPU's threads.

All unfinished restarts share its one pass.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxem.data.blocks import Totals
from jaxem.data.memory import aligned_empty
from jaxem.data.rows import Rows
from jaxem.data.shards import compute
from jaxem.engine.loop import Group, runs_alone, side_by_side, waiting
from jaxem.engine.passes import local_sums
from jaxem.engine.plan import Plan
from jaxem.engine.run import Run, advance
from jaxem.engine.setup import Setup
from jaxem.threads import on_host
from jaxem.trees import take, working_dtype


def hosted_turns(
    totals: Totals, plan: Plan, setup: Setup, tol: Any, group: Group, until: Any, turns: int
) -> tuple[Group, bool]:
    """The group after at most `turns` passes, and whether any restart needs another."""
    live = alone = np.zeros(plan.group, bool)
    like = plan.shapes[1], np.zeros((), working_dtype())
    sums = jax.tree.map(lambda leaf: np.zeros((plan.group, *leaf.shape), leaf.dtype), like)
    # The host writes the history, which a compiled call would copy in each turn.
    runs, history = group.runs, aligned_empty(group.history.shape, group.history.dtype)
    history[:] = group.history
    for turn in range(turns + 1):
        if turn:  # The first only finds out who is waiting.
            teams = _teams(np.flatnonzero(live & ~alone), plan.widths[0]) + _teams(np.flatnonzero(live & alone), 1)
            _fill(sums, teams, totals, setup, runs)
        places = np.asarray(runs.passes)
        (written,) = np.nonzero(live & (places < history.shape[1]))
        runs, found = compute(_advance, None, plan, setup, tol, runs, history, until, live, sums)
        entries, live, alone = on_host(found)
        history[written, places[written]] = entries[written]
        if not live.any():
            break
    return Group(runs, jax.device_put(history)), bool(live.any())


def _teams(members: np.ndarray, width: int) -> list[np.ndarray]:
    """Teams of `width`, with repeats to fill the last. If that would be half empty, its members go one by one."""
    parts = [members[start : start + width] for start in range(0, len(members), width)]
    return [team for part in parts for team in ([np.resize(part, width)] if 2 * len(part) > width else part[:, None])]


def _fill(table: Any, teams: list[np.ndarray], totals: Totals, setup: Setup, runs: Run) -> None:
    """Writes the sums of one pass into the places of the teams' members."""
    members = on_host((runs.params, runs.number, runs.passes))
    found = totals(_sums, lambda part: [(setup, take(members, team), np.uint32(part)) for team in teams])
    for team, sums in zip(teams, found, strict=True):
        for column, values in zip(*map(jax.tree.leaves, (table, sums)), strict=True):
            column[team] = values


def _sums(rows: Rows, setup: Setup, team: tuple, part: Array) -> Any:
    def sums(rows: Rows, member: tuple) -> Any:
        key = setup.pass_key(*member[1:])
        return local_sums(setup.model, member[0], rows, None if key is None else jax.random.fold_in(key, part))

    return side_by_side(sums, rows, team)


def _advance(
    plan: Plan, setup: Setup, tol: Array, runs: Run, history: Array, until: Array, live: Array, sums: Any
) -> tuple[Run, tuple[Array, Array, Array]]:
    """The runs after those that were `live` have stepped; their entries; who now waits for a pass, and who alone."""
    model, rules = setup.model, plan.rules(setup, tol)

    def step(own: tuple[Array, Run, Any]) -> tuple[Run, Array, Array]:
        live, run, sums = own
        run, entry = lax.cond(live, lambda: advance(model, None, rules, run, *sums), lambda: (run, sums[1]))
        return run, entry, runs_alone(model, run) if plan.widths[0] > 1 else jnp.asarray(False)

    runs, entries, alone = lax.map(step, (live, runs, sums))
    return runs, (entries, waiting(Group(runs, history), rules, until), alone)
