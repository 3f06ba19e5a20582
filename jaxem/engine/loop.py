"""The EM loop.

Each turn vmaps one pass over a few unfinished restarts, so that they share one read of the data and a finished
restart costs nothing more.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxem.data.rows import RESTARTS, Rows
from jaxem.engine.model import Model
from jaxem.engine.race import hopeless
from jaxem.engine.run import RUNNING, Rules, Run, advance
from jaxem.trees import packer, take


def run_batches(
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
