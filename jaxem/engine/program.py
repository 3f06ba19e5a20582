"""The compiled part of a fit: from rows on their devices to a result."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxem.data.rows import Rows
from jaxem.data.sample import census, draw
from jaxem.data.shards import Shards
from jaxem.engine.model import INIT_ROWS, Model, Params, Stats, is_stochastic, thaw
from jaxem.engine.passes import local_sums, log_likelihood, maximise, prepared
from jaxem.engine.race import COSTLY_ROWS, Race
from jaxem.engine.restarts import run_restarts
from jaxem.engine.result import FitResult
from jaxem.engine.run import Rules
from jaxem.kernels.precision import exact_products
from jaxem.trees import take, typed_like

# Restart i starts from `fold_in(key, i)`. The sample and a stochastic E step take their keys from the other end.
_SAMPLE_STREAM, _PASS_STREAM = np.uint32(2**32 - 1), np.uint32(2**32 - 2)


class Settings(NamedTuple):
    """The static arguments of a fit."""

    n_init: int
    max_iter: int
    accelerate: bool
    race: Race | Literal["auto"] | None
    gradient: str


class Inputs(NamedTuple):
    """The traced arguments of a fit. `starts` has a leading axis, or is None for the model's own."""

    shards: Shards
    frozen: Any
    key: Array | None
    starts: Params | None
    tol: Array


class Origin(NamedTuple):
    """Where the returned parameters came from: which restart, and after how many passes."""

    number: Int[Array, ""]
    passes: Int[Array, ""]


def solve(settings: Settings, inputs: Inputs) -> tuple[FitResult, Origin]:
    n_init, max_iter, accelerate, race, _ = settings
    give_up = race == "auto" and inputs.shards.n_rows >= COSTLY_ROWS and min(n_init, max_iter) > 1

    def run(model: Model, rows: Rows, start: Callable[[Array], Params], totals: Any, key: Any, tol: Array) -> Any:
        rules = Rules(max_iter, accelerate, give_up, tol, totals.weight, pass_key(model, key))
        shapes = _shapes(model, rows, jax.eval_shape(start, jnp.zeros((), int)), rules.key)

        def typed_start(number: Array) -> Params:
            return typed_like(shapes[0], start(number))

        cut = race if isinstance(race, Race) else None
        best, restarts = run_restarts(model, rows, totals, rules, typed_start, shapes, n_init, cut)
        (params, _, bound, data_bound, passes), (_, status, n_iter) = best.kept, best.summary
        total = log_likelihood(model, params, rows, data_bound)
        result = FitResult(params, total, bound, n_iter, status, best.history, restarts, best.health)
        return result, Origin(best.number, passes)

    return on_devices(run, inputs, inputs.key, inputs.tol)


def on_devices(function: Callable[..., Any], inputs: Inputs, *args: Any) -> Any:
    """`function(model, rows, start, census, *args)` on each device, with the model prepared for the data."""

    def on_device(rows: Rows, frozen: Any, key: Any, starts: Params | None, *args: Any) -> Any:
        model, n_rows = thaw(frozen), inputs.shards.n_rows
        sample: tuple[Any, Any] = None, None
        with exact_products():
            totals = census(rows, n_rows)
            if starts is None or hasattr(model, "prepare"):
                sample_key = None if starts is not None else jax.random.fold_in(key, _SAMPLE_STREAM)
                sample = draw(rows, n_rows, totals, sample_key, getattr(model, "init_rows", INIT_ROWS))
            model = prepared(model, rows, sample[0])
            start = _own_starts(model, sample, key) if starts is None else partial(take, starts)
            return function(model, rows, start, totals, *args)

    return inputs.shards.run(on_device, inputs.frozen, inputs.key, inputs.starts, *args)


def pass_key(model: Model, key: Any) -> Array | None:
    return jax.random.fold_in(key, _PASS_STREAM) if is_stochastic(model) else None


def _own_starts(model: Model, sample: tuple[Any, Any], key: Array) -> Callable[[Array], Params]:
    @jax.jit
    def start(number: Array) -> Params:
        arguments = (jax.random.fold_in(key, number), *sample)
        return model.nth_init(*arguments, number) if hasattr(model, "nth_init") else model.init(*arguments)

    return start


def _shapes(model: Model, rows: Rows, start: Params, key: Array | None) -> tuple[Params, Stats]:
    """The types of the parameters and statistics in the loop. A start may be narrower, such as an integer."""

    def step(params: Params) -> tuple[Params, Stats]:
        stats, _ = local_sums(model, params, rows, key)
        return maximise(model, params, stats, rows), stats

    stepped, stats = jax.eval_shape(step, start)
    before, after = (jax.tree.map(jnp.shape, params) for params in (start, stepped))
    if [(path, leaf.shape) for path, leaf in jax.tree.leaves_with_path(start)] != [
        (path, leaf.shape) for path, leaf in jax.tree.leaves_with_path(stepped)
    ]:
        raise ValueError(f"m_step must return parameters like the start, with shapes {before}, not {after}.")
    return jax.tree.map(lambda a, b: jax.ShapeDtypeStruct(a.shape, jnp.result_type(a, b)), start, stepped), stats
