"""jaxem: Expectation-Maximization on JAX."""

from jaxem import testing
from jaxem.analysis.decompose import decompose
from jaxem.data.convert import Labelled
from jaxem.engine.fit import fit
from jaxem.engine.many import fit_many
from jaxem.engine.model import Chart, Health, Model
from jaxem.engine.race import Race
from jaxem.engine.result import FitResult, Status
from jaxem.engine.steps import e_step, em_step
from jaxem.families.exponential import ExponentialFamily
from jaxem.families.family import Family
from jaxem.families.gaussian import Gaussian, GaussianParams
from jaxem.families.priors import Dirichlet, NormalInverseWishart, Prior
from jaxem.models.discrete import DiscreteLatent
from jaxem.models.mixture import Mixture, MixtureParams

__all__ = [
    "Chart",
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
    "Prior",
    "Race",
    "Status",
    "decompose",
    "e_step",
    "em_step",
    "fit",
    "fit_many",
    "testing",
]
