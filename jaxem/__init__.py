"""jaxem: Expectation-Maximization on JAX."""

from jaxem.engine.fit import fit
from jaxem.engine.model import Chart, Health, Model
from jaxem.engine.race import Race
from jaxem.engine.result import FitResult, Status
from jaxem.engine.steps import e_step, em_step
from jaxem.families.gaussian import Gaussian, GaussianParams
from jaxem.models.mixture import Mixture, MixtureParams

__all__ = [
    "Chart",
    "FitResult",
    "Gaussian",
    "GaussianParams",
    "Health",
    "Mixture",
    "MixtureParams",
    "Model",
    "Race",
    "Status",
    "e_step",
    "em_step",
    "fit",
]
