"""Each library behind one interface, with its data already on the device.

An adapter returns `run(steps)`, which makes exactly that many EM steps from the start. It gives the number of steps
made, the log-likelihood per row at the start if the library reports it, and the covariances.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from bench.reference import Params
from bench.workloads import Workload

Run = Callable[[int], tuple[int, float, Any]]


def jaxem_fit(X: np.ndarray, start: Params, workload: Workload, gpu: bool, implementation: str = "auto") -> Run:
    import jax

    import jaxem

    model = jaxem.Mixture(jaxem.Gaussian(workload.covariance, reg_covar=workload.reg_covar or None), len(start.means))
    params, data = jaxem.MixtureParams(start.weights, jaxem.GaussianParams(*start[1:])), jax.device_put(X)
    starts = {"init": params}
    if workload.restarts > 1:
        starts = {"init": lambda key: params, "key": jax.random.key(0), "n_init": workload.restarts}

    def run(steps: int) -> tuple[int, float, Any]:
        result = jaxem.fit(
            model, data, **starts, max_iter=steps, tol=0, accelerate=False, implementation=implementation
        )
        n_iter, history, covariances = jax.device_get(
            (result.restarts.n_iter, result.history, result.params.components.covariances)
        )
        return int(n_iter.sum()), float(history[0]) / len(X), covariances

    return run


def scikit_learn(X: np.ndarray, start: Params, workload: Workload, gpu: bool) -> Run:
    import sklearn
    from sklearn.mixture import GaussianMixture

    covariances = start.covariances.astype(np.float64)
    precisions = 1 / covariances if workload.covariance == "diag" else np.linalg.inv(covariances)
    data, weights, means, precisions = (
        _tensor(a, gpu) if gpu else a for a in (X, start.weights, start.means, precisions.astype(np.float32))
    )
    sklearn.set_config(array_api_dispatch=gpu)

    def run(steps: int) -> tuple[int, float, Any]:
        fitted = GaussianMixture(
            len(means),
            covariance_type=workload.covariance,
            reg_covar=workload.reg_covar,
            weights_init=weights,
            means_init=means,
            precisions_init=precisions,
            init_params="random",
            max_iter=steps,
            tol=0,
        ).fit(data)
        return fitted.n_iter_, float(fitted.lower_bounds_[0]), fitted.covariances_.cpu() if gpu else fitted.covariances_

    return run


def gmmx(X: np.ndarray, start: Params, workload: Workload, gpu: bool) -> Run:
    import jax
    from gmmx import EMFitter, GaussianMixtureModelJax

    weights, means, covariances, data = jax.device_put((*start, X))
    model = GaussianMixtureModelJax.from_squeezed(means, covariances, weights, workload.covariance)

    def run(steps: int) -> tuple[int, float, Any]:
        result = EMFitter(max_iter=steps, tol=0.0, reg_covar=workload.reg_covar).fit(data, model)
        covariances = np.asarray(result.gmm.covariances.values).reshape(start.covariances.shape)
        return int(result.n_iter), float(result.log_likelihood), covariances

    return run


def pomegranate(X: np.ndarray, start: Params, workload: Workload, gpu: bool) -> Run:
    from pomegranate.distributions import Normal
    from pomegranate.gmm import GeneralMixtureModel

    data = _tensor(X, gpu)

    def run(steps: int) -> tuple[int, float, Any]:
        parts = [Normal(m.copy(), c.copy(), workload.covariance) for m, c in zip(*start[1:], strict=True)]
        model = GeneralMixtureModel(parts, start.weights.copy(), max_iter=steps, tol=-np.inf, check_data=False)
        model.to(data.device).fit(data)
        return steps, np.nan, np.stack([part.covs.cpu().numpy() for part in parts])

    return run


def tgmm(X: np.ndarray, start: Params, workload: Workload, gpu: bool) -> Run:
    from tgmm import GaussianMixture

    data = _tensor(X, gpu)

    def run(steps: int) -> tuple[int, float, Any]:
        weights, means, covariances = (_tensor(a.copy(), gpu) for a in start)
        fitted = GaussianMixture(
            len(means),
            covariance_type={"tied": "tied_full"}.get(workload.covariance, workload.covariance),
            reg_covar=workload.reg_covar,
            init_weights=weights,
            init_means=means,
            init_covariances=covariances,
            max_iter=steps,
            tol=1e-300,
            device=str(data.device),
        ).fit(data)
        return fitted.n_iter_, np.nan, fitted.covariances_.cpu()

    return run


def _tensor(array: np.ndarray, gpu: bool) -> Any:
    import torch

    return torch.from_numpy(array).to("cuda" if gpu else "cpu")


# name: the module that it needs, its adapter, and the covariances that it has.
LIBRARIES: dict[str, tuple[str, Callable[..., Run], tuple[str, ...]]] = {
    "jaxem": ("jaxem", jaxem_fit, ("full", "diag", "tied")),
    "jaxem-xla": ("jaxem", partial(jaxem_fit, implementation="xla"), ("full", "diag", "tied")),
    "jaxem-mosaic": ("jaxem", partial(jaxem_fit, implementation="mosaic"), ("full", "diag", "tied")),
    "scikit-learn": ("sklearn", scikit_learn, ("full", "diag", "tied")),
    "gmmx": ("gmmx", gmmx, ("full", "diag")),
    "pomegranate": ("pomegranate", pomegranate, ("full", "diag")),
    "tgmm": ("tgmm", tgmm, ("full", "diag", "tied")),
}
