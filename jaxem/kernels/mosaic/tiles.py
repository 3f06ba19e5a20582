"""Operations inside a kernel, on tiles: 64 rows of float32 in registers, laid out as wgmma wants them."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu
from jaxtyping import Array

from jaxem.kernels.mosaic.formats import Format
from jaxem.kernels.mosaic.plans import TILE

# Untyped, because its signatures differ in the older versions of JAX that jaxem supports without these kernels.
plgpu: Any = mosaic_gpu

Ref = Any  # A reference to global or shared memory, or a view of one. Pallas has no public type for both.
Rows = Any  # The `pl.ds` slice of one tile's rows.

MATRIX = plgpu.Layout.WGMMA
PER_ROW = MATRIX.reduce(1)
PER_COLUMN = MATRIX.reduce(0)


def swizzle(columns: int, dtype: Any) -> tuple[Any, ...]:
    """The arrangement of shared memory that wgmma reads, and that spreads a tile over the banks."""
    size = jnp.dtype(dtype).itemsize
    span = plgpu.find_swizzle(8 * size * columns)
    return plgpu.TilingTransform((8, span // size)), plgpu.SwizzleTransform(span)


def operand_space(format_: Format, columns: int, partner_columns: int = TILE) -> list[Any]:
    """Shared memory for each part of a tile. Two operands of one product must have the narrower one's swizzle."""
    transforms = swizzle(min(columns, partner_columns), format_.dtype)
    return [plgpu.SMEM((TILE, columns), format_.dtype, transforms=transforms)] * format_.parts


def load(ref: Ref) -> Array:
    """A tile, or one number for each row of a tile."""
    return plgpu.load(ref, layout=MATRIX if len(ref.shape) == 2 else PER_ROW, optimized=False)


def load_columns(ref: Ref) -> Array:
    """A tile that has this vector in each row."""
    vector = plgpu.load(ref, layout=PER_COLUMN, optimized=False)
    return lax.broadcast_in_dim(vector, (TILE, *vector.shape), [1])


def spread(per_row: Array, columns: int) -> Array:
    """A tile that has this vector in each column."""
    return lax.broadcast_in_dim(per_row, (TILE, columns), [0])


def zeros(*shape: int) -> Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), MATRIX if len(shape) == 2 else PER_ROW)


def join(pieces: Sequence[Array]) -> Array:
    return pieces[0] if len(pieces) == 1 else jnp.concatenate(pieces, axis=1)


def cut(tile: Array, columns: int) -> list[Array]:
    if tile.shape[1] == columns:
        return [tile]
    return [tile[:, start : start + columns] for start in range(0, tile.shape[1], columns)]


def split(format_: Format, tile: Array) -> list[Array]:
    """The 16-bit parts of a tile, largest first."""
    parts = [tile.astype(format_.dtype)]
    while len(parts) < format_.parts:
        tile = tile - parts[-1].astype(jnp.float32)
        parts.append(tile.astype(format_.dtype))
    return parts


def stage(parts: Sequence[Array], space: Sequence[Ref]) -> None:
    """Writes parts to shared memory. A product may read them after `plgpu.commit_smem`."""
    for part, ref in zip(parts, space, strict=True):
        ref[...] = part


def product(format_: Format, left: Sequence[Array | Ref], right: Sequence[Ref]) -> Array:
    """left @ right, from their parts. It has finished when this returns.

    The accumulator truncates, which biases a long chain. So each product has its own, and callers add in float32.
    """

    def chain(accumulator: Ref) -> Array:
        for i, j in format_.terms():
            plgpu.wgmma(accumulator, left[i], right[j])
        return accumulator[...]

    return pl.run_scoped(chain, plgpu.ACC((TILE, right[0].shape[1]), jnp.float32))


def product_over_rows(format_: Format, left: Sequence[Ref], right: Sequence[Ref]) -> Array:
    """leftᵀ @ right, for staged tiles."""
    return product(format_, [ref.transpose((1, 0)) for ref in left], right)
