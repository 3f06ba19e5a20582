"""How often a default fit, and scikit-learn's with as many restarts, reach the optimum that the true groups lead to.

Run `python -m bench.starts`.
"""

import warnings

import jax
import numpy as np
from sklearn import mixture

import jaxem
from bench.workloads import uneven_groups

_ROWS, _SETS = 4001, 25
# A fit within this much of the log-likelihood has found the same maximum.
_SLACK = 4.0
# The covariances, D and K; and the ratio of the widest group that can be drawn to the narrowest.
_CASES = [(*shape, ratio) for shape in (("full", 3, 7), ("full", 9, 11), ("diag", 21, 17)) for ratio in (1, 30)]


def main() -> None:
    warnings.simplefilter("ignore")
    print(f"{'':32}{'jaxem':>8}{'scikit-learn':>14}")
    for covariance, dims, k, ratio in _CASES:
        model, found = jaxem.Mixture(jaxem.Gaussian(covariance), k), []
        for seed in range(_SETS):
            X, (weights, means, variances) = uneven_groups(np.random.default_rng(seed), _ROWS, dims, k, ratio)
            covariances = variances[..., None] * np.eye(dims) if covariance == "full" else variances
            truth = jaxem.MixtureParams(weights, jaxem.GaussianParams(means, covariances))
            ours, best = jaxem.fit(model, X, key=jax.random.key(seed)), jaxem.fit(model, X, init=truth)
            peer = mixture.GaussianMixture(
                k, covariance_type=covariance, n_init=4, tol=1e-5, max_iter=1000, random_state=seed
            )
            totals = np.array([ours.log_likelihood, peer.fit(X).score(X) * _ROWS])
            found.append(totals > best.log_likelihood - _SLACK)
        shares = np.mean(found, axis=0)
        print(f"{f'{covariance}, D={dims}, K={k}, widths {ratio}:1':32}{shares[0]:8.0%}{shares[1]:14.0%}", flush=True)


if __name__ == "__main__":
    main()
