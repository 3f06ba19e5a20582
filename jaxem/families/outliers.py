"""Where the bulk of each column lies, and how far beyond it a value is."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxem.families.family import Table
from jaxem.trees import choose, divide_or, some_rows

# The bulk stands up to this share of outliers at each end of a column.
_MOST_OUTLIERS = 0.1
# So many rows show a column's tails well enough, and are quick to sort.
_SORTED_ROWS = 1024


class Bulk(NamedTuple):
    """Where the tails of each column begin."""

    low: Float[Array, " dims"]
    high: Float[Array, " dims"]

    @classmethod
    def of(cls, x: Table, weights: Array, tail: float = _MOST_OUTLIERS) -> "Bulk":
        """Each tail has this share of the values. From five values on, it has at least one. NaN is left out."""
        picks = some_rows(len(x), _SORTED_ROWS)
        x = lax.stop_gradient(jnp.where(weights[picks, None] > 0, x[picks], jnp.nan))
        count = (~jnp.isnan(x)).sum(0)
        cut = jnp.minimum(jnp.ceil(tail * count).astype(int), (count - 1) // 4)
        ordered = jnp.sort(jnp.where(jnp.isnan(x), jnp.inf, x), axis=0, stable=False)
        return cls(*jnp.take_along_axis(ordered, jnp.stack([cut, count - 1 - cut]), axis=0))

    @classmethod
    def with_rare_values(cls, x: Table, weights: Array) -> "Bulk":
        """Where the bulk is one value, as in a sparse column, it reaches over the bulk of the others too."""
        own = cls.of(x, weights)
        rare = cls.of(jnp.where(x == own.low, jnp.nan, x), weights)
        sparse = (own.span == 0) & jnp.isfinite(rare.low)
        return choose(sparse, cls(jnp.minimum(own.low, rare.low), jnp.maximum(own.high, rare.high)), own)

    @property
    def span(self) -> Float[Array, " dims"]:
        return self.high - self.low

    def clip(self, x: Table, reach: Array | float = 0) -> Table:
        """To the bulk, and so many spans on each side."""
        return jnp.clip(x, self.low - reach * self.span, self.high + reach * self.span)

    def spans_beyond(self, x: Table) -> Table:
        """Zero in a column whose bulk is one value."""
        return divide_or(jnp.abs(x - self.clip(x)), self.span, 0)
