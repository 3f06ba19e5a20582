"""Draws from all the rows the bounded sample that a start sees."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxem.data import hosts
from jaxem.data.census import Census, Counts, weigh, weights_alone
from jaxem.data.convert import narrowed
from jaxem.data.dataset import Dataset, joined
from jaxem.data.rows import Rows
from jaxem.data.stream import Batches
from jaxem.trees import take, working_dtype


def draw(rows: Rows, n_rows: int, totals: Census, key: Array | None, size: int) -> tuple[Any, Array]:
    """At most `size` rows and their weights: the same on every device, and for any number of devices.

    Small data is returned whole. Otherwise the total weight is cut into `size` equal strata and one row is drawn
    from each, so that data sorted by cluster is sampled as well as shuffled data. Without a key it is the middle one.
    """
    if n_rows <= size:
        whole = take(rows.join_shards((rows.data, rows.weights)), slice(n_rows))
        return Rows(*whole).reader(n_rows)(0)
    stratum, jitter = jnp.arange(size), _jitter(key, size)
    if rows.weights is None:
        picks = _even_picks(n_rows, stratum, jitter)
    else:
        picks = _rows_at(rows, (stratum + jitter) / size * totals.weight)
    return _gather(rows, picks), jnp.full(size, totals.weight / size)


def _jitter(key: Array | None, size: int) -> Any:
    return np.float32(0.5) if key is None else jax.random.uniform(key, (size,), jnp.float32)


def _even_picks(n_rows: int, stratum: Any, jitter: Any) -> Any:
    """One row from each stratum, in NumPy or in JAX."""
    length, extra = divmod(n_rows, len(stratum))
    lengths = length + (stratum < extra)
    within = (jitter * lengths.astype(jitter.dtype)).astype(stratum.dtype).clip(max=lengths - 1)
    return stratum * length + stratum.clip(max=extra) + within


def _rows_at(rows: Rows, targets: Float[Array, " size"]) -> Int[Array, " size"]:
    """For each target, the last row with weight that starts at or before it on the axis of cumulative weight."""
    alone = weights_alone(rows)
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


def draw_from_batches(batches: Batches, mesh: Any, counts: Counts, key: Array | None, size: int) -> Dataset:
    """The rows that `draw` would pick if all were in memory."""
    n_rows, weight, stratum = int(counts.rows.sum()), counts.weight.sum(), np.arange(size)
    process, whole = jax.process_index() if hosts.spans_hosts(mesh) else 0, n_rows <= size
    by_weight, jitter = hosts.gather(mesh, batches.weighted).any() and not whole, np.asarray(_jitter(key, size))
    if by_weight:
        targets, before = (stratum + jitter) / size * weight, counts.weight[:process].sum()
    else:
        targets = np.arange(n_rows) if whole else _even_picks(n_rows, stratum, jitter)
        before = counts.rows[:process].sum()
    parts: list[Dataset] = []
    with hosts.together(mesh):
        for batch in batches:
            ends = before + np.cumsum(batch.weighted().weights, dtype=np.float64) if by_weight else None
            after = before + batch.n_rows if ends is None else ends[-1]
            here = targets[slice(*np.searchsorted(targets, [before, after]))]
            if len(here) or not parts:
                picks = here - before if ends is None else np.searchsorted(ends, here, "right")
                parts.append(batch.rows(picks).weighted())
            before = after
        # One batch of a sorted stream can be too narrow to judge the rounding by.
        sample = narrowed(joined(parts))
    if hosts.spans_hosts(mesh):
        sample = _from_all_hosts(sample, mesh, size)
    weights = sample.weights if whole else np.full(sample.n_rows, weight / size, working_dtype())
    stand_ins = np.where(weights > 0, np.arange(len(weights)), weights.argmax())
    return sample._replace(data=take(sample.data, stand_ins), weights=weights, whole=whole)


def _from_all_hosts(sample: Dataset, mesh: Any, size: int) -> Dataset:
    hosts.check_same(mesh, "kind of rows", sample.kind)
    (data, weights), lengths = hosts.gather(mesh, (sample.padded(size)[:2], sample.n_rows))
    real = np.arange(size) < lengths[:, None]
    return sample._replace(data=take(data, real), weights=weights[real])
