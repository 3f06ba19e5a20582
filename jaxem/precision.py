"""The precision of every product in jaxem, and the finite stand-in for the logarithm of zero.

Left to itself, JAX multiplies float32 in TF32 on a GPU and in bfloat16 on a TPU, which no CPU run can reveal.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array

_PRECISION = "highest"

matmul = partial(jnp.matmul, precision=_PRECISION)
einsum = partial(jnp.einsum, precision=_PRECISION)

# The engine traces a user's model in this context, so that a bare `@` there is as exact as jaxem's own products.
exact_products = partial(jax.default_matmul_precision, _PRECISION)


def impossible(dtype: jnp.dtype) -> float:
    """Stands for minus the logarithm of zero. Times a count of zero it is zero, where infinity would give NaN."""
    return float(jnp.finfo(dtype).max) ** 0.5


def infinite_if_impossible(log_prob: Array, weight: Array | float = 1.0) -> Array:
    """For a row, or a sum over rows of at least this weight."""
    return jnp.where(log_prob / weight < -impossible(log_prob.dtype) / 2, -jnp.inf, log_prob)
