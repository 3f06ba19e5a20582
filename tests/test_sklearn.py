import pickle
import warnings

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import mixture
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxem
from jaxem.sklearn import BayesianGaussianMixture, GaussianMixture
from tests.support import blobs, compilations, python

X = blobs(250, spread=2.5)[0].astype(float)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
slow = pytest.mark.slow


def theirs(kind):
    return getattr(mixture, kind.__name__)


def fitted_attributes(estimator):
    return {name for name in vars(estimator) if name.endswith("_")} - {"n_samples_seen_"}


def assert_alike(ours, other, tol=1e-8):
    assert fitted_attributes(ours) >= fitted_attributes(other)
    for name in fitted_attributes(other) - {"lower_bound_", "lower_bounds_"}:
        np.testing.assert_allclose(getattr(ours, name), getattr(other, name), rtol=tol, atol=tol, err_msg=name)
    for method in ("predict", "predict_proba", "score_samples", "score"):
        found, expected = (getattr(estimator, method)(X) for estimator in (ours, other))
        assert np.asarray(found).dtype == np.asarray(expected).dtype and not isinstance(found, jax.Array)
        np.testing.assert_allclose(found, expected, rtol=tol, atol=tol)


@slow
@pytest.mark.parametrize("kind", [GaussianMixture, BayesianGaussianMixture])
def test_check_estimator(kind):
    with warnings.catch_warnings(action="ignore"):
        assert len(check_estimator(kind(n_init=1))) > 30


@pytest.mark.parametrize(
    ("kind", "covariance", "init_params"),
    [
        (GaussianMixture, "full", "kmeans"),
        pytest.param(GaussianMixture, "tied", "random_from_data", marks=slow),
        pytest.param(GaussianMixture, "spherical", "k-means++", marks=slow),
        (BayesianGaussianMixture, "diag", "kmeans"),
        pytest.param(BayesianGaussianMixture, "full", "random", marks=slow),
        pytest.param(BayesianGaussianMixture, "spherical", "kmeans", marks=slow),
    ],
)
def test_given_values_mean_what_they_do_in_scikit_learn(kind, covariance, init_params):
    given = {"n_components": 3, "covariance_type": covariance, "init_params": init_params, "random_state": 1}
    given |= {"tol": 1e-3, "reg_covar": 1e-2, "n_init": 1, "max_iter": 200}
    assert set(kind().get_params()) == set(theirs(kind)().get_params())
    if kind is BayesianGaussianMixture:  # Its tol is on another form of the bound, so it may stop a step or two apart.
        counts = [each(**given | {"reg_covar": 1e-6}).fit(X).n_iter_ for each in (kind, theirs(kind))]
        assert counts[0] == pytest.approx(counts[1], abs=1)
        given["tol"] = 0
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        ours, other = kind(**given).fit(X), theirs(kind)(**given).fit(X)
    assert_alike(ours, other)
    assert len(ours.lower_bounds_) == other.n_iter_ and not jax.config.jax_enable_x64
    if kind is GaussianMixture:
        if init_params != "kmeans":  # Their start from single rows has weights of 1 / N each.
            other.lower_bounds_[0] += np.log(len(X) / 3)
        np.testing.assert_allclose(ours.lower_bounds_, other.lower_bounds_, atol=1e-8)
    np.testing.assert_allclose(ours.sample(5)[0], other.sample(5)[0], atol=1e-6)
    assert_alike(kind.from_sklearn(other), ours.to_sklearn())


@slow
def test_the_last_iteration_warm_starts_and_given_parameters():
    given = {"n_components": 3, "means_init": X[:3], "tol": 1e-3, "reg_covar": 1e-6, "n_init": 1, "random_state": 0}
    needed = mixture.GaussianMixture(**given).fit(X).n_iter_
    for max_iter in (needed, needed + 1):
        ours, other = (kind(**given, max_iter=max_iter).fit(X) for kind in (GaussianMixture, mixture.GaussianMixture))
        assert_alike(ours, other)
        assert (ours.bic(X), ours.aic(X), ours.lower_bound_) == pytest.approx(
            (other.bic(X), other.aic(X), other.score(X))
        )
    pair = [kind(**given, max_iter=1, warm_start=True) for kind in (GaussianMixture, mixture.GaussianMixture)]
    for estimator in pair * 2:
        with pytest.warns(ConvergenceWarning, match="did not converge"):
            estimator.fit(X)
    assert_alike(*pair)


