"""Factorisations of stacks of matrices, and the same operations on stacks of diagonals."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from jaxem.precision import einsum, matmul

# On the CPU, jaxlib shares a batched LAPACK call among threads once it is large enough, and two such calls side by
# side can deadlock (jaxlib 0.10.2). Batches of at most this many D³ stay on the calling thread.
_CALL_WORK = 1 << 14
# Some OpenBLAS builds wake their threads for a solve with this many unknowns. The threads then spin for 0.1 s on the
# cores that the pass needs. So the CPU solves for a few columns at a time, unless that would be too few.
_THREADED_SOLVE, _FEWEST_COLUMNS = 1024, 4


def _in_small_batches(function: Callable[[Array], Any]) -> Callable[[Array], Any]:
    """Applies a function of one matrix to a stack of any shape, including the axes that `vmap` adds."""

    @custom_vmap
    def apply(matrices: Array) -> Any:
        dims = matrices.shape[-1]
        stack, batch = matrices.reshape(-1, dims, dims), max(_CALL_WORK // dims**3, 1)
        if len(stack) <= batch:
            out = jax.vmap(function)(stack)
        else:
            batch = max(size for size in range(1, batch + 1) if len(stack) % size == 0)
            out = lax.platform_dependent(
                stack, cpu=lambda stack: lax.map(function, stack, batch_size=batch), default=jax.vmap(function)
            )
        return jax.tree.map(lambda leaf: leaf.reshape(matrices.shape[:-2] + leaf.shape[1:]), out)

    @apply.def_vmap
    def apply_to_batch(size: int, batched: list[bool], matrices: Array) -> tuple[Any, Any]:
        out = apply(matrices)
        return out, jax.tree.map(lambda _: True, out)

    return jax.jit(apply)


def _cholesky(matrix: Array) -> Array:
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


def _root_and_inverse(matrix: Array) -> tuple[Array, Array]:
    root, identity = _cholesky(matrix), jnp.eye(len(matrix), dtype=matrix.dtype)
    solve = partial(lax.linalg.triangular_solve, root, left_side=True, lower=True)
    width = (_THREADED_SOLVE - 1) // len(matrix)
    if jax.default_backend() != "cpu" or not _FEWEST_COLUMNS <= width < len(matrix):
        return root, solve(identity)
    strips = jnp.pad(identity, ((0, -len(matrix) % width), (0, 0))).reshape(-1, width, len(matrix))
    return root, lax.map(lambda strip: solve(strip.T).T, strips).reshape(-1, len(matrix))[: len(matrix)].T


_factor_all = _in_small_batches(_root_and_inverse)
is_positive_definite = _in_small_batches(lambda matrix: _cholesky(matrix)[-1, -1] > 0)
eigenvalues = _in_small_batches(lambda matrix: jnp.linalg.eigvalsh(matrix, symmetrize_input=False))
eigenvectors = _in_small_batches(lambda matrix: jnp.linalg.eigh(matrix, symmetrize_input=False)[1])


@jax.custom_jvp
def _factor_matrices(matrices: Array) -> tuple[Array, Array]:
    return _factor_all(matrices)


@_factor_matrices.defjvp
def _factor_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    """dL = L Φ and dL⁻¹ = −Φ L⁻¹, where Φ is the lower half of L⁻¹ dC L⁻ᵀ."""
    root, whiten = _factor_matrices(*primals)
    change = symmetric(sandwich(whiten, *tangents))
    half = jnp.tril(change) - 0.5 * change * jnp.eye(change.shape[-1], dtype=change.dtype)
    return (root, whiten), (matmul(root, half), -matmul(half, whiten))


# Below, a stack is (K, D, D) for matrices or (K, D) for their diagonals. K = 1 stands for all components.
Stack = Float[Array, "components dims *dims"]


def factor(covariances: Stack) -> tuple[Stack, Stack]:
    """The Cholesky factors and their inverses. They are NaN where a covariance is not positive definite."""
    if covariances.ndim == 3:
        return _factor_matrices(covariances)
    root = jnp.sqrt(jnp.where(covariances > 0, covariances, jnp.nan))
    return root, 1 / root


def diagonal(stack: Stack) -> Float[Array, "components dims"]:
    # A masked sum fuses with its neighbours, which the gather in jnp.diagonal does not.
    return jnp.where(_on_diagonal(stack), stack, 0).sum(-1) if stack.ndim == 3 else stack


def with_diagonal(stack: Stack, values: Float[Array, "components dims"]) -> Stack:
    return jnp.where(_on_diagonal(stack), values[:, :, None], stack) if stack.ndim == 3 else values


def outer(a: Float[Array, "components dims"], b: Float[Array, "components dims"], like: Stack) -> Stack:
    """a_k b_kᵀ in the shape of `like`. Where that is one matrix for all components, their sum."""
    if like.ndim == 2:
        return a * b
    return a[:, :, None] * b[:, None, :] if len(like) == len(a) else einsum("ki,kj->ij", a, b)[None]


def times(stack: Stack, vectors: Float[Array, "components dims"]) -> Float[Array, "components dims"]:
    """A_k v_k."""
    if stack.ndim == 2:
        return stack * vectors
    return matmul(vectors, stack[0].T) if len(stack) == 1 else (stack * vectors[:, None, :]).sum(-1)


def product(a: Stack, b: Stack) -> Stack:
    return matmul(a, b) if a.ndim > 2 else a * b


def transpose(stack: Stack) -> Stack:
    return stack.mT if stack.ndim > 2 else stack


def sandwich(outside: Stack, inside: Stack) -> Stack:
    """A B Aᵀ."""
    return product(product(outside, inside), transpose(outside))


def symmetric(stack: Stack) -> Stack:
    return 0.5 * (stack + transpose(stack))


def _on_diagonal(stack: Stack) -> Array:
    return jnp.eye(stack.shape[-1], dtype=bool)
