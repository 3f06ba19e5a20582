"""Each built-in family with two components, and their log densities from SciPy."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special, stats

import jaxem

A = np.array
WEIGHTS = A([0.375, 0.625])
MEANS, SCALES = A([[0.0, 1, 2], [5, -4, 3]]), A([np.eye(3) + 0.5, np.diag([1.0, 2, 0.5])])
LOADINGS = A([[[2.0], [1], [-1], [1]], [[0.5], [2], [1], [1]]])


class Case(NamedTuple):
    family: Any
    components: Any
    log_prob: Callable  # (one component's parameters, x) -> (N,)
    n_parameters: int

    @property
    def params(self):
        return jaxem.MixtureParams(WEIGHTS, self.components)

    def log_joint(self, params, x):
        components = jax.tree.map(lambda leaf: np.asarray(leaf, float), params.components)
        own = [self.log_prob(jax.tree.map(lambda leaf, k=k: leaf[k], components), np.asarray(x, float)) for k in (0, 1)]
        return np.stack(own, 1) + np.log(np.asarray(params.weights, float))

    def log_likelihood(self, params, x):
        return special.logsumexp(self.log_joint(params, x), 1).sum()


def observed(log_probs, x):
    return np.where(np.isnan(x), 0, log_probs).sum(1)


def poisson(p, x):
    return observed(stats.poisson.logpmf(x, p.rates), x)


def binomial(trials):
    return lambda p, x: observed(stats.binom.logpmf(x, trials, p.probabilities), x)


def categorical(p, x):
    with np.errstate(divide="ignore"):
        return observed(np.log(p.probabilities[np.arange(x.shape[1]), np.nan_to_num(x).astype(int)]), x)


def multinomial(p, x):
    shares = p.probabilities / p.probabilities.sum()
    return special.gammaln(x.sum(1) + 1) + (special.xlogy(x, shares) - special.gammaln(x + 1)).sum(1)


def gamma(p, x):
    return stats.gamma.logpdf(x, p.shapes, scale=1 / p.rates).sum(1)


def von_mises_fisher(p, x):
    direction, x = p.directions / np.linalg.norm(p.directions), x / np.linalg.norm(x, axis=1, keepdims=True)
    return stats.vonmises_fisher(direction, p.concentrations).logpdf(x)


def student_t(p, x):
    return stats.multivariate_t(p.means, p.scales, df=p.df).logpdf(x)


def normal(p, x):
    """Of the observed entries."""
    covariance, out = p.covariances if p.covariances.ndim == 2 else np.diag(p.covariances), np.zeros(len(x))
    for seen in np.unique(~np.isnan(x), axis=0):
        if seen.any():
            rows = (seen == ~np.isnan(x)).all(1)
            out[rows] = stats.multivariate_normal(p.means[seen], covariance[np.ix_(seen, seen)]).logpdf(
                x[rows][:, seen]
            )
    return out


def low_rank(p, x):
    return stats.multivariate_normal(p.means, p.loadings @ p.loadings.T + np.diag(p.noise_variances)).logpdf(x)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def directions(dims, *concentrations):
    params = jaxem.VonMisesFisherParams(unit(np.random.default_rng(0).normal(size=(2, dims))), A(concentrations))
    return Case(jaxem.VonMisesFisher(), params, von_mises_fisher, 1 + 2 * dims)


LEVELS = A(
    [
        [[0.9, 0.1, 0, 0, 0], [0.7, 0.2, 0.1, 0, 0], [0.5, 0.3, 0.2, 0, 0]],
        [[0.2, 0.8, 0, 0, 0], [0.1, 0.1, 0.8, 0, 0], [0.05, 0.05, 0.1, 0.4, 0.4]],
    ]
)
# The same answers, spread out among levels that nobody gives.
MANY_LEVELS = np.zeros((2, 3, 200))
MANY_LEVELS[..., [0, 1, 2, 130, 199]] = LEVELS
SHARES = A([[0.5, 0.3, 0.2, 0], [0.1, 0.2, 0.3, 0.4]])

CASES = {
    "poisson": Case(jaxem.Poisson(), jaxem.PoissonParams(A([[0.0, 3], [9, 1]])), poisson, 5),
    "poisson, large": Case(jaxem.Poisson(), jaxem.PoissonParams(A([[1e6, 2], [1.004e6, 5e4]])), poisson, 5),
    "bernoulli": Case(
        jaxem.Bernoulli(), jaxem.BernoulliParams(A([[0, 0.1, 0.2, 0.9], [0.8, 1, 0.7, 0.2]])), binomial(1), 9
    ),
    "binomial": Case(jaxem.Binomial((5, 20)), jaxem.BinomialParams(A([[0.1, 0.5], [1, 0.2]])), binomial((5, 20)), 5),
    "binomial, large": Case(jaxem.Binomial(10**5), jaxem.BinomialParams(A([[0.3], [0.31]])), binomial(10**5), 3),
    "categorical": Case(jaxem.Categorical((2, 3, 5)), jaxem.CategoricalParams(LEVELS), categorical, 15),
    "categorical, 200": Case(jaxem.Categorical((2, 3, 200)), jaxem.CategoricalParams(MANY_LEVELS), categorical, 405),
    "multinomial": Case(jaxem.Multinomial(trials=12), jaxem.MultinomialParams(SHARES), multinomial, 7),
    "multinomial, large": Case(jaxem.Multinomial(trials=10**5), jaxem.MultinomialParams(SHARES), multinomial, 7),
    "gamma": Case(jaxem.Gamma(), jaxem.GammaParams(A([[0.7, 3], [20, 5]]), A([[1, 1e-6], [2, 1e-5]])), gamma, 9),
    "gamma, narrow": Case(jaxem.Gamma(), jaxem.GammaParams(A([[1e6], [4e5]]), A([[1e3], [396]])), gamma, 5),
    "directions, 2": directions(2, 3.0, 40.0),
    "directions, narrow": directions(3, 1e6, 2.0),
    "directions, 768": directions(768, 400.0, 3000.0),
    "student t": Case(jaxem.StudentT(), jaxem.StudentTParams(MEANS, SCALES, A([3.0, 8])), student_t, 21),
    "missing, full": Case(jaxem.Gaussian(missing=True), jaxem.GaussianParams(MEANS, SCALES), normal, 19),
    "missing, diag": Case(
        jaxem.Gaussian("diag", missing=True), jaxem.GaussianParams(MEANS, 1 + MEANS**2 / 9), normal, 13
    ),
    "low rank": Case(
        jaxem.LowRankGaussian(1),
        jaxem.LowRankParams(A([[0.0, 0, 0, 0], [6, -6, 0, 3]]), LOADINGS, A([[1, 0.5, 1, 2], [0.3, 1, 1, 1]])),
        low_rank,
        25,
    ),
    "product": Case(
        jaxem.Product([jaxem.Gaussian(), jaxem.Poisson()], [[0, 3, 2], [1]]),
        (jaxem.GaussianParams(MEANS, SCALES), jaxem.PoissonParams(A([[2.0], [7]]))),
        lambda p, x: normal(p[0], x[:, [0, 3, 2]]) + poisson(p[1], x[:, [1]]),
        21,
    ),
}
WITH_GAPS = ("poisson", "bernoulli", "binomial", "categorical", "categorical, 200", "missing, full", "missing, diag")
