"""Finds bad values on the host, and names their row and column.

A NaN or a bad weight shows itself in the first pass as a bound that is not finite. Only then is it searched for,
so clean data pays for no extra pass and never leaves its device.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxem.data.dataset import Dataset
from jaxem.trees import is_traced, working_dtype

# The mean weight must lie within this factor of 1, so that weighted squares stay in float32's range.
WEIGHT_RANGE = 1e20
# Entries that the host looks at in one go.
_BLOCK = 1 << 16
# Rounding is judged on this many evenly spread rows.
_ROUNDING_ROWS = 2048
USE_FLOAT64 = 'enable float64 with jax.config.update("jax_enable_x64", True)'


def blocks(dataset: Dataset) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields row numbers and rows as a matrix, a block at a time, without the rows of weight zero."""
    (array, weights), columns = dataset[:2], slice(None) if dataset.picked is None else list(dataset.picked)
    step = max(_BLOCK // max(array.size // len(array), 1), 64)
    for start in range(0, len(array), step):
        if start == step:  # The first block is often enough. If it is not, one transfer beats many.
            array, weights = jax.tree.map(on_host, (array, weights))
        rows = _fetch(array, start, step)
        used = np.arange(len(rows)) if weights is None else np.flatnonzero(_fetch(weights, start, step))
        if len(used):
            yield start + used, rows.reshape(len(rows), -1)[used][:, columns]


def _fetch(array: Any, start: int, count: int) -> np.ndarray:
    if isinstance(array, jax.Array):
        shard = array.addressable_shards[0]
        leads = not shard.index[0].start and shard.data.shape[1:] == array.shape[1:]
        if leads and len(shard.data) >= count:
            with jax.ensure_compile_time_eval():  # On the CPU the whole shard is a view, and a slice must compile.
                array = shard.data if shard.device.platform == "cpu" else shard.data[:count]
    return on_host(array)[start : start + count]


def on_host(array: Any) -> np.ndarray:
    """The array, or where it spans several processes, the rows that this one holds."""
    if not isinstance(array, jax.Array) or array.is_fully_addressable:
        return np.asarray(array)
    shards = {shard.index[0].start or 0: shard.data for shard in array.addressable_shards}
    return np.concatenate([shards[start] for start in sorted(shards)])


def check_weights(weights: Any, *, allow_all_zero: bool = False, first_row: int = 0) -> None:
    if weights is None:
        return
    weights = on_host(weights)
    for bad, what in ((~np.isfinite(weights), f"finite in {working_dtype()}"), (weights < 0, "zero or more")):
        if bad.any():
            row = int(bad.argmax())
            note = " is negative," if weights[row] < 0 else " is"
            raise ValueError(f"sample_weight must be {what}, but row {first_row + row}{note} {weights[row]}.")
    if not allow_all_zero:
        check_total_weight(weights.sum(dtype=np.float64), int(np.count_nonzero(weights)))


def check_total_weight(total: float, n_used: int) -> None:
    if not n_used:
        raise ValueError(f"sample_weight is all zero in {working_dtype()}, which leaves no rows to fit.")
    if not 1 / WEIGHT_RANGE <= (mean := total / n_used) <= WEIGHT_RANGE:
        raise ValueError(f"sample_weight averages {mean:.3g}. Divide it by its mean, which changes no estimate.")


def are_shares(total_weight: Any, n_rows: Any) -> Any:
    """Whether the weights of several rows were scaled to add up to one. In NumPy or in JAX."""
    return (abs(total_weight - 1) < 1e-3) & (n_rows > 1.5)


def check_counts_rows(dataset: Dataset) -> None:
    """Refuses weights that were scaled to add up to one, since a prior would outweigh all the rows."""
    if dataset.weights is None or not dataset.whole or is_traced(dataset.weights):
        return
    weights = on_host(dataset.weights)
    if are_shares(weights.sum(dtype=np.float64), n_used := np.count_nonzero(weights)):
        raise ValueError(
            "sample_weight adds up to 1. Against a prior a weight counts as that many rows, so all the data would "
            f"count as one. Multiply it by the number of rows, {n_used:,}."
        )


def refuse(dataset: Dataset, is_bad: Callable[[np.ndarray], np.ndarray], why: str) -> None:
    """Raises at the first entry that `is_bad` marks in a matrix of rows. `why` goes on from its value and place."""
    for path, leaf in jax.tree.leaves_with_path(dataset.data):
        for numbers, rows in blocks(dataset._replace(data=leaf)):
            for row, column in np.argwhere(is_bad(rows))[:1]:
                value = float(rows[row, column])
                what = "NaN (a missing value)" if np.isnan(value) else "infinity" if np.isinf(value) else f"{value:.7g}"
                place = f"{dataset.row_label(numbers[row])}, {dataset.column_label(column)}"
                raise ValueError(f"The data{jax.tree_util.keystr(path)} holds {what} in {place}{why}")


def check_finite(dataset: Dataset, missing: bool = False, cure: str = "") -> None:
    """Refuses infinity, values too large to square, and NaN unless values may be `missing`."""
    limit = np.sqrt(np.finfo(working_dtype()).max, dtype=np.float64) / 1e4
    advice = f". Drop the row, fill it in, or give it a sample_weight of zero.{cure}"
    refuse(dataset, lambda rows: ~np.isfinite(rows) & ~(np.isnan(rows) & missing), advice)
    otherwise = f", or {USE_FLOAT64}" if working_dtype() == np.float32 else ""
    advice = f", which is too large to square. Rescale the column{otherwise}."
    refuse(dataset, lambda rows: np.abs(rows.astype(np.float64)) >= limit, advice)


def check_distinct(dataset: Dataset, needed: int, what: str) -> None:
    seen: set[bytes] = set()
    for _, rows in blocks(dataset):
        for part in (rows[: 2 * needed], rows):
            seen.update(row.tobytes() for row in part + 0.0)  # Adding zero makes -0.0 the same as 0.0.
            if len(seen) >= needed:
                return
    raise ValueError(f"The data has {len(seen)} distinct rows, fewer than the {needed} {what}. Lower n_{what}.")


def check_observed(dataset: Dataset) -> None:
    """Refuses a column that is all NaN, where all rows can be seen."""
    if not dataset.whole or is_traced(dataset):
        return
    unseen = np.ones(dataset.dims, bool)
    for _, rows in blocks(dataset):
        if not (unseen := unseen & np.isnan(rows).all(0)).any():
            return
    raise ValueError(f"The data in {dataset.column_label(unseen.argmax())} is all missing. Drop the column.")


def check_spread(dataset: Dataset) -> None:
    """Refuses a column so small that its variance would underflow, and pass for that of a constant."""
    limit = np.sqrt(np.finfo(working_dtype()).tiny, dtype=np.float64) * 1e3
    largest = np.zeros(dataset.dims)
    for _, rows in blocks(dataset):
        largest = np.fmax(largest, np.fmax.reduce(np.abs(rows.astype(np.float64))))
        if not ((largest > 0) & (largest < limit)).any():
            return
    for column in np.flatnonzero((largest > 0) & (largest < limit))[:1]:
        raise ValueError(
            f"The data in {dataset.column_label(column)} is at most {largest[column]:.3g}, which is too small to "
            f"square. Rescale the column, or {USE_FLOAT64}."
        )


def check_range(dataset: Dataset, dtype: np.dtype) -> None:
    """Refuses a cast that would overflow."""
    limits = np.iinfo(dtype) if dtype.kind in "iu" else np.finfo(dtype)
    if not limits.min <= np.fmin.reduce(dataset.data, None) <= np.fmax.reduce(dataset.data, None) <= limits.max:
        advice = f", which is too large for {dtype}. Rescale the column, or {USE_FLOAT64}."
        refuse(dataset, lambda rows: np.isfinite(rows) & ((rows < limits.min) | (rows > limits.max)), advice)


def check_rounding(dataset: Dataset, dtype: np.dtype) -> None:
    """Refuses a cast that would blur a column, as float32 blurs timestamps."""
    array, weights = dataset[:2]
    used = None if weights is None else np.flatnonzero(np.asarray(weights))
    count = len(array if used is None else used)
    picks = np.linspace(0, count - 1, min(count, _ROUNDING_ROWS)).astype(int)
    sample = np.asarray(_rows_at(array, picks if used is None else used[picks]), np.float64)
    sample = sample.reshape(len(picks), math.prod(array.shape[1:]))
    with np.errstate(over="ignore"):
        inexact = (sample.astype(dtype) != sample).any(0)
    for index in np.flatnonzero(inexact):
        values = np.sort(sample[:, index])
        if (step := _blur(values[np.isfinite(values)], dtype)) > 0:
            raise ValueError(
                f"{dtype} rounds {dataset.column_label(index)} to steps of about {step:.3g}, which is too coarse "
                f"for its spread. Subtract an offset from the column, such as its minimum, or {USE_FLOAT64}."
            )


def _rows_at(array: Any, index: np.ndarray) -> Any:
    """A gather on one accelerator saves a transfer. Elsewhere it would only cost a compilation."""
    on_card = isinstance(array, jax.Array) and [device.platform != "cpu" for device in array.devices()] == [True]
    return (array if on_card else np.asarray(array))[index]


def _blur(ordered: np.ndarray, dtype: np.dtype) -> float:
    """The rounding step where it is wider than a twentieth of the distinct values (about sd / 8), or else 0."""
    # Values as close as 0.1 + 0.2 and 0.3 were meant to be equal.
    values = ordered[np.diff(ordered, prepend=-np.inf) > 1e-14 * np.abs(ordered)]
    span = min(max(len(values) // 20, 8), len(values) - 1)
    if span < 1:
        return 0.0
    error = np.abs(values.astype(dtype) - values)
    step = 2 * np.maximum(error[span:], error[:-span])
    return float(step[step > values[span:] - values[:-span]].max(initial=0))
