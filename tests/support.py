"""Data, models and independent answers that several test files use."""

import contextlib
import os
import subprocess
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

import jaxem

COVARIANCES = ("full", "tied", "diag", "spherical")
KEY = jax.random.key(0)
TEXTBOOK = {"tol": 0, "accelerate": False}


def mixture(covariance="full", k=3, **options):
    return jaxem.Mixture(jaxem.Gaussian(covariance, **options), k)


def blobs(n=600, d=3, k=3, spread=3.0, seed=0):
    """Correlated float32 clusters, with their labels and centres."""
    rng = np.random.default_rng(seed)
    centres, labels = spread * (np.eye(k, d) + 0.5 * rng.normal(size=(k, d))), rng.integers(k, size=n)
    shapes = np.eye(d) + 0.3 * rng.normal(size=(k, d, d)) / d**0.5
    X = centres[labels] + np.einsum("nij,nj->ni", shapes[labels], rng.normal(size=(n, d)))
    return X.astype(np.float32), labels, centres


def start_near(centres, covariance="full", variance=1.5):
    k, d = centres.shape
    unit = {"full": np.stack([np.eye(d)] * k), "tied": np.eye(d), "diag": np.ones((k, d)), "spherical": np.ones(k)}
    means = (centres + 0.25).astype(np.float32)
    return jaxem.MixtureParams(np.full(k, 1 / k), jaxem.GaussianParams(means, variance * unit[covariance]))


def matrices(params, covariance):
    """Any kind of covariances as (K, D, D) in float64."""
    (k, d), c = params.components.means.shape, np.asarray(params.components.covariances, float)
    return np.broadcast_to(c if covariance in ("full", "tied") else c.reshape(k, -1, 1) * np.eye(d), (k, d, d))


def scipy_log_joint(params, X, covariance="full"):
    means, X = np.asarray(params.components.means, float), np.asarray(X, float).reshape(len(X), -1)
    columns = []
    for weight, mean, matrix in zip(np.asarray(params.weights), means, matrices(params, covariance), strict=True):
        scale = np.sqrt(np.diag(matrix))  # SciPy takes columns of very different scales for a singular matrix.
        density = multivariate_normal(cov=matrix / np.outer(scale, scale)).logpdf((X - mean) / scale)
        columns.append(np.log(weight) + density - np.log(scale).sum())
    return np.stack(columns, 1)


def scipy_log_likelihood(params, X, covariance="full"):
    return logsumexp(scipy_log_joint(params, X, covariance), 1).sum()


def sklearn_steps(start, X, covariance, steps, reg_covar=0.0, tol=0):
    """The parameters after scikit-learn's EM steps in float64."""
    covariances = np.asarray(start.components.covariances, float)
    weights = np.asarray(start.weights, float)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        fitted = GaussianMixture(
            len(weights),
            covariance_type=covariance,
            weights_init=weights / weights.sum(),
            means_init=np.asarray(start.components.means, float),
            precisions_init=np.linalg.inv(covariances) if covariance in ("full", "tied") else 1 / covariances,
            reg_covar=reg_covar,
            max_iter=steps,
            tol=tol,
        ).fit(np.asarray(X, float).reshape(len(X), -1))
    return jaxem.MixtureParams(fitted.weights_, jaxem.GaussianParams(fitted.means_, fitted.covariances_))


def assert_close(found, expected, tol):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=tol, atol=tol)


def assert_same_bits(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(a, b)


def ordered(params):
    """Mixture parameters with components in the order of their first mean. Not for tied covariances."""
    order = np.argsort(params.components.means[:, 0])
    return jax.tree.map(lambda leaf: np.asarray(leaf)[order], params)


def equations(jaxpr):
    """Every equation of a program, at any depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


@contextlib.contextmanager
def compilations():
    """Collects an entry for each program that XLA compiles."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Linkage:
    """Animals fall in four classes with probabilities (1/2 + θ/4, (1 − θ)/4, (1 − θ)/4, θ/4). A row is a class."""

    def init(self, key, data, sample_weight):
        return jax.random.uniform(key, minval=0.1, maxval=0.9)

    def e_step(self, theta, data, sample_weight):
        probabilities = jnp.array([2 + theta, 1 - theta, 1 - theta, theta]) / 4
        with_theta, without = jnp.array([theta / (2 + theta), 0, 0, 1]), jnp.array([0, 1, 1, 0])
        stats = sample_weight @ with_theta[data], sample_weight @ without[data]
        return stats, sample_weight @ jnp.log(probabilities[data])

    def m_step(self, theta, stats):
        return stats[0] / (stats[0] + stats[1])


LINKAGE_COUNTS = np.array([125, 18, 20, 34])
LINKAGE_THETA = (15 + 53809**0.5) / 394


@dataclass(frozen=True)
class Poisson(jaxem.ExponentialFamily):
    """Independent counts, as a user would write them. The parameters are the rates (K, D)."""

    def features(self, x):
        return x

    def natural(self, rates):
        return jnp.log(rates), rates.sum(1)

    def log_base(self, x):
        return -jax.scipy.special.gammaln(x + 1).sum(1)

    def from_moments(self, means):
        return means

    def chart(self, rates, weights):
        return jaxem.Chart.through(rates, jnp.log, jnp.exp)

    def sample(self, rates, key, labels):
        return jax.random.poisson(key, rates[labels])


def normal_log_joint(params, row):
    """Two normal components with full covariances, in unconstrained parameters."""
    roots = jnp.tril(params["roots"], -1) + jnp.exp(params["roots"]) * jnp.eye(len(row))
    y = (roots * (row - params["means"])[:, None, :]).sum(2)
    log_det = jnp.trace(params["roots"], axis1=1, axis2=2)
    return jax.nn.log_softmax(params["logits"]) + log_det - 0.5 * (y * y).sum(1) - len(row) / 2 * jnp.log(2 * jnp.pi)


def normal_init(key, data):
    roots = jnp.stack([jnp.diag(-jnp.log(data.std(0)))] * 2)
    return {"logits": jnp.zeros(2), "means": jnp.quantile(data, jnp.array([0.25, 0.75]), axis=0), "roots": roots}


def stream_of(X, weights=None, sizes=(700, 1, 0, 5000, 33)):
    """Batches of uneven sizes, with the rest in the last."""
    parts = np.split(np.arange(len(X)), np.cumsum(sizes))
    if weights is None:
        return jaxem.Stream(lambda: (X[rows] for rows in parts))
    return jaxem.Stream(lambda: ((X[rows], weights[rows]) for rows in parts), weighted=True)


def python(*arguments, **options):
    """Starts another Python process that can import the tests."""
    root = Path(__file__).parents[1]
    environment = os.environ | {"PYTHONPATH": str(root), "JAX_PLATFORMS": "cpu"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, **pipes, **options)
