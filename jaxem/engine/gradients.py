"""Derivatives of a fit with respect to its data, weights, model and start.

Implicit: at convergence θ = M(θ, a) for an EM step M and inputs a, so dθ solves (I − ∂M/∂θ) dθ = ∂M/∂a da. That needs
no record of the iterations. Unrolled: the steps that the winner took are replayed and differentiated.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.scipy.sparse.linalg import gmres
from jaxtyping import Array

from jaxem.data.rows import Rows
from jaxem.engine.carried import carried_entries, find_carried, may_carry
from jaxem.engine.generalised import natural_chart, slope_in
from jaxem.engine.model import Chart, Model, Params, chart_of, is_generalised, is_stochastic, thaw
from jaxem.engine.passes import local_sums, log_likelihood, log_prior, maximise
from jaxem.engine.plan import Settings
from jaxem.engine.program import Inputs, Origin, solve
from jaxem.engine.result import FitResult, Status
from jaxem.engine.setup import Setup, set_up
from jaxem.engine.units import natural_units
from jaxem.precision import exact_products
from jaxem.trees import any_in_batch, choose, typed_like

# GMRES makes one pass over the data for each vector. It keeps this many, and restarts at most this often.
_KRYLOV_VECTORS, _KRYLOV_RESTARTS = 40, 25

Scored = tuple[Params, Array, Array]


@partial(jax.jit, static_argnums=0)
def differentiable_fit(settings: Settings, inputs: Inputs) -> FitResult:
    return _fit(settings, inputs)[0]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fit(settings: Settings, inputs: Inputs) -> tuple[FitResult, Origin]:
    return solve(settings, inputs)


@_fit.defjvp
def _fit_tangent(settings: Settings, primals: tuple[Inputs], tangents: tuple[Inputs]) -> tuple[Any, Any]:
    """Tangents for `params`, `log_likelihood` and `lower_bound`. The rest of a result is a record, and has none."""
    result, origin = out = _fit(settings, *primals)
    inputs, change = (tree._replace(source=tree.source.for_derivatives()) for tree in (*primals, *tangents))
    if settings.gradient == "unrolled":
        params, total, bound = jax.jvp(
            partial(_replay, settings.max_iter, result.params, origin), (inputs,), (change,)
        )[1]
    else:
        params, total, bound = _implicit(result, origin, inputs, change)
    zero_result, zero_origin = jax.tree.map(_no_tangent, out)
    return out, (replace(zero_result, params=params, log_likelihood=total, lower_bound=bound), zero_origin)


def _no_tangent(leaf: Array) -> Any:
    return jnp.zeros_like(leaf) if jnp.issubdtype(leaf.dtype, jnp.inexact) else np.zeros(leaf.shape, jax.dtypes.float0)


def _scored(inputs: Inputs, setup: Setup, params: Params, key: Array | None = None) -> Scored:
    def bounds(rows: Rows, frozen: Any, params: Params, key: Array | None) -> tuple[Array, Array]:
        data_bound = rows.add_shards(local_sums(thaw(frozen), params, rows, key)[1])
        return data_bound, data_bound + log_prior(thaw(frozen), params)

    data_bound, bound = inputs.source.run(bounds, setup.frozen, params, key)
    return params, log_likelihood(inputs.source, setup.frozen, params, data_bound), bound


def _replay(max_iter: int, like: Params, origin: Origin, inputs: Inputs) -> Scored:
    def run(rows: Rows, setup: Setup, origin: Origin) -> Params:
        def em_step(params: Params, index: Array) -> Params:
            stats, _ = rows.add_shards(local_sums(setup.model, params, rows, setup.pass_key(origin.number, index)))
            return typed_like(like, maximise(setup.model, params, stats, rows))

        @partial(jax.checkpoint, prevent_cse=False)
        def step(params: Params, index: Array) -> tuple[Params, None]:
            taken = index < origin.passes
            stepped = lax.cond(any_in_batch(taken), em_step, lambda params, _: params, params, index)
            return choose(taken, stepped, params), None

        return lax.scan(step, typed_like(like, setup.start(origin.number)), jnp.arange(max_iter))[0]

    setup = set_up(*inputs[:-1])
    return _scored(inputs, setup, inputs.source.run(run, setup, origin), setup.pass_key(*origin))


def _carried(inputs: Inputs, setup: Setup, fitted: Params, origin: Origin) -> Params | None:
    """Marks the numbers that come from the start. With None, the model's own start need not be differentiable."""
    whole = find_carried(setup.frozen, setup.sample, fitted)
    if inputs.starts is None or not may_carry(setup.model, fitted):
        return whole if any(jax.tree.leaves(whole)) else None
    source, *rest = lax.stop_gradient((inputs.source, setup.frozen, fitted, setup.start(origin.number)))
    return jax.tree.map(jnp.logical_or, whole, source.run(carried_entries, *rest))