@pytest.mark.parametrize(
    ("kind", "bad"),
    [
        (GaussianMixture, {"tol": -1}),
        (GaussianMixture, {"reg_covar": -1}),
        (GaussianMixture, {"n_init": 0}),
        (GaussianMixture, {"covariance_type": "VEV"}),
        (GaussianMixture, {"n_components": 251}),
        (GaussianMixture, {"weights_init": [0.5]}),
        (GaussianMixture, {"precisions_init": -np.eye(3)[None]}),
        (BayesianGaussianMixture, {"mean_prior": [1, 2]}),
        (BayesianGaussianMixture, {"degrees_of_freedom_prior": 1.5}),
    ],
)
def test_bad_values_raise_what_they_do_in_scikit_learn(kind, bad):
    with pytest.raises(ValueError) as expected:
        theirs(kind)(**bad).fit(X)
    with pytest.raises(type(expected.value)) as found:
        kind(**bad).fit(X)
    assert str(found.value)[:30] == str(expected.value)[:30]


def test_frames_names_pickles_and_folds():
    estimator = GaussianMixture(3, covariance_type="diag", random_state=0).fit(FRAME)
    labels = estimator.predict(FRAME)
    with compilations() as seen:
        for same in (FRAME.astype("Float64"), pl.DataFrame(FRAME.to_dict("list"))):
            np.testing.assert_array_equal(clone(estimator).fit(same).means_, estimator.means_)
        search = GridSearchCV(
            make_pipeline(StandardScaler(), estimator), {"gaussianmixture__random_state": [0, 1]}, cv=3
        )
        assert np.isfinite(search.fit(FRAME).best_score_)
    assert len(seen) <= 1
    with pytest.raises(ValueError, match="same order"):
        estimator.predict(FRAME[["b", "a", "c"]])
    with pytest.raises(ValueError, match=r"infinity in row 0, column 0 \('x'\)"):
        estimator.fit(FRAME.rename(columns={"a": "x"}).assign(x=np.inf))
    assert (pickle.loads(pickle.dumps(estimator)).predict(FRAME) == labels).all()
    model, params = estimator.to_jaxem()
    assert (model.predict(params, X) == labels).all()
    assert (GaussianMixture.from_jaxem(model, params).to_sklearn().predict(X) == labels).all()


@slow
@pytest.mark.parametrize("kind", [GaussianMixture, BayesianGaussianMixture])
def test_weights_missing_values_and_partial_fits(kind):
    counts, x = np.arange(250) % 3, X.astype(np.float32)
    x[::9, 1] = np.nan
    weighted, repeated = kind().fit(x, sample_weight=counts), kind().fit(np.repeat(x, counts, 0))
    assert weighted.means_.dtype == weighted.score_samples(x).dtype == np.float32
    np.testing.assert_allclose(weighted.covariances_, repeated.covariances_, atol=1e-4)

    many, online = blobs(10_000, spread=4.0)[0], kind(n_components=3, random_state=0)
    for batch in np.split(many, 40):
        online.partial_fit(batch)
    best = theirs(kind)(n_components=3, random_state=0, tol=1e-6, max_iter=1000).fit(many)
    assert online.n_samples_seen_ == 10_000 and online.score(many) > best.score(many) - 0.01


def test_one_batch_of_a_partial_fit_sets_no_floor():
    rounded = np.random.default_rng(0).normal(0, 0.3, X.shape).round() + 100 * (np.arange(250) % 2)[:, None]
    coarse, with_gap = np.tile([[0.0] * 3, [100.0] * 3], (8, 1)), np.array([[0, 0, np.nan]])
    for unit, batch in ((1, coarse), (1e-6, with_gap)):
        ours = GaussianMixture(2, n_init=1, random_state=0).fit(unit * rounded)
        before = ours.covariances_.diagonal(0, 1, 2)
        np.testing.assert_allclose(ours.partial_fit(unit * batch).covariances_.diagonal(0, 1, 2), before, rtol=0.25)
    assert ours.partial_fit(X, sample_weight=np.zeros(250)).n_samples_seen_ == 251
    masked = np.ma.masked_equal(np.nan_to_num(with_gap, nan=-999), -999)
    assert ours.score_samples(masked) == ours.score_samples(with_gap)


def test_partial_fits_treat_a_constant_column_as_a_whole_fit_does():
    side = np.arange(250) % 2
    constant = np.column_stack([X[:, :2] + 100 * side[:, None], np.zeros(250)])
    flagged = constant + np.outer(np.arange(250) % 4 == 1, [0, 0, 1])
    ours = GaussianMixture(2, n_init=1, random_state=0).fit(constant)
    for batch, least in ((constant, 1e-6), (flagged, 0.01)):
        for _ in range(5):
            ours.partial_fit(batch)
        assert ours.covariances_[:, 2, 2].min() == pytest.approx(least)


