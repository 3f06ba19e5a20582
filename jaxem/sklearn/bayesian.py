"""The variational estimator."""

from typing import Any, ClassVar, Self

import jax
import numpy as np
from sklearn import mixture

from jaxem.data.dataset import Dataset
from jaxem.data.placement import Placement, place
from jaxem.engine.model import freeze
from jaxem.engine.setup import set_up
from jaxem.families.gaussian import Gaussian, GaussianStats
from jaxem.families.priors import NormalInverseWishart
from jaxem.kernels.linalg import outer
from jaxem.models.mixture import MixtureStats
from jaxem.models.variational import VariationalMixture, VariationalParams
from jaxem.sklearn.base import Estimator, allowing_none

_WEIGHTS = {"dirichlet_process": "dirichlet_process", "dirichlet_distribution": "dirichlet"}
_PRIORS = ("mean_prior", "mean_precision_prior", "degrees_of_freedom_prior", "covariance_prior")


class BayesianGaussianMixture(Estimator, mixture.BayesianGaussianMixture):
    """`sklearn.mixture.BayesianGaussianMixture`, with sample weights, missing values and `partial_fit`.

    Its defaults differ as those of `jaxem.sklearn.GaussianMixture` do. `lower_bound_` has all its constants.
    """

    _theirs: ClassVar[Any] = mixture.BayesianGaussianMixture
    _parameter_constraints: ClassVar[dict] = allowing_none(mixture.BayesianGaussianMixture._parameter_constraints)

    def __init__(
        self,
        *,
        n_components: int = 1,
        covariance_type: str = "full",
        tol: float | None = None,
        reg_covar: float | None = None,
        max_iter: int = 1000,
        n_init: int = 4,
        init_params: str | None = None,
        weight_concentration_prior_type: str = "dirichlet_process",
        weight_concentration_prior: float | None = None,
        mean_precision_prior: float | None = None,
        mean_prior: Any = None,
        degrees_of_freedom_prior: float | None = None,
        covariance_prior: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
    ) -> None:
        self._keep(locals())

    def _model(self, family: Gaussian, fitted: bool) -> VariationalMixture:
        mean, strength, df, scale, concentration = (
            None if (value := getattr(self, name + "_" * fitted)) is None else np.asarray(value, float)
            for name in (*_PRIORS, "weight_concentration_prior")
        )
        return VariationalMixture(
            family,
            self.n_components,
            weights=_WEIGHTS[self.weight_concentration_prior_type],
            concentration=None if concentration is None else float(concentration),
            prior=NormalInverseWishart(mean, 1.0 if strength is None else strength, df, scale),
        )

    def _measure(self, model: VariationalMixture, dataset: Dataset) -> VariationalMixture:
        if any(getattr(self, name) is not None for name in _PRIORS):
            given = {name: value for name, value in self.get_params().items() if name.endswith("_prior")}
            rows = np.random.default_rng(0).normal(size=(dataset.dims + 2, dataset.dims))
            # scikit-learn checks the priors' shapes and values, in its own words.
            self._theirs(covariance_type=self.covariance_type, max_iter=0, init_params="random", **given).fit(rows)
        prior = jax.device_get(set_up(place(dataset, Placement()), freeze(model)).model.prior)
        scale = prior.scale
        if self.covariance_type in ("diag", "spherical"):
            scale = scale.mean() if self.covariance_type == "spherical" else scale
        self.mean_prior_, self.covariance_prior_ = np.array(prior.mean), np.array(scale)[()]
        self.mean_precision_prior_, self.degrees_of_freedom_prior_ = float(prior.strength), float(prior.df)
        self.weight_concentration_prior_ = model.concentration or 1 / self.n_components
        return model

    def _params_of(self, fitted: Any) -> VariationalParams:
        names = "weight_concentration_", "mean_precision_", "means_", "degrees_of_freedom_", "covariances_"
        return VariationalParams._make(np.asarray(getattr(fitted, name)) for name in names)

    def _store(self, params: VariationalParams) -> None:
        concentration = np.array(params.concentration)
        self.weight_concentration_ = tuple(concentration) if concentration.ndim == 2 else concentration
        self.mean_precision_, self.degrees_of_freedom_ = np.array(params.strength), np.array(params.df)[()]
        with jax.enable_x64(concentration.dtype == np.float64):
            self.weights_ = np.array(params.weights)
        self._store_normal(params.means, params.covariances)

    def _statistics(self) -> MixtureStats:
        model, seen = self._model(self._family(), fitted=True), self.n_samples_seen_
        prior = model.prior.with_defaults(self.mean_prior_, 0, None)
        structure, mass = model.family.structure, np.maximum(self.mean_precision_ - prior.strength, 0)
        offsets, scale = self.means_ - prior.mean, prior.scale_for(structure)
        second = self._scatter(np.broadcast_to(self.degrees_of_freedom_, mass.shape), mass)
        second -= scale * (len(mass) if structure.shared else 1) + prior.strength * outer(offsets, offsets, second)
        return MixtureStats(mass / seen, GaussianStats(prior.strength * offsets / seen, second / seen))

    def _bound_unit(self, weight: float) -> float:
        return 1.0

    @classmethod
    def from_sklearn(cls, estimator: Any) -> Self:
        converted = super().from_sklearn(estimator)
        converted.n_samples_seen_ = float(np.sum(estimator.mean_precision_ - estimator.mean_precision_prior_))
        return converted
