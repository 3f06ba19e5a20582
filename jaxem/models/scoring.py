"""Applies a fitted model to each row of data that is in memory or out of core."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxem import threads
from jaxem.compilation import Program
from jaxem.data.blocks import on_devices, pack
from jaxem.data.convert import narrowed
from jaxem.data.dataset import Dataset, rounded_up
from jaxem.data.memory import aligned_empty
from jaxem.data.parts import worth_threads
from jaxem.data.placement import Placement, place
from jaxem.data.rows import Rows
from jaxem.data.shards import Shards, differentiable
from jaxem.engine.inputs import accept_params, batches_of, explain, read, streams
from jaxem.engine.mappings import make_room_to_compile
from jaxem.engine.model import Params, freeze, thaw
from jaxem.trees import ceil_div, is_eager, is_traced, pinned_devices, size_in_bytes

# Fewer rows cost no less. The values of more, such as a posterior, could take far more memory than the rows.
_SHORTEST_SLICE, _LONGEST_SLICE = 64, 1 << 16
# JAX copies most NumPy arrays, and a small copy stays in the cache and needs no new pages. But each slice factorises
# the parameters again, so it must be several times their size.
_SLICE_BYTES, _SLICE_PER_PARAMS = 4 << 20, 8
# Gives a value for each of a device's rows, and whether each could be scored.
Scorer = Callable[[Any, Params, Rows], tuple[Array, Bool[Array, " rows"]]]


def score(scorer: Scorer, model: Any, params: Params, data: Any, out: Any = None, sample_weight: Any = None) -> Any:
    """The values of all rows, in `out` if it is given. Bad values raise, except in rows of weight zero."""
    if not streams(model, data, (model, params, sample_weight)):
        values = score_dataset(scorer, model, params, narrowed(read(model, data, sample_weight), fitted=False))
        return values if out is None else write(iter([np.asarray(values)]), out, len(values))
    batches = batches_of(model, data, sample_weight)
    parts = (values for values, _ in score_blocks(scorer, model, params, batches))
    return np.concatenate(list(parts)) if out is None else write(parts, out, batches.n_rows)


def score_dataset(scorer: Scorer, model: Any, params: Params, dataset: Dataset) -> Array:
    arguments, data = (freeze(model), accept_params(model, params, dataset)), dataset.data
    if dataset.weights is not None and is_traced(arguments):  # A NaN of no weight would still spoil a gradient.
        data = Rows(*jax.tree.map(jnp.asarray, dataset[:2])).reader(dataset.n_rows)(0)[0]
    shards = place(dataset._replace(data=data, weights=None), Placement())
    if eager := is_eager((shards, arguments)):
        make_room_to_compile()
    alone = eager and shards.mesh is None and len(pinned_devices((shards, arguments))) <= 1
    sliced = alone and jax.default_backend() == "cpu" and shards.divisible
    values, sound = (_in_slices if sliced else _score)(scorer, shards, *arguments)
    if not is_traced(sound) and not sound:
        explain(model, [dataset], allow_all_zero=True)
    return values


def score_blocks(scorer: Scorer, model: Any, params: Params, batches: Any) -> Iterator[tuple[Any, Dataset]]:
    """The values of each block's rows, and those rows."""
    frozen, explained, blocks = freeze(model), False, []

    def started() -> Iterator[tuple[Array, Array]]:
        checked = None
        for block, count in pack(batches):
            checked = jax.device_put(accept_params(model, params, block)) if checked is None else checked
            blocks.append(block.rows(slice(count)))
            yield _score(scorer, on_devices(block, count, Placement()), frozen, checked)

    for values, sound in map(jax.device_get, threads.one_behind(started())):
        if not sound and not explained:
            explain(model, batches)
            explained = True
        block = blocks.pop(0)
        yield values[: block.n_rows], block


def write(parts: Iterator[np.ndarray], out: Any, n_rows: int | None) -> Any:
    if not hasattr(out, "dtype") or isinstance(out, jax.Array):
        raise TypeError(f"out must be an array that can be written to, not a {type(out).__name__}.")
    written = 0
    for part in parts:
        needed = written + len(part) if n_rows is None else n_rows
        if out.shape[1:] != part.shape[1:] or out.shape[0] < needed or n_rows not in (None, out.shape[0]):
            shape = ("N" if n_rows is None else n_rows, *part.shape[1:])
            raise ValueError(f"out must have shape {shape}, with a row for each of the data's, not {out.shape}.")
        with np.errstate(all="ignore"):
            stored = part.astype(out.dtype)
        if ((np.isinf(stored) & np.isfinite(part)) if out.dtype.kind == "f" else stored != part).any():
            raise TypeError(f"out has type {out.dtype}, which cannot hold these {part.dtype} values.")
        out[written : written + len(part)] = stored
        written += len(part)
    if written < out.shape[0]:
        raise ValueError(f"out has {out.shape[0]:,} rows, but the stream gave only {written:,}.")
    return out


def _in_slices(scorer: Scorer, shards: Shards, frozen: Any, params: Params) -> tuple[Array, bool]:
    """`_score` on the CPU, a slice for each thread. The slices have few lengths, so a new length seldom compiles."""
    data, n_rows = threads.on_host(shards.data), shards.n_rows
    params_bytes = size_in_bytes(params)
    n_threads = worth_threads(n_rows, params_bytes, threads.available())
    most_bytes = max(_SLICE_BYTES, _SLICE_PER_PARAMS * params_bytes)
    by_size = max(ceil_div(size_in_bytes(data), most_bytes), ceil_div(n_rows, _LONGEST_SLICE), 1)
    n_slices = n_threads * ceil_div(by_size, n_threads)
    length = max(rounded_up(ceil_div(n_rows, n_slices)), _SHORTEST_SLICE)

    def scored(start: int) -> tuple[Array, Array]:
        rows = jax.tree.map(lambda leaf: _window(leaf, start, length), data)
        return _score(scorer, replace(shards, data=rows, n_rows=length, threaded=n_threads > 1), frozen, params)

    out, sound, starts = None, True, [max(min(start, n_rows - length), 0) for start in range(0, n_rows, length)]
    for start, (values, own) in zip(starts, threads.each(scored, starts, n_threads), strict=True):
        out = aligned_empty((n_rows, *values.shape[1:]), values.dtype) if out is None else out
        out[start : start + length], sound = values[:n_rows], sound and bool(own)
    return jax.device_put(out, *pinned_devices((shards, frozen, params))), sound


def _window(leaf: np.ndarray, start: int, length: int) -> np.ndarray:
    """So many rows. Where there are too few, they repeat."""
    return leaf[start : start + length] if len(leaf) >= length else np.resize(leaf, (length, *leaf.shape[1:]))


@partial(Program, static_argnums=0)
def _score(scorer: Scorer, *arguments: Any) -> tuple[Array, Array]:
    def on_device(rows: Rows, frozen: Any, params: Params) -> tuple[Array, Array]:
        values, sound = scorer(thaw(frozen), params, rows)
        return values, sound.all()[None]

    def on_all(shards: Shards, *rest: Any) -> tuple[Array, Array]:
        return shards.run(on_device, *rest, per_row=True)

    values, sound = differentiable(on_all, *arguments)
    return values, sound.all()
