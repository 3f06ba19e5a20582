"""The EM loop.

Each turn vmaps one pass over a few unfinished restarts, so that they share one read of the data and a finished
restart costs nothing more.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxem.data.rows import RESTARTS, Rows
from jaxem.engine.model import Model
from jaxem.engine.passes import local_sums
from jaxem.engine.race import hopeless
from jaxem.engine.run import RUNNING, Rules, Run, advance
from jaxem.engine.schedule import each_restart
from jaxem.engine.setup import Setup
from jaxem.trees import packer, take


class Group(NamedTuple):
    """Restarts that are in memory together, with a leading axis over them."""

    runs: Run
    history: Float[Array, "restarts max_iter"]


def waiting(group: Group, rules: Rules, until: Array) -> Bool[Array, " restarts"]:
    """The restarts that have passes left to make."""
    live = (group.runs.status == RUNNING) & (group.runs.passes < until)
    return live & ~hopeless(*group, rules.weight) if rules.give_up else live


def runs_alone(model: Model, run: Run) -> Bool[Array, ""]:
    return model.runs_alone(run.params) if hasattr(model, "runs_alone") else jnp.asarray(False)


def side_by_side(function: Callable[[Rows, Any], Any], rows: Rows, members: Any) -> Any:
    """`function(rows, member)` for each of a few restarts, which share the work that does not depend on them."""
    width = len(jax.tree.leaves(members)[0])
    if width == 1:
        return take(function(rows, take(members, 0)), None)
    return jax.vmap(partial(function, replace(rows, restarts=width)), axis_name=RESTARTS)(members)


def run_batches(
    rows: Rows, setup: Setup, rules: Rules, group: Group, until: Array, turns: Array, width: int, leave: int
) -> tuple[Group, Bool[Array, ""]]:
    """Advances `width` restarts at a time, until no more than `leave` have passes left to make.

    It pauses after `turns` turns, and says whether there is more to do. The result does not depend on the pauses.
    """
    if rows.lanes:
        n_lanes, lane = lax.axis_size(rows.lanes), lax.axis_index(rows.lanes)
        mine = jax.tree.map(lambda leaf: leaf.reshape(n_lanes, len(leaf) // n_lanes, *leaf.shape[1:])[lane], group)
        mine, more = run_batches(replace(rows, lanes=()), setup, rules, mine, until, turns, width, leave)
        return lax.all_gather(mine, rows.lanes, tiled=True), lax.all_gather(more, rows.lanes).any()
    model = setup.model

    def marked(run: Run) -> tuple[Run, Array]:
        """The run, and whether it is left to the narrower loop."""
        return run, runs_alone(model, run) if leave else jnp.asarray(False)

    records = each_restart(marked, group.runs, width) if leave else jax.vmap(marked)(group.runs)
    pack, unpack = packer(take(records, 0))

    def queue(table: Any, history: Array) -> tuple[Array, Array]:
        runs, alone = jax.vmap(unpack)(table)
        return waiting(Group(runs, history), rules, until) & ~alone, runs.passes

    def step(rows: Rows, record: Any) -> tuple[Any, Array]:
        run = unpack(record)[0]
        sums = rows.add_shards(local_sums(model, run.params, rows, setup.pass_key(run.number, run.passes)))
        run, entry = advance(model, rows, rules, run, *sums)
        return pack(marked(run)), entry

    def turn(carry: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        table, history, left = carry
        live, passes = queue(table, history)
        # Those furthest behind go first, which keeps the batch full for longest.
        backlog = jnp.where(live, -passes, jnp.iinfo(jnp.int32).min)
        if width == 1:
            chosen = target = jnp.argmax(backlog)
            records, entry = step(rows, take(table, chosen))
        else:
            best = lax.top_k(backlog, width)[1]
            # A spare place repeats a live restart, so that a finished one has no say in the choice of form.
            chosen, target = jnp.where(live[best], best, best[0]), jnp.where(live[best], best, len(live))
            records, entry = side_by_side(step, rows, take(table, chosen))
        if rules.max_iter:
            history = history.at[target, passes[chosen]].set(entry, mode="drop")
        return jax.tree.map(lambda old, new: old.at[target].set(new, mode="drop"), table, records), history, left - 1

    def goes_on(carry: tuple[Any, Array, Array]) -> Array:
        return (queue(*carry[:2])[0].sum() > leave) & (carry[2] != 0)

    table, history, left = lax.while_loop(goes_on, turn, (jax.vmap(pack)(records), group.history, turns))
    return Group(jax.vmap(unpack)(table)[0], history), left == 0
