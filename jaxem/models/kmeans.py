"""Weighted k-means on a sample: greedy k-means++ seeds, Lloyd's steps, and moves out of poor local optima."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxem.data.rows import Rows
from jaxem.families.family import Table
from jaxem.kernels.xla.layout import materialise, sum_rows
from jaxem.precision import einsum
from jaxem.trees import choose, divide_or, first_largest, one_hot

# EM goes on from where these leave off, so they need not converge.
_LLOYD_STEPS = 10
# Centres are moved at most this many times.
_MOVES = 12
# With so many draws by weight, a seed seldom misses a group that has a third of the rows.
EVEN_TRIALS = 6
# Up to this K × D, distances come from differences, which resolve narrow clusters that lie far apart.
_MOST_EXACT_ENTRIES = 256
# Rows of so few columns do not fill a vector of the CPU.
_NARROW = 16

Labels = Int[Array, " rows"]


class Points(NamedTuple):
    """Rows, with their squared lengths. A loop that transposed wide rows would spend most of its time on that."""

    x: Table
    squares: Float[Array, " rows"]

    @classmethod
    def of(cls, x: Table) -> "Points":
        return cls(*materialise((x, jnp.square(x).sum(1))))

    def distances(self, centres: Float[Array, "centres dims"]) -> Float[Array, "centres rows"]:
        if len(centres) == 1 and centres.size > _NARROW:
            return jnp.square(self.x - centres).sum(1)[None]
        if centres.size <= _MOST_EXACT_ENTRIES:
            return jnp.square(materialise(self.x.T) - centres[:, :, None]).sum(1)
        return (
            jnp.square(centres).sum(1)[:, None] - 2 * materialise(einsum("kd,nd->kn", centres, self.x)) + self.squares
        )


def varying(x: Table) -> Bool[Array, " dims"]:
    return (x != x[0]).any(0)


def seed(
    uniforms: Float[Array, "parts trials"], points: Points, weights: Array, used: Array | int, relative: Array | bool
) -> Labels:
    """Each centre is the best of a few rows, drawn by their squared distance from the centres so far.

    That spends them on wide groups and outliers. With `relative`, every other centre may also be one of the last
    `EVEN_TRIALS`, which are drawn by weight alone, and a row's gain counts as a share of its distance. Narrow groups
    then have as much say.
    """
    even = jnp.arange(uniforms.shape[1]) >= uniforms.shape[1] - EVEN_TRIALS
    even_ends = jnp.cumsum(weights)

    def add_centre(part: Array, carry: tuple[Array, Labels]) -> tuple[Array, Labels]:
        nearest, labels = carry
        first, shares = part == 0, relative & (part % 2 == 1)
        ends = jnp.where(even[:, None], even_ends, jnp.cumsum(weights * jnp.where(first, 1, nearest)))
        candidates = points.x[jnp.minimum((ends <= uniforms[part, :, None] * ends[:, -1:]).sum(1), len(weights) - 1)]
        counted = jnp.where(shares, divide_or(weights, nearest, 0), weights)
        costs = (jnp.clip(points.distances(candidates), 0, nearest) * counted).sum(1)
        best = jnp.where(first, 0, jnp.argmin(jnp.where(even & ~shares, jnp.inf, costs)))
        distance = points.distances(candidates[best][None])[0]
        return jnp.minimum(nearest, distance), jnp.where(distance < nearest, part, labels)

    start = jnp.full_like(weights, jnp.inf), jnp.zeros(len(weights), int)
    return lax.fori_loop(0, used, add_centre, start)[1]


def part_sums(labels: Labels, values: Table, weights: Array, n_parts: int) -> tuple[Array, Array]:
    """Each part's mass (parts, 1), and the weighted sum of its values (parts, columns)."""

    def sums(chunk: tuple[Labels, Table, Array], fresh: Array) -> tuple[Array, Array]:
        members = one_hot(chunk[0], chunk[2] * fresh, n_parts)
        return members.sum(1, keepdims=True), sum_rows("kn,nd->kd", members, chunk[1])

    # All rows are finite here, so those of no weight need not be replaced.
    return Rows((labels, values, weights)).sum(sums, _row_bytes(values, n_parts))


def part_means(x: Table, weights: Array, labels: Labels, n_parts: int) -> tuple[Array, Array]:
    """Each part's mass (parts, 1) and mean (parts, dims)."""
    mass, sums = part_sums(labels, x, weights, n_parts)
    return mass, divide_or(sums, mass, 0)


def _row_bytes(x: Table, n_parts: int) -> int:
    return 2 * (n_parts + x.shape[1]) * x.itemsize


