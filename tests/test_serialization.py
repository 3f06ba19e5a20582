import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jaxem
from tests.support import COVARIANCES, Poisson, assert_same_bits, mixture, start_near

FIXTURE = Path(__file__).parent / "fixtures" / "model_v1.npz"
CENTRES = np.array([[0.0, 1.0], [5.0, 6.0]])


@pytest.mark.parametrize("covariance", COVARIANCES)
def test_a_model_comes_back_whole(covariance, tmp_path):
    model = jaxem.Mixture(jaxem.Gaussian(covariance, reg_covar=1e-3), 2, prior=jaxem.Prior(), fixed="means")
    params = start_near(CENTRES, covariance)
    jaxem.save(tmp_path / "model", model, params)
    assert [file.name for file in tmp_path.iterdir()] == ["model"]
    loaded, loaded_params = jaxem.load(tmp_path / "model")
    assert loaded == model and loaded_params.components.covariances.dtype == np.float64
    assert_same_bits(loaded_params, params)


def test_a_file_of_version_1_opens():
    model, params = jaxem.load(FIXTURE)
    assert (model.n_components, model.family.covariance, model.fixed) == (2, "tied", ("weights",))
    assert model.prior.weights.concentration.tolist() == [2, 3]
    assert model == jaxem.load(FIXTURE)[0] and model.prior.weights != jaxem.Dirichlet(np.array([2, 4]))
    assert jaxem.Gaussian(grid=[1, 2]) == jaxem.Gaussian(grid=[1, 2]) != jaxem.Gaussian(grid=[1, 3])
    assert_same_bits(params, start_near(CENTRES, "tied"))
    assert model.predict(params, CENTRES).tolist() == [0, 1]


def test_a_model_of_the_users_saves_its_parameters_alone(tmp_path):
    path, params = tmp_path / "model.npz", {"a.b": (np.arange(3), [1.5, None]), 7: np.float32(2)}
    jaxem.save(path, None, params)
    with pytest.raises(TypeError, match=r"model.family: a Poisson needs your own code"):
        jaxem.save(path, jaxem.Mixture(Poisson(), 2), jaxem.MixtureParams([0.5, 0.5], CENTRES))
    with pytest.raises(ValueError, match="weights must have shape"):
        jaxem.save(path, mixture(), start_near(CENTRES))
    with pytest.raises(TypeError, match="no type bfloat16"):
        jaxem.save(path, None, jnp.ones(2, "bfloat16"))
    np.testing.assert_equal(jaxem.load(path), (None, params))


def test_damaged_foreign_and_newer_files_are_named(tmp_path):
    path, whole = tmp_path / "model.npz", FIXTURE.read_bytes()

    def refused(words):
        with pytest.raises(ValueError, match=words):
            jaxem.load(path)

    for length in range(0, len(whole), 97):
        path.write_bytes(whole[:length])
        refused("truncated")
    path.write_bytes(whole.replace(np.float32(6.25).tobytes(), np.float32(6.5).tobytes()))
    refused("corrupt")
    path.write_text("a,b\n1,2\n")
    refused("not a jaxem file")
    np.savez(path, x=np.array([print], object))
    refused("not a jaxem file")
    np.savez(path, jaxem=json.dumps({"version": 2}))
    refused("version 2, which is newer")
    np.savez(path, jaxem=json.dumps({"version": 1, "kind": "model", "model": {"class": "fit", "fields": {}}}))
    refused("needs a newer jaxem")


@pytest.mark.parametrize("covariance", COVARIANCES)
def test_a_float64_fit_of_timestamps_is_kept_whole_and_not_scored_in_float32(covariance, tmp_path):
    given = start_near(CENTRES, covariance)
    means = 1.7e9 + 0.3 + CENTRES
    jaxem.save(
        tmp_path / "model", mixture(covariance, 2), given._replace(components=given.components._replace(means=means))
    )
    model, params = jaxem.load(tmp_path / "model")
    np.testing.assert_array_equal(params.components.means, means)
    with pytest.raises(ValueError, match="float32 rounds column 0 to steps of about 128"):
        model.predict(params, means[:1])


def test_a_constant_column_of_a_float64_fit_is_scored_in_float32():
    means = np.c_[CENTRES[:, 0], 5000 + np.array([1e-11, -1e-11])]
    params = jaxem.MixtureParams([0.5, 0.5], jaxem.GaussianParams(means, [[1, 1e-6]] * 2))
    assert mixture("diag", 2).predict(params, means.round()).tolist() == [0, 1]
