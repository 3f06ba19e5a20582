"""Conjugate priors, for maximum a posteriori fits."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, multigammaln, xlogy
from jaxtyping import Array, Float

from jaxem.data.convert import as_floats
from jaxem.data.rows import Rows
from jaxem.families.columns import BulkSums
from jaxem.families.covariance import STRUCTURES, Structure
from jaxem.families.floor import unless_constant
from jaxem.kernels.linalg import Stack, diagonal, factor, product, times
from jaxem.trees import ByValue, divide_or, is_traced, working_dtype


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Dirichlet(ByValue):
    """A prior on probabilities that add up to one. A concentration of 1 + c, one for all or for each, adds c rows."""

    concentration: Any = 1.0

    def checked(self, shape: tuple[int, ...]) -> None:
        _check("concentration", self.concentration, [shape[i:] for i in range(len(shape) + 1)], 1, reached=True)

    def extra_mass(self) -> Array:
        return jnp.asarray(self.concentration, working_dtype()) - 1

    def log_prob(self, probabilities: Array, exists: Any = True) -> Array:
        """The sum over distributions along the last axis, of whose entries only those that `exists` count."""
        extra = jnp.where(exists, jnp.broadcast_to(self.extra_mass(), probabilities.shape), 0)
        own = xlogy(extra, jnp.where(exists, probabilities, 1)) - gammaln(extra + 1)
        return own.sum() + gammaln((extra + exists).sum(-1)).sum()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Beta(ByValue):
    """A prior on a probability of success, which adds a − 1 successes and b − 1 failures. Each is a number or (D,)."""

    a: Any = 1.5
    b: Any = 1.5

    def as_dirichlet(self) -> Dirichlet:
        with jax.ensure_compile_time_eval():
            return Dirichlet(jnp.stack(jnp.broadcast_arrays(as_floats(self.b, "b"), as_floats(self.a, "a")), axis=-1))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class GammaPrior(ByValue):
    """A prior on rates. Each field is a number or (D,). By default, `rate` puts the mode at the data's own rate."""

    shape: Any = 1.5
    rate: Any = None

    def checked(self, dims: int) -> None:
        _check("shape", self.shape, [(), (dims,)], 1, reached=self.rate is not None)
        if self.rate is not None:
            _check("rate", self.rate, [(), (dims,)], 0)

    def peaking_at(self, mode: Array) -> "GammaPrior":
        return replace(self, rate=divide_or(self.extra()[0], mode, 1))

    def extra(self) -> tuple[Array, Array]:
        """What it adds to the sums above and below the line in a rate's estimate."""
        dtype = working_dtype()
        return jnp.asarray(self.shape, dtype) - 1, jnp.asarray(0 if self.rate is None else self.rate, dtype)

    def log_prob(self, rates: Array) -> Array:
        count, rate = self.extra()
        return (xlogy(count, rates) - rate * rates + (count + 1) * jnp.log(rate) - gammaln(count + 1)).sum()


