"""Positive amounts: each column is gamma distributed, independently of the others."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxem.data.checks import check_finite, refuse
from jaxem.data.dataset import Dataset
from jaxem.data.rows import Rows
from jaxem.engine.model import Chart, Health
from jaxem.families.builtin import check_positive
from jaxem.families.evaluator import ByComponent, Evaluated, Evaluator
from jaxem.families.exponential import Sums, TwoForms
from jaxem.families.family import PerComponent, Table
from jaxem.families.mass import health, say, tempered
from jaxem.families.priors import GammaPrior
from jaxem.kernels.special import digamma_gap, excess, shape_from_gap, solve_positive, stirling
from jaxem.kernels.xla.layout import ROWS_FIRST, entrywise
from jaxem.precision import matmul
from jaxem.trees import divide_or

Columns = Float[Array, "components dims"]

# The shape of a component on one repeated value. Its spread is then a few hundred times float32's resolution.
_MOST_SHAPE = 1e9
# A start's shape comes from moments that cancel beyond this.
_MOST_START_SHAPE = 1e4


class GammaParams(NamedTuple):
    """Shapes (K, D) and rates (K, D). The mean is shape / rate."""

    shapes: Columns
    rates: Columns

    @property
    def means(self) -> Columns:
        return self.shapes / self.rates


class GammaStats(NamedTuple):
    """With u = x / mean: Σ r u, Σ r (u − 1) and Σ r (u − 1 − ln u). The second is exact where u is near one."""

    ratio: Columns
    change: Columns
    excess: Columns


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Gamma(TwoForms):
    """Numbers above zero. Its prior is a `GammaPrior` on the rates, which is conjugate given the shapes."""

    # The products measure ln x from this whole number. In a unit far from the data's, its sums would lose digits.
    _origin: Array | None = field(default=None, repr=False, kw_only=True)

    params_type: ClassVar[Any] = GammaParams
    prior_type: ClassVar[Any] = GammaPrior

    def feature_parts(self, x: Table) -> list[Array]:
        return [x, self._from_origin(entrywise(jnp.log, x))]

    def natural(self, params: GammaParams) -> tuple[Array, Array]:
        shapes, rates = params
        log_normaliser = shapes * (self._from_origin(jnp.log(params.means)) - 1) - _log_peak(shapes)
        return jnp.concatenate([-rates, shapes], axis=1), log_normaliser.sum(1)

    def log_base(self, x: Table) -> Array:
        return -entrywise(lambda x: jnp.log(jnp.where(x > 0, x, jnp.nan)), x).sum(1)

    def term_size(self, params: GammaParams, x: Array) -> Array:
        # A rate beyond about 1e19 would be clipped in the products.
        return jnp.maximum(params.shapes * (1 + jnp.abs(jnp.log(params.means))), 1e-12 * params.rates).max()

    def centred(self, params: GammaParams) -> Evaluator:
        means, peak = params.means[..., None], _log_peak(params.shapes).sum(1, keepdims=True)

        def evaluate(x: Table) -> Evaluated:
            ratio, change = x.T / means, (x.T - means) / means
            terms = GammaStats(ratio, change, excess(ratio, change))

            def statistics(resp: ByComponent) -> GammaStats:
                return jax.tree.map(lambda term: (term * resp[:, None]).sum(2), terms)

            return peak - (params.shapes[..., None] * terms.excess).sum(1) + self.log_base(x), statistics

        return Evaluator(evaluate, 3 * means.nbytes)

    def sweep(self, params: GammaParams, log_weights: PerComponent, rows: Rows) -> tuple[PerComponent, Any, Array]:
        origin = jnp.round(rows.pool(jnp.log(jax.lax.stop_gradient(params.means)).mean(0)))
        return TwoForms.sweep(replace(self, _origin=origin), params, log_weights, rows)

    def from_sums(self, params: GammaParams, mass: PerComponent, sums: Sums) -> GammaStats:
        (total, logs), mass = jnp.split(sums, 2, axis=1), mass[:, None]
        ratio = total / params.means
        return GammaStats(ratio, ratio - mass, ratio - mass - logs + mass * self._from_origin(jnp.log(params.means)))

    def from_moments(self, means: Sums) -> GammaParams:
        mean, mean_log = jnp.split(means, 2, axis=1)
        shapes = shape_from_gap(jnp.maximum(jnp.log(mean) - mean_log, 0.5 / _MOST_START_SHAPE))
        return GammaParams(shapes, shapes / mean)

    def start(self, x: Table, weights: Array, labels: Array, n_components: int) -> GammaParams:
        mass, own = self.fit_parts(x, weights, labels, n_components)
        shapes = tempered(own.shapes, mass)
        return GammaParams(shapes, shapes / own.means)

    def m_step(self, params: GammaParams, mass: PerComponent, stats: GammaStats) -> GammaParams:
        """The shape solves ln a − ψ(a) = ln mean(x) − mean(ln x), and the rate is a / mean(x)."""
        mass = mass[:, None]
        ratio, change, mean_excess = map(lambda total, usual: divide_or(total, mass, usual), stats, (1, 0, 1))
        means = params.means * jnp.where(change > -0.5, 1 + change, ratio)
        # Far from the old mean, the gap is a difference of large terms. Too small a one would trap the component.
        least = 0.5 / _MOST_SHAPE + 4 * jnp.finfo(mass.dtype).eps * mean_excess
        gap = jnp.maximum(mean_excess - excess(ratio, change), least)
        extra_shape, extra_sum = (0.0, 0.0) if self._prior is None else self._prior.extra()
        extra_shape, extra_sum = divide_or(extra_shape, mass, 0), divide_or(extra_sum, mass, 0)
        if "shapes" in self._fixed:
            shapes = params.shapes
        elif "rates" in self._fixed:
            scaled = params.rates * means
            start = jnp.maximum(scaled * jnp.exp(-gap), 0.5)
            shapes = solve_positive(lambda a: jnp.log(a / scaled) - digamma_gap(a) + gap, start)
        else:
            shapes = shape_from_gap(gap + jnp.log1p(extra_sum / means), extra_shape)
        found = GammaParams(shapes, (shapes + extra_shape) / (means + extra_sum))
        return jax.tree.map(lambda new, old: jnp.where(mass > 0, new, old), found, params)

    def rebase(self, mass: PerComponent, stats: GammaStats, old: GammaParams, new: GammaParams) -> GammaStats:
        ratio, change, mass = old.means / new.means, (old.means - new.means) / new.means, mass[:, None]
        total_excess = stats.excess + change * stats.change + mass * excess(ratio, change)
        return GammaStats(ratio * stats.ratio, ratio * stats.change + mass * change, total_excess)

    def chart(self, params: GammaParams, weights: PerComponent) -> Chart:
        """The logarithms of the shape and the mean are orthogonal, with an information of about 1/2 and the shape."""
        share = say(weights)[:, None]
        scales = jnp.sqrt(0.5 * share), jnp.sqrt(share * params.shapes)

        def to_free(other: GammaParams) -> tuple[Array, Array]:
            return scales[0] * jnp.log(other.shapes / params.shapes), scales[1] * jnp.log(other.means / params.means)

        def from_free(free: tuple[Array, Array]) -> GammaParams:
            shapes = jnp.minimum(params.shapes * jnp.exp(free[0] / scales[0]), 1.01 * _MOST_SHAPE)
            return GammaParams(shapes, shapes / (params.means * jnp.exp(free[1] / scales[1])))

        return Chart(to_free, from_free)

    def leeway(self, params: GammaParams, weights: PerComponent) -> Array:
        return jnp.where(params.shapes.max() > _MOST_SHAPE / 100, math.inf, super().leeway(params, weights))

    def diagnose(self, params: GammaParams, mass: PerComponent, stats: GammaStats, n_rows: Array) -> Health:
        free = self._prior is None and not self._fixed
        return health(free & (params.shapes > _MOST_SHAPE / 2), mass, n_rows, 2.5 * free)

    def boundary(self, params: GammaParams, rows: PerComponent) -> GammaParams:
        return GammaParams(*[params.shapes > _MOST_SHAPE / 2] * 2)

    def log_prior(self, params: GammaParams) -> Array | float:
        return 0.0 if self._prior is None else self._prior.log_prob(params.rates)

    def weak_prior(self) -> GammaPrior:
        """Its rate acts as one more amount in each component's sum, so it must be far below any of theirs."""
        return GammaPrior(shape=1.01)

    def survey(self, sample: Rows, rows: Rows) -> Any:
        """The harmonic mean, which the smallest component decides."""

        def sums(chunk: Array, weights: Array) -> tuple[Array, Array]:
            return matmul(weights, 1 / ROWS_FIRST.read(chunk, weights.dtype)), weights.sum()

        return rows.sum(sums, 8 * sample.data[0].size) if self._prior and self._prior.rate is None else None

    def prepare(self, sample: Rows, found: Any, n_components: int) -> "Gamma":
        return self if found is None else replace(self, _prior=self._prior.peaking_at(jnp.divide(*found)))

    def embed(self, x: Table, weights: Array, kind: Any = 0) -> tuple[Table, bool]:
        return jnp.log(x), True

    def sample(self, params: GammaParams, key: Array, labels: Int[Array, " rows"]) -> Table:
        drawn = jax.random.gamma(key, params.shapes[labels]) / params.rates[labels]
        return jnp.maximum(drawn, jnp.finfo(drawn.dtype).tiny)

    def shapes(self, n_components: int, dims: int) -> tuple[tuple[int, ...], ...]:
        return ((n_components, dims),) * 2

    def check_values(self, params: GammaParams) -> None:
        check_positive(params, "shapes", "rates")

    def check_prior(self, dims: int) -> None:
        if self._prior is not None:
            self._prior.checked(dims)

    def check_rows(self, dataset: Dataset) -> None:
        check_finite(dataset)
        tiny = jnp.finfo(jnp.result_type(float)).tiny
        refuse(dataset, lambda x: x.astype(float) < tiny, f", but Gamma takes numbers above zero, from {tiny:.1e} on.")

    def _from_origin(self, logs: Array) -> Array:
        return logs if self._origin is None else logs - self._origin


def _log_peak(shapes: Array) -> Array:
    """a ln a − a − ln Γ(a): the log density of ln x at the mean."""
    return jnp.log(shapes) - stirling(shapes)
