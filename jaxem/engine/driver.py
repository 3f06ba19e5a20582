"""Runs a fit from the host, which gets control back several times a second: for Ctrl-C, progress and checkpoints."""

import itertools
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing

from jaxem.data import hosts
from jaxem.engine.checkpoint import Keeper, Leg, State
from jaxem.engine.program import Job
from jaxem.engine.progress import Bar
from jaxem.engine.restarts import Standings
from jaxem.trees import size_in_bytes

# The loop pauses about this often. A pause costs well under a millisecond.
_SECONDS = 0.25
# Its first stretch does about this much work, in rows × bytes of parameters, and no more turns than this.
_FIRST_WORK, _FIRST_TURNS = 1 << 28, 64
# A stretch is at most this many times as long as the one before.
_GROWTH = 8


def drive(job: Job, keeper: Keeper | None, progress: bool) -> Standings:
    state = None if keeper is None else keeper.restore()
    with ExitStack() as stack:
        bar = stack.enter_context(closing(Bar(job.plan))) if progress and hosts.is_leader(job.source.mesh) else None
        try:
            for state in _states(job, state):  # noqa: B020
                if bar is not None:
                    bar.show(state)
                if keeper is not None:
                    keeper.offer(state)
        except KeyboardInterrupt:
            if keeper is not None and state is not None:
                keeper.write(state)
            raise
    assert state is not None and state.standings is not None
    return state.standings


def _states(job: Job, resumed: State | None) -> Iterator[State]:
    """The state at each pause, and last that of the finished fit."""
    plan, n_loops = job.plan, len(job.widths)
    legs = list(itertools.starmap(Leg, itertools.product(plan.firsts, plan.stages, range(n_loops))))
    # Another machine may have had more loops.
    at = legs[0] if resumed is None else resumed.leg._replace(loop=min(resumed.leg.loop, n_loops - 1))
    group, standings = (job.open(0), job.first_standings()) if resumed is None else resumed[1:]
    for leg in legs:
        if leg < at:
            continue
        if leg.first > at.first:
            group = job.open(leg.first)
        at, width, more = leg, job.widths[leg.loop], True
        work = job.source.length * size_in_bytes(plan.shapes[0]) * width
        turns = min(_FIRST_WORK // max(work, 1) + 1, _FIRST_TURNS)
        while more:
            started = time.perf_counter()
            group, more = job.advance(group, leg.until, width, turns)
            more = bool(more)
            wanted = min(turns * min(_SECONDS / (time.perf_counter() - started), _GROWTH), 1e9)
            turns = int(hosts.from_leader(job.source.mesh, max(int(wanted), 1)))
            yield State(leg, group, standings)
        if leg.loop == n_loops - 1:
            if leg.until == plan.stages[-1]:
                standings = job.crown(group, standings)
            else:
                group = job.cut(group)
    yield State(Leg(plan.settings.n_init, 0, 0), group, standings)
