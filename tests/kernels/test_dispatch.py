"""Which passes `implementation="auto"` gives to a kernel, and that they then give what XLA gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

import jaxem
from jaxem.kernels import mosaic
from jaxem.kernels.mosaic import availability
from tests.families.cases import CASES
from tests.support import KEY, assert_close, assert_same_bits, blobs, mixture, start_near

MODEL, START = mixture("diag", 40), start_near(np.eye(40, 6), "diag")


def bound(x):
    return jaxem.e_step(MODEL, START, x)[1]


def online_bound(x):
    em = jaxem.OnlineEM(MODEL)
    return em.update(em.init(START, x[:1000]), x).bound


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need jax 0.11.2")
@pytest.mark.parametrize(
    ("function", "change", "expected"),
    [
        pytest.param(bound, {}, True, id="long"),
        pytest.param(online_bound, {}, True, id="online"),
        pytest.param(bound, {"rows": 200_003}, False, id="short"),
        pytest.param(bound, {"platform": "cpu"}, False, id="on the cpu"),
        pytest.param(bound, {"devices": 4}, False, id="perhaps sharded"),
        pytest.param(jax.grad(bound), {}, False, id="derivative"),
        pytest.param(jax.grad(online_bound), {}, False, id="derivative, online"),
        pytest.param(jax.grad(lambda x: MODEL.e_step(START, x, jnp.ones(len(x)))[1]), {}, False, id="the model's own"),
    ],
)
def test_only_a_long_pass_on_the_card_takes_a_kernel(function, change, expected, monkeypatch):
    rows, platform, devices = ({"rows": 20_000_003, "platform": "cuda", "devices": 1} | change).values()
    monkeypatch.setitem(availability.PROVEN, jax.__version__, set().union(*availability.PROVEN.values()))
    monkeypatch.setattr(jax, "device_count", lambda: devices)
    with mosaic.without_card():
        traced = jax.jit(lambda x: function(x)).trace(jax.ShapeDtypeStruct((rows, 6), jnp.float32))
        assert ("mosaic_gpu" in traced.lower(lowering_platforms=(platform,)).as_text()) == expected


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["poisson", "bernoulli", "binomial", "categorical", "multinomial", "gamma", "directions, 768"]
)
def test_each_exponential_family_takes_the_step_of_float64_on_its_kernel(name):
    model, params = jaxem.Mixture(CASES[name].family, 2), CASES[name].params
    x = np.asarray(model.sample(params, KEY, 100_003)[0])
    weights = np.random.default_rng(0).integers(3, size=len(x))
    found, bound = jaxem.em_step(model, params, x, weights, implementation="mosaic")
    with jax.enable_x64(True):
        expected, exact = jax.device_get(jaxem.em_step(model, params, x.astype(float), weights))
    assert_close(found, expected, 1e-4)
    assert bound / weights.sum() == pytest.approx(exact / weights.sum(), abs=1e-4, rel=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("covariance", ["full", "tied", "diag"])
def test_a_default_fit_of_large_data_finds_what_xla_finds_and_repeats_its_bits(covariance):
    (X, truth, _), model = blobs(2_000_003, 13, 9, spread=5.0), mixture(covariance, 9)
    X[777, 0] = 300
    result, again, by_xla = (jaxem.fit(model, X, key=KEY, implementation=path) for path in ("auto", "auto", "xla"))
    assert_same_bits(result, again)
    assert result.status == by_xla.status == jaxem.Status.CONVERGED
    assert result.log_likelihood / len(X) == pytest.approx(by_xla.log_likelihood / len(X), abs=1e-4)
    assert adjusted_rand_score(model.predict(result.params, X[:10_000]), truth[:10_000]) > 0.99
