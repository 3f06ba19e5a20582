"""Where the bulk of each column lies, and how far beyond it a value is."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxem.families.family import Table
from jaxem.trees import divide_or, some_rows

# The bulk stands up to this share of outliers at each end of a column.
_MOST_OUTLIERS = 0.1
# So many rows show a column's tails well enough, and are quick to sort.
_SORTED_ROWS = 1024
# Fewer values at one step from the bulk can be chance.
_FEWEST_STEPS = 4


class Bulk(NamedTuple):
    """Where the tails of each column begin."""

    low: Float[Array, " dims"]
    high: Float[Array, " dims"]

    @classmethod
    def of(cls, x: Table, weights: Array, tail: float = _MOST_OUTLIERS) -> "Bulk":
        """Each tail has this share of the values. From five values on, it has at least one. NaN is left out."""
        x = _few_values(x, weights)
        count = (~jnp.isnan(x)).sum(0)
        cut = jnp.minimum(jnp.ceil(tail * count).astype(int), (count - 1) // 4)
        ordered = jnp.sort(jnp.where(jnp.isnan(x), jnp.inf, x), axis=0, stable=False)
        return cls(*jnp.take_along_axis(ordered, jnp.stack([cut, count - 1 - cut]), axis=0))

    @classmethod
    def with_steps(cls, x: Table, weights: Array) -> "Bulk":
        """The bulk of an indicator that is seldom set also takes in its usual step.

        That of any other sparse column stays one value, since too few of the others show to judge them by.
        """
        own, x = cls.of(x, weights), _few_values(x, weights)
        gaps = jnp.where(x == own.low, jnp.nan, jnp.abs(x - own.low))
        step = jnp.nanmin(gaps, axis=0)
        usual = (gaps == step).sum(0) >= jnp.maximum((gaps > 0).sum(0) / 2, _FEWEST_STEPS)
        reach = jnp.where((own.span == 0) & usual, step, 0)
        return cls(own.low - reach, own.high + reach)

    @property
    def span(self) -> Float[Array, " dims"]:
        return self.high - self.low

    def clip(self, x: Table, reach: Array | float = 0) -> Table:
        """To the bulk, and so many spans on each side."""
        return jnp.clip(x, self.low - reach * self.span, self.high + reach * self.span)

    def spans_beyond(self, x: Table) -> Table:
        """Zero in a column whose bulk is one value."""
        return divide_or(jnp.abs(x - self.clip(x)), self.span, 0)


def _few_values(x: Table, weights: Array) -> Table:
    picks = some_rows(len(x), _SORTED_ROWS)
    return lax.stop_gradient(jnp.where(weights[picks, None] > 0, x[picks], jnp.nan))
