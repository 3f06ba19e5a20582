"""Small operations on pytrees and batches that the other packages share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool

T = TypeVar("T")


@jax.tree_util.register_static
@dataclass(frozen=True)
class Static:
    """A value that passes through `jit` as it is, and selects the compiled program."""

    value: Any


def working_dtype() -> jnp.dtype:
    """float64 where the user has enabled it, and otherwise float32."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def is_traced(tree: Any) -> bool:
    """Whether any value is hidden by a JAX transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


@jax.jit
def _constant() -> bool:
    return True


def is_tracing() -> bool:
    """Whether a program is being staged, as inside `jit`, where even known values give traced results."""
    return is_traced(_constant())


def is_eager(tree: Any) -> bool:
    """Whether a call on these values runs at once, so that Python sees its result."""
    return not is_traced(tree) and not is_tracing()


def pinned_devices(tree: Any) -> set[Any]:
    """The devices that any of these values is committed to. None may be traced."""
    pinned = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array) and leaf.committed]
    return {device for leaf in pinned for device in leaf.devices()}


def size_in_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def zeros_like(tree: T) -> T:
    return jax.tree.map(jnp.zeros_like, tree)


def inner(a: T, b: T) -> Array:
    """The inner product of two pytrees."""
    return (ravel_pytree(a)[0] * ravel_pytree(b)[0]).sum()


def compensated_add(sums: tuple[T, T], term: T) -> tuple[T, T]:
    """Kahan's summation. `sums` is the total, and what rounding has added to it so far."""
    total, excess = sums
    corrected = jax.tree.map(jnp.subtract, term, excess)
    new = jax.tree.map(jnp.add, total, corrected)
    return new, jax.tree.map(lambda n, t, c: (n - t) - c, new, total, corrected)


def choose(condition: Array, if_true: T, if_false: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def typed_like(like: T, tree: T) -> T:
    return jax.tree.map(lambda old, new: jnp.asarray(new, old.dtype), like, tree)


def take(tree: T, index: Any) -> T:
    """Indexes the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def some_rows(n_rows: int, most: int) -> np.ndarray:
    """The numbers of a few rows, always the same. Unlike a stride, they cannot fall in step with the data."""
    return np.random.default_rng(0).permutation(n_rows)[:most]


def packer(like: T) -> tuple[Callable[[T], dict[str, Array]], Callable[[dict[str, Array]], T]]:
    """Functions between a pytree and one vector for each of its types. Moving a few vectors takes a few kernels."""
    leaves, structure = jax.tree.flatten(like)
    types = [leaf.dtype.name for leaf in leaves]

    def by_type(leaves: list[Array]) -> dict[str, list[Array]]:
        return {
            name: [leaf for leaf, own in zip(leaves, types, strict=True) if own == name] for name in sorted(set(types))
        }

    unravel = {name: ravel_pytree(group)[1] for name, group in by_type(leaves).items()}

    def pack(tree: T) -> dict[str, Array]:
        return {name: ravel_pytree(group)[0].astype(name) for name, group in by_type(jax.tree.leaves(tree)).items()}

    def unpack(vectors: dict[str, Array]) -> T:
        groups = {name: iter(unravel[name](vector)) for name, vector in vectors.items()}
        return jax.tree.unflatten(structure, [next(groups[name]) for name in types])

    return pack, unpack


def first_largest(values: Array) -> Array:
    """`argmax` along the leading axis. The CPU vectorises these two reductions, and not `argmax` itself."""
    numbers = per_row(jnp.arange(len(values), dtype=values.dtype), values)
    return jnp.where(values == values.max(0), numbers, len(values) - 1).min(0).astype(int)


def one_hot(labels: Array, weights: Array | int, n_parts: int) -> Array:
    """(parts, rows) Each row's weight, in the place of its label."""
    return jnp.where(labels == jnp.arange(n_parts)[:, None], weights, 0)


def per_row(values: Array, like: Array) -> Array:
    """One value for each entry of the leading axis, shaped to broadcast against `like`."""
    return jnp.expand_dims(values, tuple(range(1, like.ndim)))


def divide_or(numerator: Array | float, denominator: Array, fallback: Array | float) -> Array:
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


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class ByValue:
    """Equality for fields that may be arrays."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and all(
            np.array_equal(vars(other)[name], own) for name, own in vars(self).items()
        )

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))
