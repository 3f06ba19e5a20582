"""What both estimators share: scikit-learn's conventions on one side, and the engine on the other."""

import copy
import warnings
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import config_context
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxem.compilation import Program
from jaxem.data.checks import check_weights
from jaxem.data.convert import as_arrays
from jaxem.data.dataset import Dataset, is_seen, rounded_up
from jaxem.engine.fit import Starts, fit
from jaxem.engine.model import thaw
from jaxem.engine.online import OnlineEM, OnlineState
from jaxem.engine.passes import log_prior
from jaxem.engine.result import FitResult, Status, has_failed
from jaxem.engine.stopping import Change
from jaxem.families.gaussian import Gaussian
from jaxem.kernels.linalg import diagonal, with_diagonal
from jaxem.models.finite import FiniteLatent
from jaxem.trees import per_row

# Up to this many rows, data is padded to one of a few lengths. The folds of a search then share one compilation.
_PADDED_ROWS, _SHORTEST = 1 << 17, 256
# A converted fit does not say how many rows it saw. It counts as this many batches.
_CONVERTED_BATCHES = 10
_INITS = ("weights", "means", "precisions")
# These take None here, for the engine's own choice.
_OPTIONAL = ("tol", "reg_covar", "init_params")


def allowing_none(constraints: dict[str, Any]) -> dict[str, Any]:
    return constraints | {name: [*constraints[name], None] for name in _OPTIONAL}


