"""`fit`: from the user's arguments to one compiled program, and from a failure back to its cause."""

import numbers
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from jaxem.data.checks import check_finite, check_weights
from jaxem.data.convert import Dataset
from jaxem.engine.additivity import check_cut_rows
from jaxem.engine.gradients import differentiable_fit
from jaxem.engine.inputs import accept_params, check_count, check_key, load
from jaxem.engine.model import Model, Params, freeze, is_generalised, is_stochastic
from jaxem.engine.program import Inputs, Settings
from jaxem.engine.race import Race
from jaxem.engine.result import FitResult
from jaxem.trees import is_traced, take, working_dtype

# The history holds a number for every pass allowed, so this limit keeps it to tens of megabytes.
_MAX_PASSES = 10_000_000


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
    gradient: Literal["implicit", "unrolled"] = "implicit",
    race: Race | Literal["auto"] | None = "auto",
    mesh: Mesh | None = None,
    chunk_size: int | None = None,
    implementation: str = "auto",
) -> FitResult:
    """Fits a model by EM from several starts, and returns the best run.

    It works inside `jax.jit`, `jax.vmap` and `jax.grad`. Bad values raise where they can be seen, and become a
    status where they are traced.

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
        gradient: "implicit" differentiates the fixed point, and gives NaN unless the fit has reached it.
            "unrolled" differentiates the steps taken, for short runs from a good `init`, and never accelerates.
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
    accelerate = _resolve_acceleration(model, accelerate, gradient)

    dataset, shards = load(model, data, sample_weight, mesh, chunk_size, implementation)
    if hasattr(model, "check_data"):
        model.check_data(dataset)
    starts, n_init = _resolve_starts(model, dataset, key, init, n_init)
    key = check_key(key, "A stochastic model") if is_stochastic(model) else key if starts is None else None
    tolerance: Any = tol if is_traced(tol) else np.asarray(tol, working_dtype())
    settings = Settings(n_init, max_iter, accelerate, race, gradient)
    result = shards.release(differentiable_fit(settings, Inputs(shards, frozen, key, starts, tolerance)))

    if not is_traced(result):
        if np.isnan(result.lower_bound):
            check_weights(dataset.weights)
            check_finite(*dataset)
        check_cut_rows(model, result.params, dataset, shards.mesh, chunk_size)
    return result


def _resolve_acceleration(model: Model, accelerate: Any, gradient: str) -> bool:
    if accelerate not in ("auto", True, False):
        raise ValueError(f'accelerate must be "auto", True or False, not {accelerate!r}.')
    if gradient not in ("implicit", "unrolled"):
        raise ValueError(f'gradient must be "implicit" or "unrolled", not {gradient!r}.')
    if gradient == "unrolled" and is_generalised(model):
        raise ValueError('An M step by an optimiser cannot be unrolled. Use gradient="implicit".')
    for blocked, reason in (
        (not hasattr(model, "chart"), "a model with a chart method: extrapolated raw parameters can be invalid"),
        (is_stochastic(model), "an E step without noise"),
        (gradient == "unrolled", 'gradient="implicit"'),
    ):
        if blocked and accelerate not in ("auto", False):
            raise ValueError(f'accelerate=True needs {reason}. Otherwise use accelerate="auto".')
        if blocked:
            return False
    return bool(accelerate)


def _resolve_starts(model: Model, dataset: Dataset, key: Any, init: Any, n_init: int) -> tuple[Params | None, int]:
    """The user's starts with a leading axis, or None for the model's own; and their number."""
    is_function = isinstance(init, jax.tree_util.Partial) or (callable(init) and jax.tree.leaves(init) == [init])
    if init is not None and not is_function:
        return take(accept_params(model, init, dataset), None), 1
    check_key(key, "Without starting parameters as init, fit")
    if init is None:
        return None, n_init
    # Outside the compiled fit, a new function or a changed closure needs no new compilation.
    start = jax.vmap(lambda number: accept_params(model, init(jax.random.fold_in(key, number)), dataset))
    return start(jnp.arange(n_init)), n_init
