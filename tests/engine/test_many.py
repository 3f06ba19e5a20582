import numpy as np
import pandas as pd
import pytest

import jaxem
from tests.support import KEY, assert_close, compilations, mixture, ordered, sklearn_steps

MODEL = mixture(k=2)


def dataset(n, seed):
    return np.random.default_rng(seed).normal(seed + 9.0 * (np.arange(n) % 2))


@pytest.mark.slow
def test_each_data_set_gets_its_own_fit_in_order():
    datasets = [dataset(n, seed) for seed, n in enumerate([10, 200, 128, 17, 129] * 60)]
    results = jaxem.fit_many(MODEL, datasets, key=KEY)
    assert results.converged.all() and results.history.shape == (300, 1000)
    for index in (0, 1, 2, 298, 299):
        found = ordered(
            jaxem.MixtureParams(
                results.params.weights[index], jaxem.GaussianParams(*(a[index] for a in results.params.components))
            )
        )
        halves = datasets[index][::2], datasets[index][1::2]
        assert_close(found.components.means.ravel(), np.array([half.mean() for half in halves]), 1e-3)
        assert_close(found, sklearn_steps(found, datasets[index], "full", 50), 1e-3)

    weights = [np.arange(len(x)) != 0 for x in datasets[:3]]
    datasets[1][0] = np.nan
    with compilations() as seen:
        assert jaxem.fit_many(MODEL, datasets[:3], key=KEY, sample_weight=weights).history.shape == (3, 1000)
    assert not seen


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ([1.0, np.nan, 2.0], "Data set 1: .*NaN.*row 1"),
        ([], "Data set 1: .*no rows"),
        (np.eye(3), "Data set 1: The width changes"),
    ],
)
def test_a_bad_data_set_is_named(bad, words):
    with pytest.raises(ValueError, match=words):
        jaxem.fit_many(MODEL, [dataset(10, 0), bad], key=KEY)


def test_named_groups_are_refused_with_the_cure():
    for groups in ({"a": [1.0, 2.0]}, pd.DataFrame({"group": [0, 1], "x": [1.0, 2.0]}).groupby("group")):
        with pytest.raises(TypeError, match="takes a list of data sets"):
            jaxem.fit_many(MODEL, groups, key=KEY)
