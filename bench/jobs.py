"""Times whole jobs beside scikit-learn: a first fit, starts, fits and scores. Run `python -m bench.jobs`."""

import time
import warnings
from collections.abc import Callable
from functools import partial

import jax
from sklearn.mixture import GaussianMixture

import jaxem
from bench.measure import after_a_rest
from bench.workloads import WORKLOADS, make

_RESTARTS = 4
_JOBS = {"small": 1_000, "odd-full": 150_001, "odd-diag": 99_991, "apart-tied": 100_003, "pixels": 20_000}


def best(call: Callable[[], object], repeats: int = 9) -> float:
    return after_a_rest(lambda: jax.block_until_ready(call()), repeats)


def report(job: str, ours: float, theirs: float, note: str = "") -> None:
    print(f"  {job:22}{ours * 1e3:12.1f}{theirs * 1e3:14.1f}{theirs / ours:8.1f}  {note}", flush=True)


def run(name: str, rows: int) -> None:
    workload, key = WORKLOADS[name], jax.random.key(0)
    X, k = make(workload, rows)[0], workload.components
    print(f"{name}: {workload.covariance}, N={rows:,}, D={workload.dims}, K={k}")
    model = jaxem.Mixture(jaxem.Gaussian(workload.covariance), k)
    peer = GaussianMixture(k, covariance_type=workload.covariance, n_init=_RESTARTS, random_state=0)

    started = time.perf_counter()
    result = jaxem.fit(model, X, key=key, n_init=_RESTARTS)
    first = time.perf_counter() - started
    report(
        "starts",
        best(lambda: jaxem.fit(model, X, key=key, n_init=_RESTARTS, max_iter=0), 2),
        best(lambda: peer.set_params(max_iter=0).fit(X), 1),
    )
    theirs = best(lambda: peer.set_params(tol=1e-6, max_iter=1000).fit(X), 1)
    gain = f"log-likelihood per row {float(result.log_likelihood) / rows - peer.score(X.astype(float)):+.1e}"
    report("fit, with compilation", first, theirs, gain)
    report("fit", best(lambda: jaxem.fit(model, X, key=key, n_init=_RESTARTS), 1), theirs)
    for ours, same in (("log_prob", "score_samples"), ("predict", "predict"), ("posterior", "predict_proba")):
        report(
            ours,
            best(partial(getattr(model, ours), result.params, X)),
            best(partial(getattr(peer, same), X)),
        )


def main() -> None:
    warnings.simplefilter("ignore")
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}; {_RESTARTS} restarts, tol=1e-6")
    print(f"{'':24}{'jaxem ms':>12}{'scikit-learn':>14}{'ratio':>8}")
    for name, rows in _JOBS.items():
        run(name, rows)


if __name__ == "__main__":
    main()
