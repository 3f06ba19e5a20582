"""Turns data as users hold it into arrays that JAX can take, or says why it cannot."""

import decimal
import numbers
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxem.data.checks import check_range, check_rounding
from jaxem.data.dataset import Dataset, Labelled
from jaxem.trees import is_eager, is_traced, working_dtype

# Rows are indexed in 32 bits, with room for the last chunk's overhang.
MAX_ROWS = 2_000_000_000


def as_arrays(data: Any, sample_weight: Any = None, *, table: bool = False) -> Dataset:
    """Converts every leaf of `data`, or with `table` all of it as one (N,) or (N, D) array. It keeps their types."""
    if table and isinstance(data, Labelled):
        return with_labels(as_arrays(data.data, sample_weight, table=True), data.labels)
    if isinstance(data, Iterator):
        raise TypeError("The data is an iterator, which gives only one pass. Use jaxem.Stream(make_batches).")
    if hasattr(type(data), "collect"):
        raise TypeError(f"The data is a {type(data).__name__}, which holds no rows yet. Call .collect() on it.")
    weights = None if sample_weight is None else as_weights(sample_weight)
    columns = tuple(data.columns if hasattr(data, "dtypes") else data.column_names) if _is_frame(data) else None
    if table and (
        isinstance(data, dict) or (isinstance(data, tuple) and any(getattr(part, "ndim", 0) for part in data))
    ):
        raise TypeError(
            f"This model takes one table (N, D), not a {type(data).__name__} of arrays. Stack columns first. "
            "An HMM's sequences go in a list, and batches with weights in Stream(..., weighted=True)."
        )
    arrays = jax.tree.map(as_numbers, data, is_leaf=lambda node: table or _is_nested_list(node))
    shapes = [leaf.shape for leaf in jax.tree.leaves(arrays)]
    if table and (len(shapes[0]) not in (1, 2) or 0 in shapes[0][1:]):
        raise ValueError(f"The data must have shape (N, D) with D ≥ 1, or (N,) for one column, not {shapes[0]}.")
    if not shapes or () in shapes or len({shape[0] for shape in shapes}) > 1:
        raise ValueError(f"The data must be arrays with the same number of rows, but the shapes are {shapes}.")
    if weights is not None and weights.shape != shapes[0][:1]:
        raise ValueError(f"sample_weight must have one entry per row, shape {shapes[0][:1]}, not {weights.shape}.")
    return Dataset(arrays, weights, columns, table)


def with_labels(dataset: Dataset, labels: Any) -> Dataset:
    labels = as_numbers(labels, "labels")
    if labels.shape != (dataset.n_rows,):
        raise ValueError(f"labels must have one entry per row, shape ({dataset.n_rows},), not {labels.shape}.")
    labels = labels if isinstance(labels, jax.Array) else np.nan_to_num(labels.astype(np.float32), nan=-1)
    return dataset._replace(data=Labelled(dataset.data, labels))


def narrowed(dataset: Dataset, *, fitted: bool = True) -> Dataset:
    """In the types that JAX will hold. Data that is scored and not `fitted` need not be finely resolved."""
    if dataset.n_rows == 0 and dataset.whole:
        raise ValueError("The data is empty: it has no rows.")
    if dataset.n_rows > MAX_ROWS:
        raise ValueError(f"The data has {dataset.n_rows:,} rows, and the limit is {MAX_ROWS:,}. Use a Stream.")
    return dataset._replace(data=jax.tree.map(lambda leaf: _narrow(dataset._replace(data=leaf), fitted), dataset.data))


def as_floats(values: Any, name: str) -> Any:
    """Parameters as an array of the working type. Where they can be seen, they must be finite."""
    array = as_numbers(values, name)
    if not is_traced(array) and not np.isfinite(np.asarray(array)).all():
        raise ValueError(f"{name} must be finite, but holds NaN or infinity.")
    return array if array.dtype == working_dtype() else array.astype(working_dtype())


