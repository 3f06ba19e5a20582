from dataclasses import dataclass

import jax
import numpy as np
import pytest
from scipy import differentiate, stats

import jaxem
from jaxem.analysis.resampling import _matching
from tests.support import KEY, LINKAGE_COUNTS, LINKAGE_THETA, Linkage, mixture, ordered, stream_of

slow = pytest.mark.slow
MODEL = mixture("diag", 2)
TRUTH = jaxem.MixtureParams(
    np.array([0.6, 0.4]), jaxem.GaussianParams(np.array([[0.0], [3.5]]), np.array([[1.0], [0.5]]))
)


def draw(seed, n=500):
    rng = np.random.default_rng(seed)
    return np.where(rng.random(n) < 0.6, rng.normal(0, 1, n), rng.normal(3.5, 0.5**0.5, n)).astype(np.float32)


def free(params):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)])[1:].astype(float)


def log_probs(theta, x):
    """`theta` is (5, ...): the second weight, the means and the variances."""
    share, *rest = theta[..., None]
    return np.log(
        (1 - share) * stats.norm.pdf(x, rest[0], rest[2] ** 0.5) + share * stats.norm.pdf(x, rest[1], rest[3] ** 0.5)
    )


def test_both_kinds_of_error_equal_numerical_derivatives():
    x = draw(0) + np.float32(0.02) * draw(0) ** 3
    params = jaxem.fit(MODEL, x, init=TRUTH).params
    theta, steps = free(params), {"initial_step": 0.01, "maxiter": 2}
    covariance = np.linalg.inv(-differentiate.hessian(lambda t: log_probs(t, x).sum(-1), theta, **steps).ddf)
    scores = differentiate.jacobian(lambda t: np.moveaxis(log_probs(t, x), -1, 0), theta, **steps).df
    np.testing.assert_allclose(free(jaxem.standard_errors(MODEL, params, x)), covariance.diagonal() ** 0.5, rtol=1e-3)
    robust = jaxem.standard_errors(MODEL, params, stream_of(x, sizes=(9,)), sandwich=True)
    np.testing.assert_allclose(free(robust), (covariance @ scores.T @ scores @ covariance).diagonal() ** 0.5, rtol=1e-3)


@slow
@pytest.mark.parametrize("options", [{"covariance": "diag"}, {}, {"reg_covar": 1e-6}])
def test_a_constant_column_changes_no_other_error(options):
    model, x = mixture(k=2, **options), draw(0)[:, None]
    wide = np.c_[x, np.full(len(x), 3, np.float32)]
    alone, found = (jaxem.standard_errors(model, ordered(jaxem.fit(model, d, key=KEY).params), d) for d in (x, wide))
    np.testing.assert_allclose(found.weights, alone.weights, rtol=5e-3)
    np.testing.assert_allclose(found.components.means[:, :1], alone.components.means, rtol=5e-3)
    assert np.isnan(found.components.covariances.reshape(2, -1)[:, 1:]).all()


def test_the_parameters_of_other_data_are_refused():
    x = draw(0)
    params = jaxem.fit(MODEL, x, init=TRUTH).params
    with pytest.raises(ValueError, match="not a maximum"):
        jaxem.standard_errors(MODEL, params, np.where(x < 1.75, 1.4 * x, x) - np.float32(0.1))
    with pytest.raises(ValueError, match="not a maximum"):
        jaxem.standard_errors(Linkage(), 0.3, np.arange(4), LINKAGE_COUNTS)


@slow
def test_a_regularised_fit_is_not_refused():
    model, x = jaxem.Mixture(jaxem.Gaussian("diag", reg_covar=0.5), 1), np.random.default_rng(0).normal(size=4000)
    params = jaxem.fit(model, x, key=KEY, n_init=1).params
    expected = (params.components.covariances / len(x)) ** 0.5
    np.testing.assert_allclose(jaxem.standard_errors(model, params, x).components.means, expected, rtol=1e-4)


@slow
def test_small_weights_scale_a_prior_with_them():
    """With weights of a tenth, Gamma(3, 1) counts as Gamma(21, 10) would with weights of one."""
    counts = np.random.default_rng(0).poisson(5, 100)
    model, weights = (
        jaxem.Mixture(jaxem.Poisson(), 1, prior=jaxem.Prior(None, jaxem.GammaPrior(3.0, 1.0))),
        np.full(100, 0.1),
    )
    params = jaxem.fit(model, counts, sample_weight=weights, key=KEY, n_init=1).params
    error = jaxem.standard_errors(model, params, counts, weights).components.rates
    assert error.item() == pytest.approx((counts.sum() + 20) ** 0.5 / 110, 1e-4)


