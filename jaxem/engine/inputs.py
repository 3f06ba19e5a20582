"""Checks and loads the arguments that `fit`, the single steps and the scoring methods share."""

import numbers
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxem.data import hosts
from jaxem.data.blocks import Blocks
from jaxem.data.checks import check_counts_rows, check_finite, check_weights
from jaxem.data.convert import as_arrays, as_weights, narrowed
from jaxem.data.dataset import Dataset, named
from jaxem.data.placement import Placement, place
from jaxem.data.rows import Rows
from jaxem.data.shards import Shards
from jaxem.data.stream import Batches, Stream, is_out_of_core
from jaxem.engine.mappings import make_room_to_compile
from jaxem.engine.model import Model, Params, init_rows, is_generalised
from jaxem.trees import is_eager, is_traced

_IMPLEMENTATIONS = ("auto", "xla", "mosaic")


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a Python integer (under jit, a static argument), not {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def check_key(key: Any, who: str) -> Any:
    if key is None:
        raise ValueError(f"{who} needs key=jax.random.key(seed).")
    if not hasattr(key, "dtype") or (key.dtype != np.uint32 and not jnp.issubdtype(key.dtype, jax.dtypes.prng_key)):
        raise TypeError(f"key must come from jax.random.key(seed), and {key!r} does not.")
    return key


def check_placement(mesh: Mesh | None, chunk_size: int | None, implementation: str) -> Placement:
    if implementation not in _IMPLEMENTATIONS:
        raise ValueError(f"implementation must be one of {_IMPLEMENTATIONS}, not {implementation!r}.")
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, not a {type(mesh).__name__}.")
    return Placement(mesh, None if chunk_size is None else check_count("chunk_size", chunk_size), implementation)


def accept_params(model: Model, params: Params, dataset: Dataset) -> Params:
    """The user's parameters as arrays, once the model has checked them."""
    if hasattr(model, "check_params"):
        return model.check_params(params, dataset)
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array | np.ndarray) else jnp.asarray(leaf), params)


def read(model: Model, data: Any, sample_weight: Any = None) -> Dataset:
    """The data as arrays, in the types that the user gave."""
    if isinstance(data, Dataset):
        return data if sample_weight is None else data._replace(weights=as_weights(sample_weight))
    if isinstance(data, Stream):
        raise TypeError("This needs the data in memory, and cannot take a Stream.")
    return model.read(data, sample_weight) if hasattr(model, "read") else as_arrays(data, sample_weight)


def streams(model: Model, data: Any, arguments: Any, mesh: Mesh | None = None) -> bool:
    """Whether the data should be read a batch at a time."""
    if isinstance(data, Stream):
        if not is_eager(arguments):
            raise TypeError("A Stream is read by Python, so it cannot be used inside jit, vmap or grad.")
        return True
    cuttable = not isinstance(data, Dataset) and not getattr(model, "sequential", False)
    large = cuttable and is_out_of_core(data, 1 if mesh is None else len(mesh.local_devices))
    return large and is_eager(arguments)


def batches_of(model: Model, data: Any, sample_weight: Any = None, *, cut: bool = True) -> Batches:
    """Data that is not to be `cut` is one batch."""
    if not cut:
        data, sample_weight = narrowed(read(model, data, sample_weight)), None
    return Batches(data, sample_weight, partial(read, model))


def as_rows(model: Model, data: Any, sample_weight: Any) -> Rows:
    return Rows(*jax.tree.map(jnp.asarray, read(model, data, sample_weight)[:2]))


class Loaded(NamedTuple):
    """The rows as the devices get them, all of them as the host sees them, and some that show their form."""

    source: Shards | Blocks
    parts: Iterable[Dataset]
    example: Dataset


def load(
    model: Model,
    data: Any,
    sample_weight: Any,
    placement: Placement,
    arguments: Any,
    sample_key: Callable[[], Any] = lambda: None,
    restarts: bool = False,
) -> Loaded:
    """Reads the data and puts it in its place. Data that is out of core is counted and sampled at once."""
    mesh = placement.mesh
    if is_eager(arguments):
        make_room_to_compile()
    with hosts.together(mesh):
        if is_generalised(model) and isinstance(data, Stream):
            raise TypeError(
                f"The M step of a {type(model).__name__} goes back to the rows, so it cannot take a Stream. "
                "Give it arrays."
            )
        if streamed := not is_generalised(model) and streams(model, data, (arguments, sample_weight), mesh):
            batches = batches_of(model, data, sample_weight)
        else:
            dataset = read(model, data, sample_weight)
            dataset = narrowed(dataset._replace(whole=dataset.whole and not hosts.spans_hosts(mesh)))
    if not hosts.gather(mesh, streamed).any():
        source = place(dataset, placement, restarts=restarts)
        dataset = dataset._replace(whole=dataset.whole and not hosts.spans_hosts(source.mesh))
        return Loaded(source, [dataset], dataset)
    if not streamed:  # Another process's rows are out of core, and all must make their passes in the same way.
        batches = batches_of(model, dataset, cut=False)
    blocks = Blocks(batches, placement, sample_key(), init_rows(model))
    return Loaded(blocks, batches, blocks.drawn)


def check_prior(model: Model, example: Dataset) -> None:
    if hasattr(model, "check_prior"):
        model.check_prior(example.dims)


def check_data(model: Model, example: Dataset, parts: Iterable[Dataset]) -> None:
    """The model's checks of the data as a whole. A bad row is the better explanation, so it takes their place."""
    check_prior(model, example)
    try:
        if hasattr(model, "check_data") and example.n_rows:
            model.check_data(example)
        if not is_traced(counts := getattr(model, "counts_rows", False)) and counts:
            check_counts_rows(example)
    except ValueError:
        if not is_traced(example):
            explain(model, parts)
        raise


def explain(model: Model, parts: Iterable[Dataset], *, allow_all_zero: bool = False) -> None:
    """Raises at the first weight or value that can have made a pass fail."""
    for part in parts:
        with named(part.name):
            check_weights(part.weights, allow_all_zero=allow_all_zero or not part.whole, first_row=part.first_row)
            if part.n_rows:
                getattr(model, "check_rows", check_finite)(part)
