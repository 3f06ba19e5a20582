"""Units for a chart that is not calibrated. In raw ones, an error in a small coordinate passes for rounding."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxem.data.rows import Rows
from jaxem.engine.generalised import natural_chart
from jaxem.engine.model import Params, chart_of, is_generalised, thaw
from jaxem.engine.passes import local_sums
from jaxem.precision import exact_products

Free = Float[Array, " free"]

# So many M steps on a reweighted sample show a coordinate's scale. No unit is less than so many of its roundings.
_PROBES, _FEWEST_ROUNDINGS = 4, 1000


def natural_units(frozen: Any, sample: tuple[Any, Array], params: Params) -> tuple[Free, Free]:
    """For each coordinate of the model's chart: about the error of an estimate from one row, and its size in those."""
    frozen, (data, weights), params = lax.stop_gradient((frozen, sample, params))
    model = thaw(frozen)

    def free(other: Params) -> Free:
        with exact_products():
            return ravel_pytree(chart_of(model, params).to_free(other))[0]

    def stepped(factors: Array) -> Free:
        return free(model.m_step(params, local_sums(model, params, Rows(data, weights * factors))[0]))

    with exact_products():
        if chart_of(model, params).calibrated:
            return (jnp.ones_like(free(params)),) * 2
    if is_generalised(model):
        ones = jax.tree.map(jnp.ones_like, params)
        moves = jnp.abs(free(natural_chart(model, params, Rows(data, weights)).from_free(ones)))
    else:
        draws = jax.random.uniform(jax.random.key(0), (_PROBES, len(weights)), weights.dtype, 0.5, 1.5)
        moves = jnp.ptp(lax.map(stepped, draws), axis=0) * jnp.sqrt((weights > 0).sum())
    size = jnp.nan_to_num(jnp.abs(free(jax.tree.map(lambda leaf: 0.9 * leaf, params)))) / 0.1
    least = _FEWEST_ROUNDINGS * jnp.finfo(size.dtype).eps * size
    units = jnp.where(moves > 0, jnp.maximum(moves, least), jnp.where(size > 0, size, 1))
    return units, jnp.maximum(size / units, 1)
