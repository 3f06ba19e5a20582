"""The automatic floor, which keeps covariances positive definite and leaves sound ones exactly as they are.

It has two parts, and neither depends on the data's units.

1. No variance goes below a tiny share of its column's total variance. That total is the same at every step, so this is
   a fixed constraint, and EM still never lowers the bound.
2. A matrix too close to singular for the working precision, as from collinear columns, gets a ridge.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxem.families.covariance import Structure
from jaxem.kernels.gaussian import condition_limit
from jaxem.kernels.linalg import Stack, diagonal, eigenvalues, is_positive_definite, with_diagonal

# The square of float32's resolution. Any more would widen narrow clusters that lie far apart.
LEAST_SHARE = 1e-14
# A constant column has no scale to go by. All components get the same variance, so the clusters do not depend on it.
CONSTANT_VARIANCE = 1e-6
# The ridge, as a share of the column's largest variance. The same for all components, it favours none of them.
_RIDGE = 1e-4
# But it widens no component's own variance by more than this share.
MOST_RIDGE = 1e-2


def singular_below(dtype: jnp.dtype) -> float:
    """The eigenvalue of a correlation matrix below which rounding has left few of its digits."""
    return 1e-5 if dtype == jnp.float32 else 1e-10


class Floor(NamedTuple):
    """The least variance of each column, and which columns are constant in the whole data set."""

    least: Float[Array, "components dims"]
    constant: Bool[Array, " dims"]


def column_moments(shares: Array, means: Array, variances: Array) -> tuple[Array, Array]:
    """The mean and variance of each column in a mixture. After an M step they are those of the data."""
    anchor = means[jnp.argmax(shares)]  # Measured from one of them, equal means have exactly no spread.
    offsets = jnp.where(shares[:, None] > 0, means - anchor, 0)
    centre = (shares[:, None] * offsets).sum(0)
    return anchor + centre, (shares[:, None] * (variances + jnp.square(offsets - centre))).sum(0)


def rounding_noise(shares: Array, old_means: Array, old_variances: Array, shift: Array) -> Array:
    """How much of a new variance can be rounding error, from moments about the old mean or the frame's origin."""
    live = shares[:, None] > 0
    reach = jnp.where(live, old_means, -jnp.inf).max(0) - jnp.where(live, old_means, jnp.inf).min(0)
    cancelled = jnp.square(shift) + jnp.minimum(jnp.square(reach), condition_limit(shift.dtype) * old_variances)
    return 4 * jnp.finfo(shift.dtype).eps * jnp.where(live, cancelled, 0)


def find_floor(structure: Structure, shares: Array, means: Array, variances: Array, noise: Array) -> Floor:
    limits = jnp.finfo(means.dtype)
    centre, total = column_moments(shares, means, variances)
    resolution = jnp.square(limits.eps / 2 * centre)
    varies = structure.over_columns((total > resolution + noise.max(0)).astype(total.dtype)) > 0
    noise = noise.max(0, keepdims=True) if structure.shared else noise
    least = structure.over_columns(jnp.maximum(LEAST_SHARE * total, noise))
    for_constant = structure.over_columns(jnp.maximum(CONSTANT_VARIANCE, 4 * (resolution + noise.max(0))))
    return Floor(jnp.where(varies, jnp.maximum(least, 16 * limits.tiny), for_constant), ~varies)


def apply_floor(stack: Stack, floor: Floor, live: Bool[Array, " components"]) -> Stack:
    variances = jnp.where(floor.constant, floor.least, jnp.maximum(diagonal(stack), floor.least))
    if stack.ndim == 2:
        return variances
    threshold = singular_below(stack.dtype)
    sound = is_positive_definite(lax.stop_gradient(with_diagonal(stack, (1 - threshold) * variances)))
    largest = jnp.where(live[:, None], variances, 0).max(0)
    ridge = jnp.minimum(_RIDGE * largest, MOST_RIDGE * variances)
    # Noise in every entry can move an eigenvalue by more than the noise in one.
    ridge = jnp.maximum(ridge, stack.shape[1] * floor.least)
    return with_diagonal(stack, variances + jnp.where(sound[:, None] | floor.constant, 0, ridge))


def null_directions(stack: Stack, least: Array) -> Int[Array, " components"]:
    """In how many directions each unfloored covariance has no spread that the floor would leave alone."""
    variances = diagonal(stack)
    flat = variances <= least
    if stack.ndim == 2:
        return flat.sum(1)
    scale = jnp.where(flat, 0, lax.rsqrt(jnp.where(flat, 1, variances)))
    correlation = jnp.nan_to_num(stack * scale[:, :, None] * scale[:, None, :])
    return (eigenvalues(correlation) < singular_below(stack.dtype)).sum(1)
