"""Float32 products from 16-bit tensor cores: a fast format of narrow range, and a slower one to fall back on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxem.kernels.forms import Moments


class Format(NamedTuple):
    """A number is the sum of `parts` numbers of type `dtype`. Row weights are scaled to just under `top_weight`."""

    dtype: Any
    parts: int
    top_weight: float

    def terms(self) -> list[tuple[int, int]]:
        """The pairs of parts whose products matter. The smallest come first, since the accumulator truncates."""
        return [(i, order - i) for order in reversed(range(self.parts)) for i in range(order + 1)]

    def split(self, a: Array) -> Array:
        """The parts of `a` on a new leading axis, outside a kernel, where XLA may drop a round trip through 16 bits."""
        info, parts = jnp.finfo(self.dtype), []
        for _ in range(self.parts - 1):
            parts.append(lax.reduce_precision(a, info.nexp, info.nmant))
            a = a - parts[-1]
        return jnp.stack([*parts, a]).astype(self.dtype)


# 22 bits from three products. It overflows past 65,504, and resolves nothing finer than 2⁻²⁴.
NARROW = Format(jnp.float16, parts=2, top_weight=2.0**15)
# 24 bits from six products, with the range of float32. Its top weight leaves room for 1e-40 to 1e28 times it.
WIDE = Format(jnp.bfloat16, parts=3, top_weight=2.0**30)

# Underflow costs each row up to 2⁻²⁵ of scaled mass. That is under 1e-5 of a mass of this much for each row.
_LEAST_MASS_PER_ROW = 2.0**-8
# It costs a feature up to 2⁻²⁹, which is under 1e-5 of a mean square of this size.
_LEAST_MEAN_SQUARE = 2.0**-12
# The bits of a float32 that hold its exponent.
_EXPONENT_BITS = 0x7F800000
# Weights smaller than this are scaled as if they had this size, so that the scale stays finite.
_LEAST_TOP_WEIGHT = 2.0**-96


def binade(a: Array) -> Array:
    """The power of two at or below |a|, by which scaling is exact. NaN where `a` is not finite."""
    power = lax.bitcast_convert_type(lax.bitcast_convert_type(a, jnp.int32) & _EXPONENT_BITS, jnp.float32)
    return jnp.where(jnp.isfinite(a), power, jnp.nan)


def in_range(
    attempt: Callable[[Format, Array], Moments], weights: Array, bias: Array, *, multiplies: bool = True
) -> Moments:
    """The moments in the narrow format if nothing overflowed or underflowed, and otherwise in the wide one.

    Args:
        attempt: computes the moments of every restart, in a format, from row weights.
        weights: (rows,).
        bias: (restarts, components), to tell which components are absent.
        multiplies: False if `attempt` uses no tensor cores, so that the narrow format would gain nothing.
    """
    ceiling = 2 * binade(jnp.maximum(weights.max(), _LEAST_TOP_WEIGHT))

    def run(format_: Format) -> Moments:
        return attempt(format_, weights * (format_.top_weight / ceiling))

    def unscaled(moments: Moments, format_: Format) -> Moments:
        return jax.tree.map(lambda a: a * (ceiling / format_.top_weight), moments)

    if not multiplies:
        return unscaled(run(WIDE), WIDE)
    narrow = run(NARROW)
    fits = _finite(narrow) & (_resolved(narrow, jnp.count_nonzero(weights)) | jnp.isneginf(bias)).all()
    return lax.cond(fits, lambda: unscaled(narrow, NARROW), lambda: unscaled(run(WIDE), WIDE))


def _finite(moments: Moments) -> Array:
    """False after any overflow: an infinite high part makes the low part infinite too, and their sum is NaN."""
    return jnp.stack([jnp.isfinite(a).all() for a in moments if a is not None]).all()


def _resolved(moments: Moments, rows: Array) -> Array:
    """For each component, whether its moments are far above all that underflow can have lost."""
    heavy = moments.mass >= _LEAST_MASS_PER_ROW * rows
    if moments.second is None:
        return heavy
    squares = moments.second if moments.second.ndim == moments.first.ndim else jnp.diagonal(moments.second, 0, -2, -1)
    return heavy & (squares.min(-1) >= _LEAST_MEAN_SQUARE * moments.mass)