class Estimator(BaseEstimator, ABC):
    """It comes before the scikit-learn class, whose `sample`, `bic` and `aic` it keeps."""

    _theirs: ClassVar[Any]
    means_: Any
    weights_: Any
    lower_bound_: float
    n_iter_: int
    # Of each column, before the first step of `partial_fit`.
    _least_variances: Any = None

    def _keep(self, arguments: dict[str, Any]) -> None:
        for name in self._get_param_names():
            setattr(self, name, arguments[name])

    @abstractmethod
    def _model(self, family: Gaussian, fitted: bool) -> Any:
        """The engine's model. Once `fitted`, it has any prior that was measured on the data."""

    @abstractmethod
    def _params_of(self, fitted: Any) -> Any:
        """The engine's parameters, from the attributes of this estimator or of scikit-learn's."""

    @abstractmethod
    def _store(self, params: Any) -> None: ...

    @abstractmethod
    def _statistics(self) -> Any:
        """The statistics per row from which an M step gives the fitted parameters."""

    @abstractmethod
    def _bound_unit(self, weight: float) -> float:
        """What scikit-learn divides the bound by."""

    def _measure(self, model: Any, dataset: Dataset) -> Any:
        """Keeps what the model takes from the data, and returns the model with it."""
        return model

    def _resumed(self, frozen: Any) -> Any:
        """The model for a step of `partial_fit`, from the one that was prepared on its batch alone."""
        return frozen

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fits the mixture. NaN is a missing value, and a row of weight w counts as w rows."""
        self._validate_params()
        warm = self.warm_start and hasattr(self, "converged_")
        before = dict(vars(self))
        try:
            X = self._validated(X, reset=True, ensure_min_samples=2)
            if len(X) < self.n_components:
                raise ValueError(
                    f"Expected n_samples >= n_components but got n_components = {self.n_components}, "
                    f"n_samples = {len(X)}"
                )
            with jax.enable_x64(X.dtype == np.float64):
                result = self._run(X, sample_weight, warm)
        except BaseException:  # A fit that fails leaves the earlier one whole.
            self.__dict__ = before
            raise
        if not self.converged_ and self.max_iter > 0:
            warnings.warn(
                "Best performing initialization did not converge. Try different init parameters, or increase "
                "max_iter, tol, or check for degenerate data.",
                ConvergenceWarning,
                stacklevel=2,
            )
        elif result.status in (Status.COLLAPSED, Status.EMPTY_COMPONENT) and self.reg_covar is None:
            warnings.warn(result.message, ConvergenceWarning, stacklevel=2)
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        return self.fit(X, y, sample_weight).predict(X)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """A step of online EM on a batch of rows in random order. The first call is a whole `fit`."""
        if not hasattr(self, "converged_"):
            return self.fit(X, y, sample_weight)
        self._validate_params()
        X = self._validated(X, reset=False)
        with jax.enable_x64(np.result_type(X, self.means_) == np.float64):
            dataset, em = self._dataset(X, sample_weight), OnlineEM(self._model(self._family(X), fitted=True))
            check_weights(dataset.weights, allow_all_zero=True)
            if not (weight := float(dataset.weighted().weights.sum(dtype=float))):
                return self
            seen = getattr(self, "n_samples_seen_", _CONVERTED_BATCHES * weight)
            state = em.init(self._params_of(self), dataset)
            state = state._replace(frozen=self._resumed(state.frozen))
            bound = np.nan_to_num(self.lower_bound_ * self._bound_unit(seen) - _prior_term(state), neginf=0) / seen
            known = {"stats": self._statistics(), "bound": bound, "step": max(seen // weight, 1), "weight": seen}
            blank = {name: getattr(state, name) for name in known}
            typed = jax.tree.map(lambda old, new: np.asarray(new, old.dtype), blank, known)
            state = jax.device_get(em.update(state._replace(**typed), dataset))
            total = float(state.bound) * (seen + weight) + _prior_term(state)
        self._store(state.params)
        self._saw_nan = getattr(self, "_saw_nan", False) or self._family(X).missing
        self.n_samples_seen_, self.n_iter_ = seen + weight, self.n_iter_ + 1
        self.lower_bound_ = total / self._bound_unit(seen + weight)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """(N,) The most probable component of each row."""
        return self._scored(FiniteLatent.predict, self._to_score(X)).astype(np.intp, copy=False)

    def predict_proba(self, X: Any) -> np.ndarray:
        """(N, K) The probability of each component, given each row."""
        return self._scored(FiniteLatent.posterior, self._to_score(X))

    def score_samples(self, X: Any) -> np.ndarray:
        """(N,) The log-likelihood of each row."""
        return self._scored(FiniteLatent.log_prob, self._to_score(X))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log-likelihood of the rows. One with no values does not count."""
        X = self._to_score(X)
        check_weights(weights := as_arrays(X, sample_weight, table=True).weighted().weights)
        if (counted := weights * is_seen(X)).any():
            weights = counted
        scores = self._scored(FiniteLatent.log_prob, X, sample_weight).astype(float)
        return float(np.average(np.where(weights > 0, scores, 0), weights=weights))

    def to_jaxem(self) -> tuple[Any, Any]:
        """The fitted `(model, params)`, for jaxem's own functions."""
        check_is_fitted(self)
        family = replace(self._family(), missing=getattr(self, "_saw_nan", False))
        return self._model(family, fitted=True), self._params_of(self)

    def to_sklearn(self) -> Any:
        """A fitted estimator of scikit-learn's own class."""
        check_is_fitted(self)
        given = {name: value for name, value in self.get_params().items() if value is not None}
        return _with_fit_of(self._theirs(**given), self)

    @classmethod
    def from_sklearn(cls, estimator: Any) -> Self:
        """One of scikit-learn's fitted estimators, with all its settings."""
        if not isinstance(estimator, cls._theirs):
            raise TypeError(f"This needs a fitted {cls._theirs.__name__}, not a {type(estimator).__name__}.")
        check_is_fitted(estimator)
        return _with_fit_of(cls(**estimator.get_params()), estimator)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        tags.input_tags.allow_nan, tags.array_api_support = True, False
        return tags

    def _run(self, X: np.ndarray, sample_weight: Any, warm: bool) -> FitResult:
        dataset, rng = self._dataset(X, sample_weight), check_random_state(self.random_state)
        check_weights(dataset.weights)
        model = self._measure(self._model(self._family(X), fitted=False), dataset)
        weight = float(dataset.weighted().weights.sum(dtype=float))
        options: dict[str, Any] = {"n_init": self.n_init, "max_iter": self.max_iter, "progress": self.verbose > 0}
        if self.tol is not None:
            options["tol"] = Change(self.tol * self._bound_unit(weight) / weight)
        if warm:
            options["init"] = self._params_of(self)
        elif self.init_params is not None or any(getattr(self, f"{n}_init", None) is not None for n in _INITS):
            options["init"] = Starts([self._their_start(dataset, rng) for _ in range(self.n_init)])
            options["race"] = "auto" if self.tol is None else None  # scikit-learn finishes them all.
        else:
            options["key"] = jax.random.key(rng.randint(2**31))
        result = jax.device_get(fit(model, dataset, **options))
        if has_failed(result.status):
            raise ValueError(
                "Fitting the mixture model failed because some components have ill-defined empirical covariance. "
                f"Leave reg_covar as None, or decrease the number of components. {result.message}"
            )
        self._store(result.params)
        self._saw_nan, self._least_variances = model.family.missing, None
        n_passes = int(result.n_iter)
        self.n_samples_seen_, unit = weight, self._bound_unit(weight)
        self.n_iter_, self.converged_ = n_passes, bool(result.status == Status.CONVERGED or n_passes < self.max_iter)
        if self.tol is not None:
            # The engine's last pass only scores the result, and is not an iteration.
            small = np.flatnonzero(np.abs(np.diff(result.history)) < np.asarray(options["tol"].size, X.dtype) * weight)
            self.converged_ = self.converged_ or len(small) > 0
            self.n_iter_ = int(small[0]) + 2 if len(small) else n_passes - self.converged_
        self.lower_bound_ = float(result.lower_bound) / unit
        self.lower_bounds_ = (result.history[: self.n_iter_].astype(float) / unit).tolist()
        return result

    def _their_start(self, dataset: Dataset, rng: np.random.RandomState) -> Any:
        """scikit-learn's own start. It takes neither weights nor NaN, so it gets rows resampled and filled in."""
        X, weights = dataset.data, dataset.weighted().weights.astype(float)
        X, weights = X[weights > 0], weights[weights > 0]
        if np.ptp(weights) > 0:
            ends = np.cumsum(weights)
            count = int(np.clip(ends[-1], len(X), max(len(X), _PADDED_ROWS)))
            X = X[np.searchsorted(ends, (np.arange(count) + 0.5) / count * ends[-1])]
        X = np.where(np.isnan(X), np.nanmean(X, axis=0), X) if np.isnan(X.min()) else X
        given = {name: value for name, value in self.get_params().items() if value is not None}
        variances = X.var(0, dtype=float)
        usual = {"reg_covar": 1e-6 * np.where(np.ptp(X, axis=0) > 0, variances, 1).astype(X.dtype)}
        once = {"max_iter": 0, "n_init": 1, "random_state": rng, "warm_start": False, "verbose": 0}
        start = self._theirs(**usual | given | once)
        start.covariances_ = None  # Given precisions, it sets none before its first step.
        with config_context(skip_parameter_validation=True):  # It would refuse a reg_covar for each column.
            start.fit(X)
        start.weights_ = start.weights_ / start.weights_.sum()  # A start from single rows leaves them at 1 / N.
        return self._params_of(start)

    def _validated(self, X: Any, **options: Any) -> np.ndarray:
        X = np.where(X.mask, np.nan, X.data) if np.ma.is_masked(X) else X
        return validate_data(self, X, dtype=[np.float64, np.float32], ensure_all_finite=False, **options)

    def _family(self, X: np.ndarray | None = None) -> Gaussian:
        reg_covar = None if self.reg_covar is None else float(self.reg_covar)
        return Gaussian(self.covariance_type, reg_covar=reg_covar, missing=X is not None and bool(np.isnan(X.min())))

    def _dataset(self, X: np.ndarray, sample_weight: Any = None, padded: bool = True) -> Dataset:
        dataset = as_arrays(X, sample_weight, table=True)
        names = getattr(self, "feature_names_in_", None)
        dataset = dataset._replace(columns=None if names is None else tuple(names))
        return dataset.padded(max(rounded_up(len(X), 4), _SHORTEST)) if padded and len(X) <= _PADDED_ROWS else dataset

    def _to_score(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self._validated(X, reset=False)

    def _scored(self, method: Any, X: np.ndarray, sample_weight: Any = None) -> np.ndarray:
        def scores(family: Gaussian) -> np.ndarray:
            with jax.enable_x64(np.result_type(X, self.means_) == np.float64):
                # The CPU's scoring pads by itself.
                dataset = self._dataset(X, sample_weight, padded=jax.default_backend() != "cpu")
                values = method(self._model(family, fitted=True), self._params_of(self), dataset)
                return np.array(np.asarray(values)[: len(X)])

        # A search for NaN would take as long as the scores, so it waits until they have failed.
        if not getattr(self, "_saw_nan", False):
            with suppress(ValueError):
                return scores(self._family())
        return scores(self._family(X))

    def _scatter(self, counts: Any, mass: Any) -> Any:
        """The covariances times `counts`, as a stack, without what `reg_covar` added for `mass` rows."""
        structure = self._family().structure
        stack = structure.stack(jnp.asarray(self.covariances_), self.n_features_in_)
        stack = per_row(structure.over_components(counts), stack) * stack
        return with_diagonal(stack, diagonal(stack) - (self.reg_covar or 0) * structure.over_components(mass)[:, None])

    def _fitted_as(self, model: Any, params: Any) -> Self:
        with jax.enable_x64(np.asarray(params[0]).dtype == np.float64):
            self._store(jax.device_get(model.check_params(params)))
        self.n_features_in_, self.converged_, self.n_iter_ = self.means_.shape[1], True, 0
        self.lower_bound_, self.lower_bounds_, self._saw_nan = np.nan, [], model.family.missing
        return self

    def _store_normal(self, means: Any, covariances: Any) -> None:
        self.means_, self.covariances_ = np.array(means), np.array(covariances)
        if self.covariance_type in ("full", "tied"):
            roots = np.linalg.cholesky(self.covariances_.astype(float))
            factors = np.tril(np.linalg.inv(roots)).mT
            precisions = factors @ factors.mT
        else:
            factors, precisions = self.covariances_**-0.5, 1 / self.covariances_
        self.precisions_cholesky_, self.precisions_ = (a.astype(self.means_.dtype) for a in (factors, precisions))


def _with_fit_of(target: Any, source: Any) -> Any:
    vars(target).update({name: copy.deepcopy(value) for name, value in vars(source).items() if name.endswith("_")})
    return target


def _prior_term(state: OnlineState) -> float:
    """The running bound of online EM leaves this out."""
    return float(_log_prior(state.frozen, state.params))


@Program
def _log_prior(frozen: Any, params: Any) -> jax.Array:
    return log_prior(thaw(frozen), params)
