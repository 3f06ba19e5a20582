"""The maximum-likelihood estimator."""

from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import mixture

from jaxem.compilation import Program
from jaxem.data.dataset import is_seen
from jaxem.engine.model import freeze, thaw
from jaxem.families.floor import CONSTANT_VARIANCE, believed_grid
from jaxem.families.gaussian import Gaussian, GaussianParams, GaussianStats
from jaxem.kernels.linalg import diagonal, with_diagonal
from jaxem.models.mixture import Mixture, MixtureParams, MixtureStats
from jaxem.sklearn.base import Estimator, allowing_none

_believed_grid = Program(believed_grid)


class GaussianMixture(Estimator, mixture.GaussianMixture):
    """`sklearn.mixture.GaussianMixture`, with sample weights, missing values and `partial_fit`.

    A value that you give means what it does there. With `tol`, `reg_covar` and `init_params` left as None, it uses
    jaxem's stopping rule with acceleration, its automatic floor, and its mix of starts.

    Examples:
        >>> from jaxem.sklearn import GaussianMixture
        >>> estimator = GaussianMixture(2, random_state=0).fit([[0], [1], [2], [20], [21], [22]])
        >>> sorted(estimator.means_.ravel().round(3).tolist())
        [1.0, 21.0]
    """

    _theirs: ClassVar[Any] = mixture.GaussianMixture
    _parameter_constraints: ClassVar[dict] = allowing_none(mixture.GaussianMixture._parameter_constraints)

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float | None = None,
        reg_covar: float | None = None,
        max_iter: int = 1000,
        n_init: int = 4,
        init_params: str | None = None,
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
    ) -> None:
        self._keep(locals())

    @classmethod
    def from_jaxem(cls, model: Mixture, params: MixtureParams) -> Self:
        """A fitted estimator from a mixture of Gaussians."""
        if not isinstance(model, Mixture) or not isinstance(model.family, Gaussian) or model.family.structure.code:
            raise TypeError(f"This needs a Mixture of Gaussians that are full, tied, diag or spherical, not {model!r}.")
        estimator = cls(
            model.n_components, covariance_type=model.family.structure.name, reg_covar=model.family.reg_covar
        )
        return estimator._fitted_as(model, params)

    def bic(self, X: Any) -> float:
        """The Bayesian information criterion. A row with no values does not count."""
        X = self._to_score(X)
        total = self._scored(Mixture.log_prob, X).sum(dtype=float)
        return float(self._n_parameters() * np.log(is_seen(X).sum()) - 2 * total)

    def _model(self, family: Gaussian, fitted: bool) -> Mixture:
        return Mixture(family, self.n_components)

    def _resumed(self, frozen: Any) -> Any:
        model = thaw(frozen)
        if model.family.grid is None:
            return frozen
        if self._least_variances is None:
            self._least_variances = model.family.structure.variances(self._params_of(self).components[1]).min(0)
        grid = _believed_grid(model.family.grid, self._least_variances)
        return freeze(replace(model, family=replace(model.family, grid=grid)))

    def _params_of(self, fitted: Any) -> MixtureParams:
        covariances: Any = getattr(fitted, "covariances_", None)
        if covariances is None:  # scikit-learn needs only the precisions, whether they are given or set by hand.
            factors = np.asarray(fitted.precisions_cholesky_, float)
            covariances = np.linalg.inv(factors @ factors.mT) if self._family().structure.correlated else factors**-2
        return MixtureParams(fitted.weights_, GaussianParams(fitted.means_, covariances))

    def _store(self, params: MixtureParams) -> None:
        self.weights_ = np.array(params.weights)
        self._store_normal(*params.components)

    def _statistics(self) -> MixtureStats:
        second = self._scatter(self.weights_, self.weights_)
        if self.reg_covar is None:  # The variance of a constant column is a convention, and no scatter.
            variances = self._family().structure.variances(self.covariances_)
            constant = (variances == CONSTANT_VARIANCE).all(0) & (np.ptp(self.means_, axis=0) == 0)
            second = with_diagonal(second, diagonal(second) * ~constant)
        return MixtureStats(self.weights_, GaussianStats(0 * self.means_, second))

    def _bound_unit(self, weight: float) -> float:
        return weight
