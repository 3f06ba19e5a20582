"""`fit`: from the user's arguments to one compiled program, and from a failure back to its cause."""

import numbers
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from jaxem.data.checks import check_finite, check_weights
from jaxem.data.convert import Dataset
from jaxem.data.rows import Rows
from jaxem.data.sample import census, draw
from jaxem.data.shards import Shards
from jaxem.engine.inputs import accept_params, check_count, load
from jaxem.engine.model import Model, Params, Stats, freeze, thaw
from jaxem.engine.race import COSTLY_ROWS, Race
from jaxem.engine.restarts import run_restarts
from jaxem.engine.result import FitResult
from jaxem.engine.run import Rules
from jaxem.engine.steps import local_sums
from jaxem.kernels.precision import exact_products
from jaxem.trees import is_traced, take, working_dtype

# The rows that a start sees, unless the model's `init_rows` asks for more.
_INIT_ROWS = 8192
# The history holds a number for every pass allowed, so this limit keeps it to tens of megabytes.
_MAX_PASSES = 10_000_000


class _Settings(NamedTuple):
    n_init: int
    max_iter: int
    accelerate: bool
    race: Race | Literal["auto"] | None


def fit(
    model: Model,
    data: Any,
    *,
    key: Array | None = None,
    init: Params | Callable[[Array], Params] | None = None,
    sample_weight: Any = None,
    n_init: int = 4,
    max_iter: int = 1000,
    tol: float | Array = 1e-6,
    accelerate: bool | Literal["auto"] = "auto",
    race: Race | Literal["auto"] | None = "auto",
    mesh: Mesh | None = None,
    chunk_size: int | None = None,
    implementation: str = "auto",
) -> FitResult:
    """Fits a model by EM from several starts, and returns the best run.

    It works inside `jax.jit` and `jax.vmap`. Bad values raise where they can be seen, and become a status where
    they are traced.

    Args:
        model: A `Model`, such as a `Mixture`.
        data: An array (N, D) or (N,), a DataFrame, or a pytree of arrays with one leading row axis.
        key: The random key for the starts. Restart i is the same for any `n_init`.
        init: Starting parameters, for one run and no key; or a function `key -> params` in place of the model's.
        sample_weight: (N,) Not negative. A row of weight zero affects nothing, whatever it holds.
        n_init: The number of restarts.
        max_iter: The most passes over the data for each restart.
        tol: Stop when the gain still to come in the bound, per unit of weight, is estimated to be below this.
            `tol=0, accelerate=False, max_iter=n` runs exactly n textbook EM steps.
        accelerate: Whether to extrapolate with SQUAREM. "auto" does if the model has a `chart`.
        race: Which restarts to finish. "auto" gives up, from 50,000 rows on, those that crawl along far behind a
            converged one. None finishes all. A `Race` finishes only the best few.
        mesh: Devices to spread the rows over. Data that is already sharded is used as it lies.
        chunk_size: Rows to work on at a time. By default it follows from the shapes and the back end.
        implementation: "auto" picks the fastest path that is accurate here. "xla" or "mosaic" insists, or raises.

    Example:
        >>> import jax, jaxem
        >>> model = jaxem.Mixture(jaxem.Gaussian(), n_components=2)
        >>> result = jaxem.fit(model, [0.0, 1.0, 2.0, 20.0, 21.0, 22.0], key=jax.random.key(0))
        >>> sorted(round(mean) for mean in result.params.components.means.ravel().tolist()), bool(result.converged)
        ([1, 21], True)
    """
    frozen = freeze(model)
    n_init, max_iter = check_count("n_init", n_init), check_count("max_iter", max_iter, least=0)
    if max_iter > _MAX_PASSES:
        raise ValueError(f"max_iter is {max_iter:,}, and the limit is {_MAX_PASSES:,}.")
    if not is_traced(tol) and not (isinstance(tol, numbers.Real | jax.Array) and 0 <= tol < np.inf):
        raise ValueError(f"tol must be a number that is zero or more, not {tol!r}.")
    if race not in (None, "auto") and not isinstance(race, Race):
        raise TypeError(f'race must be "auto", None or a jaxem.Race, not {race!r}.')
    accelerate = _resolve_acceleration(model, accelerate)

    dataset, shards = load(model, data, sample_weight, mesh, chunk_size, implementation)
    if hasattr(model, "check_data"):
        model.check_data(dataset)
    key, starts, n_init = _resolve_starts(model, dataset, key, init, n_init)
    tolerance = tol if is_traced(tol) else np.asarray(tol, working_dtype())
    result = shards.release(_fit(_Settings(n_init, max_iter, accelerate, race), frozen, shards, key, starts, tolerance))

    if not is_traced(result) and np.isnan(result.lower_bound):
        check_weights(dataset.weights)
        check_finite(*dataset)
    return result


