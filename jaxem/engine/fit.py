"""`fit`: from the user's arguments to compiled programs, and from a failure back to its cause."""

import numbers
import os
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from jaxem.data import hosts
from jaxem.data.dataset import Dataset
from jaxem.engine.additivity import check_cut_rows
from jaxem.engine.checkpoint import Checkpoint, Keeper
from jaxem.engine.driver import drive
from jaxem.engine.gradients import differentiable_fit
from jaxem.engine.identity import describe_arguments
from jaxem.engine.inputs import (
    Loaded,
    accept_params,
    check_count,
    check_data,
    check_key,
    check_placement,
    explain,
    load,
)
from jaxem.engine.model import Model, Params, freeze, is_generalised, is_stochastic
from jaxem.engine.plan import Settings
from jaxem.engine.program import Inputs, Job
from jaxem.engine.race import Race
from jaxem.engine.result import FitResult, Status
from jaxem.engine.setup import sample_key
from jaxem.engine.stopping import TOL, Change
from jaxem.trees import is_eager, is_traced, take, working_dtype

# The history holds a number for every pass allowed, so this limit keeps it to tens of megabytes.
_MAX_PASSES = 10_000_000


class Starts(NamedTuple):
    """As `init`, the parameters of each restart."""

    each: list[Params]


def fit(
    model: Model,
    data: Any,
    *,
    key: Array | None = None,
    init: Params | Callable[[Array], Params] | None = None,
    sample_weight: Any = None,
    n_init: int = 4,
    max_iter: int = 1000,
    tol: float | Array = TOL,
    accelerate: bool | Literal["auto"] = "auto",
    gradient: Literal["implicit", "unrolled"] = "implicit",
    race: Race | Literal["auto"] | None = "auto",
    mesh: Mesh | None = None,
    chunk_size: int | None = None,
    implementation: str = "auto",
    progress: bool = False,
    checkpoint: str | os.PathLike | Checkpoint | None = None,
) -> FitResult:
    """Fits a model by EM from several starts, and returns the best run.

    It works inside `jax.jit`, `jax.vmap` and `jax.grad`. Bad values raise where they can be seen, and become a
    status where they are traced.

    Args:
        model: A `Model`, such as a `Mixture`.
        data: An array (N, D) or (N,), a DataFrame, or a pytree of arrays with one leading row axis. A `Stream`,
            a memmap, an h5py or zarr array, or an array too large for the device is read a block at a time.
        key: The random key for the starts. Restart i is the same for any `n_init`.
        init: Starting parameters, for one run and no key; or a function `key -> params` in place of the model's.
        sample_weight: (N,) Not negative. A row of weight zero affects nothing, whatever it holds.
        n_init: The number of restarts.
        max_iter: The most passes over the data for each restart.
        tol: Stop when the gain still to come in the bound, per unit of weight, is estimated to be below this.
            `tol=0, accelerate=False, max_iter=n` runs exactly n textbook EM steps.
        accelerate: Whether to extrapolate from EM's steps. "auto" does if the model has a `chart`.
        gradient: "implicit" differentiates the fixed point, and gives NaN unless the fit has reached it.
            "unrolled" differentiates the steps taken, for short runs from a good `init`, and never accelerates.
        race: Which restarts to finish. "auto" gives up, from 50,000 rows on, those that crawl along far behind a
            converged one. None finishes all. A `Race` finishes only the best few.
        mesh: Devices to spread the rows over, and with a second axis the restarts. Data that is already sharded is
            used as it lies. If the mesh spans several processes, each gives its own rows.
        chunk_size: Rows to work on at a time. By default it follows from the shapes and the back end.
        implementation: "auto" picks the fastest path that is accurate here. "xla" or "mosaic" insists, or raises.
        progress: Whether to show a bar with the bound and the restarts still running. Not inside `jit`.
        checkpoint: A file, or a `Checkpoint`, in which to keep the fit's state. The same call then resumes from it.

    Examples:
        >>> import jax, jaxem
        >>> model = jaxem.Mixture(jaxem.Gaussian(), n_components=2)
        >>> result = jaxem.fit(model, [0.0, 1.0, 2.0, 20.0, 21.0, 22.0], key=jax.random.key(0))
        >>> sorted(round(mean) for mean in result.params.components.means.ravel().tolist()), bool(result.converged)
        ([1, 21], True)
    """
    with hosts.together(mesh):
        frozen, placement = freeze(model), check_placement(mesh, chunk_size, implementation)
        settings = _check_settings(model, n_init, max_iter, accelerate, race, gradient)
        if isinstance(tol, Change):
            settings, tol = settings._replace(accelerate=False, by_change=True), tol.size
        if not is_traced(tol) and not (isinstance(tol, numbers.Real | jax.Array) and 0 <= tol < np.inf):
            raise ValueError(f"tol must be a number that is zero or more, not {tol!r}.")
        if checkpoint is not None and not isinstance(checkpoint, Checkpoint):
            checkpoint = Checkpoint(checkpoint)
        if init is None or is_function(init):
            check_key(key, "Without starting parameters as init, fit")
        else:
            settings = settings._replace(n_init=len(init.each) if isinstance(init, Starts) else 1)
        if is_stochastic(model):
            check_key(key, "A stochastic model")

    drawing = partial(sample_key, key if init is None else None)
    loaded = load(model, data, sample_weight, placement, (frozen, key, init, tol), drawing, settings.n_init > 1)
    with hosts.together(loaded.source.mesh):
        check_data(model, loaded.example, loaded.parts)
        starts = None if init is None else _given_starts(model, loaded.example, key, init, settings.n_init)
    tolerance: Any = tol if is_traced(tol) else np.asarray(tol, working_dtype())
    inputs = Inputs(loaded.source, frozen, key if init is None or is_stochastic(model) else None, starts, tolerance)
    if is_eager(inputs):
        return _fit_from_host(model, loaded, settings, inputs, checkpoint, progress)
    if checkpoint is not None:
        raise TypeError("A checkpoint is written by Python, so it cannot be used inside jit, vmap or grad.")
    return differentiable_fit(settings, inputs)


