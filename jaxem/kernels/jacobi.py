"""Jacobi's rotations. They resolve small eigenvalues beside large ones, find common axes, and can be differentiated."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxem.kernels.linalg import Stack, diagonal, eigenvectors, outer, sandwich, symmetric, with_diagonal

# (half the difference of each diagonal entry from its partner's, the partners) -> a weight for each
Pull = Callable[[Float[Array, "components dims"], Array], Array]

# Two more sweeps finish what has correlations below this. It takes fewer than the second number to get there.
_NEARLY_DIAGONAL, _MOST_SWEEPS = 1e-2, 20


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
    axes = _first_axes(lax.stop_gradient(stack))
    turned, axes = lax.fori_loop(0, 2, lambda _, carry: _refine(*carry), (symmetric(sandwich(axes.mT, stack)), axes))
    order = jnp.argsort(-diagonal(turned), axis=1)
    return jnp.take_along_axis(diagonal(turned), order, 1), jnp.take_along_axis(axes, order[:, None, :], 2)


def _refine(stack: Stack, axes: Stack) -> tuple[Stack, Stack]:
    return sweep(stack, axes, lambda half, _: jnp.where(half < 0, 1, -1))


def _first_axes(stack: Stack) -> Stack:
    """The library's eigenvectors, unless columns differ so much in scale that their rounding would swamp one."""
    variances = diagonal(stack)
    uneven = ((variances > 0) & (variances < jnp.finfo(stack.dtype).eps * variances.max(1, keepdims=True))).any(1)

    def unfinished(carry: tuple[Array, Stack, Stack]) -> Array:
        count, turned, _ = carry
        scale = jnp.sqrt(jnp.abs(diagonal(turned)))
        large = jnp.abs(with_diagonal(turned, 0 * scale)) > _NEARLY_DIAGONAL * outer(scale, scale, turned)
        return (count < _MOST_SWEEPS) & (uneven & large.any((1, 2))).any()

    start = jnp.int32(0), stack, with_diagonal(jnp.zeros_like(stack), jnp.ones_like(variances))
    rotated = lax.while_loop(unfinished, lambda carry: (carry[0] + 1, *_refine(*carry[1:])), start)[2]
    return jnp.where(uneven[:, None, None], rotated, eigenvectors(stack))
