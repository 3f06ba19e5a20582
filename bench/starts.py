"""How often a default fit, and scikit-learn's with as many restarts, reach the optimum that the true groups lead to.

Run `python -m bench.starts`.
"""

import warnings

import jax
import numpy as np
from sklearn import mixture

import jaxem

_ROWS, _SETS = 4001, 25
# A fit within this much of the log-likelihood has found the same maximum.
_SLACK = 4.0
# The covariances, D and K; and the ratio of the widest group that can be drawn to the narrowest.
_CASES = [(*shape, ratio) for shape in (("full", 3, 7), ("full", 9, 11), ("diag", 21, 17)) for ratio in (1, 30)]


def groups(rng: np.random.Generator, dims: int, k: int, ratio: float) -> tuple[np.ndarray, jaxem.MixtureParams]:
    """Rows from groups of uneven sizes, and their true parameters with diagonal covariances."""
    weights = 0.85 * rng.dirichlet(np.full(k, 2)) + 0.15 / k
    means = rng.normal(size=(k, dims)) * 10 / dims**0.5
    deviations = ratio ** rng.uniform(-0.5, 0.5, (k, 1)) * np.exp(0.3 * rng.normal(size=(k, dims)))
    labels = rng.choice(k, _ROWS, p=weights)
    X = rng.normal(means[labels], deviations[labels]).astype(np.float32)
    return X, jaxem.MixtureParams(weights, jaxem.GaussianParams(means, deviations**2))


def main() -> None:
    warnings.simplefilter("ignore")
    print(f"{'':32}{'jaxem':>8}{'scikit-learn':>14}")
    for covariance, dims, k, ratio in _CASES:
        model, found = jaxem.Mixture(jaxem.Gaussian(covariance), k), []
        for seed in range(_SETS):
            X, truth = groups(np.random.default_rng(seed), dims, k, ratio)
            if covariance == "full":
                matrices = truth.components.covariances[..., None] * np.eye(dims)
                truth = truth._replace(components=truth.components._replace(covariances=matrices))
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
