"""The automatic floor, which keeps covariances positive definite and leaves sound ones exactly as they are.

It is set by the whole data set, so it is the same at every step and in every restart, whatever the data's units.

1. No variance goes below a tiny share of its column's total, nor, in rounded data, below a share of the grid's step
   squared. Under this fixed constraint EM still never lowers the bound.
2. A matrix too close to singular for the working precision, as from collinear columns, gets a ridge.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxem.data.rows import Rows
from jaxem.data.summaries import Least
from jaxem.families.covariance import STRUCTURES, Structure
from jaxem.kernels.frame import condition_limit
from jaxem.kernels.linalg import (
    Stack,
    diagonal,
    eigenvalues,
    eigenvectors,
    is_positive_definite,
    product,
    sandwich,
    symmetric,
    with_diagonal,
)
from jaxem.kernels.xla.layout import sort_columns
from jaxem.trees import ceil_div, working_dtype

# The square of float32's resolution. Any more would widen narrow clusters that lie far apart.
_LEAST_SHARE = 1e-14
# A component gets below this share of the grid's step squared only with 99% of its rows on one value. Left to go
# lower, it gains so much from each such column that clusters form around rare values and nothing else.
_GRID_SHARE = 1e-2
# But the grid never asks for more than this share of the column's total, so one component gets the sample variance.
_MOST_SHARE = 0.1
# The grid is read from this many sorted rows. In fewer than the second number, a gap may be one between clusters.
_GRID_ROWS, _FEWEST_GRID_ROWS = 512, 16
# A constant column has no scale to go by. All components get the same variance, so the clusters do not depend on it.
CONSTANT_VARIANCE = 1e-6
# The ridge, as a share of the column's total variance. The same for all components, it favours none of them.
_RIDGE = 1e-4
# But it widens no component's own variance by more than this share.
MOST_RIDGE = 1e-2
# With missing values, eigenvalues are held at this many times the singular ones.
CLIPPED = 3.0
# From this share of the step squared on, a normal density adds up over the grid to within 0.3% of one.
SMOOTH_SHARE = 1 / 3
# No sound M step lowers the bound by this much per row, short of the floor.
LEEWAY = 1e-2
# Rounding a mean can cost that much where a standard deviation spans only this many floating-point steps.
_FEW_STEPS = 16


def singular_below(dtype: jnp.dtype) -> float:
    """The eigenvalue of a correlation matrix below which rounding has left few of its digits."""
    return 1e-5 if dtype == jnp.float32 else 1e-10


def smallest_variance(dtype: jnp.dtype) -> float:
    """Its inverse, and a few times that, are still finite."""
    return 16 * float(jnp.finfo(dtype).tiny)


def unless_constant(means: Array, variances: Array) -> tuple[Bool[Array, " dims"], Array]:
    """Whether each column varies by more than its rounding, and its variance or else `CONSTANT_VARIANCE`."""
    varies = variances > jnp.square(jnp.finfo(means.dtype).eps * means)
    return varies, jnp.where(varies, variances, CONSTANT_VARIANCE)


def grain(means: Array) -> Array:
    """The variance below which the rounding of these means can lower the bound."""
    return jnp.square(_FEW_STEPS * jnp.finfo(means.dtype).eps * means)


class Floor(NamedTuple):
    """The least variance of each column, its variance in the whole data set, and whether it is constant there."""

    least: Float[Array, "components dims"]
    total: Float[Array, " dims"]
    constant: Bool[Array, " dims"]

    def lift(self, variances: Float[Array, "components dims"]) -> Array:
        return jnp.where(self.constant, self.least, jnp.maximum(variances, self.least))


class Before(NamedTuple):
    """The means and variances at which the statistics were taken."""

    means: Float[Array, "components dims"]
    variances: Float[Array, "components dims"]


def measure_grid(sample: Rows, rows: Rows) -> Least:
    """The smallest gap between two values of each column. In data that was not rounded it is next to nothing.

    It is infinite for a constant column, and zero where too few values repeat to show a grid.
    """

    def table(x: Array) -> Array:
        return lax.stop_gradient(x).reshape(len(x), -1).astype(working_dtype())

    def smallest(gaps: Array) -> Array:
        return jnp.where(gaps > 0, gaps, jnp.inf).min(0, initial=jnp.inf)

    ordered = sort_columns(table(sample.data[:: ceil_div(len(sample), _GRID_ROWS)]))
    gaps, weights = jnp.diff(ordered, axis=0), jnp.asarray(sample.weights)[:, None]
    observed = jnp.where((weights > 0) & ~jnp.isnan(table(sample.data)), jnp.maximum(weights, 1), 0).sum(0)
    n_gaps = (gaps > 0).sum(0)
    shown = (observed >= jnp.maximum(2 * (1 + n_gaps), _FEWEST_GRID_ROWS)) | (n_gaps == 0)
    step = jnp.where(shown & ~jnp.isnan(ordered[0]), smallest(gaps), 0)
    if len(sample) > _GRID_ROWS:
        # Rare values lie at the ends, where a few rows can miss them or catch only one of a cluster.
        def narrow(step: Array, x: Array, weights: Array) -> Array:
            ends = (jnp.where(weights[:, None] > 0, jnp.abs(table(x) - ordered[end]), 0) for end in (0, -1))
            return jnp.minimum(step, jnp.minimum(*map(smallest, ends)))

        step = rows.fold(narrow, step, 4 * step.nbytes)
    return Least(step)


def believed_grid(grid: Array, variances: Float[Array, " dims"]) -> Array:
    """A batch's grid, as far as the least variances of an earlier fit bear it out. A few rows can show a false one."""
    capped = jnp.where(jnp.isinf(grid), 0, jnp.minimum(grid, jnp.sqrt(variances / _GRID_SHARE)))
    return jnp.where(jnp.isclose(variances, CONSTANT_VARIANCE, rtol=1e-6, atol=0), grid, capped)


