"""jaxem: Expectation-Maximization on JAX."""

from jaxem import testing
from jaxem.analysis.decompose import decompose
from jaxem.data.dataset import Labelled
from jaxem.data.stream import Stream
from jaxem.engine.checkpoint import Checkpoint
from jaxem.engine.fit import fit
from jaxem.engine.fit_online import fit_online
from jaxem.engine.many import fit_many
from jaxem.engine.model import Chart, Health, Model
from jaxem.engine.online import OnlineEM, OnlineState
from jaxem.engine.race import Race
from jaxem.engine.result import FitResult, Status
from jaxem.engine.steps import e_step, em_step
from jaxem.families.exponential import ExponentialFamily
from jaxem.families.family import Family
from jaxem.families.gaussian import Gaussian, GaussianParams
from jaxem.families.priors import Dirichlet, NormalInverseWishart, Prior
from jaxem.models.discrete import DiscreteLatent
from jaxem.models.mixture import Mixture, MixtureParams
from jaxem.serialization import load, save

__all__ = [
    "Chart",
    "Checkpoint",
    "Dirichlet",
    "DiscreteLatent",
    "ExponentialFamily",
    "Family",
    "FitResult",
    "Gaussian",
    "GaussianParams",
    "Health",
    "Labelled",
    "Mixture",
    "MixtureParams",
    "Model",
    "NormalInverseWishart",
    "OnlineEM",
    "OnlineState",
    "Prior",
    "Race",
    "Status",
    "Stream",
    "decompose",
    "e_step",
    "em_step",
    "fit",
    "fit_many",
    "fit_online",
    "load",
    "save",
    "testing",
]
