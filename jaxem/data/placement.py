"""Spreads rows over the devices and processes of a mesh."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxem.data import hosts
from jaxem.data.dataset import Dataset, Sequences, rounded_up
from jaxem.data.shards import Shards
from jaxem.trees import ceil_div, is_traced

# This name marks the axis for restarts, wherever in the mesh it stands.
_RESTARTS_AXIS = "restarts"


class Placement(NamedTuple):
    """The user's say in where and how rows are worked on."""

    mesh: Mesh | None = None
    chunk_size: int | None = None
    implementation: str = "auto"


def place(dataset: Dataset, placement: Placement, *, restarts: bool = False) -> Shards:
    """Puts the rows on the mesh. Rows that are already sharded, on that mesh or with none given, stay as they lie.

    If there are `restarts`, a second axis is left to them.
    """
    home, axes = _layout(dataset[:2], placement.mesh, restarts)
    lanes: tuple[str, ...] = ()
    if home is not None:
        sharding, n_shards = NamedSharding(home, PartitionSpec(axes)), math.prod(home.shape[axis] for axis in axes)
        lanes = tuple(axis for axis in home.axis_names if axis not in axes) if restarts else ()
        if hosts.spans_hosts(home) and is_local(dataset):
            dataset = _from_all_hosts(dataset, sharding)
        elif isinstance(dataset.data, Sequences):
            dataset = _dealt(dataset, n_shards)
        padding = -dataset.n_rows % n_shards
        data = jax.tree.map(lambda leaf: _spread(leaf, sharding, padding, "edge"), dataset.data)
        weights = None if dataset.weights is None else _spread(dataset.weights, sharding, padding, "constant")
    else:
        data, weights = dataset[:2]
        if placement.implementation == "auto" and is_traced((data, weights)) and jax.device_count() > 1:
            # The rows may lie on automatic axes, and XLA would gather them all for a kernel.
            placement = placement._replace(implementation="xla")
    return Shards(data, weights, dataset.n_rows, home, axes, *placement[1:], lanes=lanes)


def is_local(tree: Any) -> bool:
    """Whether every array is one that this process holds whole."""
    return not is_traced(tree) and all(getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(tree))


def _layout(arrays: Any, mesh: Mesh | None, restarts: bool) -> tuple[Mesh | AbstractMesh | None, tuple[str, ...]]:
    for leaf in jax.tree.leaves(arrays):
        sharding = jax.typeof(leaf).sharding if is_traced(leaf) else getattr(leaf, "sharding", None)
        if isinstance(sharding, NamedSharding) and any(sharding.spec) and (mesh is None or mesh == sharding.mesh):
            axes = sharding.spec[0] or sharding.mesh.axis_names
            return sharding.mesh, (axes,) if isinstance(axes, str) else tuple(axes)
    if mesh is None:
        return None, ()
    names = tuple(mesh.axis_names)
    typed = any(isinstance(a, jax.Array) and jax.typeof(a).sharding.mesh.axis_names for a in jax.tree.leaves(arrays))
    if not typed and jax.sharding.get_abstract_mesh().empty:
        # Nothing else knows of the mesh, so it must not enter the types of the results or of their gradients.
        mesh = Mesh(mesh.devices, names, (AxisType.Auto,) * len(names))
    lane = _RESTARTS_AXIS if _RESTARTS_AXIS in names else names[-1]
    # All devices along that axis need the same rows, and each process has only its own.
    spare = restarts and len(names) > 1 and mesh.local_mesh.shape[lane] == mesh.shape[lane]
    return mesh, tuple(name for name in names if not (spare and name == lane))


def _dealt(dataset: Dataset, n_shards: int, length: int = 1) -> Dataset:
    """The rows in `n_shards` parts of at least `length` each, padded at weight zero, with no sequence cut."""
    cuts = np.linspace(0, dataset.n_rows, n_shards + 1).astype(int)
    if isinstance(dataset.data, Sequences):
        starts = np.append(np.flatnonzero(dataset.data.first), dataset.n_rows)
        cuts = starts[np.searchsorted(starts, cuts)]
        length = max(length, rounded_up(int(np.diff(cuts).max())))
    index = cuts[:-1, None] + np.arange(max(length, np.diff(cuts).max()))
    real = (index < cuts[1:, None]).ravel()
    dealt = dataset.weighted().rows(np.where(real, index.ravel(), 0))
    return dealt._replace(weights=(jnp if isinstance(dealt.weights, jax.Array) else np).where(real, dealt.weights, 0))


def _from_all_hosts(dataset: Dataset, sharding: NamedSharding) -> Dataset:
    """Each process's own rows as its part of global arrays. All are padded to the length of the longest."""
    mesh: Any = sharding.mesh
    hosts.check_same(mesh, "kind of rows", dataset.kind)
    n_shards = math.prod(mesh.local_mesh.shape[axis] for axis in jax.tree.leaves(tuple(sharding.spec)))
    dataset = dataset._replace(data=jax.device_get(dataset.data), weights=jax.device_get(dataset.weights))
    chained = isinstance(dataset.data, Sequences) and dataset.n_rows
    needed = ceil_div((_dealt(dataset, n_shards) if chained else dataset).n_rows, n_shards)
    length = max(int(hosts.gather(mesh, needed).max()), 1)
    local = _dealt(dataset, n_shards, length) if chained else dataset.padded(n_shards * length)
    data, weights = jax.tree.map(lambda leaf: jax.make_array_from_process_local_data(sharding, leaf), local[:2])
    return dataset._replace(data=data, weights=weights)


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
