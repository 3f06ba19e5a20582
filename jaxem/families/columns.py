"""The mean and variance of each column over all rows, for defaults that are scaled to the data."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxem.data.rows import Rows
from jaxem.families.family import Table
from jaxem.families.outliers import Bulk
from jaxem.kernels.xla.layout import ROWS_FIRST
from jaxem.precision import matmul
from jaxem.trees import divide_or, working_dtype

# A value this many spans beyond the bulk of its column is a gross outlier: some 250 deviations, if the bulk is normal.
_GROSS = 100


def column_means(x: Float[Array, "rows dims"], weights: Any) -> Float[Array, " dims"]:
    """The means of the entries that are not NaN. Measured from one of them, a constant column's is exact."""
    seen = ~jnp.isnan(x)
    anchor = jnp.where(seen.any(0), x[seen.argmax(0), jnp.arange(x.shape[1])], 0)
    return anchor + divide_or(matmul(weights, jnp.where(seen, x - anchor, 0)), matmul(weights, seen), 0)


def filled(x: Float[Array, "rows dims"], weights: Array) -> Float[Array, "rows dims"]:
    return jnp.where(jnp.isnan(x), column_means(x, weights), x)


class ColumnSums(NamedTuple):
    """About the sample's mean, so that they do not cancel. A NaN is left out."""

    weight: Float[Array, " dims"]
    first: Float[Array, " dims"]
    second: Float[Array, "dims *dims"]

    @classmethod
    def survey(cls, sample: Rows, rows: Rows, products: bool = False) -> Self:
        read, rough = cls._reader(sample), cls._rough_mean(sample)

        def sums(chunk: Array, weights: Array) -> Any:
            x = read(chunk)
            shares, offsets = weights[:, None] * ~jnp.isnan(x), jnp.where(jnp.isnan(x), 0, x - rough)
            weighted = shares * offsets
            second = ROWS_FIRST.contract(weighted, offsets) if products else (weighted * offsets).sum(0)
            return cls(shares.sum(0), weighted.sum(0), second)

        return rows.sum(sums, 4 * rough.nbytes)

    def moments(self, sample: Rows) -> tuple[Array, Array]:
        """The means; and the variances or, from products, the covariance matrix."""
        shift, scale = divide_or(self.first, self.weight, 0), divide_or(jnp.ones(()), self.weight, 0)
        if self.second.ndim == 1:
            return self._rough_mean(sample) + shift, self.second * scale - shift * shift
        root = jnp.sqrt(scale)
        return self._rough_mean(sample) + shift, self.second * root * root[:, None] - shift * shift[:, None]

    @classmethod
    def _reader(cls, sample: Rows) -> Callable[[Array], Table]:
        return partial(ROWS_FIRST.read, dtype=working_dtype())

    @classmethod
    def _rough_mean(cls, sample: Rows) -> Array:
        return lax.stop_gradient(column_means(cls._reader(sample)(sample.data), sample.weights))


class BulkSums(ColumnSums):
    """Gross outliers are left out too. One of them in a prior's scale would widen every component."""

    @classmethod
    def _reader(cls, sample: Rows) -> Callable[[Array], Table]:
        read = super()._reader(sample)
        bulk = Bulk.with_steps(read(sample.data), jnp.asarray(sample.weights))
        return lambda chunk: jnp.where(bulk.spans_beyond(read(chunk)) > _GROSS, jnp.nan, read(chunk))