def _resolve_acceleration(model: Model, accelerate: Any) -> bool:
    if accelerate not in ("auto", True, False):
        raise ValueError(f'accelerate must be "auto", True or False, not {accelerate!r}.')
    if accelerate != "auto" and accelerate and not hasattr(model, "chart"):
        raise ValueError(
            f"accelerate=True needs a model with a chart method, which {type(model).__name__} lacks: "
            'extrapolated raw parameters can be invalid and still score well. Add one, or use accelerate="auto".'
        )
    return bool(accelerate) and hasattr(model, "chart")


def _resolve_starts(model: Model, dataset: Dataset, key: Any, init: Any, n_init: int) -> tuple[Any, Params | None, int]:
    """The key for the model's own starts, or the user's starts with a leading axis; and their number."""
    is_function = isinstance(init, jax.tree_util.Partial) or (callable(init) and jax.tree.leaves(init) == [init])
    if init is not None and not is_function:
        return None, take(accept_params(model, init, dataset), None), 1
    if key is None:
        raise ValueError("fit needs key=jax.random.key(seed) for random starts, or starting parameters as init.")
    if not hasattr(key, "dtype") or (key.dtype != np.uint32 and not jnp.issubdtype(key.dtype, jax.dtypes.prng_key)):
        raise TypeError(f"key must come from jax.random.key(seed), and {key!r} does not.")
    if init is None:
        return key, None, n_init
    # Outside the compiled fit, a new function or a changed closure needs no new compilation.
    start = jax.vmap(lambda number: accept_params(model, init(jax.random.fold_in(key, number)), dataset))
    return None, start(jnp.arange(n_init)), n_init


@partial(jax.jit, static_argnums=0)
def _fit(settings: _Settings, frozen: Any, shards: Shards, key: Any, starts: Params | None, tol: Array) -> FitResult:
    def on_device(rows: Rows, frozen: Any, key: Any, starts: Params | None, tol: Array) -> FitResult:
        model = thaw(frozen)
        totals = census(rows, shards.n_rows)
        if starts is None or hasattr(model, "prepare"):
            sample_key = None if key is None else jax.random.fold_in(key, np.uint32(2**32 - 1))
            sample = draw(rows, shards.n_rows, totals, sample_key, max(_INIT_ROWS, getattr(model, "init_rows", 0)))
        if hasattr(model, "prepare"):
            model = model.prepare(sample[0], rows)
        raw_start = _own_starts(model, sample, key) if starts is None else partial(take, starts)
        shapes = _shapes(model, rows, jax.eval_shape(raw_start, jnp.zeros((), int)))

        def start(number: Array) -> Params:
            return jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), raw_start(number), shapes[0])

        give_up = (
            settings.race == "auto" and shards.n_rows >= COSTLY_ROWS and min(settings.n_init, settings.max_iter) > 1
        )
        rules = Rules(settings.max_iter, settings.accelerate, give_up, tol, totals.weight)
        race = settings.race if isinstance(settings.race, Race) else None
        return run_restarts(model, rows, totals, rules, start, shapes, settings.n_init, race)

    with exact_products():
        return shards.run(on_device, frozen, key, starts, tol)


def _own_starts(model: Model, sample: tuple[Any, Array], key: Array) -> Callable[[Array], Params]:
    @jax.jit
    def start(number: Array) -> Params:
        arguments = (jax.random.fold_in(key, number), *sample)
        return model.nth_init(*arguments, number) if hasattr(model, "nth_init") else model.init(*arguments)

    return start


def _shapes(model: Model, rows: Rows, start: Params) -> tuple[Params, Stats]:
    """The types of the parameters and statistics in the loop. A start may be narrower, such as an integer."""

    def step(params: Params) -> tuple[Params, Stats]:
        stats, _ = local_sums(model, params, rows)
        return model.m_step(params, stats), stats

    stepped, stats = jax.eval_shape(step, start)
    before, after = (jax.tree.map(jnp.shape, params) for params in (start, stepped))
    if [(path, leaf.shape) for path, leaf in jax.tree.leaves_with_path(start)] != [
        (path, leaf.shape) for path, leaf in jax.tree.leaves_with_path(stepped)
    ]:
        raise ValueError(f"m_step must return parameters like the start, with shapes {before}, not {after}.")
    return jax.tree.map(lambda a, b: jax.ShapeDtypeStruct(a.shape, jnp.result_type(a, b)), start, stepped), stats
