"""Runs many restarts in one loop, and picks the winner.

Each turn of the loop vmaps one pass over a few unfinished restarts, so that they share one read of the data and
a finished restart costs nothing more. Restarts whose states do not fit in memory together run in groups.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxem.data.rows import RESTARTS, Rows
from jaxem.data.sample import Census
from jaxem.engine.model import Health, Model, Params, Stats
from jaxem.engine.race import Race, hopeless
from jaxem.engine.result import FitResult, Restarts, Status
from jaxem.engine.run import RUNNING, Rules, Run, advance, begin
from jaxem.engine.schedule import schedule
from jaxem.engine.stopping import rounding_error
from jaxem.trees import choose, packer, size_in_bytes, take, working_dtype, zeros_like


class _Field(NamedTuple):
    """The restarts of one group, with a leading axis over them."""

    runs: Run
    history: Float[Array, "restarts max_iter"]
    health: Health | None


class _Entry(NamedTuple):
    """One finished restart. A lower tier beats any bound."""

    tier: Int[Array, ""]
    params: Params
    summary: Restarts
    history: Float[Array, " max_iter"]
    health: Health | None


def run_restarts(
    model: Model,
    rows: Rows,
    totals: Census,
    rules: Rules,
    start: Callable[[Array], Params],
    shapes: tuple[Params, Stats],
    n_init: int,
    race: Race | None,
) -> FitResult:
    """Fits from `start(0)` to `start(n_init − 1)`. `shapes` are those of one restart's parameters and statistics."""
    params_like, stats_like = shapes
    state = jax.eval_shape(lambda params: begin(params, stats_like, rules), params_like)
    state_bytes = size_in_bytes(state) + rules.max_iter * working_dtype().itemsize
    group, widths = schedule(n_init, len(rows), size_in_bytes(params_like), state_bytes)

    def run_group(numbers: Array) -> tuple[_Entry, Restarts]:
        batch_size = None if jax.default_backend() == "cpu" else widths[0]
        starts = lax.map(start, jnp.minimum(numbers, n_init - 1), batch_size=batch_size)
        runs = jax.vmap(lambda params: begin(params, stats_like, rules))(starts)
        status = jnp.where(numbers >= n_init, jnp.int32(Status.DROPPED), runs.status)
        runs = runs._replace(status=jnp.where(totals.valid, status, jnp.int32(Status.INVALID_INPUT)))
        entries = _entries(_race(model, rows, totals, rules, runs, widths, race))
        return take(entries, _winner(entries, rules.weight)), entries.summary

    numbers = jnp.arange(-(-n_init // group) * group).reshape(-1, group)
    if len(numbers) == 1:
        best, summary = run_group(numbers[0])
    else:
        run_group = jax.jit(run_group)

        def challenge(best: _Entry, numbers: Array) -> tuple[_Entry, Restarts]:
            entry, summary = run_group(numbers)
            pair = jax.tree.map(lambda a, b: jnp.stack([a, b]), best, entry)
            return choose((numbers[0] == 0) | (_winner(pair, rules.weight) == 1), entry, best), summary

        best, summary = lax.scan(challenge, zeros_like(jax.eval_shape(run_group, numbers[0])[0]), numbers)
        summary = jax.tree.map(lambda leaf: leaf.ravel()[:n_init], summary)
    bound, status, n_iter = best.summary
    tied = _is_tie(summary.lower_bound, bound, rules.weight)
    summary = summary._replace(lower_bound=jnp.where(tied, bound, summary.lower_bound))
    return FitResult(best.params, bound, bound, n_iter, status, best.history, summary, best.health)


def _race(
    model: Model, rows: Rows, totals: Census, rules: Rules, runs: Run, widths: tuple[int, ...], race: Race | None
) -> _Field:
    """Runs a group to its end, with one cut on the way if there is a race."""

    def diagnose(runs: Run) -> Health | None:
        if not hasattr(model, "diagnose"):
            return None
        # Weights above one count as repeated rows. Weights below one do not make the rows fewer.
        n_rows = jnp.maximum(totals.weight, totals.rows)
        return lax.map(lambda point: model.diagnose(point.params, point.stats, n_rows), runs.kept)

    def stage(runs: Run, history: Array, until: Array | int) -> _Field:
        for width in widths:  # A batch that is half empty hands over to a narrower one.
            leave = 0 if width == widths[-1] else width // 2
            runs, history = _loop(model, rows, rules, runs, history, until, width, leave)
        given_up = (runs.status == RUNNING) & (runs.passes < until)
        runs = runs._replace(status=jnp.where(given_up, jnp.int32(Status.DROPPED), runs.status))
        return _Field(runs, history, diagnose(runs))

    history = jnp.full((len(runs.status), rules.max_iter), jnp.nan, working_dtype())
    if race is None:
        return stage(runs, history, rules.max_iter + 1)

    def heat(field: _Field, until: Array) -> tuple[_Field, None]:
        field = stage(field.runs, field.history, until)
        entries = _entries(field)
        beaten = jnp.argsort(jnp.lexsort((-entries.summary.lower_bound, entries.tier))) >= race.survivors
        status = jnp.where(beaten & (field.runs.status == RUNNING), jnp.int32(Status.DROPPED), field.runs.status)
        return field._replace(runs=field.runs._replace(status=status)), None

    unseen = _Field(runs, history, zeros_like(jax.eval_shape(diagnose, runs)))
    return lax.scan(heat, unseen, jnp.array([race.passes, rules.max_iter + 1]))[0]


def _loop(
    model: Model, rows: Rows, rules: Rules, runs: Run, history: Array, until: Array | int, width: int, leave: int
) -> tuple[Run, Array]:
    """Advances `width` restarts at a time, until no more than `leave` have passes left to make."""

    def marked(run: Run) -> tuple[Run, Array]:
        """The run, and whether it is left to the narrower loop."""
        return run, model.runs_alone(run.params) if leave and hasattr(model, "runs_alone") else jnp.asarray(False)

    records = lax.map(marked, runs) if leave else jax.vmap(marked)(runs)
    pack, unpack = packer(take(records, 0))

    def waiting(table: Any, history: Array) -> tuple[Array, Array]:
        runs, alone = jax.vmap(unpack)(table)
        live = (runs.status == RUNNING) & (runs.passes < until) & ~alone
        return live & ~hopeless(runs, history, rules.weight) if rules.give_up else live, runs.passes

    def step(rows: Rows, record: Any) -> tuple[Any, Array]:
        run, entry = advance(model, rows, rules, unpack(record)[0])
        return pack(marked(run)), entry

    def turn(carry: tuple[Any, Array]) -> tuple[Any, Array]:
        table, history = carry
        live, passes = waiting(table, history)
        # Those furthest behind go first, which keeps the batch full for longest.
        backlog = jnp.where(live, -passes, jnp.iinfo(jnp.int32).min)
        if width == 1:
            chosen = target = jnp.argmax(backlog)
            records, entry = step(rows, take(table, chosen))
        else:
            best = lax.top_k(backlog, width)[1]
            # A spare place repeats a live restart, so that a finished one has no say in the choice of form.
            chosen, target = jnp.where(live[best], best, best[0]), jnp.where(live[best], best, len(live))
            together = jax.vmap(partial(step, replace(rows, restarts=width)), axis_name=RESTARTS)
            records, entry = together(take(table, chosen))
        if rules.max_iter:
            history = history.at[target, passes[chosen]].set(entry, mode="drop")
        return jax.tree.map(lambda old, new: old.at[target].set(new, mode="drop"), table, records), history

    start = jax.vmap(pack)(records), history
    table, history = lax.while_loop(lambda carry: waiting(*carry)[0].sum() > leave, turn, start)
    return jax.vmap(unpack)(table)[0], history


def _entries(field: _Field) -> _Entry:
    """Gives each restart its final status, and a tier: sound, at the floor, collapsed, failed, or without a fit."""
    runs, history, health = field
    status, tier = runs.status, jnp.zeros_like(runs.status)
    if health is not None:
        ended, collapsed = (status == Status.CONVERGED) | (status == Status.MAX_ITER), health.collapsed.any(-1)
        status = jnp.where(ended & health.empty.any(-1), jnp.int32(Status.EMPTY_COMPONENT), status)
        status = jnp.where(ended & collapsed, jnp.int32(Status.COLLAPSED), status)
        tier = jnp.where(collapsed, 2, health.floored.any(-1))
    tier = jnp.where(status >= Status.BOUND_DECREASED, 3, tier)
    tier = jnp.where(jnp.isnan(runs.kept.bound), 4, tier)
    summary = Restarts(runs.kept.bound, status, jnp.minimum(runs.passes, history.shape[-1]))
    return _Entry(tier, runs.kept.params, summary, history, health)


def _winner(entries: _Entry, weight: Array) -> Int[Array, ""]:
    """The first of the best. Restarts often reach one optimum with their components in different orders, and
    rounding must not choose between them, or the labels would change with the chunks or the devices."""
    bounds, eligible = entries.summary.lower_bound, entries.tier == entries.tier.min()
    return jnp.argmax(eligible & _is_tie(bounds, jnp.where(eligible, bounds, -jnp.inf).max(), weight))


def _is_tie(bounds: Array, best: Array, weight: Array) -> Array:
    return jnp.abs(bounds - best) <= 2 * rounding_error(best, weight)
