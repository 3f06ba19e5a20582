"""A model written by a user gets all that the engine has."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxem
from jaxem import Status
from tests.support import KEY, LINKAGE_COUNTS, LINKAGE_THETA, TEXTBOOK, Linkage, assert_close, compilations

CLASSES = np.arange(4)
ANIMALS = np.repeat(CLASSES, LINKAGE_COUNTS)


def test_linkage_follows_the_published_iterates(reference, float64):
    case, table = reference("linkage")
    theta, counts = case["start"]["theta"], table["count"]
    for published in case["published"]["iterates"][1:]:
        theta, _ = jaxem.em_step(Linkage(), theta, CLASSES, counts)
        assert theta == pytest.approx(published, abs=2e-9)
    result = jaxem.fit(Linkage(), CLASSES, sample_weight=counts, init=0.5, max_iter=3, **TEXTBOOK)
    assert result.params == pytest.approx(case["published"]["iterates"][3], abs=2e-9)
    result = jaxem.fit(Linkage(), CLASSES, sample_weight=counts, init=0.5)
    assert result.log_likelihood == pytest.approx(case["loglik"], abs=1e-9)


@pytest.mark.parametrize("devices", [None, 8])
def test_restarts_chunks_and_shards(devices):
    mesh = devices and jax.make_mesh((devices,), ("rows",), devices=jax.devices("cpu"))
    result = jaxem.fit(Linkage(), ANIMALS, key=KEY, chunk_size=7, mesh=mesh)
    assert result.converged
    assert result.params == pytest.approx(LINKAGE_THETA, abs=1e-6)
    assert result.health is None


def test_a_chart_brings_acceleration():
    @dataclass(frozen=True)
    class Charted(Linkage):
        def chart(self, theta):
            logit = jax.scipy.special.logit
            return jaxem.Chart(lambda other: logit(other) - logit(theta), lambda u: jax.nn.sigmoid(logit(theta) + u))

    fast, plain = (jaxem.fit(Charted(), ANIMALS, init=0.1, accelerate=choice) for choice in ("auto", False))
    assert fast.params == pytest.approx(LINKAGE_THETA, abs=1e-5)
    assert fast.n_iter < plain.n_iter


def test_acceleration_without_a_chart_is_refused():
    with pytest.raises(ValueError, match="chart"):
        jaxem.fit(Linkage(), ANIMALS, init=0.5, accelerate=True)


@dataclass(frozen=True)
class Spoilt(Linkage):
    """Takes true EM steps until θ passes 0.62, and then goes to `wrong`."""

    wrong: float

    def m_step(self, theta, stats):
        return jnp.where(theta > 0.62, self.wrong, super().m_step(theta, stats))


@pytest.mark.parametrize(("wrong", "status"), [(0.2, Status.BOUND_DECREASED), (np.nan, Status.NON_FINITE)])
def test_a_bad_m_step_is_reported_and_the_best_parameters_are_kept(wrong, status):
    result = jaxem.fit(Spoilt(wrong), ANIMALS, init=0.5)
    assert result.status == status
    assert not result.converged
    assert result.params == pytest.approx(0.624321051, abs=1e-6)
    assert result.lower_bound == np.nanmax(result.history)


def test_leaves_that_are_not_numbers_are_named():
    @dataclass(frozen=True)
    class Flagged:
        def init(self, key, data, sample_weight):
            return {"key": key}

        def e_step(self, params, data, sample_weight):
            return {"seen": (data > 0).any()}, jnp.zeros(())

        def m_step(self, params, stats):
            return params

    with pytest.raises(TypeError, match=r"params\['key'\] has type key"):
        jaxem.fit(Flagged(), ANIMALS, key=KEY)
    with pytest.raises(TypeError, match=r"stats\['seen'\] has type bool"):
        jaxem.fit(Flagged(), ANIMALS, init=0.5)


def test_a_slow_decline_is_reported_too():
    @dataclass(frozen=True)
    class Drifting(Linkage):
        def m_step(self, theta, stats):
            return theta + 0.002

    result = jaxem.fit(Drifting(), ANIMALS, init=0.62)
    assert result.status == Status.BOUND_DECREASED
    assert result.params == pytest.approx(LINKAGE_THETA, abs=0.002)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Censored:
    """The mean of exponential lifetimes, some of which are only known to exceed their time, in units of `unit`."""

    unit: jax.Array

    def init(self, key, data, sample_weight):
        return {"mean": jnp.average(data["time"], weights=sample_weight) / self.unit}

    def e_step(self, params, data, sample_weight):
        assert data["died"].dtype == bool
        time, mean = data["time"] / self.unit, params["mean"]
        expected = jnp.where(data["died"], time, time + mean)
        return (sample_weight @ expected, sample_weight.sum()), -sample_weight @ (
            time / mean + data["died"] * jnp.log(mean)
        )

    def m_step(self, params, stats):
        return {"mean": stats[0] / stats[1]}


def test_pytree_data_and_arrays_in_the_model():
    lifetimes = np.random.default_rng(0).exponential(3, 20_000)
    data = {"time": np.minimum(lifetimes, 2.0), "died": lifetimes < 2}
    exact = data["time"].sum() / data["died"].sum()
    assert_close(jaxem.fit(Censored(jnp.float32(1)), data, key=KEY).params["mean"], exact, 1e-4)
    halved = Censored(jnp.float32(2))
    with compilations() as seen:
        result = jaxem.fit(halved, data, key=KEY)
    assert_close(result.params["mean"], exact / 2, 1e-4)
    assert not seen

    data["time"][77] = np.nan
    with pytest.raises(ValueError, match=r"\['time'\].*NaN.*row 77"):
        jaxem.fit(halved, data, key=KEY)


def test_misshapen_models_are_named():
    @dataclass(frozen=True)
    class Unsummed(Linkage):
        def e_step(self, theta, data, sample_weight):
            return super().e_step(theta, data, sample_weight)[0], sample_weight

    @dataclass(frozen=True)
    class Growing(Linkage):
        def m_step(self, theta, stats):
            return jnp.stack([theta, theta])

    with pytest.raises(ValueError, match="summed to a scalar"):
        jaxem.fit(Unsummed(), ANIMALS, init=0.5)
    with pytest.raises(ValueError, match="m_step must return parameters like the start"):
        jaxem.fit(Growing(), ANIMALS, init=0.5)
    with pytest.raises(TypeError, match="init, e_step and m_step"):
        jaxem.fit(jaxem.Gaussian(), ANIMALS, key=KEY)
    with pytest.raises(ValueError, match="no Mosaic kernel"):
        jaxem.fit(Linkage(), ANIMALS, key=KEY, implementation="mosaic")
