"""The M step of generalised EM: q is held, and an optimiser raises the expected log joint.

One gradient step for each E step would be plain gradient ascent, which can lower the bound and stalls short of the
optimum. Here only increases are accepted, so any optimiser keeps EM's guarantee. Its state lasts for one M step.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxem.data.rows import Rows
from jaxem.engine.model import Chart, Params
from jaxem.trees import choose, inner, typed_like, working_dtype, zeros_like

# An M step need not converge. It ends after this many steps of the optimiser,
_MOST_STEPS = 40
# or once this many in a row have each added less than this share to its gain.
_IDLE_STEPS, _IDLE_SHARE = 3, 1e-3
# A parameter that hardly matters has a vast natural scale. It is limited to this many times the parameter's size.
_MOST_SCALE = 1e6


class _Climb(NamedTuple):
    params: Params
    loss: Array
    slope: Params
    state: Any
    scale: Array
    gain: Array
    idle: Array
    steps: Array


def _loss_and_slope(model: Any, params: Params, held: Params, rows: Rows) -> tuple[Array, Params]:
    """Minus the expected log joint per unit of weight, with q the posterior at `held`; and its gradient."""

    def sums(data: Any, weights: Array) -> Any:
        return jax.value_and_grad(model.expected_log_joint)(params, held, data, weights), weights.sum()

    total, weight = rows.add_shards(rows.sum(sums, *rows.guess_cost(params)))
    if hasattr(model, "log_prior"):
        total = jax.tree.map(jnp.add, total, jax.value_and_grad(model.log_prior)(params))
    return jax.tree.map(lambda leaf: -leaf / weight, total)


def natural_chart(model: Any, params: Params, rows: Rows) -> Chart:
    """Coordinates in which each parameter has an information of about one per row, if the model can tell it.

    In raw units a step that suits one parameter is lost in rounding on another, and the stall passes for convergence.
    """
    scales = jax.tree.map(jnp.ones_like, params)
    if hasattr(model, "information"):

        def sums(data: Any, weights: Array) -> Any:
            return model.information(params, data, weights), weights.sum()

        information, weight = lax.stop_gradient(rows.add_shards(rows.sum(sums, 8 * rows.guess_cost(params)[0])))

        def scale(total: Array, value: Array) -> Array:
            limit = _MOST_SCALE * jnp.maximum(jnp.abs(value).max(), 1)
            return jnp.where(total > 0, jnp.minimum(lax.rsqrt(total / weight), limit), 1).astype(value.dtype)

        scales = jax.tree.map(scale, information, params)
    return Chart(
        lambda other: jax.tree.map(lambda new, old, scale: (new - old) / scale, other, params, scales),
        lambda free: jax.tree.map(lambda step, old, scale: old + step * scale, free, params, scales),
    )


def slope_in(chart: Chart, model: Any, free: Params, held: Params, rows: Rows) -> tuple[Array, Params]:
    """`_loss_and_slope` in the coordinates of a chart."""
    params, pull = jax.vjp(chart.from_free, free)
    value, slope = _loss_and_slope(model, params, held, rows)
    return value, pull(slope)[0]


def ascend(model: Any, held: Params, rows: Rows) -> Params:
    """Parameters whose expected log joint is no lower than that of `held`."""
    import optax  # It takes as long to import as JAX, and most models never need it.

    optimizer = optax.with_extra_args_support(getattr(model, "optimizer", None) or optax.lbfgs())
    held = jax.tree.map(lambda leaf: jnp.asarray(leaf, working_dtype()), held)
    chart, origin = natural_chart(model, held, rows), zeros_like(held)
    loss_and_slope = partial(slope_in, chart, model, held=held, rows=rows)

    # A line search differentiates this. The gradient is added over the chunks with the value, not traced back.
    @jax.custom_jvp
    def loss(params: Params) -> Array:
        return loss_and_slope(params)[0]

    @loss.defjvp
    def loss_tangent(primals: tuple[Params], tangents: tuple[Params]) -> tuple[Array, Array]:
        value, slope = loss_and_slope(primals[0])
        return value, inner(slope, tangents[0])

    def step(now: _Climb) -> _Climb:
        updates, state = optimizer.update(
            now.slope, now.state, now.params, value=now.loss, grad=now.slope, value_fn=loss
        )
        move = jax.tree.map(lambda update: now.scale * update, updates)
        params = typed_like(held, jax.tree.map(jnp.add, now.params, move))
        value, slope = loss_and_slope(params)
        # Near the optimum the change is lost in rounding, while the slopes at both ends still tell it.
        blurred = jnp.abs(value - now.loss) <= 8 * jnp.finfo(value.dtype).eps * (1 + jnp.abs(value))
        gain = jnp.where(blurred, -0.5 * (inner(now.slope, move) + inner(slope, move)), now.loss - value)
        idle = jnp.where(gain <= _IDLE_SHARE * now.gain, now.idle + 1, 0)
        moved = _Climb(
            params, value, slope, state, jnp.minimum(1.5 * now.scale, 1), now.gain + gain, idle, now.steps + 1
        )
        # A step that fails is tried at half the length, from a fresh state: momentum may point the wrong way.
        stayed = now._replace(state=fresh, scale=now.scale / 2, idle=now.idle + (now.gain > 0), steps=now.steps + 1)
        return choose((gain > 0) & jnp.isfinite(value + inner(slope, slope)), moved, stayed)

    fresh, zero = optimizer.init(origin), jnp.zeros((), working_dtype())
    start = _Climb(origin, *loss_and_slope(origin), fresh, zero + 1, zero, jnp.int32(0), jnp.int32(0))
    end = lax.while_loop(lambda now: (now.steps < _MOST_STEPS) & (now.idle < _IDLE_STEPS), step, start)
    return chart.from_free(end.params)
