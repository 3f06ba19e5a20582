"""Rounds a mean so that the relations among its columns survive.

Gaps are filled from the rounded mean. If each column were rounded alone, every filled value would have the same bias,
and where few rows hold a column in place, that bias would grow from one step to the next without end.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxem.kernels.linalg import Stack, diagonal, factor

Means = Float[Array, "components dims"]


def rounded_means(means: Means, shift: Means, covariances: Stack) -> tuple[Means, Means]:
    """means + shift in the working precision, and how far that lies from the exact sum."""
    stack = jnp.broadcast_to(covariances, (len(means), *covariances.shape[1:]))
    rounded, error = jax.vmap(_coarsest_first)(*lax.stop_gradient((means, shift, stack)))
    exact = means + shift
    return rounded + (exact - lax.stop_gradient(exact)), error


def _coarsest_first(mean: Array, shift: Array, covariance: Array) -> tuple[Array, Array]:
    """Babai's nearest plane: each column moves to its mean given those already rounded, and is then rounded too."""
    order = jnp.argsort(-jnp.abs(mean) * lax.rsqrt(diagonal(covariance[None])[0]))
    root = factor(covariance[order[:, None], order][None])[0][0]

    def round_one(errors: Array, column: tuple[Array, ...]) -> tuple[Array, Array]:
        index, old, step, loading = column
        new = old + (step + errors[index])
        return errors + (new - old - step - errors[index]) * (loading / loading[index]), new

    columns = jnp.arange(len(mean)), mean[order], shift[order], root.T
    errors, rounded = lax.scan(round_one, jnp.zeros_like(mean), columns)
    return rounded[jnp.argsort(order)], errors[jnp.argsort(order)]
