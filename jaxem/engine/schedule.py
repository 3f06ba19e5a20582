"""How many restarts are held in memory together, and how many share a pass."""

import jax

# The states of one group of restarts may take this much. The loop needs about as much again.
_CPU_STATE_BYTES, _ACCELERATOR_STATE_BYTES = 48 << 20, 192 << 20
# Work is rows × bytes of parameters, for one restart. A turn of the loop should do at least this much of it.
_CPU_TURN_WORK, _ACCELERATOR_TURN_WORK = 1 << 22, 1 << 34
# Past this many restarts in a pass, sharing the read of the data and its features gains no more.
_CPU_SHARING, _ACCELERATOR_SHARING = 4, 16
# A narrower loop for the stragglers is compiled only where a pass has enough work to repay that.
_CPU_TAIL_WORK, _ACCELERATOR_TAIL_WORK = 1 << 28, 1 << 32


def schedule(n_init: int, n_rows: int, params_bytes: int, state_bytes: int) -> tuple[int, tuple[int, ...]]:
    """The size of a group, and the widths of the loops that it goes through in turn."""
    memory, turn_work, sharing, tail_work = (
        (_CPU_STATE_BYTES, _CPU_TURN_WORK, _CPU_SHARING, _CPU_TAIL_WORK)
        if jax.default_backend() == "cpu"
        else (_ACCELERATOR_STATE_BYTES, _ACCELERATOR_TURN_WORK, _ACCELERATOR_SHARING, _ACCELERATOR_TAIL_WORK)
    )
    n_groups = -(-n_init // max(memory // state_bytes, 1))
    group = -(-n_init // n_groups)
    work = max(n_rows * params_bytes, 1)
    width = min(group, max(sharing, turn_work // work))
    return group, (width, max(width // 8, 1)) if width > 1 and work * width >= tail_work else (width,)