def _distances_to_used(centres: Array, points: Points, used: Array | int) -> Array:
    distances = points.distances(centres)
    return (
        distances if isinstance(used, int) else jnp.where(jnp.arange(len(centres))[:, None] < used, distances, jnp.inf)
    )


def lloyd(
    points: Points,
    weights: Array,
    labels: Labels,
    n_parts: int,
    wanted: Array | bool,
    used: Array | int,
    own_widths: Array | None = None,
) -> Labels:
    """If `wanted`, gives each row to the nearest mean of the first `used` parts, again and again.

    With `own_widths` it goes to the most probable of round Gaussians. In many columns, the nearest mean to a row of a
    wide group is often that of another group.
    """

    dims = jnp.maximum(varying(points.x).sum(), 1)

    def step(carry: tuple[Array, Labels]) -> tuple[Array, Labels]:
        left, labels = carry
        mass, centres = part_means(points.x, weights, labels, n_parts)
        scale, offset = even = jnp.ones_like(mass), jnp.zeros_like(mass)
        if own_widths is not None:
            scale, offset = lax.cond(
                own_widths, lambda: _widths(points.x - centres[labels], weights, labels, n_parts, dims), lambda: even
            )
        nearest = Rows(points).map(
            lambda c: first_largest(offset - scale * _distances_to_used(centres, c, used)),
            _row_bytes(points.x, n_parts),
        )
        return jnp.where((nearest == labels).all(), 0, left - 1), nearest

    return lax.while_loop(lambda carry: carry[0] > 0, step, (jnp.where(wanted, _LLOYD_STEPS, 0), labels))[1]


def _widths(residuals: Table, weights: Array, labels: Labels, n_parts: int, dims: Array) -> tuple[Array, Array]:
    """Each part's precision, and twice its log joint at its centre. It has one more row, of the pooled variance."""
    mass, scatter = part_sums(labels, jnp.square(residuals).sum(1, keepdims=True) / dims, weights, n_parts)
    variances = (scatter + scatter.sum() / mass.sum()) / jnp.maximum(mass, 1) + jnp.finfo(mass.dtype).eps ** 2
    return 1 / variances, 2 * jnp.log(mass) - dims * jnp.log(variances)


def refine(
    points: Points, weights: Array, labels: Labels, n_parts: int, wanted: Array | bool, used: Array | int
) -> Labels:
    """Lloyd's steps cannot carry a centre across a gap. So between them, the centres that would be missed least move
    into the parts that fit worst. A move that does not help is undone, and the next is half the size."""
    x, unused = points.x, jnp.arange(n_parts) >= used

    def assess(labels: Labels) -> tuple[Array, Array, Labels]:
        """Each part's squared error, what dissolving it would add, and each row's next best part."""
        centres = part_means(x, weights, labels, n_parts)[1]

        def two_nearest(chunk: tuple[Points, Labels]) -> tuple[Array, Labels]:
            distances, own = _distances_to_used(centres, chunk[0], used), one_hot(chunk[1], 1, n_parts) > 0
            others, error = jnp.where(own, jnp.inf, distances), jnp.where(own, distances, 0).sum(0)
            return jnp.stack([error, jnp.nan_to_num(others.min(0) - error, posinf=0)], axis=1), first_largest(-others)

        costs, runner_up = Rows((points, labels)).map(two_nearest, _row_bytes(x, n_parts))
        errors, use = part_sums(labels, costs, weights, n_parts)[1].T
        return errors, use, runner_up

    def move(assessed: tuple, count: Array) -> Labels:
        labels, errors, use, runner_up = assessed
        idle, rank = jnp.argsort(jnp.where(unused, jnp.inf, use)), jnp.argsort(jnp.argsort(-errors))
        labels = jnp.where(jnp.argsort(idle)[labels] < count, runner_up, labels)
        # Any halving will do: Lloyd's steps turn the cut towards the gap, if the part has one.
        return jnp.where((rank[labels] < count) & (jnp.arange(len(x)) % 2 == 0), idle[rank[labels]], labels)

    def attempt(carry: tuple) -> tuple:
        moves, count, trial, best = carry
        trial = lloyd(points, weights, trial, n_parts, wanted, used)
        found = (trial, *assess(trial))
        better = (moves == 0) | (found[1].sum() < best[1].sum())
        best, count = choose(better, found, best), jnp.where(better, count, count // 2) * (used > 1)
        return moves + 1, count, move(best, count), best

    unseen = (labels, jnp.zeros(n_parts, x.dtype), jnp.zeros(n_parts, x.dtype), labels)
    start = (0, jnp.where(wanted, max(n_parts // 16, 1), 0), labels, unseen)
    return lax.while_loop(lambda carry: (carry[0] <= _MOVES) & (carry[1] > 0), attempt, start)[3][0]
