"""Partitions of a sample, from which a mixture's restarts begin.

No one kind of start finds the best optimum on all data, so the restarts cycle through four:

- REFINED: greedy k-means++ on standardised columns, refined by k-means;
- ROBUST: for groups of unlike widths: gains are relative, each part has a width, and no outlier sets a column's scale;
- WHITENED: k-means++ on whitened columns;
- RANDOM: a random partition.

Unless the parts are very many, the second and third make several times too many, and merge them. That misses few
groups. But where the rows or the groups are too few for the parts, it leaves tiny ones, which k-means does not.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxem.data.rows import Rows
from jaxem.data.summaries import Largest
from jaxem.families.family import Table
from jaxem.families.hooked import Kind
from jaxem.kernels.linalg import factor
from jaxem.kernels.xla.layout import ROWS_FIRST
from jaxem.models.kmeans import EVEN_TRIALS, Labels, Points, lloyd, refine, seed
from jaxem.models.merging import merge
from jaxem.precision import einsum, matmul
from jaxem.trees import divide_or, some_rows, working_dtype

# Twice as many seeds found the best fit less often, and eight times no more often. Merging takes cubic time.
_SEEDS_PER_PART, _MOST_MERGED = 4, 64
# With fewer parts the seeds seldom miss a cluster, so k-means needs no moves.
_FEWEST_MOVED = 6
# Wider data is only standardised: a diagonal model should never pay for a D × D matrix.
_MOST_WHITENED_DIMS = 256
# Added to the correlation matrix, so that whitening does not blow up rounding errors in collinear columns.
_WHITENING_RIDGE = 1e-3
# So many pairs of rows show a column's typical gap.
_PAIRS = 1024
# The rows that a long search for outliers takes together.
_GROUP = 256


def partition(
    key: Array,
    x: Float[Array, "rows dims"],
    weights: Array,
    n_parts: int,
    kind: Array | int,
    own_scales: bool = True,
    active: Any = None,
    alike: bool = False,
) -> Labels:
    """The labels for this kind of start. Without `own_scales`, all columns are in the same units.

    Only the first `active` parts are used, if that is given. `alike` says that all components have one width.
    """
    trials = 2 + int(math.log(n_parts))
    used = n_parts if active is None else jnp.asarray(active, int)
    room = _SEEDS_PER_PART * n_parts if n_parts <= _MOST_MERGED else n_parts
    n_seeds = used * jnp.array([1, room // n_parts, room // n_parts, 0])[kind]
    uniforms = jax.random.uniform(key, (len(x) + room * (trials + EVEN_TRIALS),), jnp.float32)
    by_row, draws = uniforms[: len(x)], uniforms[len(x) :].reshape(room, -1)
    points = Points.of(_standardise(x, weights, kind) if own_scales else x - x.mean(0))
    labels = seed(draws, points, weights, n_seeds, kind == Kind.ROBUST)
    moves = n_parts >= _FEWEST_MOVED
    if room > n_parts:
        wanted = (kind == Kind.ROBUST) | ((kind == Kind.REFINED) & (not moves))
        labels = lloyd(
            points, weights, labels, room, wanted, n_seeds, None if alike else jnp.asarray(kind == Kind.ROBUST)
        )
        merged = partial(merge, points.x, weights, labels, room, n_seeds, used, alike)
        labels = lax.cond(n_seeds > used, merged, lambda: labels)
    if moves:
        labels = refine(points, weights, labels, n_parts, kind == Kind.REFINED, used)
    return jnp.where(kind == Kind.RANDOM, (by_row * used).astype(labels.dtype), labels)


def farthest_rows(sample: Rows, rows: Rows, count: int) -> Largest:
    """The rows that lie farthest from the sample's centre, and their weights.

    A sample seldom holds an outlier, though one can decide the best fit. Tied EM never isolates it by itself.
    """
    x = lax.stop_gradient(ROWS_FIRST.read(sample.data, working_dtype()))
    centre, scale = jnp.nanmean(x, 0), divide_or(jnp.ones(()), jnp.nanstd(x, 0), 0)

    def update(found: Largest, chunk: Array, weights: Array) -> Largest:
        z, weights = map(jnp.concatenate, zip(found.rows, (ROWS_FIRST.read(chunk, x.dtype), weights), strict=True))
        keys, chosen = _top_k(
            jnp.where(weights > 0, jnp.nansum(jnp.square((z - centre) * scale), 1) * weights, -1), count
        )
        return Largest(keys, (z[chosen], weights[chosen]))

    zeros = jnp.zeros(count, x.dtype)
    return rows.fold(update, Largest(zeros, (x[:count], zeros)), 1024 + 4 * x[0].nbytes)


def _top_k(keys: Float[Array, " rows"], count: int) -> tuple[Array, Array]:
    """`lax.top_k`, which searches one long vector on a single core of a GPU. Only the best groups need a search."""
    if len(keys) <= 4 * count * _GROUP:
        return lax.top_k(keys, count)
    groups = jnp.pad(keys, (0, -len(keys) % _GROUP), constant_values=-jnp.inf).reshape(-1, _GROUP)
    best = lax.top_k(groups.max(1), count)[1]
    values, places = lax.top_k(groups[best].ravel(), count)
    return values, best[places // _GROUP] * _GROUP + places % _GROUP


def best_pairs(costs: Float[Array, "parts parts"]) -> Labels:
    """For each row, a column of its own, at the least total cost."""
    import optax  # It takes as long to import as JAX, and most fits never need it.

    rows, columns = optax.assignment.hungarian_algorithm(jnp.nan_to_num(costs))
    return columns[jnp.argsort(rows)]


def _standardise(x: Table, weights: Array, kind: Array | int) -> Table:
    shares, offsets = weights / weights.sum(), x - x[0]
    offsets -= matmul(shares, offsets)
    spread = jnp.sqrt(matmul(shares, offsets * offsets))
    spread = jnp.where(spread > jnp.finfo(x.dtype).eps * jnp.abs(x[0]), spread, 0)
    z = divide_or(offsets, spread, 0)
    z /= jnp.where(kind == Kind.ROBUST, _typical_gaps(z, weights), 1)
    if not 1 < (dims := z.shape[1]) <= _MOST_WHITENED_DIMS:
        return z
    correlation = jnp.where(kind == Kind.WHITENED, einsum("ni,nj->ij", z * shares[:, None], z), 0)
    return matmul(z, factor((correlation + _WHITENING_RIDGE * jnp.eye(dims))[None])[1][0].T)


def _typical_gaps(z: Table, weights: Array) -> Float[Array, " dims"]:
    """The geometric mean of the differences between rows, where they differ."""
    order = some_rows(len(weights), _PAIRS)
    some, own = z[order], weights[order, None]
    gaps = jnp.abs(some - jnp.roll(some, 1, axis=0))
    counted = (gaps > 0) * own * jnp.roll(own, 1)
    return jnp.exp(divide_or((counted * jnp.log(jnp.where(gaps > 0, gaps, 1))).sum(0), counted.sum(0), 0))
