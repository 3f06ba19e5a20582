"""jaxem: Expectation-Maximization on JAX."""

import importlib
from typing import Any

from jaxem import testing
from jaxem.analysis.decompose import Decomposition, decompose
from jaxem.analysis.errors import standard_errors
from jaxem.analysis.resampling import LikelihoodRatio, bootstrap, likelihood_ratio_test
from jaxem.analysis.select import Candidate, Selection, select
from jaxem.data.dataset import Labelled
from jaxem.data.levels import encode
from jaxem.data.stream import Stream
from jaxem.engine.checkpoint import Checkpoint
from jaxem.engine.fit import fit
from jaxem.engine.fit_online import fit_online
from jaxem.engine.many import fit_many
from jaxem.engine.model import Chart, Health, Model
from jaxem.engine.online import OnlineEM, OnlineState
from jaxem.engine.race import Race
from jaxem.engine.result import FitResult, Restarts, Status
from jaxem.engine.steps import e_step, em_step
from jaxem.families.bernoulli import Bernoulli, BernoulliParams
from jaxem.families.binomial import Binomial, BinomialParams
from jaxem.families.categorical import Categorical, CategoricalParams
from jaxem.families.exponential import ExponentialFamily
from jaxem.families.family import Family
from jaxem.families.gamma import Gamma, GammaParams
from jaxem.families.gaussian import Gaussian, GaussianParams
from jaxem.families.low_rank import LowRankGaussian, LowRankParams
from jaxem.families.multinomial import Multinomial, MultinomialParams
from jaxem.families.poisson import Poisson, PoissonParams
from jaxem.families.priors import Beta, Dirichlet, GammaPrior, NormalInverseWishart, Prior, Weak
from jaxem.families.product import Product
from jaxem.families.regression import LinearRegression, LinearRegressionParams
from jaxem.families.student_t import StudentT, StudentTParams
from jaxem.families.von_mises_fisher import VonMisesFisher, VonMisesFisherParams
from jaxem.models.discrete import DiscreteLatent
from jaxem.models.factor_analysis import FactorAnalysis, FactorAnalysisParams
from jaxem.models.hmm import HMM, HMMParams
from jaxem.models.mixture import Mixture, MixtureParams
from jaxem.models.variational import VariationalMixture, VariationalParams
from jaxem.serialization import load, save

__all__ = [
    "HMM",
    "Bernoulli",
    "BernoulliParams",
    "Beta",
    "Binomial",
    "BinomialParams",
    "Candidate",
    "Categorical",
    "CategoricalParams",
    "Chart",
    "Checkpoint",
    "Decomposition",
    "Dirichlet",
    "DiscreteLatent",
    "ExponentialFamily",
    "FactorAnalysis",
    "FactorAnalysisParams",
    "Family",
    "FitResult",
    "Gamma",
    "GammaParams",
    "GammaPrior",
    "Gaussian",
    "GaussianParams",
    "HMMParams",
    "Health",
    "Labelled",
    "LikelihoodRatio",
    "LinearRegression",
    "LinearRegressionParams",
    "LowRankGaussian",
    "LowRankParams",
    "Mixture",
    "MixtureParams",
    "Model",
    "Multinomial",
    "MultinomialParams",
    "NormalInverseWishart",
    "OnlineEM",
    "OnlineState",
    "Poisson",
    "PoissonParams",
    "Prior",
    "Product",
    "Race",
    "Restarts",
    "Selection",
    "Status",
    "Stream",
    "StudentT",
    "StudentTParams",
    "VariationalMixture",
    "VariationalParams",
    "VonMisesFisher",
    "VonMisesFisherParams",
    "Weak",
    "bootstrap",
    "decompose",
    "e_step",
    "em_step",
    "encode",
    "fit",
    "fit_many",
    "fit_online",
    "likelihood_ratio_test",
    "load",
    "save",
    "select",
    "standard_errors",
    "testing",
]


def __getattr__(name: str) -> Any:
    """`jaxem.plot` and `jaxem.sklearn` load their libraries only when they are used."""
    if name in ("plot", "sklearn"):
        return importlib.import_module(f"jaxem.{name}")
    raise AttributeError(f"module 'jaxem' has no attribute {name!r}")
