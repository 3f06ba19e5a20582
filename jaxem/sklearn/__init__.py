"""scikit-learn's two mixture estimators, on jaxem's engine."""

from jaxem.extras import require

require("sklearn", "sklearn")

from jaxem.sklearn.bayesian import BayesianGaussianMixture  # noqa: E402
from jaxem.sklearn.gaussian import GaussianMixture  # noqa: E402

__all__ = ["BayesianGaussianMixture", "GaussianMixture"]
