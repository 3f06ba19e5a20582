"""Rows as arrays, with what is needed to talk about them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxem.trees import take, working_dtype


class Labelled(NamedTuple):
    """Data for a mixture in which some rows' components are known.

    Attributes:
        data: The table, (N, D) or (N,).
        labels: (N,) Each row's component, from 0; or -1 or NaN where it is unknown.
    """

    data: Any
    labels: Any


class Sequences(NamedTuple):
    """Sequences end to end. A row is a time step, and no shard or block may begin but at a `first` one."""

    data: Any
    first: Any


def table_of(data: Any) -> Any:
    return data.data if isinstance(data, Labelled | Sequences) else data


def is_seen(data: Any) -> Any:
    """Whether each row has a value that is not missing."""
    return sum((leaf == leaf).reshape(len(leaf), -1).any(1) for leaf in jax.tree.leaves(table_of(data))) > 0


class Dataset(NamedTuple):
    """Arrays with one leading row axis, on the host or a device.

    Attributes:
        columns: A DataFrame's names.
        table: Whether the model takes one table of real numbers.
        whole: Whether these are all the rows, and not a batch or a sample.
        first_row: The number that errors give to the first row.
        name: What errors call these rows, such as "In batch 3".
        picked: The columns of a table that checks look at, if not all.
        firsts: For a table of time steps, those that begin a sequence.
    """

    data: Any
    weights: Any = None
    columns: tuple[Any, ...] | None = None
    table: bool = False
    whole: bool = True
    first_row: int = 0
    name: str = ""
    picked: tuple[int, ...] | None = None
    firsts: Any = None

    @property
    def n_rows(self) -> int:
        return jax.tree.leaves(self.data)[0].shape[0]

    @property
    def dims(self) -> int:
        """The columns of a table."""
        return math.prod(table_of(self.data).shape[1:]) if self.picked is None else len(self.picked)

    @property
    def row_shapes(self) -> list[tuple[int, ...]]:
        return [leaf.shape[1:] for leaf in jax.tree.leaves(self.data)]

    @property
    def kind(self) -> str:
        """What all processes' rows must have in common."""
        types = [leaf.dtype.name for leaf in jax.tree.leaves(self.data)]
        return f"shapes {self.row_shapes}, types {types}" + (f", columns {self.columns}" if self.columns else "")

    def bare(self) -> "Dataset":
        """The table alone, without labels or the marks between sequences."""
        return self._replace(data=table_of(self.data), firsts=getattr(self.data, "first", None))

    def pick(self, columns: tuple[int, ...]) -> "Dataset":
        return self._replace(picked=columns if self.picked is None else tuple(self.picked[i] for i in columns))

    def row_label(self, row: Any) -> str:
        if self.firsts is None:
            return f"row {self.first_row + row}"
        starts = np.flatnonzero(np.asarray(self.firsts)[: row + 1])
        return f"sequence {len(starts) - 1}, row {row - starts[-1]}"

    def column_label(self, column: Any) -> str:
        column = column if self.picked is None else self.picked[column]
        return f"column {column}" if self.columns is None else f"column {column} ({self.columns[column]!r})"

    def rows(self, index: Any) -> "Dataset":
        return self._replace(data=take(self.data, index), weights=take(self.weights, index))

    def weighted(self) -> "Dataset":
        return self if self.weights is not None else self._replace(weights=np.ones(self.n_rows, working_dtype()))

    def padded(self, length: int) -> "Dataset":
        """With rows of zeros at weight zero, up to `length`. This is on the host."""

        def pad(leaf: Any) -> np.ndarray:
            out = np.zeros((length, *leaf.shape[1:]), leaf.dtype)
            out[: len(leaf)] = leaf
            return out

        return self._replace(data=jax.tree.map(pad, self.data), weights=pad(self.weighted().weights))

    def check_like(self, other: "Dataset") -> None:
        if self.row_shapes != other.row_shapes:
            raise ValueError(
                f"The width changes: these rows have the shape {self.row_shapes}, but the first {other.row_shapes}."
            )
        if self.columns != other.columns and None not in (self.columns, other.columns):
            raise ValueError(f"These rows have the columns {self.columns}, but the first {other.columns}.")


def joined(datasets: list[Dataset]) -> Dataset:
    data, weights = jax.tree.map(lambda *parts: np.concatenate(parts), *((d.data, d.weights) for d in datasets))
    return datasets[0]._replace(data=data, weights=weights, name="")


@contextmanager
def named(name: str) -> Iterator[None]:
    """Says which batch, sequence or data set an error is about."""
    try:
        yield
    except (ValueError, TypeError) as error:
        if not name:
            raise
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{name}: {error}") from error


def rounded_up(length: int, steps: int = 8) -> int:
    """The next of `steps` lengths in each doubling, so that similar lengths share one compilation."""
    return length + -length % max((1 << (length - 1).bit_length()) // (2 * steps), 1)
