"""Weighs all the rows, and draws from all of them the bounded sample that a start sees."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxem.data.checks import WEIGHT_RANGE
from jaxem.data.rows import Rows
from jaxem.trees import take, working_dtype

# Weights are scanned in long chunks, since each chunk is searched once for every row of the sample.
_WEIGHTS_PER_CHUNK = 1 << 18


class Census(NamedTuple):
    """The total weight, the most rows that it could stand for, and whether the weights can be used."""

    weight: Float[Array, ""]
    rows: Float[Array, ""]
    valid: Bool[Array, ""]


def census(rows: Rows, n_rows: int) -> Census:
    if rows.weights is None:
        total = jnp.asarray(n_rows, working_dtype())
        return Census(total, total, jnp.asarray(True))
    weight, used = rows.add_shards(weigh(rows))
    # A weight above one counts as repeated rows. A row of less weight is still a row.
    lightest = _weights_alone(rows).fold(
        lambda low, _, w: jnp.minimum(low, jnp.where(w > 0, w, 1).min()), jnp.ones_like(weight), 4
    )
    most_rows = jnp.minimum(weight / rows.join_shards(lightest[None]).min(), 1e30)
    return Census(weight, most_rows, (weight / used >= 1 / WEIGHT_RANGE) & (weight / used <= WEIGHT_RANGE))


def weigh(rows: Rows) -> tuple[Array, Array]:
    """This device's total weight, which a bad weight makes NaN, and its number of rows with weight."""
    weight, used = _weights_alone(rows).sum(lambda _, w: (w.sum(), (w > 0).sum(dtype=w.dtype)), 4)
    assert rows.weights is not None
    return jnp.where(rows.weights.min() < 0, jnp.nan, weight), used


def draw(rows: Rows, n_rows: int, totals: Census, key: Array | None, size: int) -> tuple[Any, Array]:
    """At most `size` rows and their weights: the same on every device, and for any number of devices.

    Small data is returned whole. Otherwise the total weight is cut into `size` equal strata and one row is drawn
    from each, so that data sorted by cluster is sampled as well as shuffled data. Without a key it is the middle one.
    """
    if n_rows <= size:
        whole = take(rows.join_shards((rows.data, rows.weights)), slice(n_rows))
        return Rows(*whole).reader(n_rows)(0)
    stratum = jnp.arange(size)
    jitter = 0.5 if key is None else jax.random.uniform(key, (size,), jnp.float32)
    if rows.weights is None:
        length, extra = divmod(n_rows, size)
        lengths = length + (stratum < extra)
        within = jnp.minimum((jitter * lengths).astype(stratum.dtype), lengths - 1)
        picks = stratum * length + jnp.minimum(stratum, extra) + within
    else:
        picks = _rows_at(rows, (stratum + jitter) / size * totals.weight)
    return _gather(rows, picks), jnp.full(size, totals.weight / size)


def _weights_alone(rows: Rows) -> Rows:
    return Rows(rows.weights, rows.weights, rows.count, rows.axes, _WEIGHTS_PER_CHUNK)


def _rows_at(rows: Rows, targets: Float[Array, " size"]) -> Int[Array, " size"]:
    """For each target, the last row with weight that starts at or before it on the axis of cumulative weight."""
    alone = _weights_alone(rows)
    n_chunks, size = alone.plan(4)
    chunk = alone.reader(size)
    before = jnp.zeros((), working_dtype())
    if rows.axes:
        totals = lax.all_gather(weigh(rows)[0], rows.axes)
        before = jnp.where(jnp.arange(len(totals)) < lax.axis_index(rows.axes), totals, 0).sum()

    def search(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        before, picks = carry
        weights = chunk(index)[1]
        ends = jnp.cumsum(weights)
        last_used = lax.cummax(jnp.where(weights > 0, jnp.arange(size), -1))
        found = last_used[jnp.minimum(jnp.searchsorted(ends, targets - before, side="right"), size - 1)]
        here = (targets >= before) & (found >= 0)
        return before + ends[-1], jnp.where(here, rows.offset + alone.start(index, size) + found, picks)

    _, picks = lax.fori_loop(0, n_chunks, search, (before, jnp.full(targets.shape, -1, int)))
    picks = lax.pmax(picks, rows.axes) if rows.axes else picks
    return jnp.where(picks < 0, picks.max(), picks)


def _gather(rows: Rows, picks: Int[Array, " size"]) -> Any:
    def gather(leaf: Array) -> Array:
        local = picks - rows.offset
        if not rows.axes:
            return leaf[local]
        mine = leaf.at[local].get(mode="fill", fill_value=False, wrap_negative_indices=False)
        return lax.psum(mine, rows.axes).astype(leaf.dtype)

    return jax.tree.map(gather, rows.data)
