"""Every built-in family, against SciPy's densities and against the one contract."""

from functools import cache

import jax
import numpy as np
import pytest
from scipy import optimize, special, stats

import jaxem
from tests.families.cases import CASES, WITH_GAPS, A
from tests.support import KEY, assert_close, assert_same_bits, stream_of

QUICK = ("poisson, large", "categorical", "gamma, narrow", "directions, 768", "missing, full", "product")
EVERY = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CASES]


@cache
def drawn(name, n=2000):
    case = CASES[name]
    x = np.array(jaxem.Mixture(case.family, 2).sample(case.params, KEY, n)[0], np.float32)
    if name in WITH_GAPS:
        x[np.random.default_rng(0).random(x.shape) < 0.15] = np.nan
    return x


def rounded(params):
    return jax.tree.map(lambda leaf: leaf.astype(np.float32), params)


@pytest.mark.parametrize("name", EVERY)
def test_densities_are_scipys_and_models_are_saved(name, tmp_path):
    case, x = CASES[name], drawn(name)
    model, params = jaxem.Mixture(case.family, 2), rounded(case.params)
    expected = special.logsumexp(case.log_joint(params, x), 1)
    np.testing.assert_allclose(model.log_prob(params, x), expected, atol=3e-4, rtol=1e-6)
    assert model.n_parameters(params) == case.n_parameters
    jaxem.save(tmp_path / "model.npz", model, params)
    assert jaxem.load(tmp_path / "model.npz")[0] == model
    assert_same_bits(jaxem.load(tmp_path / "model.npz")[1], params)


@pytest.mark.parametrize("name", EVERY)
def test_a_fit_to_samples_finds_the_maximum_near_the_truth(name):
    case, x = CASES[name], drawn(name)
    result = jaxem.fit(jaxem.Mixture(case.family, 2), x, key=KEY)
    found = case.log_likelihood(result.params, x)
    assert result.converged and (result.restarts.status != jaxem.Status.BOUND_DECREASED).all()
    assert result.log_likelihood == pytest.approx(found, abs=1e-4 * len(x), rel=3e-7)
    # Twice the gain over the truth is χ², and no small change in any field gains more.
    assert 0 < found - case.log_likelihood(case.params, x) < stats.chi2.ppf(0.9999, case.n_parameters) / 2
    leaves, structure = jax.tree.flatten(result.params.components)
    for index in range(len(leaves)):
        for factor in (0.99, 0.9999):
            moved = [np.asarray(leaf, float) * (factor if i == index else 1) for i, leaf in enumerate(leaves)]
            assert case.log_likelihood(result.params._replace(components=structure.unflatten(moved)), x) < found + 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if "," not in name or "missing" in name or "2" in name])
def test_the_contract_streams_and_online_steps(name):
    case, x = CASES[name], drawn(name)[:300]
    model = jaxem.Mixture(case.family, 2)
    jaxem.testing.check_model(model, x, init=case.params)
    stepped = jaxem.em_step(model, case.params, x)
    assert_close(jaxem.em_step(model, case.params, stream_of(x, sizes=(7, 100))), stepped, 2e-4)
    # A step of size zero redoes the M step on the same statistics, as measured from the new parameters.
    em = jaxem.OnlineEM(model, lambda step: 0.0)
    state = em.update(em.update(em.init(case.params, x), x), x)
    assert_close(state.params, stepped[0], 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["poisson", "multinomial", "gamma", "directions, 2"])
def test_the_products_of_a_large_pass_agree_with_the_centred_form(name):
    case, x = CASES[name], drawn(name)
    model = jaxem.Mixture(case.family, 2)
    large, bound = jaxem.em_step(model, case.params, np.tile(x, (10, 1)))
    assert bound / 10 == pytest.approx(case.log_likelihood(case.params, x), abs=2e-5 * len(x))
    assert_close(large, jaxem.em_step(model, case.params, x)[0], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fixed"),
    [
        ("gamma", "shapes"),
        ("gamma", "rates"),
        ("directions, 2", "directions"),
        ("student t", "means"),
        ("student t", "df"),
        ("low rank", "means"),
        ("low rank", "loadings"),
    ],
)
def test_the_other_fields_are_at_their_maximum_given_a_fixed_one(name, fixed):
    case, x = CASES[name], drawn(name)
    off = getattr(case.components, fixed) * (A([1.0, 0.9]) if fixed == "directions" else 1.1)
    start = case.params._replace(
        components=case.components._replace(
            **{fixed: off / np.linalg.norm(off, axis=1, keepdims=True) if fixed == "directions" else off}
        )
    )
    result = jaxem.fit(jaxem.Mixture(case.family, 2, fixed=fixed), x, init=start)
    found, fitted = case.log_likelihood(result.params, x), result.params.components
    assert result.converged
    assert_close(getattr(fitted, fixed), getattr(start.components, fixed), 1e-7)
    for field in set(fitted._fields) - {fixed}:
        for factor in (0.99, 1.01):
            moved = fitted._replace(**{field: np.asarray(getattr(fitted, field)) * factor})
            assert case.log_likelihood(result.params._replace(components=moved), x) < found + 0.01