def _implicit(result: FitResult, origin: Origin, inputs: Inputs, change: Inputs) -> Scored:
    model = thaw(inputs.frozen)
    if is_stochastic(model):
        raise ValueError('A stochastic E step has no fixed point to differentiate. Use gradient="unrolled".')

    with exact_products():
        to_free, _, calibrated = chart_of(model, result.params)
        zero, unravel = ravel_pytree(to_free(result.params))
    zero, units, size = jnp.zeros_like(zero), jnp.ones_like(zero), jnp.ones_like(zero)
    frozen, _, sample, *_ = setup = set_up(*inputs[:-1])
    carried = _carried(inputs, setup, result.params, origin)
    if not (calibrated or is_generalised(model)):  # The latter gets a chart in its natural units below.
        units, size = natural_units(frozen, sample, result.params)

    def near(function: Callable[..., Any], free: Array, inputs: Inputs) -> Any:
        def run(rows: Rows, setup: Setup, free: Array, fitted: Params, number: Array) -> Any:
            model, still = setup.model, thaw(lax.stop_gradient(setup.frozen))
            if is_generalised(model):
                data, weights = lax.stop_gradient((rows.data, rows.weights))
                chart = natural_chart(still, fitted, replace(rows, data=data, weights=weights))
            else:
                chart = chart_of(still, fitted)
            params = typed_like(fitted, chart.from_free(unravel(free * units)))
            # Fixed fields are inputs and not unknowns, or I − ∂M/∂θ would be singular.
            if hasattr(model, "hold") and inputs.starts is not None:
                params = model.hold(params, setup.start(number))
            if carried is not None:
                start = typed_like(fitted, setup.start(number))
                params = jax.tree.map(jnp.where, carried, start, params)
            return function(model, params, rows, chart)

        return inputs.source.run(run, set_up(*inputs[:-1]), free, result.params, origin.number)

    def score(free: Array, inputs: Inputs) -> Scored:
        return _scored(inputs, set_up(*inputs[:-1]), near(lambda model, params, *_: params, free, inputs))

    def em_step(model: Model, params: Params, rows: Rows, chart: Chart) -> Array:
        if is_generalised(model):  # A gradient step has the same fixed points, and no inner loop.
            free = chart.to_free(params)
            return ravel_pytree(free)[0] - ravel_pytree(slope_in(chart, model, free, params, rows)[1])[0]
        stepped = model.m_step(params, rows.add_shards(local_sums(model, params, rows)[0]))
        return ravel_pytree(chart.to_free(stepped))[0] / units

    residual, push = jax.jvp(partial(near, em_step, zero), (inputs,), (change,))
    _, pull = jax.linearize(lambda free: near(em_step, free, inputs), zero)
    solver = partial(_solve, rounds=1 if calibrated else 2)
    move = lax.custom_linear_solve(lambda free: free - pull(free), push, solver, solver)
    tangents = jax.jvp(score, (zero, inputs), (move, change))[1]

    # With tol=0 a run ends as MAX_ITER wherever it is, so its last step must tell.
    at_rest = (jnp.abs(residual) <= jnp.finfo(zero.dtype).eps ** (2 / 3) * size).all()
    reached = result.converged | ((result.status == Status.MAX_ITER) & at_rest)
    factor = jnp.where(reached, 1, jnp.nan)
    return jax.tree.map(lambda tangent: tangent if tangent.dtype == jax.dtypes.float0 else factor * tangent, tangents)


def _solve(matvec: Callable[[Array], Array], target: Array, rounds: int) -> Array:
    """The solution, or NaN if GMRES does not reach it.

    Its tolerance follows the largest entry. Where the units may be off, a further round solves for what that hid.
    """
    eps = float(jnp.finfo(target.dtype).eps)
    options = {"tol": eps**0.7, "restart": _KRYLOV_VECTORS, "maxiter": _KRYLOV_RESTARTS, "solve_method": "incremental"}

    def refine(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        found, rest = carry
        size = jnp.abs(rest).max()
        with exact_products():
            found += size * gmres(matvec, rest / jnp.where(size > 0, size, 1), **options)[0]
        return found, target - matvec(found)

    found, rest = lax.fori_loop(0, rounds, refine, (jnp.zeros_like(target), target))
    return jnp.where(jnp.abs(rest).max() <= eps**0.4 * jnp.abs(target).max(), found, jnp.nan)
