"""The precision of every product in jaxem.

Left to itself, JAX multiplies float32 in TF32 on a GPU and in bfloat16 on a TPU, which no CPU run can reveal.
"""

from functools import partial

import jax
import jax.numpy as jnp

_PRECISION = "highest"

matmul = partial(jnp.matmul, precision=_PRECISION)
einsum = partial(jnp.einsum, precision=_PRECISION)

# The engine traces a user's model in this context, so that a bare `@` there is as exact as jaxem's own products.
exact_products = partial(jax.default_matmul_precision, _PRECISION)
