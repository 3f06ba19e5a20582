"""How many restarts are held in memory together, and how many share a pass."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax

from jaxem.trees import ceil_div

T = TypeVar("T")


class _Limits(NamedTuple):
    """Work is rows × bytes of parameters, for one pass of one restart.

    Attributes:
        state_bytes: What the states of one group may take. The loop needs about as much again.
        sharing: Past this many restarts in a pass, sharing the read of the data and its features gains no more.
        turn_work: A turn of the loop should do at least this much, to hide its fixed cost.
        tail_work: From this much in a turn, a narrower loop for the stragglers repays its compilation.
        batch_work: Below this much in a turn, a batch of a few restarts saves less than it takes to compile.
    """

    state_bytes: int
    sharing: int
    turn_work: int
    tail_work: int
    batch_work: int


_FEW = 4
CPU = _Limits(state_bytes=48 << 20, sharing=8, turn_work=1 << 22, tail_work=1 << 27, batch_work=1 << 33)
ACCELERATOR = _Limits(state_bytes=192 << 20, sharing=16, turn_work=1 << 34, tail_work=1 << 32, batch_work=0)


def schedule(n_init: int, n_rows: int, params_bytes: int, state_bytes: int) -> tuple[int, tuple[int, ...]]:
    """The size of a group, and the widths of the loops that it goes through in turn."""
    limits = CPU if jax.default_backend() == "cpu" else ACCELERATOR
    n_groups = ceil_div(n_init, max(limits.state_bytes // state_bytes, 1))
    group, work = ceil_div(n_init, n_groups), max(n_rows * params_bytes, 1)
    width = min(group, max(limits.sharing, limits.turn_work // work))
    if width == 1 or (group <= _FEW and work * width < limits.batch_work):
        return group, (1,)
    return group, (width, max(width // 8, 1)) if work * width >= limits.tail_work else (width,)


def each_restart(function: Callable[[Any], T], restarts: Any, width: int) -> T:
    """Maps work outside the loop: `width` restarts at a time, or on the CPU one, which compiles faster."""
    return jax.lax.map(function, restarts, batch_size=None if jax.default_backend() == "cpu" else width)
