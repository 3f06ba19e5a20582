"""The order of the features: how a kernel makes them, and where their coefficients and moments lie.

A linear tile is a group of columns, a diagonal tile is a group and its squares, and a full tile is the 8 × 8 products
of two groups. A group times itself has products to spare, so its linear features take their place.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxem.kernels.forms import Polynomial
from jaxem.kernels.mosaic.plans import SLICE, TILE, FeaturePlan, Index
from jaxem.kernels.mosaic.tiles import MATRIX, Ref, Rows, join, load, plgpu, spread, zeros

# Features and coefficients are both multiplied by this, to lift them away from float16's underflow. They then overflow
# at |z| = 64, which whitened data rarely reaches, and at a coefficient of 4,094, past which underflow would show.
GAIN = 16.0


def feature_tile(plan: FeaturePlan, tile: Index, groups: Ref, rows: Rows, fetched: Ref | None = None) -> Array:
    """Inside a kernel: GAIN times one tile of the features of 64 rows.

    `fetched` holds those rows of the tile's right group, if they are in shared memory. The left group is read by
    columns, which Pallas allows only in global memory.
    """
    left, right = plan.pair(tile)
    values = load(groups.at[right, rows] if fetched is None else fetched)
    linear = GAIN * values
    if plan.kind != "full":
        powers: list[Array] = [linear] if plan.kind == "linear" else [linear, linear * values]
        spare = TILE - len(powers) * plan.group_width
        return join([*powers, zeros(TILE, spare)] if spare else powers)

    factors = [spread(load(groups.at[left, rows, i]), SLICE) for i in range(SLICE)]
    *pieces, seventh, eighth = (factor * linear for factor in factors)
    # In a group times itself, the last piece repeats earlier products except for z₇², which takes the place of z₆z₀.
    square = GAIN * factors[-1] * factors[-1]
    column = plgpu.broadcasted_iota(jnp.int32, (TILE, SLICE), 1, layout=MATRIX)
    with_itself = jnp.asarray(tile < plan.groups, jnp.int32)
    seventh = jnp.where(column < with_itself, square, seventh)
    eighth = linear if plan.groups == 1 else jnp.where(column < SLICE * with_itself, linear, eighth)
    return join([*pieces, seventh, eighth])


def _positions(plan: FeaturePlan) -> tuple[np.ndarray, np.ndarray | None]:
    """Where `feature_tile` puts each z_i, and each z_i² or z_i z_j, counting through all the tiles."""
    group, offset = np.divmod(np.arange(plan.dims), plan.group_width)
    if plan.kind != "full":
        linear = TILE * group + offset
        return linear, None if plan.kind == "linear" else linear + plan.group_width

    products = np.zeros((plan.groups, SLICE, plan.groups, SLICE), int)
    for tile in range(plan.tiles):
        left, right = plan.pair(tile)
        slots = np.arange(TILE).reshape(SLICE, SLICE)
        if left == right:
            slots = np.minimum(slots, slots.T)
            slots[-1, -1] = TILE - 2 * SLICE
        products[left, :, right], products[right, :, left] = TILE * tile + slots, TILE * tile + slots.T
    return TILE * group + TILE - SLICE + offset, products.reshape(plan.groups * SLICE, -1)[: plan.dims, : plan.dims]


def coefficients(plan: FeaturePlan, forms: Polynomial) -> Array:
    """GAIN times the coefficient of each feature: (restarts, components, features)."""
    linear, quadratic = _positions(plan)
    values, positions = forms.linear, linear
    if forms.quadratic is not None and quadratic is not None:
        terms = forms.quadratic
        if plan.kind == "full":  # One feature stands for both z_i z_j and z_j z_i.
            terms = jnp.where(np.eye(plan.dims, dtype=bool), terms, terms + terms.mT)
        values = jnp.concatenate([values, terms.reshape(*forms.bias.shape, -1)], axis=-1)
        positions = np.concatenate([linear, quadratic.ravel()])
    origin = np.full(plan.tiles * TILE, -1)
    origin[positions] = np.arange(len(positions))
    return jnp.where(origin >= 0, GAIN * values[..., origin], 0.0)


def first_and_second(plan: FeaturePlan, sums: Array) -> tuple[Array, Array | None]:
    """The moments, from the sums of `feature_tile`: (restarts, components, features)."""
    linear, quadratic = _positions(plan)
    return sums[..., linear] / GAIN, None if quadratic is None else sums[..., quadratic] / GAIN
