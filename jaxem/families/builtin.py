"""What the built-in families share: named parameters that can be checked, counted and fixed, and a prior."""

import math
from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.data.checks import USE_FLOAT64
from jaxem.data.convert import as_floats
from jaxem.data.memory import check_fits
from jaxem.engine.model import Params, Stats
from jaxem.families.family import Responsibilities, Table
from jaxem.families.fixed import check_names, held
from jaxem.families.floor import CONSTANT_VARIANCE
from jaxem.families.hooked import Hooked
from jaxem.families.priors import Weak
from jaxem.trees import is_traced, take, working_dtype

# One restart holds its parameters about this many times: as statistics, factors, trial points and the best so far.
_COPIES = 16


@dataclass(frozen=True)
class BuiltIn(Hooked):
    """A subclass writes `evaluator`, from which its densities and statistics follow."""

    _: KW_ONLY
    # A model sets these from its own arguments.
    _prior: Any = field(default=None, repr=False)
    _fixed: tuple[str, ...] = field(default=(), repr=False, metadata={"static": True})

    params_type: ClassVar[Any]
    prior_type: ClassVar[Any] = None

    @abstractmethod
    def shapes(self, n_components: int, dims: int) -> tuple[tuple[int, ...], ...]:
        """The shape of each field, for data with `dims` columns."""

    @abstractmethod
    def check_values(self, params: Params) -> None:
        """Raises where these NumPy arrays are not valid parameters."""

    def variances(self, params: Params) -> np.ndarray | None:
        """If the first field is the means, the columns' variances about them, in a shape that broadcasts."""
        return None

    def dims(self, params: Params) -> int:
        """The columns of the data that these parameters are for."""
        return np.shape(params[0])[1]

    def free_numbers(self, params: Params) -> tuple[int, ...]:
        return tuple(int(np.size(value)) for value in params)

    def weak_prior(self) -> Any:
        return self.prior_type()

    def log_prob(self, params: Params, x: Table) -> Float[Array, "rows components"]:
        return self.evaluator(params).evaluate(jnp.asarray(x))[0].T

    def statistics(self, params: Params, x: Table, resp: Responsibilities) -> Stats:
        return self.evaluator(params).evaluate(jnp.asarray(x))[1](resp.T)

    def init(self, x: Table, resp: Responsibilities) -> Params:
        return self.start(x, resp.sum(1), resp.argmax(1), resp.shape[1])

    def n_parameters(self, params: Params) -> int:
        counts = zip(self.params_type._fields, self.free_numbers(params), strict=True)
        return sum(count for name, count in counts if name not in self._fixed)

    def constrained(self, fixed: tuple[str, ...], prior: Any) -> Self:
        name = type(self).__name__
        check_names(fixed, self.params_type._fields, self)
        if prior is not None and self.prior_type is None:
            raise TypeError(f"{name} takes no prior. For one on the weights alone, use jaxem.Prior(components=None).")
        if prior is not None and not isinstance(prior, Weak | self.prior_type):
            raise TypeError(f"The prior of a {name} is a {self.prior_type.__name__}, not a {type(prior).__name__}.")
        prior = self.weak_prior() if isinstance(prior, Weak) else prior
        return replace(self, _fixed=fixed, _prior=self._prior or prior)

    def hold(self, params: Params, source: Params) -> Params:
        return held(params, source, self._fixed)

    def take(self, params: Params, index: Any) -> Params:
        return take(params, index)

    def check_size(self, n_components: int, dims: int) -> None:
        shape = max(self.shapes(n_components, dims), key=math.prod)
        advice = (
            'Use "diag" covariances, or LowRankGaussian.' if shape[-2:] == (dims, dims) else "Use fewer components."
        )
        check_fits(
            _COPIES * math.prod(shape) * working_dtype().itemsize, f"A fit of parameters of shape {shape}", advice
        )

    def check_params(self, params: Params, n_components: int, dims: int | None) -> Params:
        if not isinstance(params, self.params_type):
            raise TypeError(f"The components must be jaxem.{self.params_type.__name__}, not {type(params).__name__}.")
        names, given = params._fields, params[0]
        params = self.params_type(*map(as_floats, params, names))
        if params[0].ndim < 2 or len(params[0]) != n_components:
            raise ValueError(f"{names[0]} must have shape ({n_components}, D), not {params[0].shape}.")
        if dims not in (None, own := self.dims(params)):
            raise ValueError(f"The data has {dims} columns, but the parameters are for {own} columns.")
        for name, value, shape in zip(names, params, self.shapes(n_components, own), strict=True):
            if value.shape != shape:
                raise ValueError(f"{name} must have shape {shape} for {self!r}, not {value.shape}.")
        if not is_traced(params):
            self.check_values(values := self.params_type(*map(np.asarray, params)))
            if dims is not None and given is not params[0] and (variances := self.variances(values)) is not None:
                _check_means(np.asarray(given), variances)
        return params


def check_positive(params: Any, *names: str) -> None:
    for name in names:
        if not getattr(params, name).min() > 0:
            raise ValueError(f"{name} must be above zero.")


def _check_means(means: np.ndarray, variances: np.ndarray) -> None:
    """Refuses means (K, D) from a finer precision, where the working one would blur every component in some column."""
    rounded = means.astype(working_dtype())
    steps = np.spacing(np.abs(rounded))
    blurred = (rounded != means).any(0) & (4 * steps > np.sqrt(variances)).all(0)
    # Rows and means round alike in a constant column, which has no spread of its own.
    constant = (np.ptp(rounded, axis=0) == 0) & (variances < 2 * CONSTANT_VARIANCE).all(0)
    for column in np.flatnonzero(blurred & ~constant)[:1]:
        raise ValueError(
            f"{rounded.dtype} rounds column {column} to steps of about {steps[:, column].max():.3g}, which is too "
            f"coarse for these parameters. Subtract an offset from the column and its means, or {USE_FLOAT64}."
        )
