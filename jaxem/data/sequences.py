"""Reads one sequence or a list of them as time steps end to end, and cuts results apart again."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxem.data.checks import check_weights
from jaxem.data.convert import as_weights
from jaxem.data.dataset import Dataset, Labelled, Sequences, named
from jaxem.trees import is_traced


def holds_several(data: Any) -> bool:
    """A list of arrays does, as does an array (B, T, D). Lists of numbers that are all as long are one (T, D)."""
    if not isinstance(data, list):
        return getattr(data, "ndim", 0) == 3
    if any(hasattr(item, "shape") and item.shape for item in data):
        return True
    parts = [item for item in data if isinstance(item, list | tuple)]
    return len(set(map(len, parts))) > 1 or any(len(part) and np.ndim(part[0]) for part in parts)


def as_sequences(data: Any, sample_weight: Any, read: Callable[[Any, Any], Dataset]) -> Dataset:
    """Each sequence's weight is repeated for its steps. `read` turns one sequence into a table."""
    if isinstance(data, Labelled):
        raise TypeError("A hidden Markov model takes no known labels.")
    if getattr(data, "ndim", 0) == 3:
        steps = read(data[:].reshape(-1, data.shape[2]), None)
        lengths = np.full(data.shape[0], data.shape[1])
    elif holds_several(data):
        steps, lengths = _end_to_end(data, read)
    else:
        steps = read(data, None)
        lengths = np.array([steps.n_rows])
    first = np.zeros(steps.n_rows, bool)
    first[(np.cumsum(lengths) - lengths)[lengths > 0]] = True
    weights = None if sample_weight is None else as_weights(sample_weight)
    if weights is not None:
        if weights.shape != lengths.shape:
            raise ValueError(f"sample_weight must have one entry per sequence, {lengths.shape}, not {weights.shape}.")
        if not is_traced(weights):
            check_weights(weights := np.asarray(weights), allow_all_zero=True)
        weights = weights[np.repeat(np.arange(len(lengths)), lengths)]
    return steps._replace(data=Sequences(steps.data, first), weights=weights)


def _are_like_arrays(sequences: list) -> bool:
    """Whether all are plain NumPy tables or columns of numbers, with rows, of one type and width."""
    if not all(type(part) is np.ndarray and part.size and part.ndim in (1, 2) for part in sequences):
        return False
    return len({(part.dtype, part.shape[1:]) for part in sequences}) == 1 and sequences[0].dtype.kind in "biuf"


def _end_to_end(sequences: list, read: Callable[[Any, Any], Dataset]) -> tuple[Dataset, np.ndarray]:
    if _are_like_arrays(sequences):  # Reading thousands, one by one, is slow.
        with named("In sequence 0"):
            whole = read(np.concatenate(sequences), None)
        return whole._replace(data=whole.data.reshape(whole.n_rows, -1)), np.array(list(map(len, sequences)))
    tables, like = [], None
    for index, sequence in enumerate(sequences):
        with named(f"In sequence {index}"):
            part = read(sequence, None)
            if not part.n_rows:
                raise ValueError("It is empty: it has no steps.")
            part = part._replace(data=part.data if is_traced(part.data) else np.asarray(part.data))
            part = part._replace(data=part.data.reshape(part.n_rows, -1))
            part.check_like(like := like or part)
        tables.append(part.data)
    assert like is not None
    join: Any = jnp.concatenate if is_traced(tables) else np.concatenate
    return like._replace(data=join(tables)), np.array([len(table) for table in tables])


def by_sequence(values: Any, first: np.ndarray) -> list:
    """The values of each sequence's steps. Cutting them on a device would compile once for each length."""
    values = values if is_traced(values) else np.asarray(values)
    return [values[start:stop] for start, stop in itertools.pairwise([*np.flatnonzero(first).tolist(), len(first)])]


def totals(values: Any, first: np.ndarray) -> Any:
    """The sum over each sequence's steps."""
    if is_traced(values):
        return jnp.stack([part.sum() for part in by_sequence(values, first)])
    return np.add.reduceat(jax.device_get(values), np.flatnonzero(first), dtype=np.float64).astype(values.dtype)
