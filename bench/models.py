"""Times one iteration of HMMs, latent classes and the variational mixture beside their peers.

Run `python -m bench.models`, or name some of its jobs. The time is the slope between two numbers of iterations.
"""

import importlib.util
import logging
import sys
import warnings
from collections.abc import Callable, Iterator

import jax
import numpy as np

import jaxem
from bench.measure import seconds_per_step
from bench.workloads import WORKLOADS, make

KEY = jax.random.key(0)
Runs = Iterator[tuple[str, Callable[[int], object]]]


def ours(model: object, data: object) -> Callable[[int], object]:
    start = jaxem.fit(model, data, key=KEY, n_init=1, max_iter=0).params
    return lambda n: jaxem.fit(model, data, init=start, max_iter=n, tol=0, accelerate=False)


def hmm(lengths: np.ndarray, states: int, dims: int) -> Runs:
    rng, model = np.random.default_rng(0), jaxem.HMM(jaxem.Gaussian("diag"), states)
    transition = 0.8 * np.eye(states) + 0.2 * rng.dirichlet(np.ones(states), states)
    emissions = jaxem.GaussianParams(1.5 * rng.normal(size=(states, dims)), np.ones((states, dims)))
    truth = jaxem.HMMParams(np.full(states, 1 / states), transition, emissions)
    X = np.asarray(model.sample(truth, KEY, int(lengths.sum()))[0])
    sequences = np.split(X, np.cumsum(lengths)[:-1])
    yield "jaxem", ours(model, sequences)

    def hmmlearn(n: int) -> None:
        from hmmlearn.hmm import GaussianHMM

        peer = GaussianHMM(states, n_iter=n, tol=-np.inf, init_params="", implementation="scaling")
        peer.startprob_, peer.transmat_, (peer.means_, peer.covars_) = truth
        peer.fit(X, lengths)

    yield "hmmlearn", hmmlearn
    if np.ptp(lengths):  # The other peers want sequences of one length.
        return

    def dynamax(n: int) -> None:
        from dynamax.hidden_markov_model import DiagonalGaussianHMM

        peer = DiagonalGaussianHMM(states, dims)
        params, properties = peer.initialize(KEY, emission_means=jax.numpy.asarray(emissions.means))
        jax.block_until_ready(peer.fit_em(params, properties, np.stack(sequences), num_iters=n, verbose=False))

    def pomegranate(n: int) -> None:
        from pomegranate.distributions import Normal
        from pomegranate.hmm import DenseHMM

        parts = [Normal(m.astype("f"), np.ones(dims, "f"), covariance_type="diag") for m in emissions.means]
        peer = DenseHMM(parts, transition.astype("f"), truth.initial.astype("f"), max_iter=n)
        peer.tol = -np.inf
        peer.fit(np.stack(sequences))

    yield "dynamax", dynamax
    if len(lengths) > 1:  # It steps through a sequence in Python.
        yield "pomegranate", pomegranate


def latent_classes(rows: int, dims: int, levels: int, classes: int) -> Runs:
    model = jaxem.Mixture(jaxem.Categorical(levels), classes)
    probabilities = np.random.default_rng(0).dirichlet(np.full(levels, 3), (classes, dims))
    truth = jaxem.MixtureParams(np.full(classes, 1 / classes), jaxem.CategoricalParams(probabilities))
    codes = np.array(model.sample(truth, KEY, rows)[0])
    yield "jaxem", ours(model, codes)

    def stepmix(n: int) -> None:
        from stepmix.stepmix import StepMix

        kind = "binary" if levels == 2 else "categorical"
        StepMix(classes, measurement=kind, max_iter=n, abs_tol=0, rel_tol=0, progress_bar=0, random_state=0).fit(codes)

    def pomegranate(n: int) -> None:
        from pomegranate.distributions import Categorical
        from pomegranate.gmm import GeneralMixtureModel

        peer = GeneralMixtureModel([Categorical(p.astype("f")) for p in probabilities], max_iter=n)
        peer.tol = -np.inf
        peer.fit(codes)

    yield "stepmix", stepmix
    yield "pomegranate", pomegranate


def variational(name: str) -> Runs:
    from sklearn.mixture import BayesianGaussianMixture

    workload = WORKLOADS[name]
    X, options = make(workload, workload.cpu_rows)[0], {"covariance_type": workload.covariance, "random_state": 0}
    yield "jaxem", ours(jaxem.VariationalMixture(jaxem.Gaussian(workload.covariance), workload.components), X)
    peer = BayesianGaussianMixture(n_components=workload.components, tol=0, init_params="random_from_data", **options)
    yield "sklearn", lambda n: peer.set_params(max_iter=n).fit(X)


JOBS = {
    "hmm-many": lambda: hmm(np.full(2000, 100), 8, 4),
    "hmm-ragged": lambda: hmm(np.random.default_rng(0).integers(1, 1000, 500), 13, 7),
    "hmm-long": lambda: hmm(np.array([1_000_000]), 4, 2),
    "hmm-long-wide": lambda: hmm(np.array([100_003]), 32, 5),
    "classes": lambda: latent_classes(100_000, 20, 4, 8),
    "classes-binary": lambda: latent_classes(77_777, 31, 2, 5),
    "variational-full": lambda: variational("odd-full"),
    "variational-diag": lambda: variational("odd-diag"),
}


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}\n{'':32}{'ms/iteration':>12}{'× jaxem':>10}")
    for job in sys.argv[1:] or JOBS:
        times = {}
        for library, run in JOBS[job]():
            if importlib.util.find_spec(library):
                run(1)
                times[library] = seconds_per_step(lambda n, run=run: (n, run(n)), jax.default_backend() == "gpu")
                print(
                    f"{job:18}{library:14}{times[library] * 1e3:12.2f}{times[library] / times['jaxem']:10.1f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
