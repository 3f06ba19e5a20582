"""The E step and the M step on one device's rows, for whichever hooks a model has."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxem.data.rows import Rows
from jaxem.engine.generalised import ascend
from jaxem.engine.model import Model, Params, Stats, is_generalised
from jaxem.trees import working_dtype


def prepared(model: Model, rows: Rows, sample: Any = None) -> Model:
    return model.prepare(sample, rows) if hasattr(model, "prepare") else model


def local_sums(model: Model, params: Params, rows: Rows, key: Array | None = None) -> tuple[Stats, Array]:
    """The statistics and bound of one device's rows, without the prior. Only a stochastic model is given a key."""
    if hasattr(model, "sweep"):
        return model.sweep(params, rows)
    if rows.implementation == "mosaic":
        raise ValueError(f'{type(model).__name__} has no Mosaic kernel. Use implementation="auto" or "xla".')

    def chunk_sums(*arguments: Any) -> tuple[Stats, Array]:
        stats, bound = model.e_step(params, *arguments)
        if jnp.shape(bound) != ():
            raise ValueError(f"e_step must return (stats, bound) with the bound summed to a scalar, not {bound.shape}.")
        return jax.tree.map(jnp.asarray, stats), jnp.asarray(bound, working_dtype())

    return rows.sum(chunk_sums, *rows.guess_cost(params), key=key)


def log_prior(model: Model, params: Params) -> Array:
    """What the bound gets once, and not once for each chunk and device."""
    return jnp.asarray(model.log_prior(params) if hasattr(model, "log_prior") else 0, working_dtype())


def maximise(model: Model, params: Params, stats: Stats, rows: Rows) -> Params:
    return ascend(model, params, rows) if is_generalised(model) else model.m_step(params, stats)


def log_likelihood(model: Model, params: Params, rows: Rows, data_bound: Array) -> Array:
    """The log-likelihood, given the bound without its prior. It is NaN where the model cannot tell it."""
    if hasattr(model, "log_likelihood"):
        function = jax.tree_util.Partial(model.log_likelihood, params)
        return rows.add_shards(rows.sum(function, *rows.guess_cost(params)))
    exact = getattr(model, "exact", not getattr(model, "stochastic", False))
    return data_bound if exact else jnp.full_like(data_bound, jnp.nan)