@pytest.mark.parametrize(
    ("family", "prior", "x", "expected", "log_prior"),
    [
        (jaxem.Poisson(), jaxem.GammaPrior(3, 2), [0, 0, 4], [[6 / 5]], stats.gamma(3, scale=0.5).logpdf),
        (jaxem.Poisson(), jaxem.Weak(), [0, 0, 6], [[2]], stats.gamma(1.5, scale=4).logpdf),
        (jaxem.Binomial(2), jaxem.Beta(2, 4), [2, 2, 1], [[6 / 10]], stats.beta(2, 4).logpdf),
        (jaxem.Categorical(3), jaxem.Dirichlet(2), [0, 0, 1], [[A([3, 2, 1]) / 6]], stats.dirichlet([2] * 3).logpdf),
    ],
)
@pytest.mark.slow
def test_conjugate_priors(family, prior, x, expected, log_prior):
    result = jaxem.fit(jaxem.Mixture(family, 1, prior=jaxem.Prior(components=prior)), x, key=KEY, n_init=1)
    assert_close(result.params.components[0], A(expected), 1e-5)
    assert result.lower_bound - result.log_likelihood == pytest.approx(log_prior(np.squeeze(expected)), abs=1e-4)


@pytest.mark.slow
def test_the_gamma_prior_gives_the_joint_mode():
    x = A([1.0, 2.5, 3, 7])
    model = jaxem.Mixture(jaxem.Gamma(), 1, prior=jaxem.Prior(None, jaxem.GammaPrior(3, 2)))
    result = jaxem.fit(model, x, key=KEY, n_init=1)

    def loss(logs):
        shape, rate = np.exp(logs)
        return -stats.gamma.logpdf(x, shape, scale=1 / rate).sum() - stats.gamma.logpdf(rate, 3, scale=0.5)

    best = optimize.minimize(loss, [0, 0])
    assert_close(np.ravel(result.params.components), np.exp(best.x), 1e-3)
    assert result.lower_bound == pytest.approx(-best.fun, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("poisson", -1, "-1 in row 7, column 1, but Poisson takes whole numbers"),
        ("poisson", 2.5, "2.5 in row 7, column 1"),
        ("poisson", np.inf, "infinity in row 7, column 1"),
        ("bernoulli", 2, "2 in row 7, column 1"),
        ("binomial", 21, "21 in row 7, column 1"),
        ("categorical", -1, "-1 in row 7, column 1, .* NaN for a missing answer"),
        ("categorical", 3, "3 in row 7, column 1"),
        ("categorical, 200", 3, "3 in row 7, column 1"),
        ("multinomial", np.nan, "NaN .* row 7, column 1"),
        ("gamma", 0, "0 in row 7, column 1, but Gamma"),
        ("directions, 2", 3, "row 7 has length"),
        ("missing, full", np.inf, "infinity in row 7, column 1"),
        ("product", 0.5, "0.5 in row 7, column 1, but Poisson"),
    ],
)
@pytest.mark.parametrize("fitted", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_data_outside_the_support_is_named(name, value, words, fitted):
    case, x = CASES[name], drawn(name).copy()
    model, x[7, 1] = jaxem.Mixture(case.family, 2), value
    with pytest.raises(ValueError, match=words):
        jaxem.fit(model, x, key=KEY) if fitted else model.predict(case.params, x)


def test_a_row_that_a_boundary_rules_out_has_no_density_and_no_nan():
    model = jaxem.Mixture(jaxem.Bernoulli(), 2)
    params = jaxem.MixtureParams([0.5, 0.5], jaxem.BernoulliParams([[0, 0], [0, 1]]))
    assert model.log_prob(params, [[1, 1], [0, 1]]).tolist() == [-np.inf, pytest.approx(np.log(0.5))]
    assert model.posterior(params, [[1, 1], [0, 1]]).tolist() == [[0, 1], [0, 1]]


def test_levels_are_counted_by_column():
    params = jaxem.MixtureParams(np.ones(3) / 3, jaxem.CategoricalParams(CASES["categorical"].components[0][[0, 1, 1]]))
    assert jaxem.Mixture(jaxem.Categorical((2, 3, 5)), 3).n_parameters(params) == 23


@pytest.mark.slow
def test_a_level_that_the_starts_do_not_see_is_still_possible():
    codes = np.random.default_rng(0).integers(2, size=(100_000, 2))
    codes[:40, 0] = 2 + np.arange(40)
    result = jaxem.fit(jaxem.Mixture(jaxem.Categorical((42, 2)), 1), codes, key=KEY, n_init=1)
    assert result.converged
    np.testing.assert_allclose(result.params.components.probabilities[0, 0, 2:], 1e-5, rtol=1e-4)


@pytest.mark.slow
def test_the_weak_prior_leaves_a_small_gamma_component_alone():
    x = np.random.default_rng(0).gamma(20, np.repeat([1e-3, 100], 500))
    result = jaxem.fit(jaxem.Mixture(jaxem.Gamma(), 2, prior=jaxem.Prior()), x, key=KEY)
    np.testing.assert_allclose(result.params.components.shapes, 20, rtol=0.15)


def test_large_counts_are_drawn_with_the_right_spread():
    params = jaxem.MixtureParams([1.0], jaxem.PoissonParams([[1e4, 1e7]]))
    counts = np.asarray(jaxem.Mixture(jaxem.Poisson(), 1).sample(params, KEY, 20_000)[0], float)
    np.testing.assert_allclose(counts.var(0), [1e4, 1e7], rtol=0.04)


def test_arguments_that_would_give_a_wrong_step_are_refused():
    with pytest.raises(ValueError, match="Binomial"):
        jaxem.Bernoulli(trials=3)
    with pytest.raises(ValueError, match="grid"):
        jaxem.fit(jaxem.Mixture(jaxem.Gaussian(grid=[1, 1]), 1), [1.0, 2.0], key=KEY)
    model = jaxem.Mixture(jaxem.Poisson(), 1, prior=jaxem.Prior(jaxem.Dirichlet(0.5)))
    start = jaxem.MixtureParams([1.0], jaxem.PoissonParams([[1.0]]))
    for call in (lambda: jaxem.em_step(model, start, [1, 2]), lambda: jaxem.OnlineEM(model).init(start, [1, 2])):
        with pytest.raises(ValueError, match="concentration"):
            call()


def test_a_given_grid_sets_the_floor():
    start = jaxem.MixtureParams([0.5, 0.5], jaxem.GaussianParams([[0.0], [100.0]], [[1.0], [1.0]]))
    fine, coarse = (
        jaxem.em_step(jaxem.Mixture(jaxem.Gaussian("diag", grid=[step]), 2), start, [0, 0, 99, 101])[0]
        for step in (0.5, 1)
    )
    assert_close(coarse.components.covariances, fine.components.covariances * A([[4], [1]]), 1e-6)


@pytest.mark.slow
def test_many_trials_are_drawn_with_the_right_spread():
    trials, p = np.array([10**8, 10**9, 10**9, 10**7, 50]), np.array([0.3, 2e-8, 2e-6, 1 - 2**-16, 0.3])
    params = jaxem.MixtureParams([1.0], jaxem.BinomialParams([p]))
    counts = np.asarray(jaxem.Mixture(jaxem.Binomial(trials), 1).sample(params, KEY, 20_000)[0], float)
    scores = (counts - trials * p) / np.sqrt(trials * p * (1 - p))
    np.testing.assert_allclose([scores.mean(0), scores.var(0) - 1], 0, atol=0.04)


@pytest.mark.slow
def test_a_product_may_sit_on_one_value_in_some_columns_as_a_diagonal_gaussian_may():
    rng, buys = np.random.default_rng(0), np.arange(600) % 2
    x = np.c_[buys * rng.normal(50, 5, 600).round(), rng.normal(6 * buys)]
    families = jaxem.Gaussian("diag"), jaxem.Product([jaxem.Gaussian("diag")] * 2, [[0], [1]])
    for own, status in ((x, jaxem.Status.CONVERGED), (x * buys[:, None], jaxem.Status.COLLAPSED)):
        whole, product = (jaxem.fit(jaxem.Mixture(family, 2), own, key=KEY) for family in families)
        assert whole.status == product.status == status
        assert product.log_likelihood == pytest.approx(float(whole.log_likelihood), rel=1e-5)


@pytest.mark.slow
def test_a_few_equal_rows_collapse_a_product():
    rng = np.random.default_rng(0)
    x = np.r_[np.c_[rng.normal(size=300), rng.integers(2, size=300)], [[30, 1]] * 3]
    model = jaxem.Mixture(jaxem.Product([jaxem.Gaussian("diag"), jaxem.Bernoulli()], [[0], [1]]), 2)
    assert jaxem.fit(model, x, key=KEY, n_init=1).status == jaxem.Status.COLLAPSED


def test_a_multinomial_of_many_trials_has_the_right_total_and_spread():
    trials, p = 10**9 + 1, np.array([0.3, 0, 2e-8, 0.6, 0.1, 0])
    params = jaxem.MixtureParams([1.0], jaxem.MultinomialParams([p]))
    counts = np.asarray(jaxem.Mixture(jaxem.Multinomial(trials=trials), 1).sample(params, KEY, 20_000)[0], np.int64)
    assert (counts.sum(1) == trials).all() and not counts[:, p == 0].any()
    scores = (counts - trials * p)[:, p > 0] / np.sqrt(trials * p * (1 - p))[p > 0]
    np.testing.assert_allclose([scores.mean(0), scores.var(0) - 1], 0, atol=0.04)
