"""The shapes that the XLA forms take on an accelerator, run on whatever device there is."""

import jax
import numpy as np
import pytest

import jaxem
from jaxem.kernels.chain import walk
from jaxem.kernels.xla.layout import sum_rows
from tests.models.test_hmm import CHAINS, chain, compare_with_hmmlearn, peer, sequences
from tests.support import KEY, assert_close, blobs, mixture, sklearn_steps, start_near


@pytest.fixture(autouse=True)
def as_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")


@pytest.mark.parametrize("rows", [1000, 2048, 20_011])
@pytest.mark.parametrize("subscripts", ["kn,nj->kj", "in,jn->ij", "kin,nj->kij", "kin,kjn->kij", "kni,knj->kij"])
def test_a_sum_in_pieces_is_the_whole_sum(subscripts, rows):
    rng, sizes = np.random.default_rng(0), {"k": 2, "i": 3, "j": 5, "n": rows}
    a, b = (rng.integers(-9, 9, [sizes[axis] for axis in axes]) for axes in subscripts.split("->")[0].split(","))
    found = jax.jit(sum_rows, static_argnums=0)(subscripts, a.astype(np.float32), b.astype(np.float32))
    np.testing.assert_array_equal(found, np.einsum(subscripts, a, b))


@pytest.mark.parametrize(("covariance", "spread"), [("full", 1.0), ("full", 300.0), ("tied", 1.0), ("diag", 1.0)])
def test_a_step_over_long_chunks_is_scikit_learns(covariance, spread):
    X, _, centres = blobs(70_001, 7, 5, spread)
    start = start_near(centres, covariance)
    found = jaxem.em_step(mixture(covariance, 5), start, X, chunk_size=32_768, implementation="xla")[0]
    assert_close(found, sklearn_steps(start, X, covariance, 1), 2e-5)


def test_short_blocks_of_a_chain_give_hmmlearns_answers():
    for name in ("dense", "one way", "cycle"):
        compare_with_hmmlearn(name, [2999, 1, 3, 211])


def test_short_blocks_have_a_gradient():
    model, params = chain(CHAINS["dense"])
    (x,) = sequences(params, [333])
    slope = jax.grad(lambda x: model.log_prob(params, x))(x)
    assert_close(slope, peer(params).predict_proba(x) @ params.components.means - x, 1e-4)


def test_a_nan_in_one_sequence_spoils_no_other():
    model, params = chain(CHAINS["dense"])
    data = np.stack(sequences(params, [111] * 3))
    data[1, 50] = np.nan
    scores, posteriors = jax.jit(lambda x: (model.log_prob(params, x), model.posterior(params, x)))(data)
    assert np.isnan(scores[1])
    for index in (0, 2):
        assert scores[index] == pytest.approx(peer(params).score(data[index]), 1e-5)
        assert_close(posteriors[index], peer(params).predict_proba(data[index]), 1e-4)


@pytest.mark.parametrize("steps", [1, 1025])
def test_a_walk_is_the_one_that_the_cpu_takes(steps, monkeypatch):
    rows, first = np.vstack([np.full(6, 1 / 6), CHAINS["ring"]]), np.arange(steps) % 700 == 0
    found = walk(rows, KEY, first)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    np.testing.assert_array_equal(found, walk(rows, KEY, first))
