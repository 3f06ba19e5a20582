"""The multivariate normal distribution."""

import math
import numbers
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxem.data.checks import check_finite, check_observed, check_spread
from jaxem.data.convert import as_floats
from jaxem.data.dataset import Dataset, Labelled
from jaxem.data.rows import Rows
from jaxem.engine.model import Chart, Health
from jaxem.families import floor, parsimony
from jaxem.families.builtin import BuiltIn
from jaxem.families.columns import filled
from jaxem.families.covariance import STRUCTURES, Structure
from jaxem.families.evaluator import ByComponent, Evaluated, Evaluator
from jaxem.families.family import PerComponent, Table
from jaxem.families.mass import EMPTY_ROWS, say
from jaxem.families.priors import NormalInverseWishart
from jaxem.families.rounding import rounded_means
from jaxem.kernels import gaussian as kernel
from jaxem.kernels import incomplete
from jaxem.kernels.forms import Centred
from jaxem.kernels.frame import Gaussians
from jaxem.kernels.linalg import Stack, diagonal, factor, outer, sandwich, symmetric, times, with_diagonal
from jaxem.kernels.xla import centred
from jaxem.kernels.xla.layout import materialise, standard_normal, sum_rows
from jaxem.precision import einsum
from jaxem.trees import ByValue, divide_or, is_traced, one_hot, per_row

T = TypeVar("T")

# A variance within this factor of `reg_covar` has nothing from the data.
_ONLY_REGULARISER = 1.0001
# A start's variances are widened by this share, so that its matrices are far from singular.
_START_RIDGE = 1e-3
# Up to this many factors, one product with them all is quicker than fetching each drawn row's own.
_FEW_ROOTS = 24


class GaussianParams(NamedTuple):
    """Means (K, D), and covariances: full (K, D, D), tied (D, D), diag (K, D) or spherical (K,)."""

    means: Float[Array, "components dims"]
    covariances: Float[Array, "..."]


