"""Arrays that a model's own M step hands on, such as a known variance. They are inputs of a fit, not estimates."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from jaxem.data.rows import Rows
from jaxem.engine.model import Model, Params, chart_of, is_generalised, thaw
from jaxem.engine.passes import local_sums
from jaxem.precision import exact_products
from jaxem.trees import Static, typed_like

# A change in the statistics so large that no estimate's response to it is lost in rounding.
_SHOVE = 1e18


def may_carry(model: Model, params: Params) -> bool:
    """The built-in models name what they hold, and a generalised M step moves everything."""
    return not (is_generalised(model) or (hasattr(model, "hold") and chart_of(model, params).calibrated))


def find_carried(frozen: Any, sample: tuple[Any, Array], params: Params) -> Params:
    """For each array of the parameters, whether the M step returns that very array.

    Equal numbers would not do: a step that is clipped, or waits for more rows, still estimates.
    """

    def flags(frozen: Any, sample: tuple[Any, Array], params: Params) -> Static:
        model = thaw(frozen)
        if not may_carry(model, params):
            return Static((False,) * len(jax.tree.leaves(params)))
        stats = local_sums(model, params, Rows(*sample))[0]
        with jax.disable_jit():  # A jitted step would return copies.
            stepped = model.m_step(params, stats)
        return Static(tuple(new is old for new, old in zip(*map(jax.tree.leaves, (stepped, params)), strict=True)))

    return jax.tree.unflatten(jax.tree.structure(params), jax.eval_shape(flags, frozen, sample, params).value)


def carried_entries(rows: Rows, frozen: Any, params: Params, start: Params) -> Params:
    """For each number, whether it is still that of the start, and the M step hands it on whatever the statistics."""
    stats = rows.add_shards(local_sums(thaw(frozen), params, rows)[0])
    (old, as_params), (sums, as_stats) = map(ravel_pytree, (params, stats))

    def step(old: Array, sums: Array) -> Array:
        return ravel_pytree(typed_like(params, thaw(frozen).m_step(as_params(old), as_stats(sums))))[0]

    shove = _SHOVE * jax.random.normal(jax.random.key(0), sums.shape, sums.dtype)
    with exact_products():
        slopes = jax.jvp(step, (old, sums), (jnp.ones_like(old), shove))[1]
    # Each trip through a chart rounds it.
    unmoved = jnp.isclose(old, ravel_pytree(start)[0], rtol=jnp.finfo(old.dtype).eps ** 0.5, atol=0)
    return jax.tree.map(lambda flag: flag.astype(bool), as_params(((slopes == 1) & unmoved).astype(old.dtype)))
