"""Runs many restarts, in groups where their states do not fit in memory together."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxem.data.rows import Rows
from jaxem.data.sample import Census
from jaxem.engine.loop import run_batches
from jaxem.engine.model import Health, Model, Params, Stats
from jaxem.engine.race import Race
from jaxem.engine.ranking import Entry, Field, is_tie, judge, winner
from jaxem.engine.result import Restarts, Status
from jaxem.engine.run import RUNNING, Rules, Run, begin
from jaxem.engine.schedule import schedule
from jaxem.trees import choose, size_in_bytes, take, working_dtype, zeros_like


def run_restarts(
    model: Model,
    rows: Rows,
    totals: Census,
    rules: Rules,
    start: Callable[[Array], Params],
    shapes: tuple[Params, Stats],
    n_init: int,
    race: Race | None,
) -> tuple[Entry, Restarts]:
    """The winner of the runs from `start(0)` to `start(n_init − 1)`, and how each ended.

    `shapes` are those of one restart's parameters and statistics.
    """
    params_like, stats_like = shapes
    state = jax.eval_shape(lambda params: begin(jnp.zeros((), int), params, stats_like, rules), params_like)
    state_bytes = size_in_bytes(state) + rules.max_iter * working_dtype().itemsize
    group, widths = schedule(n_init, len(rows), size_in_bytes(params_like), state_bytes)

    def run_group(numbers: Array) -> tuple[Entry, Restarts]:
        batch_size = None if jax.default_backend() == "cpu" else widths[0]
        starts = lax.map(start, jnp.minimum(numbers, n_init - 1), batch_size=batch_size)
        runs = jax.vmap(lambda number, params: begin(number, params, stats_like, rules))(numbers, starts)
        status = jnp.where(numbers >= n_init, jnp.int32(Status.DROPPED), runs.status)
        runs = runs._replace(status=jnp.where(totals.valid, status, jnp.int32(Status.INVALID_INPUT)))
        entries = judge(_race(model, rows, totals, rules, runs, widths, race))
        return take(entries, winner(entries, rules.weight)), entries.summary

    numbers = jnp.arange(-(-n_init // group) * group).reshape(-1, group)
    if len(numbers) == 1:
        best, summary = run_group(numbers[0])
    else:
        run_group = jax.jit(run_group)

        def challenge(best: Entry, numbers: Array) -> tuple[Entry, Restarts]:
            entry, summary = run_group(numbers)
            pair = jax.tree.map(lambda a, b: jnp.stack([a, b]), best, entry)
            return choose((numbers[0] == 0) | (winner(pair, rules.weight) == 1), entry, best), summary

        best, summary = lax.scan(challenge, zeros_like(jax.eval_shape(run_group, numbers[0])[0]), numbers)
        summary = jax.tree.map(lambda leaf: leaf.ravel()[:n_init], summary)
    bound = best.summary.lower_bound
    tied = is_tie(summary.lower_bound, bound, rules.weight)
    return best, summary._replace(lower_bound=jnp.where(tied, bound, summary.lower_bound))


def _race(
    model: Model, rows: Rows, totals: Census, rules: Rules, runs: Run, widths: tuple[int, ...], race: Race | None
) -> Field:
    """Runs a group to its end, with one cut on the way if there is a race."""

    def diagnose(runs: Run) -> Health | None:
        if not hasattr(model, "diagnose"):
            return None
        return lax.map(lambda point: model.diagnose(point.params, point.stats, totals.rows), runs.kept)

    def stage(runs: Run, history: Array, until: Array | int) -> Field:
        for width in widths:  # A batch that is half empty hands over to a narrower one.
            leave = 0 if width == widths[-1] else width // 2
            runs, history = run_batches(model, rows, rules, runs, history, until, width, leave)
        given_up = (runs.status == RUNNING) & (runs.passes < until)
        runs = runs._replace(status=jnp.where(given_up, jnp.int32(Status.DROPPED), runs.status))
        return Field(runs, history, diagnose(runs))

    history = jnp.full((len(runs.status), rules.max_iter), jnp.nan, working_dtype())
    if race is None:
        return stage(runs, history, rules.max_iter + 1)

    def heat(field: Field, until: Array) -> tuple[Field, None]:
        field = stage(field.runs, field.history, until)
        entries = judge(field)
        beaten = jnp.argsort(jnp.lexsort((-entries.summary.lower_bound, entries.tier))) >= race.survivors
        status = jnp.where(beaten & (field.runs.status == RUNNING), jnp.int32(Status.DROPPED), field.runs.status)
        return field._replace(runs=field.runs._replace(status=status)), None

    unseen = Field(runs, history, zeros_like(jax.eval_shape(diagnose, runs)))
    return lax.scan(heat, unseen, jnp.array([race.passes, rules.max_iter + 1]))[0]
