"""Rows on their devices, and the ways to run a function on them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import jax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jaxem import threads
from jaxem.compilation import Program
from jaxem.data.census import Census, census
from jaxem.data.dataset import Sequences
from jaxem.data.rows import Rows
from jaxem.data.sample import draw
from jaxem.precision import exact_products
from jaxem.trees import ceil_div, is_eager, is_traced, pinned_devices

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shards:
    """A data set on its devices. Past `n_rows`, or `count` if it is given, the arrays hold real rows at weight zero.

    The other fields are those of `Rows`.
    """

    data: Any
    weights: Any
    n_rows: int = field(metadata={"static": True})
    mesh: Mesh | AbstractMesh | None = field(metadata={"static": True})
    axes: tuple[str, ...] = field(metadata={"static": True})
    chunk_size: int | None = field(metadata={"static": True})
    implementation: str = field(metadata={"static": True})
    differentiated: bool = field(default=False, metadata={"static": True})
    lanes: tuple[str, ...] = field(default=(), metadata={"static": True})
    count: Any = None
    threaded: bool = field(default=False, metadata={"static": True})

    @property
    def n_lanes(self) -> int:
        return _size(self.mesh, self.lanes)

    @property
    def length(self) -> int:
        """The rows on each device."""
        return ceil_div(self.n_rows, _size(self.mesh, self.axes))

    @property
    def n_threads(self) -> int:
        """How many calls on these rows can run side by side. The parts of rows lie on the first device."""
        arrays = _arrays(self)
        at_home = is_eager(arrays) and pinned_devices(arrays) <= {jax.local_devices()[0]}
        return threads.available(self.mesh) if at_home else 1

    @property
    def divisible(self) -> bool:
        """Whether each thread may be given rows of its own."""
        return not isinstance(self.data, Sequences) and (self.chunk_size or 0) < self.n_rows

    def resident(self) -> "Shards":
        """With any host arrays transferred once, and not again by each call."""
        return self if self.mesh is not None else replace(self, **jax.device_put(_arrays(self)))

    def for_derivatives(self) -> "Shards":
        """The same rows on the paths that can be differentiated. The Mosaic kernels cannot."""
        return replace(self, implementation="xla", differentiated=True)

    def run(self, function: Callable[..., T], *args: Any, per_row: bool = False) -> T:
        """Calls `function(rows, *args)` on every device. It must return the same on all, unless that is `per_row`."""

        def on_device(arrays: dict[str, Any], count: Any, args: tuple[Any, ...]) -> T:
            options: dict[str, Any] = {name: getattr(self, name) for name in _OPTIONS}
            rows = Rows(**arrays, **options)
            if count is not None or rows.capacity > self.n_rows:
                rows = replace(rows, count=(self.n_rows if count is None else count) - rows.offset)
            with exact_products():
                return function(rows, *args)

        split, whole = PartitionSpec(self.axes), PartitionSpec()
        mapped = _mapped(on_device, self.mesh, (split, whole, whole), split if per_row else whole)
        return mapped(_arrays(self), self.count, args)

    def sample(self, key: Any, size: int) -> tuple[Census, tuple[Any, Any]]:
        def weigh_and_draw(rows: Rows, key: Any) -> tuple[Census, tuple[Any, Any]]:
            totals = census(rows, self.n_rows)
            return totals, draw(rows, self.n_rows, totals, key, size)

        return self.run(weigh_and_draw, key)

    def total(self, function: Callable[..., T], *args: Any) -> T:
        """Merges `function(rows, *args)` over all devices. It is compiled once for each `function`."""
        return _total(function, self, *args)

    def compute(self, function: Callable[..., T], *args: Any) -> T:
        """`function(*args)`, which needs no rows, on every device. It is compiled once for each `function`."""
        return compute(function, self.mesh, *args)

    def release(self, result: T) -> T:
        """Unties a replicated result from the mesh, so that it can meet data on any device."""
        if self.mesh is None or is_traced(result):
            return result
        return jax.device_put(jax.device_get(result))


_OPTIONS = "axes", "chunk_size", "implementation", "differentiated", "lanes", "threaded"


def _arrays(shards: Shards) -> dict[str, Any]:
    return {"data": shards.data, "weights": shards.weights}


def _size(mesh: Any, axes: tuple[str, ...]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _mapped(function: Callable[..., T], mesh: Any, in_specs: Any, out_specs: Any) -> Callable[..., T]:
    if mesh is None:
        return function
    # Unchecked, a model may write any loop or kernel without declaring which values vary between devices.
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


@partial(Program, static_argnums=0)
def _total(function: Callable[..., T], shards: Shards, *args: Any) -> T:
    return shards.run(lambda rows, *args: rows.merge_shards(function(rows, *args)), *args)


@partial(Program, static_argnums=(0, 1))
def compute(function: Callable[..., T], mesh: Any, *args: Any) -> T:
    with exact_products():
        return _mapped(function, mesh, PartitionSpec(), PartitionSpec())(*args)


def differentiable(function: Callable[..., T], shards: Shards, *args: Any) -> T:
    """`function(shards, *args)`, whose derivative is taken on `shards.for_derivatives()`."""

    def derivative(primals: tuple, tangents: tuple) -> tuple[T, T]:
        return jax.jvp(lambda shards, *args: function(shards.for_derivatives(), *args), primals, tangents)

    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(derivative)
    return wrapped(shards, *args)