def _is_frame(data: Any) -> bool:
    """A DataFrame of pandas or polars, or a table of Arrow."""
    return hasattr(data, "columns") and (hasattr(data, "dtypes") or hasattr(data, "column_names"))


def _is_nested_list(node: Any) -> bool:
    """A list of numbers or of lists is one array. A list of arrays is a pytree."""
    return isinstance(node, list) and (not node or isinstance(node[0], list | tuple | str | numbers.Number))


def as_weights(sample_weight: Any) -> Any:
    weights = as_numbers(sample_weight, "sample_weight")
    if isinstance(weights, jax.Array):
        return weights
    with np.errstate(over="ignore"):  # An overflow is refused with the other bad weights.
        return weights.astype(working_dtype(), copy=False)


def as_numbers(data: Any, name: str = "The data") -> Any:
    """An array of real numbers. A missing entry becomes NaN."""
    if _is_frame(data):
        pair = (data.column_names, data.columns) if not hasattr(data, "dtypes") else (data.columns, data)
        series = data.items() if hasattr(data, "items") else zip(*pair, strict=True)
        columns = [as_numbers(values, f"Column {label!r}") for label, values in series]
        return np.stack(columns, axis=1) if columns else np.empty((len(data), 0))
    if hasattr(data, "toarray"):
        raise TypeError(f"{name} is a sparse matrix. Make it dense with .toarray().")
    if isinstance(data, list | tuple) and any(issubclass(kind, np.ma.MaskedArray) for kind in set(map(type, data))):
        data = np.ma.stack(data)
    if isinstance(data, jax.Array) or is_traced(data):
        array: Any = data if isinstance(data, jax.Array) else jnp.asarray(data)
    else:
        try:
            array = np.asarray(data)
        except ValueError as error:
            raise ValueError(f"{name} is ragged: its rows differ in length.") from error
        if array.dtype.kind in "OUST":
            array = _from_objects(np.asarray(data, object), name)
        if np.ma.is_masked(data):
            array = np.where(data.mask, np.nan, array)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)) or (
        array.dtype.kind == "m"
    ):
        raise TypeError(f"{name} has type {array.dtype}. Convert it to real numbers.")
    return array


def _from_objects(objects: np.ndarray, name: str) -> np.ndarray:
    if objects.ndim == 0:
        raise TypeError(f"{name} must be an array, not a {type(objects.item()).__name__}.")
    values = np.full(objects.shape, np.nan)
    for index, value in np.ndenumerate(objects):
        if isinstance(value, numbers.Real | decimal.Decimal | np.bool_):
            values[index] = value
        elif value is not None and type(value).__name__ != "NAType":
            what = "text" if isinstance(value, str | bytes) else f"a {type(value).__name__}"
            column = f", column {index[1]}" if len(index) > 1 else ""
            raise ValueError(f"{name} is not numeric: row {index[0]}{column} holds {what}, {value!r}.")
    return values


def has_wide_integers(array: jax.Array) -> bool:
    """Whether a cast could round the array, and this process can see if it does."""
    return array.dtype.kind in "iu" and not np.can_cast(array.dtype, np.float32) and array.is_fully_addressable


def _narrow(dataset: Dataset, fitted: bool) -> Any:
    """Casts one host array, unless that loses what a fit needs. One on a device is cast a chunk at a time."""
    array = dataset.data
    if isinstance(array, jax.Array):
        if fitted and dataset.table and is_eager(dataset[:2]) and has_wide_integers(array):
            check_rounding(dataset, working_dtype())
        return array
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    if (dataset.table and array.dtype.itemsize >= 4) or dtype.itemsize > 8:
        dtype = working_dtype()
    if np.can_cast(array.dtype, dtype):
        return array.astype(dtype, copy=False)
    if array.size and not is_traced(dataset.weights):
        check_range(dataset, dtype)
        if fitted:
            check_rounding(dataset, dtype)
    with np.errstate(over="ignore"):  # Only rows of weight zero are left to overflow.
        return array.astype(dtype)
