"""The contract suite passes sound models, and names what is wrong with others."""

from dataclasses import dataclass

import numpy as np
import pytest

import jaxem
from jaxem.testing import check_model
from tests.support import LINKAGE_COUNTS, Linkage, Poisson, blobs, mixture

ANIMALS = np.random.default_rng(0).permutation(np.repeat(np.arange(4), LINKAGE_COUNTS))


@pytest.mark.parametrize(
    ("model", "data"),
    [(Linkage(), ANIMALS), (mixture(), blobs()[0]), (jaxem.Mixture(Poisson(), 2), 3 * ANIMALS)],
    ids=["user's model", "Gaussian", "user's family"],
)
@pytest.mark.slow
def test_sound_models_pass(model, data):
    assert check_model(model, data) is None


@dataclass(frozen=True)
class Averaging(Linkage):
    def e_step(self, theta, data, sample_weight):
        stats, bound = super().e_step(theta, data, sample_weight)
        return (stats[0] / sample_weight.sum(), stats[1] / sample_weight.sum()), bound


@dataclass(frozen=True)
class Unweighted(Linkage):
    def e_step(self, theta, data, sample_weight):
        return super().e_step(theta, data, 1.0 * (sample_weight > 0))


@dataclass(frozen=True)
class Backwards(Linkage):
    def m_step(self, theta, stats):
        return 1 - super().m_step(theta, stats)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (Averaging(), r"not additive: stats\[0\]"),
        (Unweighted(), "Weights do not equal"),
        (Backwards(), "lowered the bound"),
    ],
)
def test_each_fault_is_named(model, words):
    with pytest.raises(AssertionError, match=words):
        check_model(model, ANIMALS, init=0.6)


def test_a_fit_that_cuts_the_rows_refuses_a_statistic_that_does_not_add():
    with pytest.raises(ValueError, match="not additive"):
        jaxem.fit(Averaging(), ANIMALS, init=0.6, chunk_size=50)
