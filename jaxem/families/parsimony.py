"""The M steps of Celeux and Govaert (1995), for Σ_k = λ_k D_k A_k D_kᵀ.

The volume λ, the shape A and the orientation D are each Equal across components, Variable, or the Identity.
Each function takes the components' own covariances and their shares of the rows, and returns the best that obey.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxem.families.floor import smallest_variance
from jaxem.kernels import jacobi
from jaxem.kernels.linalg import Stack, diagonal, factor, sandwich, symmetric, with_diagonal
from jaxem.precision import matmul
from jaxem.trees import divide_or, per_row

Spectra = Float[Array, "components dims"]

# Volumes and a common shape are found in turn this often. Unlike shapes need many more turns, so each M step goes on
# from the volumes of the last.
_TURNS = 12
# Common axes are swept this often. They go on from the previous ones, so any number raises the bound.
_SWEEPS = 3


def constrain(code: str, stack: Stack, shares: Array, previous: Stack, constant: Bool[Array, " dims"]) -> Stack:
    """A `constant` column has no say in any volume or shape, and keeps its variance."""
    sizes = _mean(diagonal(previous), ~constant)
    volumes = jnp.maximum(sizes / sizes.max(), jnp.finfo(stack.dtype).eps ** 2)
    if stack.ndim == 2:
        return jnp.where(constant, stack, _spectra(code, stack, shares, ~constant, volumes))
    if code == "VEE":
        found = _proportional(stack, shares, ~constant, volumes)
    elif code == "EVV":
        found = stack * per_row(_equal_volumes(jnp.square(diagonal(factor(stack)[0])), shares, ~constant), stack)
    else:
        counted, own = jnp.arange(len(constant)) < (~constant).sum(), _sorted_last(stack, constant)
        if code[2] == "V":
            spectra, axes = jacobi.diagonalise(own)
        else:
            spectra, axes = _common_axes(code, own, shares, _sorted_last(previous, constant), counted)
        spectra = _spectra(code, _positive(spectra, own), shares, counted, volumes)
        found = symmetric(matmul(axes * spectra[:, None, :], axes.mT))
    return jnp.where(constant | constant[:, None], stack, found)


def _sorted_last(stack: Stack, constant: Array) -> Stack:
    """With the least eigenvalues along the constant columns."""
    return with_diagonal(jnp.where(constant | constant[:, None], 0, stack), jnp.where(constant, 0, diagonal(stack)))


def _spectra(code: str, own: Spectra, shares: Array, counted: Array, volumes: Array | None = None) -> Spectra:
    """The variances along given axes."""
    if code[:2] == "VV":
        return own
    if code[:2] == "EV":
        return own * _equal_volumes(own, shares, counted)[:, None]
    if code[:2] == "VE":
        return _proportional(own, shares, counted, volumes)
    return jnp.broadcast_to(_pooled(own, shares), own.shape)


def _mean(values: Spectra, counted: Array) -> Array:
    return divide_or(jnp.where(counted, values, 0).sum(1), counted.sum(), 1)


def _positive(spectra: Spectra, stack: Stack) -> Spectra:
    """The floor leaves no variance this small in any direction. Only rounding can."""
    least = jnp.where(diagonal(stack) > 0, diagonal(stack), diagonal(stack).max() + 1).min(1, keepdims=True)
    limits = jnp.finfo(stack.dtype)
    return jnp.maximum(spectra, jnp.maximum(limits.eps * least, smallest_variance(limits.dtype)))


def _pooled(stack: Stack, shares: Array) -> Stack:
    return (per_row(shares, stack) * stack).sum(0, keepdims=True)


def _equal_volumes(own: Spectra, shares: Array, counted: Array) -> Array:
    """The factor that brings each component's geometric mean variance to the mean of those."""
    volumes = jnp.exp(_mean(jnp.log(own / own.max(0)), counted))
    return (shares * volumes).sum() / volumes


def _proportional(stack: Stack, shares: Array, counted: Array, volumes: Any) -> Stack:
    """λ_k C, from a first guess at each λ."""

    def turn(_: Array, carry: tuple[Array, Stack]) -> tuple[Array, Stack]:
        common = _pooled(stack, shares / carry[0])
        return _mean(diagonal(sandwich(factor(common)[1], stack)), counted), common

    volumes, common = lax.fori_loop(0, _TURNS, turn, (volumes.astype(stack.dtype), stack[:1]))
    return per_row(volumes, stack) * common


def _common_axes(code: str, stack: Stack, shares: Array, previous: Stack, counted: Array) -> tuple[Spectra, Stack]:
    """Common principal components, by the pairwise rotations of Flury and Gautschi (1986)."""
    # Any blend of the previous covariances has their axes. An uneven one has no equal eigenvalues by accident.
    sizes = diagonal(previous).sum(1)
    blend = (1 + jnp.arange(len(stack)) * 0.618 % 1) * divide_or(sizes.max(), sizes, 1)
    axes = jacobi.diagonalise(_pooled(previous, blend))[1]

    def sweep(_: Array, carry: tuple[Stack, Stack]) -> tuple[Stack, Stack]:
        pull = shares[:, None] / _spectra(code, _positive(diagonal(carry[0]), stack), shares, counted)
        most = lax.stop_gradient(pull.max(0))  # Each pair is scaled by its larger pull, or the products overflow.
        return jacobi.sweep(*carry, lambda _, partner: (pull - pull[:, partner]) / jnp.maximum(most, most[partner]))

    turned, axes = lax.fori_loop(0, _SWEEPS, sweep, (symmetric(sandwich(axes.mT, stack)), axes))
    return diagonal(turned), axes


def shared_part(code: str, stack: Stack, shares: Array) -> Stack:
    """Covariances that are degenerate wherever the constrained ones are. Unlike those, they need no floor."""
    if code[1] == "V":
        return stack
    pooled = _pooled(stack, shares)
    volumes = diagonal(stack).sum(1) / jnp.maximum(diagonal(pooled).sum(), jnp.finfo(stack.dtype).tiny)
    return per_row(volumes if code[0] == "V" else jnp.ones_like(volumes), stack) * pooled
