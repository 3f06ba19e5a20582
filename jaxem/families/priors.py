"""Conjugate priors, for maximum a posteriori fits."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import gammaln, multigammaln, xlogy
from jaxtyping import Array, Float

from jaxem.data.convert import as_floats
from jaxem.data.rows import Rows
from jaxem.families.covariance import STRUCTURES, Structure
from jaxem.families.family import ROWS_FIRST, PerComponent
from jaxem.families.floor import CONSTANT_VARIANCE
from jaxem.kernels.linalg import Stack, diagonal, factor, product, times
from jaxem.trees import is_traced, working_dtype


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dirichlet:
    """A prior on a mixture's weights. A concentration of 1 + c, one for all or (K,), adds c rows to each component."""

    concentration: Any = 1.0

    def checked(self, n_components: int) -> "Dirichlet":
        concentration = as_floats(self.concentration, "concentration")
        if concentration.shape not in ((), (n_components,)):
            raise ValueError(f"concentration must be a number or have shape ({n_components},).")
        if not is_traced(concentration) and np.min(concentration) < 1:
            raise ValueError("concentration must be at least 1. Below that, the posterior has no maximum.")
        return Dirichlet(concentration)

    def extra_mass(self) -> Array:
        return jnp.asarray(self.concentration, working_dtype()) - 1

    def log_prob(self, weights: PerComponent) -> Array:
        extra = jnp.broadcast_to(self.extra_mass(), weights.shape)
        return (xlogy(extra, weights) - gammaln(extra + 1)).sum() + gammaln((extra + 1).sum())


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NormalInverseWishart:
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

    def checked(self, structure: Structure, dims: int) -> "NormalInverseWishart":
        shapes: dict[str, list[tuple]] = {
            "mean": [(), (dims,)],
            "strength": [()],
            "df": [()],
            "scale": [(), (dims,), (dims, dims)],
        }
        given = {name: as_floats(value, name) for name, value in vars(self).items() if value is not None}
        least = {"strength": 0, "df": dims - 1 if structure.correlated else 0, "scale": 0}
        for name, value in given.items():
            if value.shape not in shapes[name]:
                raise ValueError(f"The prior's {name} must have a shape among {shapes[name]}, not {value.shape}.")
            if name in least and not is_traced(value):
                if value.ndim == 2:
                    STRUCTURES["tied"].check(np.asarray(value))
                elif np.min(value) <= least[name]:
                    raise ValueError(f"The prior's {name} must be above {least[name]}.")
        return replace(self, **given)

    def survey(self, sample: Rows, rows: Rows) -> tuple[Array, Array] | None:
        """The sums that the defaults need, about the sample's mean."""
        if self.mean is not None and self.scale is not None:
            return None
        rough = rough_mean(sample)

        def sums(chunk: Array, weights: Array) -> tuple[Array, Array]:
            x = ROWS_FIRST.read(chunk, rough.dtype) - rough
            return (weights[:, None] * jnp.concatenate([x, x * x], 1)).sum(0), weights.sum()

        return rows.sum(sums, 8 * len(rough))

    def completed(self, sample: Rows, found: Any, n_components: int) -> "NormalInverseWishart":
        """The prior with its defaults from the survey of all rows, and `scale` as a matrix."""
        dims, dtype = sample.data.size // len(sample), working_dtype()
        mean, scale = self.mean, self.scale
        if found is not None:
            rough, (shift, squares) = rough_mean(sample), jnp.split(jnp.divide(*found), 2)
            variances = squares - shift * shift
            varies = variances > jnp.square(jnp.finfo(dtype).eps * rough)
            weak = jnp.where(varies, variances, CONSTANT_VARIANCE) / n_components ** (2 / dims)
            mean, scale = rough + shift if mean is None else mean, weak if scale is None else scale
        scale = jnp.asarray(scale, dtype)
        return NormalInverseWishart(
            jnp.broadcast_to(jnp.asarray(mean, dtype), (dims,)),
            self.strength,
            jnp.asarray(dims + 2 if self.df is None else self.df, dtype),
            0.5 * (scale + scale.T) if scale.ndim == 2 else scale * jnp.eye(dims, dtype=dtype),
        )

    def extra_scatter(self, structure: Structure) -> tuple[Stack, Array]:
        """What the inverse Wishart adds to each covariance's scatter and to its count of rows."""
        if self.mean is None or self.df is None or jnp.ndim(self.scale) != 2:
            raise ValueError("This prior is completed from the data by fit and em_step. Call one of those.")
        dims = len(self.scale)
        if structure.correlated:
            return self.scale[None], self.df + dims + 1
        # A spherical variance has one prior for all D columns, so each column gets a share.
        share = dims if structure.isotropic else 1
        return structure.over_columns(diagonal(self.scale[None])) / share, (self.df + 2) / share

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


def rough_mean(sample: Rows) -> Array:
    x, weights = lax.stop_gradient((ROWS_FIRST.read(sample.data, working_dtype()), sample.weights))
    return x[0] + jnp.average(x - x[0], 0, weights)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Prior:
    """A prior for a `Mixture`. `Prior()` is weak, and scaled to the data. None leaves a part without a prior."""

    weights: Dirichlet | None = Dirichlet()
    components: NormalInverseWishart | None = NormalInverseWishart()