def _check(name: str, value: Any, shapes: list[tuple], least: float | None = None, reached: bool = False) -> None:
    array = as_floats(value, name)
    if array.shape not in shapes:
        raise ValueError(f"The prior's {name} must have a shape among {shapes}, not {array.shape}.")
    if least is not None and not is_traced(array) and (array.min() < least or (array.min() == least and not reached)):
        raise ValueError(f"The prior's {name} must be {'at least' if reached else 'above'} {least}.")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class NormalInverseWishart(ByValue):
    """A prior on Gaussian components: Σ ~ InverseWishart(df, scale), and μ ~ Normal(mean, Σ / strength).

    Each variance of a diagonal covariance has the one-dimensional prior, with its entry of `scale`. A spherical
    variance has it with their mean. Fields left as None get the weak default of Fraley and Raftery (2007).

    Attributes:
        mean: (D,) By default, the data's mean.
        strength: How many rows the prior on a mean is worth.
        df: By default, D + 2.
        scale: (D, D), its diagonal (D,), or a number. By default, the data's variances over K^(2/D).
    """

    mean: Any = None
    strength: Any = 0.01
    df: Any = None
    scale: Any = None

    def checked(self, structure: Structure, dims: int) -> None:
        _check("strength", self.strength, [()], 0)
        if self.mean is not None:
            _check("mean", self.mean, [(), (dims,)])
        if self.df is not None:
            _check("df", self.df, [()], dims - 1 if structure.correlated else 0)
        if self.scale is not None:
            scale = as_floats(self.scale, "scale")
            _check("scale", scale, [(), (dims,), (dims, dims)], None if scale.ndim == 2 else 0)
            if scale.ndim == 2 and not is_traced(scale):
                STRUCTURES["tied"].check(np.asarray(scale))

    def survey(self, sample: Rows, rows: Rows) -> BulkSums | None:
        return BulkSums.survey(sample, rows) if self.mean is None or self.scale is None else None

    def completed(self, sample: Rows, found: BulkSums | None, n_components: int) -> "NormalInverseWishart":
        """The prior with its weak defaults from the survey of all rows."""
        dims = sample.data.size // len(sample)
        mean, variances = (jnp.zeros(dims),) * 2 if found is None else found.moments(sample)
        return self.with_defaults(mean, dims + 2, unless_constant(mean, variances)[1] / n_components ** (2 / dims))

    def with_defaults(self, mean: Any, df: int, scale: Any) -> "NormalInverseWishart":
        """With these in place of None. The mean becomes (D,), and the scale (D,) or (D, D)."""
        dims, given = len(mean), ((self.mean, mean), (self.df, df), (self.scale, scale))
        mean, degrees, scale = (jnp.asarray(usual if own is None else own, working_dtype()) for own, usual in given)
        scale = 0.5 * (scale + scale.T) if scale.ndim == 2 else jnp.broadcast_to(scale, (dims,))
        return NormalInverseWishart(jnp.broadcast_to(mean, (dims,)), self.strength, degrees, scale)

    def scale_for(self, structure: Structure) -> Stack:
        """The scale as a stack of one."""
        if self.mean is None or self.df is None or not jnp.ndim(self.scale):
            raise ValueError("This prior is completed from the data by fit and em_step. Call one of those.")
        scale = jnp.asarray(self.scale)
        if structure.correlated:
            return (scale if scale.ndim == 2 else jnp.diag(scale))[None]
        return structure.over_columns(diagonal(scale[None]))

    def extra_scatter(self, structure: Structure) -> tuple[Stack, Array]:
        """What the inverse Wishart adds to each covariance's scatter and to its count of rows."""
        scale = self.scale_for(structure)
        if structure.correlated:
            return scale, self.df + scale.shape[1] + 1
        # A spherical variance has one prior for all D columns, so each column gets a share.
        share = scale.shape[1] if structure.isotropic else 1
        return scale / share, (self.df + 2) / share

    def log_prob(self, structure: Structure, means: Float[Array, "components dims"], stack: Stack) -> Array:
        (components, dims), (root, whiten) = means.shape, factor(stack)
        scale, count = self.extra_scatter(structure)
        log_det = 2 * jnp.log(diagonal(root)).sum(1)
        normal = (
            components * dims * jnp.log(self.strength / (2 * math.pi))
            - jnp.broadcast_to(log_det, components).sum()
            - self.strength * jnp.square(times(whiten, means - self.mean)).sum()
        )
        wishart = -count * log_det.sum() - jnp.square(product(whiten, factor(scale)[0])).sum()
        if structure.correlated:
            constant = self.df * jnp.log(diagonal(factor(scale / 2)[0])).sum() - multigammaln(self.df / 2, dims)
        else:
            entries = scale.sum(1) if structure.isotropic else scale
            constant = (self.df / 2 * jnp.log(entries / 2) - gammaln(self.df / 2)).sum()
        return 0.5 * (normal + wishart) + len(stack) * constant


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weak:
    """Stands for the family's own weak prior, scaled to the data."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Prior:
    """A prior for a `Mixture` or an `HMM`. `Prior()` is weak. None leaves a part without a prior."""

    weights: Dirichlet | None = Dirichlet()
    components: Any = Weak()
