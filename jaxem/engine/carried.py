"""Values that a model's own M step hands on unchanged, such as a known variance. They are inputs, not estimates."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxem.data.rows import Rows
from jaxem.engine.model import Params, Stats, chart_of, is_generalised, thaw
from jaxem.engine.passes import local_sums
from jaxem.precision import exact_products
from jaxem.trees import Static


class Carried(NamedTuple):
    """A flag for each number of the parameters, and whether any whole array is handed on."""

    entries: Params
    whole: Static


def find_carried(frozen: Any, sample: tuple[Any, Array], params: Params) -> Carried | None:
    """It is None for a model that declares what it holds, or has no M step of its own."""
    frozen, sample, params = lax.stop_gradient((frozen, sample, params))
    model = thaw(frozen)
    with exact_products():
        if is_generalised(model) or (hasattr(model, "hold") and chart_of(model, params).calibrated):
            return None
    stats = local_sums(model, params, Rows(*sample))[0]

    def slope(function: Callable[[Array], Params]) -> Params:
        return jax.jacfwd(lambda size: jax.tree.map(partial(jnp.asarray, dtype=float), function(size)))(0.0)

    def handed_on(stats: Stats) -> Params:
        by_params = slope(lambda size: model.m_step(_nudged(params, size), stats))
        by_stats = slope(lambda size: model.m_step(params, _nudged(stats, size)))
        same = jax.tree.map(jnp.equal, by_params, slope(partial(_nudged, params)))
        return jax.tree.map(lambda same, moved: same & (moved == 0), same, by_stats)

    # An empty component may keep its values too, but not once it has some statistics.
    entries = jax.tree.map(jnp.logical_and, handed_on(stats), handed_on(_nudged(stats, 1)))
    pairs = zip(*map(jax.tree.leaves, (model.m_step(params, stats), params)), strict=True)
    return Carried(entries, Static(any(new is old for new, old in pairs)))


def _nudged(tree: Any, size: Any) -> Any:
    """Each float moves by its own share of `size`, so that no two moves cancel."""
    rng = np.random.default_rng(0)

    def nudge(leaf: Array) -> Array:
        is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
        return leaf + size * jnp.asarray(rng.uniform(1, 2, leaf.shape), leaf.dtype) if is_float else leaf

    return jax.tree.map(nudge, tree)
