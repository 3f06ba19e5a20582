"""Which way a chunk lies in memory, and the operations that the CPU vectorises only in certain shapes."""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxem.precision import einsum
from jaxem.trees import ceil_div

# Logits always have the rows last, whatever the layout of the chunk.
Logits = Float[Array, "components rows"]

# XLA would otherwise recompute a product, or a strided read, inside each operation that uses it.
materialise = lax.optimization_barrier
# The most numbers in a vector of the CPU.
_VECTOR = 16
# On an accelerator, a product with so few terms is a plain sum, which fuses with the read of the rows.
_FUSED_INPUTS = 16
# And a long product with a small result is cut into pieces, to give every core some work. These divide a chunk.
_PIECE_ROWS, _FEWEST_PIECES = 1024, 16


class Layout(NamedTuple):
    """A chunk is (n, D) if `rows_first`, and otherwise (D, n). Its features lie likewise.

    Operations are vectorised along the last axis. Wide rows fill it as they lie. Narrow ones are worth transposing.
    """

    rows_first: bool

    @property
    def rows(self) -> int:
        return 0 if self.rows_first else 1

    @property
    def across(self) -> int:
        """The axis of the columns, features or components."""
        return 1 - self.rows

    def axes(self, across: str) -> str:
        """The subscripts for `einsum`, with n for the rows."""
        return f"n{across}" if self.rows_first else f"{across}n"

    def read(self, chunk: Array, dtype: jnp.dtype) -> Array:
        table = chunk.reshape(len(chunk), -1).astype(dtype)
        return table if self.rows_first else materialise(table.T)

    def columnwise(self, function: Callable[..., Array], table: Array, *by_column: Array) -> Array:
        """An elementwise function of a table and of values for its columns. A CPU joins rows into whole vectors."""
        if not self.rows_first or len(table) % _VECTOR or jax.default_backend() != "cpu":
            return function(table, *map(self.for_all_rows, by_column))
        tiled = materialise([jnp.tile(values, _VECTOR) for values in by_column])
        return materialise(function(table.reshape(len(table) // _VECTOR, -1), *tiled)).reshape(table.shape)

    def for_all_rows(self, values: Array) -> Array:
        return jnp.expand_dims(values, self.rows)

    def for_each_row(self, values: Float[Array, " rows"]) -> Array:
        return jnp.expand_dims(values, self.across)

    def apply(self, matrix: Float[Array, "outputs inputs"], table: Array) -> Array:
        """The matrix times each row."""
        if matrix.shape[1] <= _FUSED_INPUTS and jax.default_backend() != "cpu":
            return (table[:, :, None] * matrix.T if self.rows_first else matrix[:, :, None] * table).sum(1)
        return einsum("ni,oi->no", table, matrix) if self.rows_first else einsum("oi,in->on", matrix, table)

    def contract(self, a: Array, b: Array) -> Array:
        """The sum over rows of a bᵀ."""
        return sum_rows(f"{self.axes('i')},{self.axes('j')}->ij", a, b)


ROWS_FIRST, BY_COMPONENT = Layout(rows_first=True), Layout(rows_first=False)


def sum_rows(subscripts: str, a: Array, b: Array) -> Array:
    """An `einsum` that adds over the rows, n. An accelerator's long chunk is added in pieces, which also round less."""
    left, right, result = re.split(",|->", subscripts)
    rows = a.shape[left.index("n")]
    if jax.default_backend() == "cpu" or rows <= _PIECE_ROWS:
        return einsum(subscripts, a, b)
    pieces = max(ceil_div(rows, _PIECE_ROWS), _FEWEST_PIECES)
    if 4 * pieces * jax.eval_shape(partial(einsum, subscripts), a, b).size > a.size + b.size:
        return einsum(subscripts, a, b)  # So large a result has work enough, and its copies would fill the memory.

    def cut(table: Array, axis: int) -> Array:
        padded = jnp.pad(table, [(0, -rows % pieces * (i == axis)) for i in range(table.ndim)])
        return padded.reshape(*table.shape[:axis], pieces, -1, *table.shape[axis + 1 :])

    # The pieces follow the other batch axes, as they do in memory.
    place = len(set(left) & set(right) & set(result))
    by_piece = f"{left},{right}->".replace("n", "pn") + f"{result[:place]}p{result[place:]}"
    return materialise(einsum(by_piece, cut(a, left.index("n")), cut(b, right.index("n")))).sum(place)


def entrywise(function: Callable[[Array], Array], table: Array) -> Array:
    """An elementwise function of a table as one long vector. The CPU does not vectorise along short rows."""
    return materialise(function(materialise(table.ravel()))).reshape(table.shape)


def sort_columns(table: Array) -> Array:
    """`jnp.sort` along the first axis. The CPU sorts integers three times as fast, so it sorts the floats' bits."""
    integer = jnp.dtype(f"int{8 * table.itemsize}")

    def flip_negatives(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ jnp.iinfo(integer).max, bits)

    keys = flip_negatives(jnp.where(jnp.isnan(table), jnp.nan, table).view(integer))
    return flip_negatives(jnp.sort(keys, axis=0, stable=False)).view(table.dtype)


def softmax(logits: Logits, weights: Float[Array, " rows"]) -> tuple[Logits, Float[Array, ""]]:
    """The responsibilities times the row weights, and the weighted log-likelihood."""
    top = materialise(lax.stop_gradient(logits).max(0))
    scaled = materialise(jnp.exp(logits - top))
    total = scaled.sum(0)
    return scaled * (weights / total), (weights * (top + jnp.log(total))).sum()


def standard_normal(key: Array, shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
    """`jax.random.normal`, drawn in rows of whole vectors. In an odd shape the CPU takes up to eight times as long."""
    size, width = math.prod(shape), _VECTOR * _VECTOR
    return materialise(jax.random.normal(key, (ceil_div(size, width), width), dtype)).ravel()[:size].reshape(shape)
