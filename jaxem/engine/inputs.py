"""Checks the arguments that `fit`, `e_step` and `em_step` share."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxem.data.convert import Dataset, as_dataset
from jaxem.data.shards import Shards, place
from jaxem.engine.model import Model, Params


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


def load(
    model: Model, data: Any, sample_weight: Any, mesh: Mesh | None, chunk_size: int | None, implementation: str
) -> tuple[Dataset, Shards]:
    """The data as arrays, and those arrays on their devices."""
    chunk_size = None if chunk_size is None else check_count("chunk_size", chunk_size)
    dataset = as_dataset(data, sample_weight, table=getattr(model, "tabular", False))
    return dataset, place(dataset, mesh, chunk_size, implementation)


def accept_params(model: Model, params: Params, dataset: Dataset) -> Params:
    """The user's parameters as arrays, once the model has checked them."""
    if hasattr(model, "check_params"):
        return model.check_params(params, dataset)
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array | np.ndarray) else jnp.asarray(leaf), params)