def test_a_model_of_the_users_gets_the_published_error():
    error = jaxem.standard_errors(Linkage(), LINKAGE_THETA, np.arange(4), LINKAGE_COUNTS)
    assert error == pytest.approx(377.5169**-0.5, 1e-4)


@slow
def test_intervals_cover_the_truth_as_often_as_they_should():
    covered = []
    for seed in range(300):
        params = jaxem.fit(MODEL, x := draw(seed), init=TRUTH).params
        covered.append(np.abs(free(params) - free(TRUTH)) < 1.96 * free(jaxem.standard_errors(MODEL, params, x)))
    np.testing.assert_allclose(np.mean(covered, 0), 0.95, atol=0.04)


@slow
def test_a_full_matrix_fixed_means_and_a_saddle():
    x = np.random.default_rng(0).multivariate_normal([1e3, 0], [[4, 1e-3], [1e-3, 1e-6]], 400)
    model = jaxem.Mixture(jaxem.Gaussian(), 1, fixed="means")
    sigma = np.cov(x.T, ddof=0)
    errors = jaxem.standard_errors(model, jaxem.MixtureParams([1], jaxem.GaussianParams([x.mean(0)], [sigma])), x)
    np.testing.assert_allclose(
        errors.components.covariances[0], np.sqrt((sigma**2 + np.outer(*[sigma.diagonal()] * 2)) / 400), rtol=1e-4
    )
    assert not errors.components.means.any() and not errors.weights.any()
    with pytest.raises(ValueError, match="not a maximum"):
        jaxem.standard_errors(
            MODEL, TRUTH._replace(components=jaxem.GaussianParams([[1.4], [1.5]], [[30], [30]])), draw(0)
        )


@slow
@pytest.mark.parametrize("name", ["carcinoma_lca_k3", "earthquakes_hmm_k3", "holzinger_swineford_factor_q3"])
def test_only_a_parameter_on_a_boundary_has_no_error(reference, name):
    model = {
        "c": jaxem.Mixture(jaxem.Bernoulli(), 3),
        "e": jaxem.HMM(jaxem.Poisson(), 3),
        "h": jaxem.FactorAnalysis(3),
    }[name[0]]
    data = reference(name)[1]
    params = jaxem.fit(model, data, key=KEY, n_init=64).params
    errors = jaxem.standard_errors(model, params, data)
    for value, error in zip(*map(jax.tree.leaves, (params, errors)), strict=True):
        at_an_end = (np.abs(value) < 1e-4) | (np.abs(value - 1) < 1e-4)
        assert (np.isnan(error) == at_an_end).all()
        assert ((error > 0) & (error < 3))[~at_an_end].all()


def test_the_bootstrap_has_the_same_spread_and_keeps_the_labels():
    x = draw(0)
    params = jaxem.fit(MODEL, x, init=TRUTH).params
    results = jaxem.bootstrap(MODEL, params, x, key=KEY, n_resamples=300)
    assert results.converged.shape == (300,) and results.converged.all()
    spread = free(jax.tree.map(lambda leaf: leaf.std(0), results.params))
    np.testing.assert_allclose(spread, free(jaxem.standard_errors(MODEL, params, x)), rtol=0.25)
    swapped = jax.tree.map(lambda leaf: leaf[::-1], params)
    assert _matching(MODEL, swapped, params, x).tolist() == [1, 0]


@slow
def test_the_likelihood_ratio_test_has_its_level_and_finds_a_second_component():
    models, rng = [jaxem.Mixture(jaxem.Poisson(), k) for k in (1, 2)], np.random.default_rng(0)

    def p_value(counts, seed):
        return jaxem.likelihood_ratio_test(*models, counts, key=jax.random.key(seed), n_resamples=19, n_init=2).p_value

    assert p_value(rng.poisson(np.repeat([3, 8], 50)), 0) == 0.05
    under_null = np.array([p_value(rng.poisson(5, 100), seed) for seed in range(100)])
    assert 0.1 < np.mean(under_null <= 0.2) < 0.32


def test_components_that_coincide_have_no_known_weights():
    counts, model = np.random.default_rng(0).binomial(10, 0.3, 300), jaxem.Mixture(jaxem.Poisson(), 2)
    params = jaxem.MixtureParams([0.5, 0.5], jaxem.PoissonParams(counts.mean() + np.array([[-1e-3], [1e-3]])))
    assert (jaxem.standard_errors(model, params, counts).weights > 10).all()