class GaussianStats(NamedTuple):
    """Σ r (x − μ) and Σ r (x − μ)(x − μ)ᵀ about the current means, where raw moments would cancel."""

    first: Float[Array, "components dims"]
    second: Stack


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Gaussian(ByValue, BuiltIn):
    """Normal components.

    Args:
        covariance: "full", "tied" (one full matrix for all components), "diag" or "spherical"; or one of the 14
            structures of Celeux and Govaert, such as "VEV", whose letters are for volume, shape and orientation.
        reg_covar: None for the automatic floor, which touches only degenerate covariances. A number is added to
            every variance instead, in the data's units, as in scikit-learn.
        grid: (D,) The step between the values that each column can take, which the automatic floor allows for.
            By default it is measured.
        missing: Whether NaN is a value that is missing at random. The fit is then exact for what is observed.
    """

    covariance: str = field(default="full", metadata={"static": True})
    _: KW_ONLY
    reg_covar: float | None = None
    grid: Float[Array, " dims"] | None = field(default=None, repr=False)
    missing: bool = field(default=False, metadata={"static": True})
    _measured: Array | None = field(default=None, repr=False)

    params_type: ClassVar[Any] = GaussianParams
    prior_type: ClassVar[Any] = NormalInverseWishart

    def __post_init__(self) -> None:
        if not isinstance(self.covariance, str) or self.covariance not in STRUCTURES:
            raise ValueError(f"covariance must be one of {', '.join(map(repr, STRUCTURES))}, not {self.covariance!r}.")
        if isinstance(self.reg_covar, str) or (
            isinstance(self.reg_covar, numbers.Real) and not 0 <= self.reg_covar < math.inf
        ):
            raise ValueError(f"reg_covar must be None or a number that is zero or more, not {self.reg_covar!r}.")
        if isinstance(self.grid, list | tuple):
            object.__setattr__(self, "grid", np.asarray(self.grid, float))

    @property
    def structure(self) -> Structure:
        return STRUCTURES[self.covariance]

    @property
    def _fills_matrices(self) -> bool:
        return self.missing and self.structure.correlated

    @property
    def _floors_twice(self) -> bool:
        """Shared axes or shapes can make a sound matrix singular."""
        free = self.reg_covar is None and "covariances" not in self._fixed
        return free and self.structure.correlated and bool(self.structure.code)

    def survey(self, sample: Rows, rows: Rows) -> Any:
        grid = floor.measure_grid(sample, rows) if self.grid is None and self.reg_covar is None else None
        return grid, self._prior and self._prior.survey(sample, rows)

    def prepare(self, sample: Rows, found: Any, n_components: int) -> "Gaussian":
        gaps, moments = found
        grid = self.grid if gaps is None else gaps.values
        return replace(self, grid=grid, _prior=self._prior and self._prior.completed(sample, moments, n_components))

    def form(self, params: GaussianParams) -> Centred:
        return Gaussians(jnp.zeros(len(params.means)), params.means, self.stack(params)).centred()

    def evaluator(self, params: GaussianParams) -> Evaluator:
        form = self.form(params)

        def evaluate(x: Table) -> Evaluated:
            chunk = incomplete.Incomplete(form, x) if self.missing else centred.Chunk(form, x)
            return chunk.logits(), lambda resp: GaussianStats(*chunk.moments(resp))

        return Evaluator(evaluate, (incomplete if self.missing else centred).row_bytes(form), self.missing)

    def expected(self, params: GaussianParams, x: Table, resp: ByComponent) -> Table:
        offsets = incomplete.Incomplete(self.form(params), x).offsets
        return ((params.means[..., None] + offsets) * resp[:, None]).sum(0).T

    def embed(self, x: Table, weights: Array, kind: Any = 0) -> tuple[Table, bool]:
        return filled(x, weights) if self.missing else x, True

    def has_one_width(self) -> bool:
        return self.structure.alike

    def admit(self, params: GaussianParams, weights: PerComponent) -> GaussianParams:
        return params._replace(covariances=self._constrain(self.stack(params), weights, params))

    def log_prior(self, params: GaussianParams) -> Array | float:
        return 0.0 if self._prior is None else self._prior.log_prob(self.structure, params.means, self.stack(params))

    def start(self, x: Float[Array, "rows dims"], weights: Array, labels: Array, n_components: int) -> GaussianParams:
        """Each part's mean and covariance, the latter drawn towards the pooled variances where rows are few."""
        structure, dims, x = self.structure, x.shape[1], self.embed(x, weights)[0]
        anchor = x[jnp.argmax(weights)]  # Measured from a row, a constant column's mean is exact.
        rows, cost = Rows((x - anchor, labels), weights), 2 * (n_components + dims) * x.itemsize

        members = partial(one_hot, n_parts=n_components)
        mass, sums = rows.sum(
            lambda c, w: (members(c[1], w).sum(1), sum_rows("kn,nd->kd", members(c[1], w), c[0])), cost
        )
        means = divide_or(sums, mass[:, None], 0)

        def scatter(chunk: tuple[Array, Array], weights: Array) -> Stack:
            residuals, resp = chunk[0] - means[chunk[1]], members(chunk[1], weights)
            if not structure.correlated:
                return sum_rows("kn,nd->kd", resp, residuals * residuals)
            return sum_rows("kin,nj->kij", structure.over_components(resp)[:, None, :] * residuals.T, residuals)

        stack = rows.sum(scatter, cost + n_components * x[0].nbytes * structure.correlated)
        pooled, shares = diagonal(stack).sum(0) / mass.sum(), mass / mass.sum()
        imagined = dims if structure.correlated else 1
        stack = with_diagonal(stack, (1 + _START_RIDGE) * diagonal(stack) + imagined * pooled)
        stack /= per_row(structure.over_components(mass) + imagined, stack)
        variances = structure.over_columns(diagonal(stack))
        variances = self._floor(shares, anchor + means, pooled[None]).lift(variances)
        return GaussianParams(anchor + means, structure.unstack(self._regularise(stack, variances)))

    def sweep(
        self, params: GaussianParams, log_weights: PerComponent, rows: Rows
    ) -> tuple[PerComponent, GaussianStats, Array]:
        if self._fills_matrices and rows.implementation != "mosaic":
            return incomplete.by_gaps(partial(self.evaluator(params).sweep, log_weights), rows)
        if self.missing or isinstance(rows.data, Labelled):
            return super().sweep(params, log_weights, rows)
        total = kernel.moments(Gaussians(log_weights, params.means, self.stack(params)), rows)
        assert total.second is not None
        return total.mass, GaussianStats(total.first, total.second), total.log_likelihood

    def scores(self, params: GaussianParams, log_weights: PerComponent, rows: Rows, reduce: Callable[[Array], T]) -> T:
        if self.missing or isinstance(rows.data, Labelled):
            return super().scores(params, log_weights, rows, reduce)
        return kernel.scores(Gaussians(log_weights, params.means, self.stack(params)), rows, reduce)

    def runs_alone(self, params: GaussianParams, log_weights: PerComponent) -> Array:
        """The centred form shares nothing between restarts, and would make the others take it too."""
        if self.missing:
            return jnp.asarray(False)
        return kernel.needs_centring(Gaussians(log_weights, params.means, self.stack(params)))

    def m_step(self, params: GaussianParams, mass: PerComponent, stats: GaussianStats) -> GaussianParams:
        """Each component's weighted mean and covariance, floored. An empty component keeps its own."""
        means, stack, limits = self._estimate(params, mass, stats)
        if "covariances" in self._fixed:
            return GaussianParams(means, params.covariances)
        covariances = self._allowed(params, mass, stack, limits)
        return GaussianParams(means, self._lift(covariances, limits) if self._floors_twice else covariances)

    def _allowed(self, params: GaussianParams, mass: PerComponent, stack: Stack, limits: floor.Floor) -> Array:
        """The components' own covariances, floored and then constrained."""
        live = (self.structure.over_components(mass) > 0) | (self._prior is not None)
        if self.reg_covar is None:
            stack = self._lift(stack, limits)
        else:
            stack = self._regularise(stack, jnp.maximum(diagonal(stack), 0))
        stack = jnp.where(per_row(live, stack), stack, self.stack(params))
        counts = mass if self._prior is None else mass + 1 + self._prior.extra_scatter(self.structure)[1]
        return self._constrain(stack, counts, params, limits.constant)

    def rebase(self, mass: PerComponent, stats: GaussianStats, old: GaussianParams, new: GaussianParams) -> Any:
        shift = new.means - old.means
        first = stats.first - mass[:, None] * shift
        second = stats.second - symmetric(outer(stats.first + first, shift, stats.second))
        # The next M step knows nothing of what has cancelled here. Correlations of such noise could exceed one.
        total = floor.column_moments(mass / mass.sum(), old.means, diagonal(self.stack(old)))[1]
        noise = floor.rounding_noise(mass, new.means, total, floor.Before(old.means, diagonal(self.stack(old))))
        real = diagonal(second) > self.structure.over_components(mass[:, None] * noise)
        return GaussianStats(first, with_diagonal(second * outer(real, real, second), diagonal(second)))

    def chart(self, params: GaussianParams, weights: PerComponent) -> Chart:
        """Changes in each component's whitened frame, where the Fisher information is the identity."""
        structure, stack = self.structure, self.stack(params)
        limits = self._floor_at(params, weights)
        root, whiten = factor(stack)
        weights = say(weights)
        mean_scale = jnp.sqrt(weights)[:, None]
        scale = per_row(jnp.sqrt(0.5 * structure.over_components(weights)), stack)

        def to_free(other: GaussianParams) -> tuple[Array, Array]:
            change = sandwich(whiten, self.stack(other) - stack)
            # Variances move by their logarithm and stay positive. A matrix that leaves the cone scores NaN.
            change = change if structure.correlated else jnp.log(self.stack(other) / stack)
            return mean_scale * times(whiten, other.means - params.means), scale * change

        def from_free(free: tuple[Array, Array]) -> GaussianParams:
            change = free[1] / scale
            moved = stack + symmetric(sandwich(root, change)) if structure.correlated else stack * jnp.exp(change)
            if self.reg_covar is None:  # Below the floor, a trial would score better than any M step can.
                moved = with_diagonal(moved, jnp.maximum(diagonal(moved), jnp.minimum(limits.least, diagonal(stack))))
            return GaussianParams(
                params.means + times(root, free[0] / mean_scale), self._constrain(moved, weights, params)
            )

        return Chart(to_free, from_free)

    def leeway(self, params: GaussianParams, weights: PerComponent) -> Array | float:
        """A regulariser or the floor can lower the bound by any amount."""
        if self.reg_covar is not None:
            return math.inf
        stack = self.stack(params)
        variances, whiten = diagonal(stack), factor(stack)[1]
        floored = (variances < 2 * self._floor_at(params, weights).least + floor.grain(params.means)).any()
        if self.structure.correlated:
            # Σ_j (Σ⁻¹_jj Σ_jj − 1) is about one over the smallest eigenvalue of the correlation matrix, or more.
            inflation = jnp.square(whiten * jnp.sqrt(variances)[:, None, :]).sum((1, 2)) - stack.shape[1]
            floored |= inflation.max() * floor.MOST_RIDGE > 0.5
        return jnp.where(floored, math.inf, floor.LEEWAY)

    def diagnose(self, params: GaussianParams, mass: PerComponent, stats: GaussianStats, n_rows: Array) -> Health:
        structure, dims = self.structure, params.means.shape[1]
        means, own, limits = self._estimate(params, mass, stats)
        shares = mass / mass.sum()
        stack = parsimony.shared_part(structure.code, own, shares) if structure.code else own
        offsets = means - floor.column_moments(shares, means, diagonal(stack))[0]
        within = (per_row(structure.over_components(shares), stack) * stack).sum(0, keepdims=True)
        whole = within + structure.over_columns(outer(shares[:, None] * offsets, offsets, within).sum(0, keepdims=True))
        least = jnp.where(limits.constant, jnp.inf, jnp.concatenate([limits.least, limits.least.min(0)[None]]))
        counts = floor.null_directions(
            jnp.concatenate([stack, whole]), least, 1.2 * floor.CLIPPED if self._fills_matrices else 1
        )

        rows = shares * n_rows
        empty = rows < EMPTY_ROWS
        null = jnp.broadcast_to(counts[:-1], mass.shape)
        # Clusters far apart can make the whole look flat where none of them is.
        flat = jnp.minimum(counts[-1], jnp.where(empty, dims, null).min())
        needs_rows = self._prior is None and "covariances" not in self._fixed
        too_few = needs_rows & (rows < jnp.minimum(structure.fewest_rows(dims - null), n_rows - 0.5))
        collapsed = ~empty & ((null == dims) | too_few)
        if self._floors_twice:
            null = jnp.maximum(null, floor.null_directions(self._allowed(params, mass, own, limits), 0))
        return Health(jnp.where(empty, 0, null - flat), collapsed, empty, flat)

    def sample(self, params: GaussianParams, key: Array, labels: Int[Array, " rows"]) -> Float[Array, "rows dims"]:
        root, means = factor(self.stack(params))[0], params.means
        noise = standard_normal(key, (len(labels), means.shape[1]), means.dtype)

        def colour(chunk: tuple[Array, Array]) -> Array:
            z, own = chunk
            if root.ndim == 3 and 1 < len(root) <= _FEW_ROOTS:
                return means[own] + materialise(einsum("nj,kij->nki", z, root))[jnp.arange(len(z)), own]
            return means[own] + times(root if len(root) == 1 else root[own], z)

        return Rows((noise, labels)).map(colour, 2 * root[0].nbytes + means.nbytes) if len(labels) else noise

    def take(self, params: GaussianParams, index: Any) -> GaussianParams:
        return GaussianParams(
            params.means[index], params.covariances if self.structure.shared else params.covariances[index]
        )

    def boundary(self, params: GaussianParams, rows: PerComponent) -> GaussianParams:
        """A variance at the floor takes its covariances with it, and a ridge the whole matrix."""
        marks, ridged = self._floored(params, rows / rows.sum())
        if self.reg_covar is not None:
            marks |= diagonal(self.stack(params)) <= _ONLY_REGULARISER * self.reg_covar
        elif self.grid is not None and self._prior is None and not self.structure.isotropic:
            marks |= jnp.isinf(self.grid)
        if self.structure.correlated:
            marks = marks[:, :, None] | marks[:, None, :] | ridged[:, :, None]
        return GaussianParams(jnp.isinf(params.means), self.structure.unstack(marks))

    def widened(self, params: GaussianParams, weights: PerComponent) -> GaussianParams:
        if self.grid is None:
            return params
        stack, extra = (
            self.stack(params),
            self.structure.over_columns(floor.SMOOTH_SHARE * floor.squared_steps(self.grid)),
        )
        stack = with_diagonal(stack, diagonal(stack) + extra * jnp.logical_or(*self._floored(params, weights)))
        return params._replace(covariances=self.structure.unstack(stack))

    def _floored(self, params: GaussianParams, weights: PerComponent) -> tuple[Array, Array]:
        """Which variances (K, D) are at the floor, and which matrices (K, 1) have its ridge."""
        stack, limits = self.stack(params), self._floor_at(params, weights)
        return diagonal(stack) < 2 * limits.least[: len(stack)], floor.has_ridge(stack, limits)[:, None]

    def shapes(self, n_components: int, dims: int) -> tuple[tuple[int, ...], ...]:
        return (n_components, dims), self.structure.shape(n_components, dims)

    def free_numbers(self, params: GaussianParams) -> tuple[int, ...]:
        return int(np.size(params.means)), self.structure.n_parameters(*np.shape(params.means))

    def check_prior(self, dims: int) -> None:
        if self._prior is not None:
            self._prior.checked(self.structure, dims)

    def check_data(self, dataset: Dataset) -> None:
        if self.grid is not None and np.shape(self.grid) not in ((), (dataset.dims,)):
            raise ValueError(f"grid must have a step for each of {dataset.dims} columns, not {np.shape(self.grid)}.")
        if not is_traced(dataset):
            check_spread(dataset)
        if self.missing:
            check_observed(dataset)

    def check_rows(self, dataset: Dataset) -> None:
        check_finite(dataset, self.missing, "" if self.missing else " For missing values, use Gaussian(missing=True).")

    def check_params(self, params: GaussianParams, n_components: int, dims: int | None) -> GaussianParams:
        if self.covariance.isupper() and isinstance(params, GaussianParams):
            given = as_floats(params.covariances, "covariances")
            params = params._replace(covariances=self.structure.from_matrices(given) if given.ndim == 3 else given)
        return super().check_params(params, n_components, dims)

    def variances(self, params: GaussianParams) -> np.ndarray:
        return self.structure.variances(np.asarray(params.covariances))

    def check_values(self, params: GaussianParams) -> None:
        self.structure.check(np.asarray(params.covariances))

    def _constrain(self, stack: Stack, counts: Array, previous: GaussianParams, constant: Any = None) -> Array:
        """The best covariances that share what the structure says, in their own shape."""
        if code := self.structure.code:
            before = self.stack(previous)
            if constant is None:
                constant = (jnp.ptp(previous.means, 0) == 0) & (jnp.ptp(diagonal(before), 0) == 0)
            stack = parsimony.constrain(code, stack, counts / counts.sum(), before, constant & (code[1] != "I"))
        return self.structure.unstack(stack)

    def stack(self, params: GaussianParams) -> Stack:
        return self.structure.stack(params.covariances, params.means.shape[1])

    def _floor(self, shares: Array, means: Array, variances: Array, before: floor.Before | None = None) -> floor.Floor:
        # An infinite step marks a constant column. The floor needs that mark only where values are missing.
        grid = self.grid if self.missing or self.grid is None else jnp.nan_to_num(self.grid, posinf=0)
        return floor.find_floor(self.structure, grid, shares, means, variances, before, self._measured)

    def _floor_at(self, params: GaussianParams, weights: Array) -> floor.Floor:
        return self._floor(weights, params.means, diagonal(self.stack(params)))

    def _lift(self, stack: Stack, limits: floor.Floor) -> Stack:
        return floor.apply_floor(floor.clip_correlations(stack, limits) if self._fills_matrices else stack, limits)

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
        means = params.means + shift
        if self._fills_matrices:
            means, error = rounded_means(params.means, shift, self.stack(params))
            scatter += outer(mass[:, None] * error, error, scatter)
        if prior is not None:  # Those rows count as one for each mean, whatever their strength.
            scatter = scatter + extra_scatter
            count = structure.over_components(mass - prior.strength + 1) + extra_count
        stack = self.stack(params) if "covariances" in self._fixed else divide_or(scatter, per_row(count, scatter), 0)
        # Where eigenvalues are pooled by rank, a floor for the rounding of a wide one would widen all the narrow ones.
        before = floor.Before(params.means, diagonal(self.stack(params)) * (structure.code[1:] != "EV"))
        return means, structure.over_columns(stack), self._floor(shares, means, diagonal(stack), before)