@slow
def test_spare_components_stay_empty_in_partial_fits():
    many, kind = blobs(1000, spread=6.0)[0], "dirichlet_distribution"
    ours = BayesianGaussianMixture(n_components=10, weight_concentration_prior_type=kind, random_state=0).fit(
        many[:200]
    )
    spare = ours.weight_concentration_ < 0.5
    for batch in np.split(many[200:], 100):
        ours.partial_fit(batch)
    assert spare.sum() >= 5 and ours.weight_concentration_[spare].max() < 0.5


def test_the_bound_of_partial_fits_lies_just_below_that_of_a_whole_fit():
    ours = BayesianGaussianMixture(n_components=1, n_init=1).fit(X)
    priors = {name: getattr(ours, name + "_") for name in ("mean_prior", "covariance_prior")}
    whole = BayesianGaussianMixture(n_components=1, n_init=1, **priors).fit(np.tile(X, (20, 1)))
    for _ in range(19):
        ours.partial_fit(X)
    assert whole.lower_bound_ * 1.001 < ours.lower_bound_ < whole.lower_bound_


def test_importing_jaxem_loads_no_extra_and_a_missing_one_is_named():
    script = """
import sys, jaxem
assert not {"sklearn", "matplotlib", "pandas", "optax"} & set(sys.modules)
sys.modules.update(sklearn=None, matplotlib=None)
for name in ("sklearn", "plot"):
    try:
        getattr(jaxem, name)
    except ImportError as error:
        print(error)
"""
    out, errors = python("-c", script).communicate()
    assert 'pip install ".[sklearn]"' in out and 'pip install ".[plot]"' in out, errors


def test_conversion_keeps_missing_values_and_refuses_other_structures():
    params = jaxem.MixtureParams([1.0], jaxem.GaussianParams([[0.0]], [[[1.0]]]))
    estimator = GaussianMixture.from_jaxem(jaxem.Mixture(jaxem.Gaussian(missing=True), 1), params)
    assert estimator.to_jaxem()[0].family.missing
    with pytest.raises(TypeError, match="full, tied"):
        GaussianMixture.from_jaxem(jaxem.Mixture(jaxem.Gaussian("VEV"), 1), params)


def test_bic_and_score_are_scikit_learns_and_ignore_rows_with_no_values():
    ours = GaussianMixture(1, n_init=1).fit(X)
    peer = mixture.GaussianMixture(1, reg_covar=0).fit(X)
    for x in (X, np.r_[X, X * np.nan]):
        assert (ours.bic(x), ours.score(x)) == pytest.approx((peer.bic(X), peer.score(X)), rel=1e-9)


@pytest.mark.parametrize("covariance", ["full", *(pytest.param(name, marks=slow) for name in ("tied", "spherical"))])
def test_precisions_are_enough_as_a_start_or_set_by_hand(covariance):
    given = {"n_components": 3, "covariance_type": covariance, "tol": 1e-3, "reg_covar": 1e-2, "n_init": 1}
    given |= {"precisions_init": mixture.GaussianMixture(**given, random_state=1).fit(X).precisions_, "max_iter": 200}
    ours, other = (kind(**given, random_state=0).fit(X) for kind in (GaussianMixture, mixture.GaussianMixture))
    assert_alike(ours, other)
    by_hand = GaussianMixture(3, covariance_type=covariance)
    vars(by_hand).update({name: getattr(other, name) for name in ("weights_", "means_", "precisions_cholesky_")})
    assert by_hand.score(X) == pytest.approx(other.score(X))


@slow
def test_given_means_are_followed_in_a_column_of_small_units():
    z = np.repeat([0, 1], 250)
    for rng in map(np.random.default_rng, range(40)):
        x = np.c_[rng.normal(5e4, 3e4, 500), rng.normal(0.2 + 0.5 * z, 0.05)]
        labels = GaussianMixture(2, means_init=[[5e4, 0.2], [5e4, 0.7]], random_state=0).fit_predict(x)
        assert (labels == z).mean() > 0.99


def test_a_score_ignores_what_a_row_of_weight_zero_holds():
    other = mixture.GaussianMixture(3, random_state=0).fit(X)
    score = GaussianMixture.from_sklearn(other).score(np.r_[X, [[np.inf] * 3]], sample_weight=np.r_[np.ones(250), 0])
    assert score == pytest.approx(other.score(X))