def squared_steps(grid: Array) -> Array:
    return jnp.square(jnp.where(jnp.isinf(grid), 0, grid))


def column_moments(shares: Array, means: Array, variances: Array) -> tuple[Array, Array]:
    """The mean and variance of each column in a mixture. After an M step they are those of the data."""
    anchor = means[jnp.argmax(shares)]  # Measured from one of them, equal means have exactly no spread.
    offsets = jnp.where(shares[:, None] > 0, means - anchor, 0)
    centre = (shares[:, None] * offsets).sum(0)
    return anchor + centre, (shares[:, None] * (variances + jnp.square(offsets - centre))).sum(0)


def find_floor(
    structure: Structure,
    grid: Array | None,
    shares: Array,
    means: Array,
    variances: Array,
    before: Before | None = None,
    measured: Array | None = None,
) -> Floor:
    """`measured` holds the columns' variances in the data, where the components do not add up to them."""
    limits = jnp.finfo(means.dtype)
    centre, total = column_moments(shares, means, variances)
    total = total if measured is None else jnp.maximum(total, measured)
    noise = jnp.zeros_like(means) if before is None else rounding_noise(shares, means, total, before)
    noise = noise.max(0, keepdims=True) if structure.shared else noise
    resolution = jnp.square(limits.eps / 2 * centre) + noise.max(0)
    grid, for_constant = jnp.zeros(()) if grid is None else grid, jnp.maximum(CONSTANT_VARIANCE, 4 * resolution)
    # A constant column with missing values inherits some variance from the last step, so only the grid can tell it.
    spread = (total > resolution) & ~(jnp.isinf(grid) & (total <= 2 * for_constant))
    varies = structure.over_columns(spread.astype(total.dtype)) > 0

    rounded = jnp.minimum(_GRID_SHARE * squared_steps(grid), _MOST_SHARE * total)
    if structure.isotropic:  # One finely measured column is enough to tell a component's one variance.
        finest = jnp.where(spread & jnp.isfinite(grid), rounded, jnp.inf).min()
        rounded = jnp.nan_to_num(finest, posinf=0) / len(total)
    least = jnp.maximum(structure.over_columns(jnp.maximum(_LEAST_SHARE * total, noise)), rounded)
    return Floor(
        jnp.where(varies, jnp.maximum(least, smallest_variance(means.dtype)), structure.over_columns(for_constant)),
        total,
        ~varies,
    )


