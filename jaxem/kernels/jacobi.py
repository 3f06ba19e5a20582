"""Jacobi's rotations. They resolve small eigenvalues beside large ones, find common axes, and can be differentiated."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxem.kernels.linalg import Stack, diagonal, eigenvectors, sandwich, symmetric

# (half the difference of each diagonal entry from its partner's, the partners) -> a weight for each
Pull = Callable[[Float[Array, "components dims"], Array], Array]


def _rounds(dims: int) -> np.ndarray:
    """(rounds, D) Each axis's partner. Every pair meets once, and an axis that sits out is its own partner."""
    return (np.arange(dims)[:, None] - np.arange(dims)) % dims


def sweep(stack: Stack, axes: Stack, pull: Pull) -> tuple[Stack, Stack]:
    """Turns each pair of axes p, q once, to minimise the weight times the entry pp less the entry qq.

    `stack` is in the basis of the columns of `axes`. One set of axes serves all matrices, and minimises their sum.
    """
    own = np.arange(stack.shape[1])

    def rotate(carry: tuple[Stack, Stack], partner: Array) -> tuple[tuple[Stack, Stack], None]:
        stack, axes = carry
        half = 0.5 * (diagonal(stack) - diagonal(stack)[:, partner])
        both = -pull(half, partner) * jnp.stack([stack[:, own, partner], half])
        sine, cosine = both.sum(1, keepdims=True) if len(axes) == 1 else both
        size = lax.stop_gradient(jnp.abs(sine) + jnp.abs(cosine))
        size = jnp.where(level := size == 0, 1, size)
        angle = 0.5 * jnp.arctan2(sine / size, jnp.where(level, 1, cosine / size))
        angle = jnp.where(own < partner, angle, jnp.where(own > partner, -angle[:, partner], 0))[:, None, :]

        def turned(matrices: Stack) -> Stack:
            return jnp.cos(angle) * matrices + jnp.sin(angle) * matrices[:, :, partner]

        return (turned(turned(stack).mT), turned(axes)), None

    return lax.scan(rotate, (stack, axes), jnp.asarray(_rounds(len(own))))[0]


def diagonalise(stack: Stack) -> tuple[Float[Array, "components dims"], Stack]:
    """Eigenvalues, largest first, and eigenvectors as columns."""
    axes = eigenvectors(lax.stop_gradient(stack))

    def refine(_: Array, carry: tuple[Stack, Stack]) -> tuple[Stack, Stack]:
        return sweep(*carry, lambda half, _: jnp.where(half < 0, 1, -1))

    turned, axes = lax.fori_loop(0, 2, refine, (symmetric(sandwich(axes.mT, stack)), axes))
    order = jnp.argsort(-diagonal(turned), axis=1)
    return jnp.take_along_axis(diagonal(turned), order, 1), jnp.take_along_axis(axes, order[:, None, :], 2)
