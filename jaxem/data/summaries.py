"""What can be measured on parts of the data and then merged: sums, minima, and the few largest rows."""

from typing import Any, NamedTuple, TypeVar

import jax
from jaxtyping import Array, Float

from jaxem.trees import take

T = TypeVar("T")


class Least(NamedTuple):
    values: Array


class Largest(NamedTuple):
    keys: Float[Array, " count"]
    rows: Any


def is_extreme(node: Any) -> bool:
    return isinstance(node, Least | Largest)


def merge(parts: T) -> T:
    """Merges summaries along their leading axis, in NumPy or in JAX. A plain array is a sum."""

    def merged(node: Any) -> Any:
        if isinstance(node, Least):
            return Least(node.values.min(0))
        if isinstance(node, Largest):
            flat = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), node)
            return take(flat, (-flat.keys).argsort(stable=True)[: node.keys.shape[1]])
        return node.sum(0, dtype=node.dtype)

    return jax.tree.map(merged, parts, is_leaf=is_extreme)
