"""The compiled steps of a fit, and their composition into one program for use inside JAX transformations."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jaxem import threads
from jaxem.compilation import Program
from jaxem.data.blocks import Blocks, Totals, host_totals
from jaxem.data.parts import worth_threads
from jaxem.data.rows import Rows
from jaxem.data.shards import Shards
from jaxem.engine.hosted import hosted_turns
from jaxem.engine.loop import Group, run_batches
from jaxem.engine.model import Params
from jaxem.engine.passes import log_likelihood
from jaxem.engine.plan import Plan, Settings, make_plan
from jaxem.engine.restarts import Standings, crown, cut, open_group
from jaxem.engine.result import FitResult
from jaxem.engine.setup import Setup, set_up
from jaxem.trees import Static, is_traced, size_in_bytes

T = TypeVar("T")

# Only a traced fit runs without a pause, and that is never hosted.
_NO_PAUSE = -1
# The starts take about as long as this many passes over their sample.
_START_PASSES = 20


class Inputs(NamedTuple):
    """The traced arguments of a fit. `starts` has a leading axis, or is None for the model's own."""

    source: Any
    frozen: Any
    key: Array | None
    starts: Params | None
    tol: Array


class Origin(NamedTuple):
    """Where the returned parameters came from: which restart, and after how many passes."""

    number: Int[Array, ""]
    passes: Int[Array, ""]


class Job:
    """A fit that is set up. Each group is opened, advanced through its stages with a cut between them, and crowned."""

    def __init__(self, settings: Settings, inputs: Inputs) -> None:
        self.source: Shards | Blocks = inputs.source
        self.setup, self.tol = set_up(*inputs[:-1]), inputs.tol
        self._threads = 1 if is_traced(inputs) else self.source.n_threads
        divisible = isinstance(self.source, Blocks) or self.source.divisible
        sizes = settings, self.source.n_rows, self.source.length, self.source.n_lanes, self._threads, divisible
        self.plan: Plan = self.source.compute(make_plan, Static(sizes), self.setup)
        # How a pass is added up, if the host and not a compiled loop takes the turns.
        self._hosted: Totals | None = None
        if isinstance(self.source, Blocks) or self.plan.threaded:
            self._hosted = host_totals(self.source, size_in_bytes(self.plan.shapes[0]), self.plan.widths[0])

    @property
    def widths(self) -> tuple[int, ...]:
        """The loops of a stage. A batch that is half empty hands over to a narrower one."""
        return self.plan.widths if self._hosted is None else self.plan.widths[:1]

    def regroup(self, size: int) -> None:
        """Holds this many restarts together, in place of the number planned."""
        widths = (min(width, size // self.source.n_lanes) for width in self.plan.widths)
        self.plan = replace(self.plan, group=size, widths=tuple(dict.fromkeys(widths)))

    def open(self, first: Any) -> Group:
        starts, rows = None, _START_PASSES * len(self.setup.sample[1])
        n_threads = worth_threads(rows, size_in_bytes(self.plan.shapes[0]), min(self._threads, self.plan.group))
        if n_threads > 1 and self.setup.starts is None:
            numbers = np.minimum(first + np.arange(self.plan.group), self.plan.settings.n_init - 1)
            found = threads.each(partial(self.source.compute, Setup.start, self.setup), numbers, n_threads)
            starts = jax.tree.map(lambda *leaves: np.stack(leaves), *found)
        return self.source.compute(open_group, self.plan, self.setup, first, starts)

    def advance(self, group: Group, until: Any, width: int, turns: int = _NO_PAUSE) -> tuple[Group, Any]:
        """The group after at most `turns` turns, and whether this loop has more to do."""
        if self._hosted is not None:
            turns = 1 if isinstance(self.source, Blocks) else turns  # Reading a pass can take any time.
            return hosted_turns(self._hosted, self.plan, self.setup, self.tol, group, until, turns)
        return loop(width, self.source, self.plan, self.setup, self.tol, group, until, np.int32(turns))

    def cut(self, group: Group) -> Group:
        return self.source.compute(cut, self.plan, self.setup, group) if len(self.plan.stages) > 1 else group

    def crown(self, group: Group, standings: Standings | None) -> Standings:
        return self.source.compute(crown, self.plan, self.setup, group, standings)

    def blank(self) -> tuple[Group, Standings]:
        """Zeros in the shape of a fit's state."""

        def state() -> tuple[Group, Standings]:
            group = self.source.compute(open_group, self.plan, self.setup, 0)
            return group, self.crown(group, None)

        return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(state))

    def first_standings(self) -> Standings | None:
        return self.blank()[1] if len(self.plan.firsts) > 1 else None

    def result(self, standings: Standings) -> tuple[FitResult, Origin]:
        best, restarts, histories = standings
        (params, _, bound, data_bound, passes), (_, status, n_iter) = best.kept, best.summary
        total = log_likelihood(self.source, self.setup.frozen, params, data_bound)
        result = FitResult(params, total, bound, n_iter, status, best.history, restarts, best.health, histories)
        return result, Origin(best.number, passes)


@partial(Program, static_argnums=0)
def loop(width: int, shards: Shards, plan: Plan, *args: Any) -> tuple[Group, Array]:
    def on_device(rows: Rows, setup: Setup, tol: Array, *state: Any) -> tuple[Group, Array]:
        leave = 0 if width == plan.widths[-1] else width // 2
        return run_batches(rows, setup, plan.rules(setup, tol), *state, width=width, leave=leave)  # type: ignore[misc]

    return shards.run(on_device, *args)


def solve(settings: Settings, inputs: Inputs) -> tuple[FitResult, Origin]:
    """A whole fit, without a pause."""
    job = Job(settings, inputs)

    def stage(group: Group, until: Any) -> Group:
        for width in job.widths:
            group, _ = job.advance(group, until, width)
        return job.cut(group)

    def run_group(standings: Any, first: Any) -> Standings:
        return job.crown(_fold(stage, job.open(first), job.plan.stages), standings)

    return job.result(_fold(run_group, job.first_standings(), job.plan.firsts))


def _fold(step: Callable[[Any, Any], T], start: Any, values: Sequence[int]) -> T:
    if len(values) == 1:
        return step(start, values[0])
    return lax.scan(lambda state, value: (step(state, value), None), start, jnp.asarray(values))[0]
