"""Times each feature through each interface beside its best peer: the first call, which compiles, and later ones.

Run `python -m bench.features`, or name some of its groups. Both libraries get the same restarts and `tol=1e-6`.
"""

import logging
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import jax
import numpy as np
from sklearn import decomposition, mixture

import jaxem
from bench.measure import after_a_rest
from bench.workloads import Workload, make

KEY = jax.random.key(0)
THOROUGH = {"tol": 1e-6, "max_iter": 1000, "random_state": 0}
# What is timed, jaxem's call, and the peer's if there is one.
Jobs = Iterator[tuple[str, Callable[[], object], Callable[[], object] | None]]


def clusters(rows: int, dims: int, components: int, covariance: str = "full") -> np.ndarray:
    return make(Workload("overlapping", covariance, 0, 0, dims, components), rows)[0]


def gaussian(rows: int, dims: int, k: int, covariance: str) -> Jobs:
    X, model = clusters(rows, dims, k, covariance), jaxem.Mixture(jaxem.Gaussian(covariance), k)
    peer = mixture.GaussianMixture(k, covariance_type=covariance, n_init=8, **THOROUGH)
    estimator, fits = jaxem.sklearn.GaussianMixture(k, covariance_type=covariance, n_init=8, **THOROUGH), []
    stream = jaxem.Stream(lambda: iter(np.array_split(X, 7)))
    yield "fit, 8 restarts", lambda: fits.append(jaxem.fit(model, X, key=KEY, n_init=8)), lambda: peer.fit(X)
    yield "  as an estimator", lambda: estimator.fit(X), ...
    yield "  from a stream", lambda: jaxem.fit(model, stream, key=KEY, n_init=8), ...
    params = fits[0].params
    for ours, theirs in (("log_prob", "score_samples"), ("posterior", "predict_proba"), ("predict", "predict")):
        yield ours, partial(getattr(model, ours), params, X), partial(getattr(peer, theirs), X)
        yield "  as an estimator", partial(getattr(estimator, theirs), X), ...
    yield "sample", lambda: model.sample(params, KEY, rows), lambda: peer.sample(rows)


def others() -> Jobs:
    X = clusters(30_011, 9, 4)
    bayesian = mixture.BayesianGaussianMixture(n_components=6, n_init=4, **THOROUGH | {"tol": 1e-6 * len(X)})
    yield (
        "variational fit",
        partial(jaxem.fit, jaxem.VariationalMixture(jaxem.Gaussian(), 6), X, key=KEY),
        partial(bayesian.fit, X),
    )

    rng = np.random.default_rng(0)
    wide = (rng.normal(size=(20_011, 7)) @ rng.normal(size=(7, 150)) + rng.normal(size=(20_011, 150))).astype("f")
    peer = decomposition.FactorAnalysis(7, tol=1e-6 * len(wide))
    yield "factor analysis", partial(jaxem.fit, jaxem.FactorAnalysis(7), wide, key=KEY), partial(peer.fit, wide)

    from hmmlearn.hmm import GaussianHMM

    model = jaxem.HMM(jaxem.Gaussian("diag"), 4)
    emissions = jaxem.GaussianParams(1.5 * rng.normal(size=(4, 3)), np.ones((4, 3)))
    truth = jaxem.HMMParams(np.full(4, 0.25), 0.8 * np.eye(4) + 0.05, emissions)
    steps = np.asarray(model.sample(truth, KEY, 100_003)[0])
    peers = [
        GaussianHMM(4, n_iter=1000, tol=1e-6 * len(steps), implementation="scaling", random_state=i) for i in range(4)
    ]
    yield "HMM fit", partial(jaxem.fit, model, steps, key=KEY), lambda: [peer.fit(steps) for peer in peers]
    yield "HMM predict", partial(model.predict, truth, steps), partial(peers[0].predict, steps)
    yield "HMM sample", partial(model.sample, truth, KEY, 10_000), partial(peers[0].sample, 10_000)


