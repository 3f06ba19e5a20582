"""Exponential families, whose whole E step is two matrix products."""

from abc import abstractmethod

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxem.data.dataset import Labelled
from jaxem.data.rows import Rows
from jaxem.engine.model import Params
from jaxem.families.family import ROWS_FIRST, Family, PerComponent, Responsibilities, Table
from jaxem.kernels.dispatch import polynomial_moments
from jaxem.kernels.forms import Polynomial
from jaxem.kernels.xla.layout import Layout
from jaxem.precision import matmul
from jaxem.trees import working_dtype

Sums = Float[Array, "components features"]

# The other terms are taken to be within a few dozen times the log normaliser.
_ROUNDINGS = 128


class ExponentialFamily(Family):
    """ln p(x | θ_k) = log_base(x) + η_k · features(x) − A_k.

    Subclass it as a frozen dataclass, and write `features`, `natural`, `from_moments` and, unless it is zero,
    `log_base`. The mixture then runs on the same kernels as the Gaussian's feature form.
    """

    @abstractmethod
    def features(self, x: Table) -> Float[Array, "rows features"]:
        """The sufficient statistics of each row."""

    @abstractmethod
    def natural(self, params: Params) -> tuple[Float[Array, "components features"], PerComponent]:
        """The natural parameters η and the log normalisers A."""

    @abstractmethod
    def from_moments(self, means: Float[Array, "components features"]) -> Params:
        """The parameters under which the features have these means."""

    def log_base(self, x: Table) -> Float[Array, " rows"]:
        """The terms of ln p(x) that hold no parameter."""
        return jnp.zeros(len(x), x.dtype)

    def init(self, x: Table, resp: Responsibilities) -> Params:
        return self.m_step(None, resp.sum(0), self.statistics(None, x, resp))

    def log_prob(self, params: Params, x: Table) -> Float[Array, "rows components"]:
        natural, log_normaliser = self._natural(params)
        return self.log_base(x)[:, None] + matmul(self.features(x), natural.T) - log_normaliser

    def statistics(self, params: Params, x: Table, resp: Responsibilities) -> Sums:
        return matmul(resp.T, self.features(x))

    def m_step(self, params: Params, mass: PerComponent, stats: Sums) -> Params:
        return self.from_moments(stats / mass[:, None])

    def sweep(self, params: Params, log_weights: PerComponent, rows: Rows) -> tuple[PerComponent, Sums, Array]:
        if isinstance(rows.data, Labelled):
            return super().sweep(params, log_weights, rows)
        natural, log_normaliser = self._natural(params)

        def read(chunk: Array, weights: Array, layout: Layout) -> tuple[Array, Array]:
            x = ROWS_FIRST.read(chunk, working_dtype())
            return layout.read(self.features(x), x.dtype), (weights * self.log_base(x)).sum()

        total, base = polynomial_moments(Polynomial(log_weights - log_normaliser, natural, None), rows, read)
        return total.mass, total.first, total.log_likelihood + base

    def leeway(self, params: Params, weights: PerComponent) -> Array:
        """The terms of ln p(x) can be far larger than their sum, as with counts in the thousands."""
        log_normaliser = jnp.where(weights > 0, jnp.abs(self.natural(params)[1]), 0)
        return _ROUNDINGS * jnp.finfo(weights.dtype).eps * (weights * log_normaliser).sum()

    def _natural(self, params: Params) -> tuple[Array, Array]:
        natural, log_normaliser = self.natural(params)
        if natural.ndim != 2 or log_normaliser.shape != natural.shape[:1]:
            shapes = f"{natural.shape} and {log_normaliser.shape}"
            raise ValueError(f"natural must return shapes (components, features) and (components,), not {shapes}.")
        # On a boundary, such as a rate of zero, −∞ times a feature of zero must count as zero.
        limit = jnp.finfo(natural.dtype).max ** 0.5
        return jnp.clip(natural, -limit, limit), log_normaliser
