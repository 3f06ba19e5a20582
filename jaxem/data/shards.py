"""Spreads rows over the devices of a mesh, and runs a function on each device's share."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxem.data.convert import Dataset
from jaxem.data.rows import Rows
from jaxem.trees import is_traced

T = TypeVar("T")

IMPLEMENTATIONS = ("auto", "xla", "mosaic")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shards:
    """A data set on its devices. Past `n_rows`, the arrays repeat their last row at weight zero."""

    data: Any
    weights: Any
    n_rows: int = field(metadata={"static": True})
    mesh: Mesh | AbstractMesh | None = field(metadata={"static": True})
    axes: tuple[str, ...] = field(metadata={"static": True})
    chunk_size: int | None = field(metadata={"static": True})
    implementation: str = field(metadata={"static": True})
    differentiated: bool = field(default=False, metadata={"static": True})

    def for_derivatives(self) -> "Shards":
        """The same rows on the paths that can be differentiated. The Mosaic kernels cannot."""
        return replace(self, implementation="xla", differentiated=True)

    def run(self, function: Callable[..., T], *args: Any, per_row: bool = False) -> T:
        """Calls `function(rows, *args)` on every device. It must return the same on all, unless that is `per_row`."""

        def on_device(data: Any, weights: Any, args: tuple[Any, ...]) -> T:
            local = jax.tree.leaves(data)[0].shape[0]
            padded = self.axes and local * lax.axis_size(self.axes) > self.n_rows
            count = self.n_rows - local * lax.axis_index(self.axes) if padded else None
            rows = Rows(data, weights, count, self.axes, self.chunk_size, self.implementation)
            return function(replace(rows, differentiated=self.differentiated), *args)

        if self.mesh is None:
            return on_device(self.data, self.weights, args)
        split, whole = PartitionSpec(self.axes), PartitionSpec()
        # Unchecked, a model may write any loop or kernel without declaring which values vary between devices.
        return jax.shard_map(
            on_device,
            mesh=self.mesh,
            in_specs=(split, split, whole),
            out_specs=split if per_row else whole,
            check_vma=False,
        )(self.data, self.weights, args)

    def release(self, result: T) -> T:
        """Unties a replicated result from the mesh, so that it can meet data on any device."""
        if self.mesh is None or is_traced(result):
            return result
        return jax.device_put(jax.device_get(result))


def differentiable(function: Callable[..., T], shards: Shards, *args: Any) -> T:
    """`function(shards, *args)`, whose derivative is taken on `shards.for_derivatives()`."""

    def derivative(primals: tuple, tangents: tuple) -> tuple[T, T]:
        return jax.jvp(lambda shards, *args: function(shards.for_derivatives(), *args), primals, tangents)

    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(derivative)
    return wrapped(shards, *args)


def place(
    dataset: Dataset, mesh: Mesh | None = None, chunk_size: int | None = None, implementation: str = "auto"
) -> Shards:
    """Puts the rows on `mesh`. Rows that are already sharded, on that mesh or with none given, stay as they lie."""
    if implementation not in IMPLEMENTATIONS:
        raise ValueError(f"implementation must be one of {IMPLEMENTATIONS}, not {implementation!r}.")
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, not a {type(mesh).__name__}.")
    data, weights, _ = dataset
    home, axes = _layout((data, weights), mesh)
    if home is not None:
        sharding = NamedSharding(home, PartitionSpec(axes))
        padding = -dataset.n_rows % math.prod(home.shape[axis] for axis in axes)
        data = jax.tree.map(lambda leaf: _spread(leaf, sharding, padding, "edge"), data)
        weights = None if weights is None else _spread(weights, sharding, padding, "constant")
    return Shards(data, weights, dataset.n_rows, home, axes, chunk_size, implementation)


def _layout(arrays: Any, mesh: Mesh | None) -> tuple[Mesh | AbstractMesh | None, tuple[str, ...]]:
    for leaf in jax.tree.leaves(arrays):
        sharding = jax.typeof(leaf).sharding if is_traced(leaf) else getattr(leaf, "sharding", None)
        if isinstance(sharding, NamedSharding) and any(sharding.spec) and (mesh is None or mesh == sharding.mesh):
            axes = sharding.spec[0] or sharding.mesh.axis_names
            return sharding.mesh, (axes,) if isinstance(axes, str) else tuple(axes)
    if mesh is None:
        return None, ()
    typed = any(isinstance(a, jax.Array) and jax.typeof(a).sharding.mesh.axis_names for a in jax.tree.leaves(arrays))
    if not typed and jax.sharding.get_abstract_mesh().empty:
        # Nothing else knows of the mesh, so it must not enter the types of the results or of their gradients.
        mesh = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
    return mesh, tuple(mesh.axis_names)


def _spread(array: Any, sharding: NamedSharding, padding: int, mode: Any) -> jax.Array:
    others = [(0, 0)] * (array.ndim - 1)
    if isinstance(array, jax.Array):
        array = jnp.pad(array, [(0, padding), *others], mode) if padding else array
        explicit = is_traced(array) and sharding.mesh.explicit_axes
        return jax.sharding.reshard(array, sharding) if explicit else jax.device_put(array, sharding)
    total = len(array) + padding

    def shard(index: Any) -> np.ndarray:
        start, stop, _ = index[0].indices(total)
        if stop <= len(array):
            return array[start:stop]
        first = min(start, len(array) - 1)
        return np.pad(array[first:], [(0, stop - len(array)), *others], mode)[start - first :]

    if not isinstance(sharding.mesh, Mesh):  # Inside jit, a mesh read from a type has no devices.
        return _spread(jnp.asarray(array), sharding, padding, mode)
    return jax.make_array_from_callback((total, *array.shape[1:]), sharding, shard)