def _fit_from_host(
    model: Model, loaded: Loaded, settings: Settings, inputs: Inputs, checkpoint: Checkpoint | None, progress: bool
) -> FitResult:
    source, mesh = loaded.source, loaded.source.mesh
    arguments = describe_arguments(settings, inputs) if checkpoint or hosts.spans_hosts(mesh) else {}
    for name, text in (arguments | {"choice of a checkpoint or none": str(checkpoint is None)}).items():
        hosts.check_same(mesh, name, text)
    job = Job(settings, inputs._replace(source=source.resident()))
    if hosts.spans_hosts(mesh) and job.setup.sample[1].size >= source.n_rows:  # Only the sample shows all the rows.
        with hosts.together(mesh):
            data, weights = jax.device_get(job.setup.sample)
            check_data(model, loaded.example._replace(data=data, weights=weights, whole=True), loaded.parts)
    keeper = None if checkpoint is None else Keeper(checkpoint, job, arguments)
    result = source.release(job.result(drive(job, keeper, progress))[0])
    if np.isnan(float(result.lower_bound)):
        with hosts.together(mesh):
            explain(model, loaded.parts)
        if int(result.status) == Status.INVALID_INPUT:
            raise ValueError(result.message)
    check_cut_rows(model, result.params, loaded.example, mesh, source.chunk_size)
    return result


def _check_settings(model: Model, n_init: Any, max_iter: Any, accelerate: Any, race: Any, gradient: str) -> Settings:
    n_init, max_iter = check_count("n_init", n_init), check_count("max_iter", max_iter, least=0)
    if max_iter > _MAX_PASSES:
        raise ValueError(f"max_iter is {max_iter:,}, and the limit is {_MAX_PASSES:,}.")
    if race not in (None, "auto") and not isinstance(race, Race):
        raise TypeError(f'race must be "auto", None or a jaxem.Race, not {race!r}.')
    return Settings(n_init, max_iter, _resolve_acceleration(model, accelerate, gradient), race, gradient)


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


def is_function(init: Any) -> bool:
    return isinstance(init, jax.tree_util.Partial) or (callable(init) and jax.tree.leaves(init) == [init])


def _given_starts(model: Model, example: Dataset, key: Any, init: Any, n_init: int) -> Params:
    """The user's starts, with a leading axis."""
    if isinstance(init, Starts):
        return jax.tree.map(lambda *leaves: np.stack(leaves), *(accept_params(model, p, example) for p in init.each))
    if not is_function(init):
        return take(accept_params(model, init, example), None)
    # Outside the compiled fit, a new function or a changed closure needs no new compilation.
    start = jax.vmap(lambda number: accept_params(model, init(jax.random.fold_in(key, number)), example))
    return start(jnp.arange(n_init))
