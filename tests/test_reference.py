"""Published fits of real data, in float32. The plain Gaussian cases are with the Gaussian's tests."""

import numpy as np
import pytest

import jaxem
from jaxem import FactorAnalysis, Gaussian, Mixture
from tests.support import KEY

slow = pytest.mark.slow
CODES = "EII VII EEI VEI EVI VVI EEE VEE EVE VVE EEV VEV EVV VVV".split()  # noqa: SIM905


def check(case, model, result):
    assert result.converged and model.n_parameters(result.params) == case["n_params"]
    if case["target"] == "lower_bound":
        assert result.log_likelihood >= case["loglik"]
    else:
        assert result.log_likelihood == pytest.approx(case["loglik"], abs=0.05)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        *(pytest.param(f"earthquakes_poisson_k{k}", Mixture(jaxem.Poisson(), k), marks=slow) for k in (2, 3, 4)),
        pytest.param("earthquakes_hmm_k2", jaxem.HMM(jaxem.Poisson(), 2), marks=slow),
        ("earthquakes_hmm_k3", jaxem.HMM(jaxem.Poisson(), 3)),
        pytest.param("carcinoma_lca_k2", Mixture(jaxem.Categorical((2,) * 7), 2), marks=slow),
        pytest.param("carcinoma_lca_k3", Mixture(jaxem.Bernoulli(), 3), marks=slow),
        ("carcinoma_lca_k4", Mixture(jaxem.Categorical((2,) * 7), 4)),
        pytest.param("airquality_normal_missing", Mixture(Gaussian(missing=True), 1), marks=slow),
        ("tonedata_regression_k2", Mixture(jaxem.LinearRegression(), 2)),
        ("holzinger_swineford_factor_q3", FactorAnalysis(3)),
    ],
)
def test_restarts_reach_the_best_known_optimum(reference, name, model):
    case, data = reference(name)
    data = (data[["stretchratio"]], data["tuned"]) if "regression" in name else data
    check(case, model, jaxem.fit(model, data, key=KEY, n_init=64))


@pytest.mark.parametrize("code", [pytest.param(code, marks=() if code == "EVE" else slow) for code in CODES])
def test_each_structure_reaches_mclusts_fit_from_the_labels(reference, code):
    case, data = reference(f"iris_mclust_{code}")
    model, groups = Mixture(Gaussian(code), 3), data.groupby(case["table"]["species"])
    classes = jaxem.GaussianParams(groups.mean(), groups.cov(ddof=0).to_numpy().reshape(3, 4, 4))
    check(case, model, jaxem.fit(model, data, init=jaxem.MixtureParams(np.ones(3) / 3, classes)))


def test_the_death_notices_take_at_most_100_passes(reference):
    case, deaths = reference("death_notices_poisson_k2")
    model = Mixture(jaxem.Poisson(), 2)
    for weight, *rates in (run["start"] for run in case["acceleration"]["runs"]):
        start = jaxem.MixtureParams([weight, 1 - weight], jaxem.PoissonParams(np.c_[rates]))
        result = jaxem.fit(model, deaths, sample_weight=case["table"]["days"], init=start)
        check(case, model, result)
        assert result.n_iter <= 100
