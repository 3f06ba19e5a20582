"""Priors, fixed fields and known labels, against a general optimiser on SciPy's densities."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

import jaxem
from tests.support import COVARIANCES, KEY, assert_close, blobs, matrices, mixture, scipy_log_joint, start_near

X, LABELS, CENTRES = blobs(40, 2, 2)
NIW = jaxem.NormalInverseWishart(np.array([1.0, -1.0]), 2.0, 5.0, np.array([[3.0, 1.0], [1.0, 2.0]]))


def log_posterior(params, covariance, with_prior=True):
    total, stack = logsumexp(scipy_log_joint(params, X, covariance), 1).sum(), matrices(params, covariance)
    if not with_prior:
        return total
    weights = np.asarray(params.weights, float)
    total += stats.dirichlet([3.0, 2.0]).logpdf(weights / weights.sum())
    for mean, matrix in zip(params.components.means, stack, strict=True):
        total += stats.multivariate_normal(NIW.mean, matrix / NIW.strength).logpdf(mean)
    if covariance in ("full", "tied"):
        return total + sum(map(stats.invwishart(NIW.df, NIW.scale).logpdf, stack[: 1 if covariance == "tied" else 2]))
    scale = np.diag(NIW.scale) if covariance == "diag" else np.diag(NIW.scale).mean()
    return total + stats.invgamma(NIW.df / 2, scale=scale / 2).logpdf(params.components.covariances).sum()


def assert_stationary(objective, params, free):
    """No small random change in the free fields moves the objective, to first order."""
    rng, step = np.random.default_rng(0), 1e-5
    weights, (means, covariances) = np.asarray(params.weights), map(np.asarray, params.components)
    bend = rng.normal(size=covariances.shape)
    bend = bend + bend.mT if bend.ndim > 1 and np.allclose(covariances, covariances.mT) else bend
    moves = {"weights": np.array([1, -1]), "means": rng.normal(size=means.shape), "covariances": bend}
    for name in free:

        def moved(size, name=name):
            fields = {"weights": weights, "means": means, "covariances": covariances}
            fields[name] = fields[name] + size * moves[name]
            return jaxem.MixtureParams(fields["weights"], jaxem.GaussianParams(fields["means"], fields["covariances"]))

        assert abs(objective(moved(step)) - objective(moved(-step))) / (2 * step) < 1e-4, name


@pytest.mark.parametrize(
    ("covariance", "fixed", "with_prior"),
    [
        *((kind, (), True) for kind in COVARIANCES),
        ("full", ("means",), True),
        ("tied", ("weights", "covariances"), False),
    ],
)
@pytest.mark.slow
def test_a_fit_maximises_the_posterior_over_its_free_fields(covariance, fixed, with_prior, float64):
    prior = jaxem.Prior(jaxem.Dirichlet(np.array([3.0, 2.0])), NIW) if with_prior else None
    model = jaxem.Mixture(jaxem.Gaussian(covariance), 2, prior=prior, fixed=fixed)
    start = start_near(CENTRES, covariance)
    result = jaxem.fit(model, X, init=start, tol=1e-13, chunk_size=9)
    assert result.converged
    assert result.lower_bound == pytest.approx(log_posterior(result.params, covariance, with_prior), abs=1e-9)
    assert result.log_likelihood == pytest.approx(log_posterior(result.params, covariance, False), abs=1e-9)
    free = {"weights", "means", "covariances"} - set(fixed)
    assert_stationary(lambda params: log_posterior(params, covariance, with_prior), result.params, free)
    for name in fixed:
        found, given = (getattr(p if name == "weights" else p.components, name) for p in (result.params, start))
        np.testing.assert_array_equal(found, given)


def test_a_fixed_mean_widens_the_variance_and_is_not_counted():
    x, model = np.random.default_rng(0).normal(3, 1, 2000), jaxem.Mixture(jaxem.Gaussian(), 1, fixed=("means",))
    result = jaxem.fit(model, x, init=jaxem.MixtureParams([1.0], jaxem.GaussianParams([[0.0]], [[[1.0]]])))
    assert_close(result.params.components, (np.zeros((1, 1)), np.full((1, 1, 1), np.mean(x**2))), 1e-5)
    assert model.n_parameters(result.params) == 1


def test_the_weak_prior_prevents_collapse_in_any_units():
    data = np.concatenate([np.tile([0.3, -0.2], (50, 1)), np.random.default_rng(0).normal(size=(100, 2))])
    model = jaxem.Mixture(jaxem.Gaussian(), 2, prior=jaxem.Prior())
    plain, scaled = (jaxem.fit(model, data * scale, key=KEY) for scale in (1, np.array([1e-4, 1e3])))
    assert plain.message == scaled.message == "Converged."
    assert_close(scaled.params.components.means / np.array([1e-4, 1e3]), plain.params.components.means, 1e-3)
    assert_close(jaxem.em_step(model, plain.params, data), (plain.params, plain.lower_bound), 1e-3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fixed": ("means",)}, "needs init"),
        ({"fixed": ("mean",)}, r"but not \['mean'\]"),
        ({"prior": jaxem.Prior(jaxem.Dirichlet(0.5))}, "at least 1"),
        ({"prior": jaxem.Prior(components=jaxem.NormalInverseWishart(scale=-1.0))}, "scale must be above 0"),
        ({"prior": jaxem.Prior(components=jaxem.NormalInverseWishart(mean=np.zeros(3)))}, "mean must have a shape"),
    ],
)
def test_bad_constraints_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        jaxem.fit(jaxem.Mixture(jaxem.Gaussian(), 2, **options), X, key=KEY)


@pytest.mark.slow
def test_known_labels_pin_their_rows():
    data, start = jaxem.Labelled(X, np.where(np.arange(40) < 10, 1 - LABELS, -1)), start_near(CENTRES)
    log_joint = scipy_log_joint(start, X)
    log_joint[np.arange(10), LABELS[:10]] = -np.inf
    resp = np.exp(log_joint - logsumexp(log_joint, 1, keepdims=True))
    stepped, bound = jaxem.em_step(mixture(k=2), start, data)
    assert bound == pytest.approx(logsumexp(log_joint, 1).sum(), 1e-6)
    assert_close(stepped.components.means, resp.T @ X / resp.sum(0)[:, None], 1e-5)
    assert_close(stepped.components.covariances, np.array([np.cov(X.T, aweights=r, ddof=0) for r in resp.T]), 1e-5)
    assert_close(mixture(k=2).posterior(start, data), resp, 1e-5)
    with pytest.raises(ValueError, match="labels must be from 0 to 1, or -1, but row 0 is 2"):
        jaxem.fit(mixture(k=2), jaxem.Labelled(X, np.full(40, 2)), key=KEY)


@pytest.mark.slow
def test_one_label_for_each_component_numbers_a_large_data_set():
    table, truth, _ = blobs(40_000, 5, 5, spread=8.0)
    labels = np.full(len(table), np.nan)
    labels[np.unique(truth, return_index=True)[1][:4]] = np.arange(4)
    model = mixture("diag", 5)
    result = jaxem.fit(model, jaxem.Labelled(table, labels), key=KEY, n_init=1)
    assert np.mean(model.predict(result.params, table) == truth) > 0.99


def test_a_row_that_the_parameters_rule_out_fails_the_fit_unless_they_can_change():
    start, x = jaxem.MixtureParams([0.5, 0.5], jaxem.PoissonParams([[0.0], [0.0]])), [0, 1, 2, 5]
    free, fixed = (jaxem.Mixture(jaxem.Poisson(), 2, fixed=fields) for fields in ((), "rates"))
    for weights in (np.full(4, 1e-6), np.full(4, 1e17)):
        failed, recovered = (jaxem.fit(model, x, init=start, sample_weight=weights) for model in (fixed, free))
        assert failed.status == failed.restarts.status[0] == jaxem.Status.NON_FINITE and "rule out" in failed.message
        assert failed.log_likelihood == failed.lower_bound == jaxem.e_step(free, start, x, weights)[1] == -np.inf
        assert recovered.converged
        assert recovered.log_likelihood == pytest.approx(weights @ stats.poisson(2).logpmf(x), rel=1e-5)


def test_a_very_low_likelihood_is_not_taken_for_zero():
    x, params = np.array([0, 4e14] * 100), jaxem.MixtureParams([1.0], jaxem.PoissonParams([[2e14]]))
    bound = jaxem.e_step(jaxem.Mixture(jaxem.Poisson(), 1), params, x)[1]
    assert bound == pytest.approx(stats.poisson(2e14).logpmf(x).sum(), rel=1e-5)
