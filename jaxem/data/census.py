"""Weighs and counts all the rows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxem.data import hosts
from jaxem.data.checks import WEIGHT_RANGE, check_total_weight, check_weights
from jaxem.data.convert import MAX_ROWS
from jaxem.data.dataset import named
from jaxem.data.rows import Rows
from jaxem.data.stream import Batches
from jaxem.trees import working_dtype

# Weights are scanned in long chunks, since each chunk is searched once for every row of the sample.
_WEIGHTS_PER_CHUNK = 1 << 18
# Weights stand for at most this many rows, which float32 can hold.
_MOST_ROWS = 1e30


class Census(NamedTuple):
    """The total weight, the most rows that it could stand for, and whether the weights can be used.

    For inference a weight counts as that many rows, once it is multiplied by `scale`. That is one, unless the weights
    average less.
    """

    weight: Float[Array, ""]
    rows: Float[Array, ""]
    valid: Bool[Array, ""]
    scale: Float[Array, ""]

    @property
    def row_weight(self) -> Float[Array, ""]:
        """A lower bound on the mean weight of a row, which is exact up to one."""
        return jnp.maximum(1 / self.scale, self.weight / MAX_ROWS)


def census(rows: Rows, n_rows: int) -> Census:
    if rows.weights is None:
        total = jnp.asarray(n_rows, working_dtype())
        return Census(total, total, jnp.asarray(True), jnp.ones_like(total))
    weight, used = rows.add_shards(weigh(rows))
    # A weight above one counts as repeated rows. A row of less weight is still a row.
    lightest = weights_alone(rows).fold(
        lambda low, _, w: jnp.minimum(low, jnp.where(w > 0, w, 1).min()), jnp.ones_like(weight), 4
    )
    return _from_totals(weight, used, rows.join_shards(lightest[None]).min())


def _from_totals(weight: Any, used: Any, lightest: Any) -> Census:
    """In NumPy or in JAX."""
    valid = (weight / used >= 1 / WEIGHT_RANGE) & (weight / used <= WEIGHT_RANGE)
    return Census(weight, (weight / lightest).clip(max=_MOST_ROWS), valid, weight_scale(weight, used))


def weight_scale(weight: Any, used: Any) -> Any:
    """`Census.scale`, from the total weight and the number of rows that have any."""
    return (used / weight).clip(min=1)


def weigh(rows: Rows) -> tuple[Array, Array]:
    """This device's total weight, which a bad weight makes NaN, and its number of rows with weight."""
    weight, used = weights_alone(rows).sum(lambda _, w: (w.sum(), (w > 0).sum(dtype=w.dtype)), 4)
    assert rows.weights is not None
    return jnp.where(rows.weights.min() < 0, jnp.nan, weight), used


def weights_alone(rows: Rows) -> Rows:
    return Rows(rows.weights, rows.weights, rows.count, rows.axes, _WEIGHTS_PER_CHUNK)


class Counts(NamedTuple):
    """For each process: its rows, their total weight, how many have weight, and the least weight up to one."""

    rows: np.ndarray
    weight: np.ndarray
    used: np.ndarray
    lightest: np.ndarray

    def census(self) -> Census:
        return jax.device_put(_from_totals(self.weight.sum(), self.used.sum(), self.lightest.min()))


def count_batches(batches: Batches, mesh: Any) -> Counts:
    """`census` for rows that are out of core."""
    weight, used, lightest = float(batches.n_rows or 0), batches.n_rows or 0, 1.0
    with hosts.together(mesh):
        if batches.weighted or batches.n_rows is None:
            weight, used = 0.0, 0
            for batch in batches:
                weights = np.asarray(batch.weighted().weights)
                with named(batch.name):
                    check_weights(weights, allow_all_zero=True, first_row=batch.first_row)
                weight, used = weight + weights.sum(dtype=np.float64), used + int(np.count_nonzero(weights))
                lightest = min(lightest, float(weights.min(where=weights > 0, initial=1)))
    counts = Counts(*hosts.gather(mesh, (batches.n_rows, weight, used, lightest)))
    check_total_weight(counts.weight.sum(), counts.used.sum())
    return counts
