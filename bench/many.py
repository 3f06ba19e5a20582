"""Times `fit_many` beside a scikit-learn loop on 2,000 small data sets. Run `python -m bench.many`."""

import warnings

import jax
import numpy as np
from sklearn.mixture import GaussianMixture

import jaxem
from bench.measure import timed


def main() -> None:
    warnings.simplefilter("ignore")
    rng, datasets = np.random.default_rng(0), []
    for rows in rng.integers(10, 2001, size=2000):
        gap, share = rng.uniform(2, 6), rng.uniform(0.3, 0.7)
        datasets.append((rng.normal(size=rows) + gap * (rng.random(rows) < share)).astype(np.float32)[:, None])
    model, ours, theirs = jaxem.Mixture(jaxem.Gaussian(), 2), [], []

    def fit_all() -> None:
        ours.append(np.asarray(jaxem.fit_many(model, datasets, key=jax.random.key(0), n_init=1).log_likelihood))

    first, later = timed(fit_all), min(timed(fit_all) for _ in range(2))
    print(f"jaxem: {later:.2f} s, or {first:.1f} s with compilation")
    for tol in (1e-3, 1e-7):
        peer = GaussianMixture(2, tol=tol, max_iter=1000, random_state=0)
        theirs.clear()
        seconds = timed(lambda peer=peer: theirs.extend(peer.fit(x).lower_bound_ for x in datasets))
        behind = np.percentile(ours[-1] / [len(x) for x in datasets] - theirs, [1, 50, 99])
        print(f"scikit-learn, tol={tol:g}: {seconds:.1f} s ({seconds / later:.1f}×)")
        print(
            "  jaxem's log-likelihood per row is higher by {:.0e}, {:.0e}, {:.0e} (percentiles 1, 50, 99)".format(
                *behind
            )
        )


if __name__ == "__main__":
    main()