@pytest.mark.parametrize("option", [{"progress": True}, {"checkpoint": "fit.npz"}])
def test_batches_of_fits_refuse_what_they_cannot_do(option):
    for call in (
        lambda: jaxem.bootstrap(MODEL, TRUTH, draw(0), key=KEY, **option),
        lambda: jaxem.likelihood_ratio_test(MODEL, mixture("diag", 3), draw(0), key=KEY, **option),
        lambda: jaxem.fit_many(MODEL, [draw(0)], key=KEY, **option),
    ):
        with pytest.raises(TypeError, match=f"takes no {next(iter(option))}"):
            call()


@slow
def test_the_bootstrap_of_a_histogram_of_billions():
    x, shares = np.arange(6.0), np.array([0.1, 0.2, 0.3, 0.2, 0.1, 0.1])
    params = jaxem.MixtureParams([1.0], jaxem.PoissonParams([[shares @ x]]))
    resampled = jaxem.bootstrap(jaxem.Mixture(jaxem.Poisson(), 1), params, x, 3e10 * shares, key=KEY, n_resamples=1000)
    scores = (np.asarray(resampled.params.components.rates, float) - 2.3) / np.sqrt(shares @ (x - 2.3) ** 2 / 3e10)
    assert resampled.converged.all() and abs(scores.mean()) < 0.1 and abs(scores.std() - 1) < 0.07


def test_a_test_that_would_draw_too_many_rows_is_refused():
    with pytest.raises(ValueError, match="GB of memory"):
        jaxem.likelihood_ratio_test(MODEL, mixture("diag", 3), draw(0), np.full(500, 2.0**36), key=KEY)


@slow
def test_the_bootstrap_leaves_labelled_components_in_their_places():
    rng, labels, model = np.random.default_rng(1), np.repeat([0, 1], 100), mixture("tied", 2)
    data = jaxem.Labelled(x := rng.normal(0.1 * labels), labels)
    resampled = jaxem.bootstrap(model, jaxem.fit(model, data, key=KEY).params, data, key=KEY, n_resamples=1000)
    counts = rng.poisson(1, (4000, 200))
    expected = counts @ (x * labels) / (counts @ labels) - counts @ (x * (1 - labels)) / (counts @ (1 - labels))
    assert stats.ks_2samp(np.diff(resampled.params.components.means[..., 0]).ravel(), expected).pvalue > 0.01


@dataclass(frozen=True)
class Waits:
    """A family with no chart."""

    def init(self, x, resp):
        return self.m_step(None, resp.sum(0), self.statistics(None, x, resp))

    def log_prob(self, means, x):
        return -x / means - jax.numpy.log(means)

    def statistics(self, means, x, resp):
        return (resp * x).sum(0)

    def m_step(self, means, mass, stats):
        return stats / mass


def test_a_family_of_the_users_needs_no_chart_for_its_errors():
    labels = np.repeat([0, 1], [100, 300])
    data = jaxem.Labelled(x := np.random.default_rng(0).exponential(1 + labels), labels)
    params = jaxem.MixtureParams([0.25, 0.75], means := np.array([x[:100].mean(), x[100:].mean()]))
    errors = jaxem.standard_errors(jaxem.Mixture(Waits(), 2), params, data)
    np.testing.assert_allclose(errors.weights, np.sqrt(0.25 * 0.75 / 400), rtol=1e-5)
    np.testing.assert_allclose(errors.components, means / np.sqrt([100, 300]), rtol=1e-5)


@dataclass(frozen=True)
class Normal:
    """One mean and one variance, without a chart."""

    def init(self, key, x, weights):
        return x.mean(), x.var()

    def e_step(self, params, x, weights):
        sums = weights.sum(), weights @ x, weights @ x**2
        return sums, weights @ jax.scipy.stats.norm.logpdf(x, params[0], params[1] ** 0.5)

    def m_step(self, params, sums):
        return sums[1] / sums[0], sums[2] / sums[0] - (sums[1] / sums[0]) ** 2


def test_without_a_chart_large_units_hide_no_misfit():
    x = 1e4 * draw(0).astype(float)
    expected = x.std() / 500**0.5, x.var() * (2 / 500) ** 0.5
    np.testing.assert_allclose(jaxem.standard_errors(Normal(), (x.mean(), x.var()), x), expected, rtol=1e-5)
    with pytest.raises(ValueError, match="not a maximum"):
        jaxem.standard_errors(Normal(), (x.mean(), 4 * x.var()), x)


def test_a_likelihood_ratio_test_refuses_labels():
    with pytest.raises(TypeError, match="takes no labels"):
        jaxem.likelihood_ratio_test(MODEL, mixture("diag", 3), jaxem.Labelled(draw(0), np.arange(500) % 2), key=KEY)
