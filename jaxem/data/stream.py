"""Data that is read a batch at a time: a `Stream`, or an array that is on disk or too large for the device."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import numpy as np

from jaxem.data.dataset import Dataset, named, rounded_up
from jaxem.data.memory import room_for_data
from jaxem.trees import ceil_div

# Turns data and weights as the user gave them into arrays.
Reader = Callable[[Any, Any], Dataset]

# A block should be long enough to hide its dispatch. On the CPU it should also end soon enough for Ctrl-C.
_CPU_BLOCK_BYTES, _ACCELERATOR_BLOCK_BYTES = 16 << 20, 128 << 20


@dataclass(frozen=True)
class Stream:
    """Data that comes in batches, of any sizes, and is read again on each pass.

    Args:
        make_batches: Returns a new iterator on each call. A batch is data as `fit` takes it. Each pass must give the
            same rows, in any order.
        weighted: Whether each batch is a pair `(data, sample_weight)`.

    Examples:
        >>> import jaxem
        >>> stream = jaxem.Stream(lambda: iter([[1.0, 2.0], [6.0]]))
        >>> model = jaxem.Mixture(jaxem.Gaussian("diag"), 1)
        >>> start = jaxem.MixtureParams([1.0], jaxem.GaussianParams([[0.0]], [[1.0]]))
        >>> jaxem.em_step(model, start, stream)[0].components.means.tolist()
        [[3.0]]
    """

    make_batches: Callable[[], Iterable[Any]]
    _: KW_ONLY
    weighted: bool = False

    def __post_init__(self) -> None:
        if not callable(self.make_batches):
            raise TypeError(
                f"Stream takes a function that makes a new iterator for each pass, not a "
                f"{type(self.make_batches).__name__}: a generator would be spent after one."
            )


def block_rows(data: Any) -> int:
    """How many rows of these arrays fill a block."""
    budget = _CPU_BLOCK_BYTES if jax.default_backend() == "cpu" else _ACCELERATOR_BLOCK_BYTES
    return 1 << max(budget // max(_row_bytes(data), 1), 1).bit_length() - 1


def is_out_of_core(data: Any, n_devices: int = 1) -> bool:
    """Whether the data is arrays that should not be put on the devices whole."""
    leaves = jax.tree.leaves(data, is_leaf=lambda node: isinstance(node, list | Iterator))
    shapes = {getattr(leaf, "shape", ())[:1] for leaf in leaves}
    if len(shapes) != 1 or shapes == {()} or any(isinstance(leaf, jax.Array) for leaf in leaves):
        return False
    n_rows = leaves[0].shape[0]
    if any(isinstance(leaf, np.memmap) or hasattr(leaf, "chunks") for leaf in leaves):  # As h5py and zarr arrays do.
        return n_rows > block_rows(data)
    return (
        all(isinstance(leaf, np.ndarray) for leaf in leaves) and n_rows * _row_bytes(data) > n_devices * room_for_data()
    )


def _row_bytes(data: Any) -> int:
    """Narrow types count as float32, since the work on a row is no less."""
    return sum(4 * int(np.prod(leaf.shape[1:])) for leaf in jax.tree.leaves(data))


class Batches:
    """Each iteration is one pass over the batches, which raises if they are not those of the first pass.

    Attributes:
        n_rows: Known at once for arrays, and after one pass for a `Stream`.
        reuses_memory: Whether reading a batch may overwrite the one before.
    """

    def __init__(self, data: Any, sample_weight: Any, read: Reader) -> None:
        self._data, self._weights, self._read = data, sample_weight, read
        data, weights = data[:2] if isinstance(data, Dataset) else (data, sample_weight)
        self.reuses_memory = isinstance(data, Stream)
        self.n_rows: int | None = None if isinstance(data, Stream) else jax.tree.leaves(data)[0].shape[0]
        self.weighted = data.weighted if isinstance(data, Stream) else weights is not None
        self._first: Dataset | None = None
        if sample_weight is not None:
            if isinstance(data, Stream):
                raise ValueError("A Stream carries its own weights: yield (data, sample_weight), with weighted=True.")
            if (shape := np.shape(sample_weight)) != (self.n_rows,):
                raise ValueError(f"sample_weight must have one entry per row, shape ({self.n_rows},), not {shape}.")

    def __iter__(self) -> Iterator[Dataset]:
        seen = 0
        for name, data, weights in self._from_stream() if self.reuses_memory else self._from_arrays():
            if isinstance(data, list) and not data:
                continue
            with named(name):
                batch = self._read(data, weights)._replace(whole=False, name=name, first_row=0 if name else seen)
                if not batch.n_rows:
                    continue
                self._first = self._first or batch.rows(np.zeros(0, int))
                batch.check_like(self._first)
                self._first = self._first._replace(columns=self._first.columns or batch.columns)
            seen += batch.n_rows
            if self.n_rows is not None and seen > self.n_rows:
                break
            yield batch
        if self.n_rows is None and not seen:
            raise ValueError("The stream is empty: it gave no rows. If it is a spent generator, make a new one.")
        if not seen:
            raise ValueError("The stream is spent: a later pass gave no rows. make_batches must make a new iterator.")
        if self.n_rows not in (None, seen):
            now = "more" if seen > (self.n_rows or 0) else f"{seen:,}"
            raise ValueError(f"The stream changed length between passes: it had {self.n_rows:,} rows, and now {now}.")
        self.n_rows = seen

    def _from_stream(self) -> Iterator[tuple[str, Any, Any]]:
        batches = self._data.make_batches()
        if not isinstance(batches, Iterable) or 0 < len(getattr(batches, "shape", ())) < 3:
            raise TypeError(f"make_batches must return an iterator over batches, not a {type(batches).__name__}.")
        for index, batch in enumerate(batches):
            if self.weighted and not (isinstance(batch, tuple) and len(batch) == 2 and batch[1] is not None):
                raise TypeError(f"In a weighted Stream each batch is (data, sample_weight), and batch {index} is not.")
            data, weights = batch if self.weighted else (batch, None)
            yield f"In batch {index}", data, weights

    def _from_arrays(self) -> Iterator[tuple[str, Any, Any]]:
        if isinstance(self._data, Dataset):
            yield "", self._data._replace(data=jax.device_get(self._data.data)), jax.device_get(self._data.weights)
            return
        assert self.n_rows is not None
        size = even_length(self.n_rows, block_rows(self._data))
        for start in range(0, self.n_rows, size):
            rows = slice(start, start + size)
            weights = None if self._weights is None else self._weights[rows]
            yield "", jax.tree.map(lambda leaf, rows=rows: leaf[rows], self._data), weights


def even_length(n_rows: int, most: int) -> int:
    """The length of blocks that hold `n_rows` with little padding."""
    return rounded_up(ceil_div(n_rows, ceil_div(n_rows, most)))
