"""Small operations on pytrees and batches that the other packages share."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool

T = TypeVar("T")


def working_dtype() -> jnp.dtype:
    """float64 where the user has enabled it, and otherwise float32."""
    return jnp.result_type(float)


def is_traced(tree: Any) -> bool:
    """Whether any value is hidden by a JAX transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def size_in_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def zeros_like(tree: T) -> T:
    return jax.tree.map(jnp.zeros_like, tree)


def choose(condition: Array, if_true: T, if_false: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def take(tree: T, index: Any) -> T:
    """Indexes the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def per_row(values: Array, like: Array) -> Array:
    """One value for each entry of the leading axis, shaped to broadcast against `like`."""
    return jnp.expand_dims(values, tuple(range(1, like.ndim)))


def divide_or(numerator: Array, denominator: Array, fallback: Array | float) -> Array:
    """The quotient where the denominator is positive, with no NaN in the value or its gradient elsewhere."""
    empty = denominator <= 0
    return jnp.where(empty, fallback, numerator / jnp.where(empty, 1, denominator))


@custom_vmap
def any_in_batch(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """`flag`, or under `vmap` whether it holds for any member.

    The answer is not batched, so a `lax.cond` on it stays a branch and does not run both sides.
    """
    return flag


@any_in_batch.def_vmap
def _any_member(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return any_in_batch(flags.any()), False
