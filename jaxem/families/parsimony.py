"""The M steps of Celeux and Govaert (1995), for Σ_k = λ_k D_k A_k D_kᵀ.

The volume λ, the shape A and the orientation D are each Equal across components, Variable, or the Identity.
Each function takes the components' own covariances and their shares of the rows, and returns the best that obey.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxem.kernels import jacobi
from jaxem.kernels.linalg import Stack, diagonal, factor, sandwich, symmetric
from jaxem.precision import matmul
from jaxem.trees import per_row

Spectra = Float[Array, "components dims"]

# Volumes and a common shape are found in turn this often. Each turn gains several digits.
_TURNS = 12
# Common axes are swept this often. They go on from the previous ones, so any number raises the bound.
_SWEEPS = 3


def constrain(code: str, stack: Stack, shares: Array, previous: Stack) -> Stack:
    if stack.ndim == 2:
        return _spectra(code, stack, shares)
    if code == "VEE":
        return _proportional(stack, shares)
    if code == "EVV":
        return stack * per_row(_equal_volumes(jnp.square(diagonal(factor(stack)[0])), shares), stack)
    spectra, axes = jacobi.diagonalise(stack) if code[2] == "V" else _common_axes(code, stack, shares, previous)
    return symmetric(matmul(axes * _spectra(code, spectra, shares)[:, None, :], axes.mT))


def _spectra(code: str, own: Spectra, shares: Array) -> Spectra:
    """The variances along given axes."""
    if code[:2] == "VV":
        return own
    if code[:2] == "EV":
        return own * _equal_volumes(own, shares)[:, None]
    if code[:2] == "VE":
        return _proportional(own, shares)
    return jnp.broadcast_to(_pooled(own, shares), own.shape)


def _pooled(stack: Stack, shares: Array) -> Stack:
    return (per_row(shares, stack) * stack).sum(0, keepdims=True)


def _equal_volumes(own: Spectra, shares: Array) -> Array:
    """The factor that brings each component's geometric mean variance to the mean of those."""
    volumes = jnp.exp(jnp.log(own / own.max(0)).mean(1))
    return (shares * volumes).sum() / volumes


def _proportional(stack: Stack, shares: Array) -> Stack:
    """λ_k C."""

    def turn(_: Array, carry: tuple[Array, Stack]) -> tuple[Array, Stack]:
        common = _pooled(stack, shares / carry[0])
        return diagonal(sandwich(factor(common)[1], stack)).mean(1), common

    volumes, common = lax.fori_loop(0, _TURNS, turn, (jnp.ones_like(shares), stack[:1]))
    return per_row(volumes, stack) * common


def _common_axes(code: str, stack: Stack, shares: Array, previous: Stack) -> tuple[Spectra, Stack]:
    """Common principal components, by the pairwise rotations of Flury and Gautschi (1986)."""
    # Any blend of the previous covariances has their axes. An uneven one has no equal eigenvalues by accident.
    blend = (1 + jnp.arange(len(stack)) * 0.618 % 1) / diagonal(previous).sum(1)
    axes = jacobi.diagonalise(_pooled(previous, blend))[1]

    def sweep(_: Array, carry: tuple[Stack, Stack]) -> tuple[Stack, Stack]:
        pull = shares[:, None] / _spectra(code, diagonal(carry[0]), shares)
        return jacobi.sweep(*carry, lambda _, partner: pull - pull[:, partner])

    turned, axes = lax.fori_loop(0, _SWEEPS, sweep, (symmetric(sandwich(axes.mT, stack)), axes))
    return diagonal(turned), axes


def shared_part(code: str, stack: Stack, shares: Array) -> Stack:
    """Covariances that are degenerate wherever the constrained ones are. Unlike those, they need no floor."""
    if code[1] == "V":
        return stack
    pooled = _pooled(stack, shares)
    volumes = diagonal(stack).sum(1) / jnp.maximum(diagonal(pooled).sum(), jnp.finfo(stack.dtype).tiny)
    return per_row(volumes if code[0] == "V" else jnp.ones_like(volumes), stack) * pooled