def for_one_column(mean: Array, total: Array, grid: Array) -> Array:
    """The least variance of residuals in a column with this mean, variance and grid."""
    ones = jnp.ones(1, mean.dtype)
    least = find_floor(STRUCTURES["diag"], grid, ones, mean[None, None], total[None, None]).least[0, 0]
    return jnp.maximum(
        least, jnp.square(16 * jnp.finfo(mean.dtype).eps) * total + jnp.square(jnp.finfo(mean.dtype).eps * mean)
    )


def rounding_noise(shares: Array, means: Array, total: Array, before: Before) -> Array:
    """How much of a new variance can be rounding error.

    It is a difference of moments about the old mean, or about the feature form's origin, which lies among the old
    means. Once the steps are small, the noise is far below any variance.
    """
    live = shares[:, None] > 0
    reach = jnp.where(live, before.means, -jnp.inf).max(0) - jnp.where(live, before.means, jnp.inf).min(0)
    from_origin = jnp.minimum(jnp.square(reach) + total, condition_limit(means.dtype) * before.variances)
    return 4 * jnp.finfo(means.dtype).eps * jnp.where(live, jnp.square(means - before.means) + from_origin, 0)


def apply_floor(stack: Stack, floor: Floor, ridge_all: Array | bool = False) -> Stack:
    variances = floor.lift(diagonal(stack))
    if stack.ndim == 2:
        return variances
    ridged = needs_ridge(with_diagonal(stack, variances)) | ridge_all
    return with_diagonal(stack, variances + jnp.where(ridged[:, None], _ridge(variances, floor), 0))


def needs_ridge(stack: Stack) -> Bool[Array, " components"]:
    narrower = (1 - singular_below(stack.dtype)) * diagonal(stack)
    return ~is_positive_definite(lax.stop_gradient(with_diagonal(stack, narrower)))


def clip_correlations(stack: Stack, floor: Floor) -> Stack:
    """Raises small eigenvalues of the correlation matrix to a level that needs no ridge.

    With missing values, each covariance inherits from the one before. It would sink back slowly after a ridge, and
    never settle.
    """
    stack = with_diagonal(stack, floor.lift(diagonal(stack)))
    scale = jnp.sqrt(diagonal(stack))
    scale = scale[:, :, None] * scale[:, None, :]
    correlation = lax.stop_gradient(stack / scale)
    axes = eigenvectors(correlation)
    lack = jnp.maximum(CLIPPED * singular_below(stack.dtype) - diagonal(sandwich(axes.mT, correlation)), 0)
    return stack + scale * symmetric(product(axes * lack[:, None, :], axes.mT))


def _ridge(variances: Array, floor: Floor) -> Array:
    ridge = jnp.clip(_RIDGE * floor.total, 3 * singular_below(variances.dtype) * variances, MOST_RIDGE * variances)
    return jnp.where(floor.constant, 0, ridge)


def has_ridge(stack: Stack, floor: Floor) -> Bool[Array, " components"]:
    """Whether each matrix would be singular without one."""
    if stack.ndim == 2:
        return jnp.zeros(len(stack), bool)
    return ~is_positive_definite(with_diagonal(stack, diagonal(stack) - 1.5 * _ridge(diagonal(stack), floor)))


def null_directions(stack: Stack, least: Array | float, margin: float = 1) -> Int[Array, " components"]:
    """In how many directions each unfloored covariance has no spread that the floor would leave alone."""
    variances = diagonal(stack)
    flat = variances <= least
    if stack.ndim == 2:
        return flat.sum(1)
    scale = jnp.where(flat, 0, lax.rsqrt(jnp.where(flat, 1, variances)))
    correlation = jnp.nan_to_num(stack * scale[:, :, None] * scale[:, None, :])
    return (eigenvalues(correlation) < margin * singular_below(stack.dtype)).sum(1)
