"""The multivariate normal distribution."""

import math
import numbers
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxem.data.checks import check_spread
from jaxem.data.convert import as_floats
from jaxem.data.dataset import Dataset, Labelled
from jaxem.data.rows import Rows
from jaxem.engine.model import Chart, Health
from jaxem.families import floor
from jaxem.families.covariance import STRUCTURES, Structure
from jaxem.families.family import EMPTY_ROWS, Family, PerComponent, Responsibilities, Table, say
from jaxem.families.priors import NormalInverseWishart
from jaxem.kernels import gaussian as kernel
from jaxem.kernels.frame import Gaussians
from jaxem.kernels.linalg import Stack, diagonal, factor, outer, sandwich, symmetric, times, with_diagonal
from jaxem.kernels.xla import centred
from jaxem.precision import einsum, matmul
from jaxem.trees import divide_or, is_traced, one_hot, per_row

T = TypeVar("T")

# No sound M step lowers the bound by this much per row, short of the floor.
_LEEWAY = 1e-2
# Rounding a mean can cost that much where a standard deviation spans only this many floating-point steps.
_FEW_STEPS = 16
# The chart's frame is widened by this share, or rounding noise in a nearly singular direction would drown all else.
_CHART_RIDGE = 1e-3
# A start's variances are widened by this share, so that its matrices are far from singular.
_START_RIDGE = 1e-3


class GaussianParams(NamedTuple):
    """Means (K, D), and covariances: full (K, D, D), tied (D, D), diag (K, D) or spherical (K,)."""

    means: Float[Array, "components dims"]
    covariances: Float[Array, "..."]