def extremes() -> Jobs:
    """Very wide rows, many symbols and many sequences. Each fit is one start and five plain steps."""
    from hmmlearn.hmm import CategoricalHMM, GaussianHMM

    rng, five = np.random.default_rng(0), partial(jaxem.fit, key=KEY, n_init=1, max_iter=5, tol=0, accelerate=False)
    for rows, dims, k in ((10_007, 700, 10), (2_003, 4_000, 4)):
        X, model = clusters(rows, dims, k, "diag"), jaxem.Mixture(jaxem.Gaussian("diag"), k)
        peer = mixture.GaussianMixture(k, covariance_type="diag", max_iter=5, tol=0, random_state=0)
        yield f"fit, {dims} columns", partial(five, model, X), partial(peer.fit, X)
        yield "  predict", partial(model.predict, five(model, X).params, X), partial(peer.predict, X)

    options = {"n_iter": 5, "tol": -np.inf, "implementation": "scaling"}
    for size in (3_000, 40_000):
        words, model = rng.zipf(1.2, (50_021, 1)) % size, jaxem.HMM(jaxem.Categorical(size), 9)
        yield f"HMM, {size} symbols", partial(five, model, words), partial(CategoricalHMM(9, **options).fit, words)
    steps, lengths = clusters(63_000, 3, 4), [7] * 9_000
    model, peer, short = jaxem.HMM(jaxem.Gaussian("diag"), 4), GaussianHMM(4, **options), np.split(steps, 9_000)
    yield "HMM, 9000 sequences", partial(five, model, short), partial(peer.fit, steps, lengths)
    yield "  predict", partial(model.predict, five(model, short).params, short), partial(peer.predict, steps, lengths)


def unmatched() -> Jobs:
    """Features that no installed peer has. A family's time is that of 20 passes."""
    X, full = clusters(100_003, 11, 5), jaxem.Mixture(jaxem.Gaussian(), 5)
    counts, gaps = np.abs(X).round(), np.where(np.random.default_rng(0).random(X.shape) < 0.1, np.nan, X)
    for family, data in (
        (jaxem.Gaussian("VEV"), X),
        (jaxem.Gaussian(missing=True), gaps),
        (jaxem.StudentT(), X),
        (jaxem.LowRankGaussian(2), X),
        (jaxem.LinearRegression(), (X[:, 1:], X[:, 0])),
        (jaxem.Gamma(), np.exp(X)),
        (jaxem.VonMisesFisher(), X / np.linalg.norm(X, axis=1, keepdims=True)),
        (jaxem.Poisson(), counts),
        (jaxem.Binomial(20), counts),
        (jaxem.Multinomial(), counts),
    ):
        name = (
            f"{type(family).__name__} {getattr(family, 'covariance', '')}{' missing' * getattr(family, 'missing', 0)}"
        )
        yield name, partial(jaxem.fit, jaxem.Mixture(family, 5), data, key=KEY, n_init=1, max_iter=20, tol=0), None
    x, model = clusters(20_011, 3, 3), jaxem.Mixture(jaxem.Gaussian(), 3)
    params = jaxem.fit(model, x, key=KEY).params
    yield "standard errors", partial(jaxem.standard_errors, model, params, x), None
    yield "bootstrap of 200", partial(jaxem.bootstrap, model, params, x, key=KEY), None
    yield (
        "gradient of a fit",
        partial(jax.jit(jax.grad(lambda x: jaxem.fit(model, x, init=params).params.weights[0])), x),
        None,
    )
    yield "impute", partial(full.impute, jaxem.fit(full, X, key=KEY, n_init=1).params, gaps), None


def imports() -> Jobs:
    ours, theirs = (
        partial(subprocess.run, [sys.executable, "-c", f"import {name}"]) for name in ("jaxem", "sklearn.mixture")
    )
    yield "import", ours, theirs


GROUPS = {
    "small": partial(gaussian, 1_003, 4, 3, "full"),
    "full": partial(gaussian, 60_013, 11, 6, "full"),
    "diag": partial(gaussian, 50_021, 37, 13, "diag"),
    "others": others,
    "extremes": extremes,
    "unmatched": unmatched,
    "imports": imports,
}


def least(call: Callable[[], object], first: float) -> float:
    return after_a_rest(lambda: jax.block_until_ready(call()), 25 if first < 0.05 else 5 if first < 1 else 1)


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(
        f"{jax.devices()[0].device_kind}, jax {jax.__version__}\n"
        f"{'':34}{'first s':>9}{'later s':>9}{'peer s':>9}{'ratio':>8}"
    )
    theirs = np.nan
    for group in sys.argv[1:] or GROUPS:
        for name, ours, peer in GROUPS[group]():
            first = least(ours, np.inf)
            later = least(ours, least(ours, np.inf)) if first < 5 else least(ours, first)
            if peer is not ...:  # That marks the peer of the line before.
                theirs = np.nan if peer is None else least(peer, np.inf)
                theirs = least(peer, theirs) if theirs < 1 else theirs
            print(f"{group:10}{name:24}{first:9.3f}{later:9.4f}{theirs:9.4f}{theirs / later:8.1f}", flush=True)


if __name__ == "__main__":
    main()
