import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp

import jaxem
from tests.support import KEY, compilations, mixture, scipy_log_joint, stream_of

RNG, slow = np.random.default_rng(0), pytest.mark.slow
SIDES = np.arange(1000) % 2
# The clusters differ only in the narrow column.
X = np.column_stack([RNG.normal(0, 100, 1000), RNG.normal(6 * SIDES - 3, 0.5)]).astype(np.float32)
MODELS = [mixture("full", k) for k in range(1, 7)]


def test_the_narrow_column_decides_and_one_compilation_serves_every_size():
    options = {"key": KEY, "n_init": 8}  # Half of all restarts with six components collapse.
    jaxem.select([MODELS[0], MODELS[-1]], X, **options)
    with compilations() as seen:
        selection = jaxem.select(MODELS, X, **options)
    assert not seen and selection.model is MODELS[1]
    assert len(set(zip(SIDES, selection.model.predict(selection.result.params, X).tolist(), strict=True))) == 2
    table = pd.DataFrame(selection.table)
    assert table["size"].tolist() == [1, 2, 3, 4, 5, 6] and table.n_parameters.tolist() == [5, 11, 17, 23, 29, 35]
    totals = np.array([logsumexp(scipy_log_joint(result.params, X), 1).sum() for result in selection.results])
    np.testing.assert_allclose(table.score, table.n_parameters * np.log(1000) - 2 * totals, rtol=1e-6)
    # Beyond the true size, each fit is one of many local maxima, and a larger one need not be higher.
    assert totals[0] < totals[1] < totals[2:].min() and "* Mixture Gaussian full     2" in repr(selection)


def test_validation_columns_are_checked_and_each_model_has_its_own_checkpoint(tmp_path):
    frame = pd.DataFrame(X, columns=["a", "b"])
    with pytest.raises(ValueError, match=r"validation data: .* columns"):
        jaxem.select(MODELS, frame, key=KEY, criterion="heldout", validation=frame[["b", "a"]])
    jaxem.select(MODELS[-2:], X, key=KEY, checkpoint=tmp_path / "fit.npz")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fit-0.npz", "fit-1.npz"]


def test_the_other_criteria():
    aic, icl, held = (
        jaxem.select(MODELS, X, key=KEY, criterion=name, **options)
        for name, options in {"aic": {}, "icl": {}, "heldout": {"validation": X[::-1] * np.float32([-1, 1])}}.items()
    )
    log_joint = scipy_log_joint(aic.results[2].params, X)
    assert aic.table[2].score == pytest.approx(2 * 17 - 2 * logsumexp(log_joint, 1).sum(), 1e-6)
    assert icl.table[2].score == pytest.approx(17 * np.log(1000) - 2 * log_joint.max(1).sum(), 1e-6)
    assert held.table[2].score == pytest.approx(
        -2 * logsumexp(scipy_log_joint(held.results[2].params, X * [-1, 1]), 1).sum(), 1e-6
    )


@pytest.mark.parametrize("dims", [pytest.param(1, marks=slow), 2])
def test_rounding_makes_no_clusters(dims):
    x = np.random.default_rng(1).normal(0, 1.5, (1000, dims)).round()
    selection = jaxem.select(MODELS, x, key=KEY)
    assert selection.model.n_components == 1


def test_a_collapsed_fit_never_wins():
    x = np.vstack([np.ones((500, 2)), RNG.normal(size=(500, 2))])
    selection = jaxem.select(MODELS, x, key=KEY)
    assert "COLLAPSED" in [
        row.status for row in selection.table if row.score < min(r.score for r in selection.table if r.chosen)
    ]
    assert selection.result.converged
    with pytest.raises(ValueError, match="Every fit collapsed"):
        jaxem.select(MODELS[1:], np.tile([[0.0, 1], [1, 0]], (500, 1)), key=KEY, n_init=1)


@slow
def test_a_split_streams_weights_and_mixed_models():
    models = [mixture("tied", 1), mixture("tied", 2), jaxem.FactorAnalysis(1)]
    split = jaxem.select(models, X, key=KEY, criterion="heldout")
    assert split.model is models[1] and split.result.params.components.covariances.shape == (2, 2)
    assert split.result.log_likelihood == pytest.approx(split.table[1].log_likelihood / 0.8, 0.06)
    streamed, scaled = (
        jaxem.select(models[:2], stream_of(X, np.full(1000, 0.01)), key=KEY),
        jaxem.select(models[:2], X, key=KEY, sample_weight=np.full(1000, 1e-3)),
    )
    np.testing.assert_allclose([row.score for row in streamed.table], [row.score for row in scaled.table], rtol=1e-5)


@slow
def test_hidden_markov_models_are_compared_by_their_time_steps(reference):
    case, counts = reference("earthquakes_hmm_k3")
    selection = jaxem.select([jaxem.HMM(jaxem.Poisson(), k) for k in (1, 2, 3, 4)], counts, key=KEY, n_init=16)
    assert selection.model.n_states == 2 and selection.result.params.transition.shape == (2, 2)
    assert selection.table[2].score == pytest.approx(11 * np.log(107) - 2 * case["loglik"], abs=0.1)


@slow
def test_a_held_out_level_that_no_fit_has_seen_decides_nothing():
    models = [jaxem.Mixture(jaxem.Categorical(3), k) for k in (1, 2)]
    with pytest.raises(ValueError, match="rules out some held-out row"):
        jaxem.select(models, [0, 1, 1, 0], key=KEY, criterion="heldout", validation=[0, 2])


@slow
@pytest.mark.parametrize("criterion", ["bic", "icl"])
def test_rows_with_no_values_change_no_score(criterion):
    models, data = [mixture("diag", k, missing=True) for k in (1, 2)], np.r_[X, np.full((3000, 2), np.nan)]
    every, seen = (
        [row.score for row in jaxem.select(models, data, key=KEY, criterion=criterion, sample_weight=weights).table]
        for weights in (np.ones(4000), 1.0 * (np.arange(4000) < 1000))
    )
    np.testing.assert_allclose(every, seen, atol=0.05)


@slow
def test_rounding_makes_no_clusters_of_factor_analysers():
    models = [jaxem.Mixture(jaxem.LowRankGaussian(1), k) for k in (1, 2, 3, 4)]
    for seed in range(4):
        x = np.random.default_rng(seed).normal(0, [1, 10, 10], (1000, 3)).round()
        assert jaxem.select(models, x, key=KEY).model is models[0]


@slow
def test_a_winner_that_collapses_on_all_the_rows_gives_way():
    selection = jaxem.select(MODELS[:4], np.random.default_rng(3).standard_t(2, (60, 2)), key=KEY, criterion="heldout")
    best = min(selection.table, key=lambda row: row.score)
    assert best.status == "COLLAPSED" and not best.chosen and selection.result.converged


@slow
def test_a_table_of_frequencies_is_split_as_its_rows_even_if_they_are_fractions():
    rng = np.random.default_rng(0)
    values, counts = np.unique(rng.poisson(rng.choice([2, 9], 2000)), return_counts=True)
    models = [jaxem.Mixture(jaxem.Poisson(), k) for k in (1, 2)]
    for key in jax.random.split(KEY, 10):
        assert jaxem.select(models, values, key=key, criterion="heldout", sample_weight=counts + 0.5).table[1].chosen
