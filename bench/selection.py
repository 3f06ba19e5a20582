"""Times `select` over 40 models beside the scikit-learn loop, with compilation. Run `python -m bench.selection`."""

import time
import warnings

import jax
import numpy as np
from sklearn.mixture import GaussianMixture

import jaxem
from bench.workloads import Workload, make

_COVARIANCES = ("full", "tied", "diag", "spherical")


def main() -> None:
    warnings.simplefilter("ignore")
    X = make(Workload("overlapping", "full", 0, 0, dims=6, components=5), 50_000)[0]
    grid = [(covariance, k) for covariance in _COVARIANCES for k in range(1, 11)]
    started = time.perf_counter()
    selection = jaxem.select([jaxem.Mixture(jaxem.Gaussian(c), k) for c, k in grid], X, key=jax.random.key(0))
    ours = time.perf_counter() - started
    print(f"jaxem: {ours:.1f} s, and chooses {selection.model}", flush=True)
    for tol in (1e-3, 1e-6):
        started = time.perf_counter()
        fits = [
            GaussianMixture(k, covariance_type=c, tol=tol, max_iter=1000, n_init=4, random_state=0).fit(X)
            for c, k in grid
        ]
        scores, seconds = [peer.bic(X) for peer in fits], time.perf_counter() - started
        gains = np.percentile((np.array(scores) - [row.score for row in selection.table]) / 2 / len(X), [0, 50, 100])
        print(
            f"scikit-learn, tol={tol:g}: {seconds:.1f} s ({seconds / ours:.1f}×), and chooses {grid[np.argmin(scores)]}"
        )
        print(
            "  jaxem's log-likelihood per row is higher by {:.0e}, {:.0e}, {:.0e} (least, median, most)".format(*gains)
        )


if __name__ == "__main__":
    main()