class GaussianStats(NamedTuple):
    """Σ r (x − μ) and Σ r (x − μ)(x − μ)ᵀ about the current means, where raw moments would cancel."""

    first: Float[Array, "components dims"]
    second: Stack


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Gaussian(Family):
    """Normal components.

    Args:
        covariance: "full", "tied" (one full matrix for all components), "diag" or "spherical".
        reg_covar: None for the automatic floor, which touches only degenerate covariances. A number is added to
            every variance instead, in the data's units, as in scikit-learn.
        grid: (D,) The step between the values that each column can take, which the automatic floor allows for.
            By default `fit` measures it.
    """

    covariance: str = field(default="full", metadata={"static": True})
    _: KW_ONLY
    reg_covar: float | None = None
    grid: Float[Array, " dims"] | None = field(default=None, repr=False)
    # A mixture sets these from its own arguments.
    _prior: NormalInverseWishart | None = field(default=None, repr=False)
    _fixed: tuple[str, ...] = field(default=(), repr=False, metadata={"static": True})

    def __post_init__(self) -> None:
        if not isinstance(self.covariance, str) or self.covariance not in STRUCTURES:
            raise ValueError(f"covariance must be one of {', '.join(map(repr, STRUCTURES))}, not {self.covariance!r}.")
        if isinstance(self.reg_covar, str) or (
            isinstance(self.reg_covar, numbers.Real) and not 0 <= self.reg_covar < math.inf
        ):
            raise ValueError(f"reg_covar must be None or a number that is zero or more, not {self.reg_covar!r}.")

    @property
    def structure(self) -> Structure:
        return STRUCTURES[self.covariance]

    def constrained(self, fixed: tuple[str, ...], prior: NormalInverseWishart | None) -> "Gaussian":
        if unknown := set(fixed) - set(GaussianParams._fields):
            raise ValueError(f'fixed may name "weights", "means" and "covariances", but not {sorted(unknown)}.')
        return replace(self, _fixed=fixed, _prior=self._prior or prior)

    def survey(self, sample: Rows, rows: Rows) -> Any:
        grid = floor.measure_grid(sample.data, rows) if self.grid is None and self.reg_covar is None else None
        return grid, self._prior and self._prior.survey(sample, rows)

    def prepare(self, sample: Rows, found: Any, n_components: int) -> "Gaussian":
        gaps, moments = found
        grid = self.grid if gaps is None else jnp.nan_to_num(gaps.values, posinf=0)
        return replace(self, grid=grid, _prior=self._prior and self._prior.completed(sample, moments, n_components))

    def log_prob(self, params: GaussianParams, x: Table) -> Float[Array, "rows components"]:
        return centred.logits(Gaussians(jnp.zeros(len(params.means)), params.means, self._stack(params)).centred(), x).T

    def statistics(self, params: GaussianParams, x: Table, resp: Responsibilities) -> GaussianStats:
        offsets = x - params.means[:, None]
        weighted = resp.T[:, :, None] * offsets
        second = einsum("kni,knj->kij", weighted, offsets) if self.structure.correlated else (weighted * offsets).sum(1)
        return GaussianStats(weighted.sum(1), self.structure.over_components(second))

    def log_prior(self, params: GaussianParams) -> Array | float:
        return 0.0 if self._prior is None else self._prior.log_prob(self.structure, params.means, self._stack(params))

    def init(self, x: Table, resp: Responsibilities) -> GaussianParams:
        return self.start(x, resp.sum(1), resp.argmax(1), resp.shape[1])

    def start(self, x: Float[Array, "rows dims"], weights: Array, labels: Array, n_components: int) -> GaussianParams:
        """Each part's mean and covariance, the latter drawn towards the pooled variances where rows are few."""
        structure, dims = self.structure, x.shape[1]
        anchor = x[0]  # Measured from a row, a constant column's mean is exact.
        rows, cost = Rows((x - anchor, labels), weights), 2 * (n_components + dims) * x.itemsize

        members = partial(one_hot, n_parts=n_components)
        mass, sums = rows.sum(lambda c, w: (members(c[1], w).sum(1), matmul(members(c[1], w), c[0])), cost)
        means = divide_or(sums, mass[:, None], 0)

        def scatter(chunk: tuple[Array, Array], weights: Array) -> Stack:
            residuals, resp = chunk[0] - means[chunk[1]], members(chunk[1], weights)
            if not structure.correlated:
                return matmul(resp, residuals * residuals)
            return matmul(structure.over_components(resp)[:, None, :] * residuals.T, residuals)

        stack = rows.sum(scatter, cost + n_components * x[0].nbytes * structure.correlated)
        pooled, shares = diagonal(stack).sum(0) / mass.sum(), mass / mass.sum()
        imagined = dims if structure.correlated else 1
        stack = with_diagonal(stack, (1 + _START_RIDGE) * diagonal(stack) + imagined * pooled)
        stack /= per_row(structure.over_components(mass) + imagined, stack)
        variances = structure.over_columns(diagonal(stack))
        variances = floor.find_floor(structure, self.grid, shares, anchor + means, pooled[None]).lift(variances)
        return GaussianParams(anchor + means, structure.unstack(self._regularise(stack, variances)))

    def sweep(
        self, params: GaussianParams, log_weights: PerComponent, rows: Rows
    ) -> tuple[PerComponent, GaussianStats, Array]:
        if isinstance(rows.data, Labelled):
            return super().sweep(params, log_weights, rows)
        total = kernel.moments(Gaussians(log_weights, params.means, self._stack(params)), rows)
        assert total.second is not None
        return total.mass, GaussianStats(total.first, total.second), total.log_likelihood

    def scores(self, params: GaussianParams, log_weights: PerComponent, rows: Rows, reduce: Callable[[Array], T]) -> T:
        if isinstance(rows.data, Labelled):
            return super().scores(params, log_weights, rows, reduce)
        return kernel.scores(Gaussians(log_weights, params.means, self._stack(params)), rows, reduce)

    def runs_alone(self, params: GaussianParams, log_weights: PerComponent) -> Array:
        """The centred form shares nothing between restarts, and would make the others take it too."""
        return kernel.needs_centring(Gaussians(log_weights, params.means, self._stack(params)))

    def m_step(self, params: GaussianParams, mass: PerComponent, stats: GaussianStats) -> GaussianParams:
        """Each component's weighted mean and covariance, floored. An empty component keeps its own."""
        means, stack, limits = self._estimate(params, mass, stats)
        if "covariances" in self._fixed:
            return GaussianParams(means, params.covariances)
        live = (self.structure.over_components(mass) > 0) | (self._prior is not None)
        if self.reg_covar is None:
            stack = floor.apply_floor(stack, limits)
        else:
            stack = self._regularise(stack, jnp.maximum(diagonal(stack), 0))
        stack = jnp.where(per_row(live, stack), stack, self._stack(params))
        return GaussianParams(means, self.structure.unstack(stack))

    def rebase(self, mass: PerComponent, stats: GaussianStats, old: GaussianParams, new: GaussianParams) -> Any:
        shift = new.means - old.means
        first = stats.first - mass[:, None] * shift
        return GaussianStats(first, stats.second - symmetric(outer(stats.first + first, shift, stats.second)))

    def chart(self, params: GaussianParams, weights: PerComponent) -> Chart:
        """Changes in each component's whitened frame, where the Fisher information is the identity."""
        structure, stack = self.structure, self._stack(params)
        limits = self._floor_at(params, weights)
        root, whiten = factor(with_diagonal(stack, (1 + _CHART_RIDGE) * diagonal(stack)))
        weights = say(weights)
        mean_scale = jnp.sqrt(weights)[:, None]
        scale = per_row(jnp.sqrt(0.5 * structure.over_components(weights)), stack)

        def to_free(other: GaussianParams) -> tuple[Array, Array]:
            change = sandwich(whiten, self._stack(other) - stack)
            # Variances move by their logarithm and stay positive. A matrix that leaves the cone scores NaN.
            change = change if structure.correlated else jnp.log(self._stack(other) / stack)
            return mean_scale * times(whiten, other.means - params.means), scale * change

        def from_free(free: tuple[Array, Array]) -> GaussianParams:
            change = free[1] / scale
            moved = stack + symmetric(sandwich(root, change)) if structure.correlated else stack * jnp.exp(change)
            if self.reg_covar is None:  # Below the floor, a trial would score better than any M step can.
                moved = with_diagonal(moved, jnp.maximum(diagonal(moved), jnp.minimum(limits.least, diagonal(stack))))
            return GaussianParams(params.means + times(root, free[0] / mean_scale), structure.unstack(moved))

        return Chart(to_free, from_free)

    def leeway(self, params: GaussianParams, weights: PerComponent) -> Array | float:
        """A regulariser or the floor can lower the bound by any amount."""
        if self.reg_covar is not None:
            return math.inf
        stack = self._stack(params)
        variances, whiten = diagonal(stack), factor(stack)[1]
        grain = jnp.square(_FEW_STEPS * jnp.finfo(stack.dtype).eps * params.means)
        floored = (variances < 2 * self._floor_at(params, weights).least + grain).any()
        if self.structure.correlated:
            # Σ_j (Σ⁻¹_jj Σ_jj − 1) is about one over the smallest eigenvalue of the correlation matrix, or more.
            inflation = jnp.square(whiten * jnp.sqrt(variances)[:, None, :]).sum((1, 2)) - stack.shape[1]
            floored |= inflation.max() * floor.MOST_RIDGE > 0.5
        return jnp.where(floored, math.inf, _LEEWAY)

    def diagnose(self, params: GaussianParams, mass: PerComponent, stats: GaussianStats, n_rows: Array) -> Health:
        structure, dims = self.structure, params.means.shape[1]
        means, stack, limits = self._estimate(params, mass, stats)
        shares = mass / mass.sum()
        offsets = means - floor.column_moments(shares, means, diagonal(stack))[0]
        within = (per_row(structure.over_components(shares), stack) * stack).sum(0, keepdims=True)
        whole = within + structure.over_columns(outer(shares[:, None] * offsets, offsets, within).sum(0, keepdims=True))
        least = jnp.where(limits.constant, jnp.inf, jnp.concatenate([limits.least, limits.least.min(0)[None]]))
        counts = floor.null_directions(jnp.concatenate([stack, whole]), least)

        rows = shares * n_rows
        empty = rows < EMPTY_ROWS
        null = jnp.broadcast_to(counts[:-1], mass.shape)
        # Clusters far apart can make the whole look flat where none of them is.
        flat = jnp.minimum(counts[-1], jnp.where(empty, dims, null).min())
        needs_rows = self._prior is None and "covariances" not in self._fixed
        too_few = needs_rows & (rows < jnp.minimum(structure.fewest_rows(dims - null), n_rows - 0.5))
        return Health(jnp.where(empty, 0, null - flat), ~empty & ((null == dims) | too_few), empty, flat)

    def sample(self, params: GaussianParams, key: Array, labels: Int[Array, " rows"]) -> Float[Array, "rows dims"]:
        root, means = factor(self._stack(params))[0], params.means
        noise = jax.random.normal(key, (len(labels), means.shape[1]), means.dtype)

        def colour(chunk: tuple[Array, Array]) -> Array:
            return means[chunk[1]] + times(root if len(root) == 1 else root[chunk[1]], chunk[0])

        return Rows((noise, labels)).map(colour, 2 * root[0].nbytes) if len(labels) else noise

    def n_parameters(self, params: GaussianParams) -> int:
        components, dims = np.shape(params.means)
        counts = {"means": components * dims, "covariances": self.structure.n_parameters(components, dims)}
        return sum(count for name, count in counts.items() if name not in self._fixed)

    def check_data(self, dataset: Dataset) -> None:
        if self._prior is not None:
            self._prior.checked(self.structure, dataset.dims)
        if not is_traced(dataset):
            check_spread(dataset)

    def check_params(self, params: GaussianParams, n_components: int, dims: int | None) -> GaussianParams:
        if not isinstance(params, GaussianParams):
            raise TypeError(f"The components must be jaxem.GaussianParams, not {type(params).__name__}.")
        means, covariances = as_floats(params.means, "means"), as_floats(params.covariances, "covariances")
        if means.ndim != 2 or len(means) != n_components:
            raise ValueError(f"means must have shape ({n_components}, D), not {means.shape}.")
        if dims not in (None, means.shape[1]):
            raise ValueError(f"The data has {dims} columns, but the parameters are for {means.shape[1]} columns.")
        if covariances.shape != (shape := self.structure.shape(*means.shape)):
            raise ValueError(f"{self.covariance} covariances must have shape {shape}, not {covariances.shape}.")
        if not is_traced(covariances):
            self.structure.check(np.asarray(covariances))
        return GaussianParams(means, covariances)

    def _stack(self, params: GaussianParams) -> Stack:
        return self.structure.stack(params.covariances, params.means.shape[1])

    def _floor_at(self, params: GaussianParams, weights: Array) -> floor.Floor:
        return floor.find_floor(self.structure, self.grid, weights, params.means, diagonal(self._stack(params)))

    def _regularise(self, stack: Stack, variances: Array) -> Stack:
        return with_diagonal(stack, variances if self.reg_covar is None else variances + self.reg_covar)

    def _estimate(self, params: GaussianParams, mass: Array, stats: GaussianStats) -> tuple[Array, Stack, floor.Floor]:
        """The best means and covariances, given any fixed ones and the prior; and the floor that suits them."""
        structure, shares, prior = self.structure, mass / mass.sum(), self._prior
        first, second = stats
        if prior is not None:  # The prior on a mean acts as `strength` rows at its own mean.
            extra_scatter, extra_count = prior.extra_scatter(structure)
            offsets = prior.mean - params.means
            mass, first = mass + prior.strength, first + prior.strength * offsets
            second = second + prior.strength * outer(offsets, offsets, second)
        shift = jnp.zeros_like(first) if "means" in self._fixed else divide_or(first, mass[:, None], 0)
        scatter, count = symmetric(second - outer(first, shift, second)), structure.over_components(mass)
        if prior is not None:  # Those rows count as one for each mean, whatever their strength.
            scatter = scatter + extra_scatter
            count = structure.over_components(mass - prior.strength + 1) + extra_count
        stack = self._stack(params) if "covariances" in self._fixed else divide_or(scatter, per_row(count, scatter), 0)
        means, variances = params.means + shift, diagonal(stack)
        before = floor.Before(params.means, diagonal(self._stack(params)))
        return (
            means,
            structure.over_columns(stack),
            floor.find_floor(structure, self.grid, shares, means, variances, before),
        )
