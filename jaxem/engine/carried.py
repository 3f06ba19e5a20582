"""Arrays that a model's own M step hands on, such as a known variance. They are inputs of a fit, not estimates."""

from typing import Any

import jax
from jaxtyping import Array

from jaxem.data.rows import Rows
from jaxem.engine.model import Params, chart_of, is_generalised, thaw
from jaxem.engine.passes import local_sums
from jaxem.trees import Static


def find_carried(frozen: Any, sample: tuple[Any, Array], params: Params) -> Params:
    """For each array of the parameters, whether the M step returns that very array.

    Equal numbers would not do: a step that is clipped, or waits for more rows, still estimates.
    """

    def flags(frozen: Any, sample: tuple[Any, Array], params: Params) -> Static:
        model = thaw(frozen)
        if is_generalised(model) or (hasattr(model, "hold") and chart_of(model, params).calibrated):
            return Static((False,) * len(jax.tree.leaves(params)))
        stats = local_sums(model, params, Rows(*sample))[0]
        with jax.disable_jit():  # A jitted step would return copies.
            stepped = model.m_step(params, stats)
        return Static(tuple(new is old for new, old in zip(*map(jax.tree.leaves, (stepped, params)), strict=True)))

    return jax.tree.unflatten(jax.tree.structure(params), jax.eval_shape(flags, frozen, sample, params).value)
