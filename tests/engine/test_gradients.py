"""Gradients against central differences, in float64."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxem
from jaxem.kernels import mosaic
from tests.support import KEY, LINKAGE_COUNTS, Linkage, blobs, mixture, normal_init, normal_log_joint, start_near

X, _, CENTRES = blobs(90, 2, 2, spread=2.5)
X, WEIGHTS, START = X.astype(float), np.linspace(0.5, 2, 90), start_near(CENTRES)


def summary(result):
    """One number that depends on everything differentiable in a result."""
    flat = ravel_pytree((result.params, result.log_likelihood / 100, result.lower_bound / 50))[0]
    return flat @ np.cos(np.arange(len(flat)))


def assert_gradient(function, *arguments):
    rng, step, both = np.random.default_rng(0), 1e-5, jax.jit(jax.value_and_grad(lambda args: function(*args)))
    for index, slope in enumerate(both(arguments)[1]):
        direction = rng.normal(size=np.shape(slope))
        ahead, behind = (
            both(tuple(a + sign * step * direction if i == index else a for i, a in enumerate(arguments)))[0]
            for sign in (1, -1)
        )
        assert float(ahead - behind) / (2 * step) == pytest.approx(float((slope * direction).sum()), rel=1e-4), index


@pytest.mark.slow
def test_implicit_by_data_weights_and_prior_with_own_starts_on_a_mesh(float64):
    mesh = jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu"))

    def fitted(x, weights, strength):
        prior = jaxem.Prior(jaxem.Dirichlet(1 + strength), jaxem.NormalInverseWishart(strength=strength))
        model = jaxem.Mixture(jaxem.Gaussian(), 2, prior=prior)
        return summary(
            jaxem.fit(model, x, key=KEY, n_init=1, sample_weight=weights, tol=1e-20, mesh=mesh, chunk_size=16)
        )

    assert_gradient(fitted, X, WEIGHTS, np.array(0.5))


@pytest.mark.parametrize(
    "options", [{"tol": 1e-20}, {"gradient": "unrolled", "max_iter": 3}], ids=["implicit", "unrolled"]
)
@pytest.mark.slow
def test_by_fixed_values_under_vmap(options, float64):
    model = jaxem.Mixture(jaxem.Gaussian("diag"), 2, fixed=("means",))

    def fitted(x, means):
        start = jaxem.MixtureParams(START.weights, jaxem.GaussianParams(means, np.ones((2, 2))))
        return summary(jaxem.fit(model, x, init=start, **options))

    assert_gradient(lambda x, means: jax.vmap(fitted, (0, None))(x, means).sum(), np.stack([X, 1.1 * X]), CENTRES)


@pytest.mark.slow
def test_through_a_users_model_and_a_generalised_one(float64):
    def linkage(counts):
        return summary(jaxem.fit(Linkage(), np.arange(4), sample_weight=counts, init=0.5, tol=0, max_iter=50))

    model = jaxem.DiscreteLatent(normal_log_joint, normal_init)
    assert_gradient(linkage, LINKAGE_COUNTS.astype(float))
    assert_gradient(lambda x: jaxem.fit(model, x, key=KEY, n_init=1, tol=1e-14).params["means"].sum(), X)


def test_float32_gives_the_gradient_at_convergence_and_nan_before():
    @jax.jit
    @jax.grad
    def slope(x, tol):
        params = jaxem.fit(mixture(k=2), x, init=START, max_iter=6, tol=tol, accelerate=False).params
        return params.weights @ params.components.means[:, 0]

    # At any fixed point, the mixture's mean is the data's.
    apart = np.asarray(CENTRES[np.arange(90) % 2] + 0.1 * X, np.float32)
    np.testing.assert_allclose(slope(apart, 1e-6), np.tile([1 / 90, 0], (90, 1)), atol=1e-6)
    assert np.isnan(slope(X.astype(np.float32) / 3, 1e-6)).all()


@pytest.mark.slow
def test_memory_grows_with_neither_the_passes_nor_the_components():
    def slope(x):
        return jax.grad(lambda x: jaxem.fit(mixture("diag", 256), x, init=start).params.components.means.sum())(x)

    start, x = start_near(np.zeros((256, 2)), "diag"), jax.ShapeDtypeStruct((10**7, 2), jnp.float32)
    for_chunks = 0 if jax.default_backend() == "cpu" else 1 << 30
    assert jax.jit(slope).lower(x).compile().memory_analysis().temp_size_in_bytes < 10 * 8e7 + for_chunks


@pytest.mark.parametrize(("covariance", "spread"), [("full", 1.0), ("tied", 300.0)])
@pytest.mark.slow
def test_scores_are_differentiable_in_every_form(covariance, spread, float64):
    data, _, centres = blobs(120_001, 8, 9, spread)
    model, start = mixture(covariance, 9), start_near(centres, covariance)

    def scored(x, means):
        params = start._replace(components=start.components._replace(means=means))
        return model.log_prob(params, x).mean() + jnp.square(model.posterior(params, x)).mean()

    assert_gradient(scored, data.astype(float), centres)


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need jax 0.11.2")
def test_a_step_on_a_kernel_is_differentiated_in_xla():
    def slope(implementation):
        return jax.grad(lambda x: jaxem.em_step(mixture(k=2), START, x, implementation=implementation)[1])(X)

    with mosaic.without_card():
        np.testing.assert_array_equal(slope("mosaic"), slope("xla"))


@dataclass(frozen=True)
class Waits(jaxem.ExponentialFamily):
    """Exponential times, without a chart."""

    def features(self, x):
        return x

    def natural(self, rates):
        return -rates, -jnp.log(rates).sum(1)

    def from_moments(self, means):
        return 1 / means


@pytest.mark.slow
def test_without_a_chart_the_units_of_the_data_do_not_matter():
    rng = np.random.default_rng(0)
    x, moved = rng.exponential(np.where(rng.random(2000) < 0.4, 1, 10.0)), np.arange(2000) < 300

    def by_hand(stretch):
        y, weights, rates = x * np.where(moved, stretch, 1), np.array([0.5, 0.5]), np.array([0.1, 1])
        for _ in range(1000):
            joint = weights * rates * np.exp(-rates * y[:, None])
            resp = joint / joint.sum(1, keepdims=True)
            weights, rates = resp.mean(0), resp.sum(0) / (y @ resp)
        return np.array([weights.max(), rates.max()])

    @jax.jit
    @jax.jacrev
    def slopes(stretch, unit):
        data = x * jnp.where(moved, stretch, 1) * unit
        weights, rates = jaxem.fit(jaxem.Mixture(Waits(), 2), data, key=KEY, n_init=1).params
        return jnp.array([weights.max(), rates.max() * unit])

    expected = (by_hand(1.001) - by_hand(0.999)) / 0.002
    for unit in (1e-6, 1.0, 1e4):
        np.testing.assert_allclose(slopes(1.0, unit), expected, rtol=2e-3)


@dataclass(frozen=True)
class MeansWithGaps:
    def init(self, key, x, weights):
        return jnp.zeros(2)

    def e_step(self, means, x, weights):
        whole = jnp.where(jnp.isnan(x), means, jnp.nan_to_num(x))
        return (weights @ whole, weights.sum()), -weights @ jnp.square(whole - means).sum(1) / 2

    def m_step(self, means, sums):
        return sums[0] / sums[1]


@pytest.mark.slow
def test_a_constant_column_hides_no_error_in_the_slope_of_another():
    x = np.column_stack([np.random.default_rng(0).normal(size=200), np.full(200, 0.1)]).astype(np.float32)
    x[::2, 0] = x[::3, 1] = np.nan
    slopes = jax.jacfwd(lambda shift: jaxem.fit(MeansWithGaps(), x + shift, key=KEY, n_init=1).params)(0.0)
    np.testing.assert_allclose(slopes, 1, rtol=1e-4)
