"""One device's rows, visited a chunk at a time so that working memory does not grow with their number."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from jaxem import threads
from jaxem.data.summaries import is_extreme, merge
from jaxem.trees import (
    ceil_div,
    choose,
    compensated_add,
    divide_or,
    per_row,
    size_in_bytes,
    take,
    working_dtype,
    zeros_like,
)

T = TypeVar("T")

# The name of the vmapped axis of restarts.
RESTARTS = "jaxem_restarts"

# Only rows that each take a large part of the memory budget come in shorter chunks.
SHORTEST_CHUNK = 240
# A CPU chunk should stay in the last cache level, yet be long enough for a product to use every core.
# The longest holds a start's sample whole, which saves compiling loops over it.
_CPU_BYTES, _CPU_ROWS = 8 << 20, (SHORTEST_CHUNK, 8448)
# But a thread's chunk should stay in its own core's cache. On a few cores, cheap rows also do better on just one.
_FEW_CORES, _CHEAP_ROW_BYTES, _SHORT_CHUNK = 2, 600, 496
# An accelerator's chunk should be long enough to hide the launches.
_ACCELERATOR_BYTES, _ACCELERATOR_ROWS = 320 << 20, (SHORTEST_CHUNK, 1 << 23)
# Chunks of whole vectors need no scalar tail on a CPU, and those of whole tiles no padded copy on an accelerator.
_VECTOR_ROWS, _TILE_ROWS = 16, 1024
# Avoiding a search of fewer weights would not repay its compilation.
_LONG_SEARCH = 1 << 16
# Before this version of JAX, a constraint on an array's layout gathers its shards.
_SHARDED_LAYOUTS = (0, 11, 2)


@dataclass(frozen=True)
class Rows:
    """Rows with weights, and the means to add a function over them.

    Attributes:
        data: A pytree of arrays with one leading row axis.
        weights: One per row, or None for all ones.
        count: How many leading rows are real, where the rest pad a shard.
        axes: The mesh axes over which the other shards lie.
        chunk_size: Rows per chunk, or None to choose from the cost of a row.
        implementation: The user's choice of kernel. Other rows than the user's take none, since it has no derivative.
        restarts: How many restarts are vmapped over these rows, or None outside that `vmap`.
        differentiated: Whether a derivative is being taken. The chunks are then cut ahead of the loop, at the cost
            of a copy. The gradient of a slice inside it would add up an array of all rows for every chunk.
        lanes: The mesh axes over which these rows are repeated, so that restarts can be spread.
        picked: The columns of a table that `sum` and `fold` see, if not all.
        threaded: Whether the other cores of the CPU have rows of their own to work on.
        relative: Whether scores may leave out a term that all components share.
    """

    data: Any
    weights: Array | None = None
    count: Array | int | None = None
    axes: tuple[str, ...] = ()
    chunk_size: int | None = None
    implementation: str = "xla"
    restarts: int | None = None
    differentiated: bool = False
    lanes: tuple[str, ...] = ()
    picked: tuple[int, ...] | None = None
    threaded: bool = False
    relative: bool = False

    def __len__(self) -> int:
        return jax.tree.leaves(self.data)[0].shape[0]

    @property
    def capacity(self) -> int:
        """The rows on all devices, with any padding."""
        return len(self) * (lax.axis_size(self.axes) if self.axes else 1)

    @property
    def offset(self) -> Array | int:
        """The number of this device's first row, among the rows of all devices."""
        return len(self) * lax.axis_index(self.axes) if self.axes else 0

    def sum(self, function: Callable[..., T], row_bytes: int, shared_bytes: int = 0, key: Array | None = None) -> T:
        """Adds `function(chunk, weights)` over this device's chunks.

        Args:
            function: Returns a pytree of weighted sums. It never sees what a row of weight zero holds.
            row_bytes: The working memory that one row needs for one restart.
            shared_bytes: The working memory per row that all restarts share.
            key: If given, `function` gets a third argument: a key of its own for each chunk of each device.
        """
        n_chunks, size = self.plan(row_bytes, shared_bytes)
        chunk, cost = self.reader(size), row_bytes + shared_bytes

        def term(index: Array, cut: Any) -> T:
            if key is None:
                return function(*chunk(index, cut))
            return function(*chunk(index, cut), jax.random.fold_in(key, self.offset + index * size))

        if n_chunks == 1:
            total = term(0, None)  # type: ignore[arg-type]
        else:
            term, chunks = jax.jit(term), self._chunks(n_chunks, size)  # Its shape and its value come from one trace.

            def add(carry: tuple[T, T], place: tuple[Array, Any]) -> tuple[tuple[T, T], None]:
                return compensated_add(carry, term(*place)), None

            zero = zeros_like(jax.eval_shape(term, *take(chunks, 0)))
            # To add up sums that are larger than a chunk, as with many levels, would take longer than to find them.
            if self.chunk_size is None and size < _CPU_ROWS[1] and size_in_bytes(zero) > size * cost:
                longer = self._evened(min(2 * size_in_bytes(zero) // cost, _CPU_ROWS[1]))
                return replace(self, chunk_size=longer).sum(function, row_bytes, shared_bytes, key)
            (total, _), _ = lax.scan(jax.checkpoint(add, prevent_cse=False), (zero, zero), chunks)
        if self.weights is None:
            return total
        # With no weight at all there was no real row to stand in for the others, and the sums may be NaN.
        return choose(self.weights[self._with_weight()] != 0, total, zeros_like(total))

    def fold(self, update: Callable[[T, Any, Array], T], start: T, row_bytes: int) -> T:
        """Applies `update(value, chunk, weights)` to each of this device's chunks in turn. It has no gradient."""
        n_chunks, size = self.plan(row_bytes)
        chunk = self.reader(size)
        return lax.fori_loop(0, n_chunks, lambda index, value: update(value, *lax.stop_gradient(chunk(index))), start)

    def join_shards(self, values: T) -> T:
        """Concatenates each leaf over all devices."""
        return jax.tree.map(lambda leaf: lax.all_gather(leaf, self.axes, tiled=True), values) if self.axes else values

    def map(self, function: Callable[[Any], T], row_bytes: int) -> T:
        """Joins `function(chunk)`, whose leaves have one leading row axis, over this device's chunks."""
        n_chunks, size = self.plan(row_bytes)
        if n_chunks == 1:
            return function(self.data)
        term = jax.jit(function)
        if self.differentiated:
            parts = lax.map(jax.checkpoint(term, prevent_cse=False), self._chunks(n_chunks, size)[1][0])
            seen = n_chunks * size - len(self)
            return jax.tree.map(lambda p: jnp.concatenate([p[:-1].reshape(-1, *p.shape[2:]), p[-1, seen:]]), parts)

        def write(index: Array, out: T) -> T:
            start = self.start(index, size)
            part = term(_slice(self.data, start, size))
            return jax.tree.map(lambda o, p: lax.dynamic_update_slice_in_dim(o, p, start, 0), out, part)

        parts = jax.eval_shape(lambda: term(_slice(self.data, 0, size)))
        out = jax.tree.map(lambda part: jnp.zeros_like(part, shape=(len(self), *part.shape[1:])), parts)
        return lax.fori_loop(0, n_chunks, write, out)

    def add_shards(self, sums: T) -> T:
        """Adds a pytree over all devices, in one collective."""
        if not self.axes or not jax.tree.leaves(sums):
            return sums
        flat, unravel = ravel_pytree(sums)
        return unravel(lax.psum(flat, self.axes))

    def merge_shards(self, summary: T) -> T:
        """`add_shards` for a summary that may hold extremes."""
        if not self.axes or not any(map(is_extreme, jax.tree.leaves(summary, is_leaf=is_extreme))):
            return self.add_shards(summary)
        return merge(self.join_shards(take(summary, None)))

    def pool(self, values: T) -> T:
        """The mean over the restarts whose values are finite. What is computed from it is computed once for all."""
        if self.restarts is None:
            return values
        finite = jnp.isfinite(ravel_pytree(values)[0]).all()
        count = lax.psum(finite.astype(working_dtype()), RESTARTS)
        return jax.tree.map(lambda leaf: divide_or(lax.psum(jnp.where(finite, leaf, 0), RESTARTS), count, 1), values)

    def refuse_mosaic(self, owner: str) -> None:
        if self.implementation == "mosaic":
            raise ValueError(f'{owner} has no Mosaic kernel for this data. Use implementation="auto" or "xla".')

    def guess_cost(self, params: Any) -> tuple[int, int]:
        """The bytes for `sum`, for an unknown model. A row seldom needs more than a few numbers for each parameter."""
        return 2 * size_in_bytes(params) + 1, size_in_bytes(self.data) // len(self)

    def plan(self, row_bytes: int, shared_bytes: int = 0) -> tuple[int, int]:
        """The number of chunks and the rows in each."""
        size = self.chunk_size
        if size is None:
            on_cpu = jax.default_backend() == "cpu"
            budget, (fewest, most) = (_CPU_BYTES, _CPU_ROWS) if on_cpu else (_ACCELERATOR_BYTES, _ACCELERATOR_ROWS)
            cost = row_bytes * (self.restarts or 1) + shared_bytes
            cheap = cost <= _CHEAP_ROW_BYTES and threads.CORES <= _FEW_CORES and len(self) > most
            if on_cpu and (self.threaded or cheap):
                most = _SHORT_CHUNK
            size = self._evened(min(max(budget // cost, min(fewest, 4 * budget // cost), 1), most))
        size = min(size, len(self))
        return ceil_div(len(self), size), size

    def start(self, index: Array | int, size: int) -> Array:
        """The first row of a chunk. The last chunk reaches back into the one before, so nothing is padded or copied."""
        return jnp.minimum(index * size, len(self) - size)

    def reader(self, size: int) -> Callable[..., tuple[Any, Array]]:
        """A function from a chunk's index to its rows and weights. Rows already seen and padding get weight zero."""
        stand_in = None if self.weights is None else take(self.data, self._with_weight())

        def chunk(index: Array | int, cut: Any = None) -> tuple[Any, Array]:
            start = self.start(index, size)
            data, weights = _slice((self.data, self.weights), start, size) if cut is None else cut
            position = start + jnp.arange(size)
            fresh = position >= index * size
            if self.count is not None:
                fresh &= position < self.count
            if weights is None:
                return self._pick(data), fresh.astype(working_dtype())
            # 0 × NaN is NaN, so a row without weight is replaced by a real one.
            used = fresh & (weights != 0)
            weights = jnp.where(used, weights.astype(working_dtype()), 0)
            return self._pick(jax.tree.map(lambda x, s: jnp.where(per_row(used, x), x, s), data, stand_in)), weights

        return chunk

    def _evened(self, size: int) -> int:
        """Chunks of one length waste the least on the last one."""
        size = ceil_div(len(self), ceil_div(len(self), size))
        unit = _VECTOR_ROWS if jax.default_backend() == "cpu" or size < 16 * _TILE_ROWS else _TILE_ROWS
        return size + (-size % unit if size > unit else 0)

    def _pick(self, chunk: Any) -> Any:
        return chunk if self.picked is None else chunk.reshape(len(chunk), -1)[:, np.array(self.picked)]

    def _chunks(self, n_chunks: int, size: int) -> tuple[Array, Any]:
        def cut(leaf: Array) -> Array:
            return jnp.concatenate([leaf[: (n_chunks - 1) * size], leaf[-size:]]).reshape(-1, size, *leaf.shape[1:])

        return jnp.arange(n_chunks), jax.tree.map(cut, (self.data, self.weights)) if self.differentiated else None

    def _with_weight(self) -> Array:
        """A row that has weight, if any does. The first usually has, and a search costs a third of a cheap pass."""
        weights: Any = lax.stop_gradient(self.weights)
        search = partial(jnp.argmax, weights)
        return lax.cond(weights[0] != 0, lambda: jnp.zeros((), int), search) if len(self) > _LONG_SEARCH else search()


def _slice(tree: T, start: Array | int, size: int) -> T:
    def cut(leaf: Array) -> Array:
        chunk = lax.dynamic_slice_in_dim(leaf, start, size, allow_negative_indices=False)
        if jax.default_backend() != "gpu" or chunk.ndim == 1 or jax.__version_info__ < _SHARDED_LAYOUTS:
            return chunk
        # To save transposing each chunk, XLA would make a transposed copy of all the rows.
        return with_layout_constraint(chunk, Layout(tuple(range(chunk.ndim))))

    return jax.tree.map(cut, tree)
