"""Packs batches of any sizes into blocks of one size, and passes them through the devices."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np

from jaxem import threads
from jaxem.data import hosts
from jaxem.data.census import count_batches
from jaxem.data.convert import narrowed
from jaxem.data.dataset import Dataset, Sequences, named, rounded_up
from jaxem.data.parts import Calls, Parts, add_up
from jaxem.data.placement import Placement, place
from jaxem.data.sample import draw_from_batches
from jaxem.data.shards import Shards, compute
from jaxem.data.stream import Batches, block_rows, even_length
from jaxem.data.summaries import merge
from jaxem.trees import ceil_div

T = TypeVar("T")
# The method `totals` of `Blocks` or `Parts`.
Totals = Callable[[Callable[..., Any], Calls], list[Any]]

# A stream of unknown length may be short, and should not be padded to a full block.
_UNCOUNTED_ROWS = 1 << 16


def pack(batches: Batches, size: int | None = None) -> Iterator[tuple[Dataset, int]]:
    """One pass in blocks of `size` rows, with the number of real rows in each.

    A sequence is never cut, so a long one gets a longer block.
    """
    block, filled = None, 0
    for batch in batches:
        with named(batch.name):
            rest = narrowed(batch, fitted=False)
        if size is None:
            most = block_rows(rest.data)
            size = min(most, _UNCOUNTED_ROWS) if batches.n_rows is None else even_length(batches.n_rows, most)
        while rest.n_rows:
            if block is not None and (_types(block) != _types(rest) or not _fitting(rest, block.n_rows - filled)):
                yield _finished(block, filled)
                block, filled = None, 0
            if block is None:
                length = size if _fitting(rest, size) else rounded_up(_first_sequence(rest), 1)
                if not batches.reuses_memory and _fitting(rest, length) == length:
                    yield rest.rows(slice(length)), length
                    rest = rest.rows(slice(length, None))
                    continue
                data, weights = jax.tree.map(lambda a, n=length: np.empty((n, *a.shape[1:]), a.dtype), rest[:2])
                block = rest._replace(data=data, weights=weights)
            count = _fitting(rest, block.n_rows - filled)
            for target, source in zip(*map(jax.tree.leaves, (block[:2], rest[:2])), strict=True):
                target[filled : filled + count] = source[:count]
            rest, filled = rest.rows(slice(count, None)), filled + count
    if block is not None:
        yield _finished(block, filled)


def _types(dataset: Dataset) -> list[np.dtype]:
    return [leaf.dtype for leaf in jax.tree.leaves(dataset.data)]


def _fitting(dataset: Dataset, room: int) -> int:
    """The most leading rows that fit in `room`."""
    if dataset.n_rows <= room or not isinstance(dataset.data, Sequences):
        return min(dataset.n_rows, room)
    return int(np.flatnonzero(dataset.data.first[: room + 1])[-1])


def _first_sequence(dataset: Dataset) -> int:
    return int(np.append(dataset.data.first[1:], True).argmax()) + 1


def _finished(block: Dataset, filled: int) -> tuple[Dataset, int]:
    for leaf in jax.tree.leaves(block.data):
        leaf[filled:] = leaf[0]
    if block.weights is not None:
        block.weights[filled:] = 0
    return block, filled


def on_devices(block: Dataset, count: int, placement: Placement) -> Shards:
    shards = place(block, placement).resident()
    return shards if block.weights is not None else replace(shards, count=np.int32(count))


class Blocks:
    """Rows that are out of core. It offers what `Shards` does for rows that are on the devices.

    Each process works through its own batches on its own devices, and their sums meet at the end of a pass.
    """

    n_lanes = 1

    def __init__(self, batches: Batches, placement: Placement, key: Any, size: int) -> None:
        """Two passes: one counts and weighs the rows, and one draws a sample of at most `size` of them."""
        self._batches, (self.mesh, self.chunk_size, _) = batches, placement
        shared: Any = self.mesh
        self._local = placement._replace(mesh=shared.local_mesh) if hosts.spans_hosts(shared) else placement
        counts = count_batches(batches, self.mesh)
        self.census, self.drawn = counts.census(), draw_from_batches(batches, self.mesh, counts, key, size)
        self.n_rows = int(counts.rows.sum())
        self.length = ceil_div(self.n_rows, 1 if shared is None else shared.size)

    @property
    def n_threads(self) -> int:
        return threads.available(self.mesh)

    def total(self, function: Callable[..., T], *args: Any) -> T:
        return self.totals(function, lambda _: [args])[0]

    def totals(self, function: Callable[..., T], calls: Calls, **size: int) -> list[T]:
        """`Shards.total` for several sets of arguments, in one pass.

        `calls` gets a number unique to each part, and `size` is for `Parts`.
        """
        own, n = (jax.process_index(), jax.process_count()) if hosts.spans_hosts(self.mesh) else (0, 1)
        # A block has at most `threads.MOST` parts, so their numbers never meet those of the next.
        started = (
            Parts(on_devices(*block, self._local), **size).start(function, calls, (i * n + own) * threads.MOST)
            for i, block in enumerate(pack(self._batches))
        )
        with hosts.together(self.mesh):
            total = add_up(itertools.chain.from_iterable(threads.one_behind(started)))
        with np.errstate(all="ignore"):
            return merge(hosts.gather(self.mesh, total))

    def compute(self, function: Callable[..., T], *args: Any) -> T:
        return compute(function, None, *args)

    def resident(self) -> "Blocks":
        return self

    def release(self, result: T) -> T:
        return jax.device_put(result)


def host_totals(source: Shards | Blocks, params_bytes: int, width: int = 1) -> Totals:
    """How the host adds up a pass of `width` restarts. Rows in memory are cut into their parts only once."""
    if isinstance(source, Blocks):
        return partial(source.totals, params_bytes=params_bytes, width=width)
    return Parts(source, params_bytes, width).totals
