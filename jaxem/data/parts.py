"""Cuts the rows on a CPU into a part for each thread, and adds up what the parts give."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, TypeVar

import jax
import numpy as np

from jaxem import threads
from jaxem.data.memory import ALIGNED_BYTES
from jaxem.data.shards import Shards
from jaxem.data.summaries import merge
from jaxem.trees import take

T = TypeVar("T")
# From a part's number to the sets of arguments that a function is called with.
Calls = Callable[[int], Sequence[tuple]]

# Work is rows × bytes of parameters, and a row costs this many bytes' worth whatever the model.
_ROW_WORK = 512
# The bytes of parameters to reckon with, where they are not known.
_USUAL_PARAMS = 4096
# A part should take about half a millisecond, to hide the handover to its thread.
_PART_WORK = 1 << 25
# Whatever its length, a part factorises the parameters and has its statistics merged. That costs some hundred rows.
_PART_ROWS = 1024
# With more bytes of parameters than this, the products are so large that XLA shares them out as well as threads do.
_SHARED_BY_XLA = 192 << 10
# A thread works in up to twenty times its parameters' memory. All together hold no more parameters than this.
_PARAMS_AT_ONCE = 12 << 20
# A part that begins at a multiple of this many rows of four-byte numbers is aligned, and needs no copy.
_ALIGNED_ROWS = ALIGNED_BYTES // 4
# NumPy's kinds of floats, and of bfloat16.
_FLOATS = "fV"


def worth_threads(n_rows: int, params_bytes: int, available: int, width: int = 1) -> int:
    """How many of the available threads a pass of `width` restarts over these rows can keep busy, and can afford."""
    if params_bytes > _SHARED_BY_XLA:
        return 1
    busy = min(n_rows * (params_bytes + _ROW_WORK) // _PART_WORK, n_rows // _PART_ROWS)
    affordable = _PARAMS_AT_ONCE // max(width * params_bytes, 1)
    return max(min(busy, affordable, available), 1)


def windows(n_rows: int, n_parts: int) -> list[tuple[slice, int]]:
    """Slices of one length, so that they share a compilation, and how many leading rows of each are its own."""
    step = n_rows // n_parts // _ALIGNED_ROWS * _ALIGNED_ROWS
    length = n_rows - (n_parts - 1) * step
    return [(slice(i * step, i * step + length), step if i < n_parts - 1 else length) for i in range(n_parts)]


class Parts:
    """Views of the rows. Where those must stay in one part, only several calls on them run side by side."""

    def __init__(self, shards: Shards, params_bytes: int = _USUAL_PARAMS, width: int = 1) -> None:
        n_parts = worth_threads(shards.n_rows, params_bytes, shards.n_threads, width)
        self._n_threads, self._parts = n_parts, [shards]
        if n_parts > 1 and shards.divisible:
            arrays, count = jax.device_get(((shards.data, shards.weights), shards.count or shards.n_rows))

            def part(rows: slice, own: int) -> Shards:
                data, weights, real = jax.device_put((*take(arrays, rows), np.int32(min(own, count - rows.start))))
                length = rows.stop - rows.start
                return replace(shards, data=data, weights=weights, n_rows=length, count=real, threaded=True)

            self._parts = [part(*place) for place in windows(shards.n_rows, n_parts)]

    def start(self, function: Callable[..., T], calls: Calls, first: int = 0) -> Iterator[list[T]]:
        """Starts `Shards.total` for each part and each of its calls. The parts are numbered from `first`."""
        tasks = [[(part, args) for args in calls(number)] for number, part in enumerate(self._parts, first)]
        results = threads.each(lambda task: task[0].total(function, *task[1]), chain(*tasks), self._n_threads)
        return ([next(results) for _ in own] for own in tasks)

    def totals(self, function: Callable[..., T], calls: Calls) -> list[T]:
        return add_up(self.start(function, calls))


def add_up(found: Iterable[T]) -> T:
    """Merges in float64, so that any number of parts loses nothing. Values that are not finite are explained later."""
    total: Any = None
    with np.errstate(all="ignore"):
        for part in found:
            wide = jax.tree.map(lambda a: a.astype(np.float64) if a.dtype.kind in _FLOATS else a, part)
            total = wide if total is None else merge(jax.tree.map(lambda *a: np.array(a), total, wide))
        return jax.tree.map(lambda a, like: np.asarray(a, like.dtype), total, part)
