"""The E step and the M step on one device's rows, for whichever hooks a model has."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxem.data.census import Census
from jaxem.data.rows import Rows
from jaxem.engine.generalised import ascend
from jaxem.engine.model import Model, Params, Stats, is_exact, is_generalised, thaw
from jaxem.precision import infinite_if_impossible
from jaxem.trees import working_dtype

# A row that is ruled out is noticed down to this share of the mean weight.
_LIGHT = 1e-3


def local_sums(model: Model, params: Params, rows: Rows, key: Array | None = None) -> tuple[Stats, Array]:
    """The statistics and bound of one device's rows, without the prior. Only a stochastic model is given a key."""
    if hasattr(model, "sweep"):
        return model.sweep(params, rows)
    rows.refuse_mosaic(type(model).__name__)

    def chunk_sums(*arguments: Any) -> tuple[Stats, Array]:
        stats, bound = model.e_step(params, *arguments)
        if jnp.shape(bound) != ():
            raise ValueError(f"e_step must return (stats, bound) with the bound summed to a scalar, not {bound.shape}.")
        return jax.tree.map(jnp.asarray, stats), jnp.asarray(bound, working_dtype())

    return rows.sum(chunk_sums, *rows.guess_cost(params), key=key)


def log_prior(model: Model, params: Params) -> Array:
    """What the bound gets once, and not once for each chunk and device."""
    return jnp.asarray(model.log_prior(params) if hasattr(model, "log_prior") else 0, working_dtype())


def reported(model: Model, params: Params, bound: Array, totals: Census) -> Array:
    """The bound as users see it.

    So that a start can recover from a row that it rules out, the E step has a finite stand-in for −∞.
    """
    if not hasattr(model, "rules_out"):
        return bound
    return jnp.where(model.rules_out(params), infinite_if_impossible(bound, _LIGHT * totals.row_weight), bound)


def maximise(model: Model, params: Params, stats: Stats, rows: Any) -> Params:
    """Only a generalised M step needs the rows."""
    return ascend(model, params, rows) if is_generalised(model) else model.m_step(params, stats)


def log_likelihood(source: Any, frozen: Any, params: Params, data_bound: Array) -> Array:
    """The log-likelihood of all rows, given the bound without its prior. It is NaN where the model cannot tell it."""
    model = thaw(frozen)
    if hasattr(model, "log_likelihood"):
        return source.total(_own_log_likelihood, frozen, params)
    return data_bound if is_exact(model) else jnp.full((), jnp.nan, data_bound.dtype)


def _own_log_likelihood(rows: Rows, frozen: Any, params: Params) -> Array:
    return rows.sum(partial(thaw(frozen).log_likelihood, params), *rows.guess_cost(params))
