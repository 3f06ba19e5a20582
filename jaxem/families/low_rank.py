"""Factor analysers: x = μ + Λ z + noise, with z ~ Normal(0, I). No D × D matrix is ever formed."""

import math
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxem.data.dataset import Dataset
from jaxem.data.rows import Rows
from jaxem.engine.inputs import check_count
from jaxem.engine.model import Chart, Health
from jaxem.families import floor
from jaxem.families.builtin import BuiltIn, check_positive
from jaxem.families.covariance import STRUCTURES, Structure
from jaxem.families.evaluator import ByComponent, Evaluated, Evaluator
from jaxem.families.family import PerComponent, Table
from jaxem.families.gaussian import Gaussian
from jaxem.families.least_squares import Residuals
from jaxem.families.mass import health, say
from jaxem.kernels.jacobi import diagonalise
from jaxem.kernels.linalg import diagonal, eigenvectors, factor, sandwich
from jaxem.kernels.xla.layout import materialise, standard_normal, sum_rows
from jaxem.precision import matmul
from jaxem.trees import divide_or, one_hot, per_row

# The least share of a column's variance that is noise, in roundings. A Heywood case would otherwise take it to zero.
_LEAST_NOISE = 8
# Spherical noise may be that of the narrowest column, so only the rounding of the residuals limits its deviation.
_LEAST_DEVIATION = 64
# A start takes this many steps on its partition, from random loadings and this share of noise. It is small, since
# a factor that is weaker than the noise shrinks geometrically, and would stall the fit at a saddle.
# Spherical noise is a share of the widest columns, and must not drown the narrow ones.
_START_STEPS, _START_NOISE = 4, {"diag": 1e-3, "spherical": 1e-6}
# A noise share is known to a few roundings, so its own step fades out below this many.
_SHARE_ROUNDINGS = 256
# A column with a smaller noise share is taken to have none. In a start, it is given the second share.
_HEYWOOD_SHARE, _LOOSE_SHARE = 1e-3, 2e-2
# In the chart, no noise counts for less than one with this share.
_LEAST_SAY = 0.1


class LowRankParams(NamedTuple):
    """Means (K, D), loadings (K, D, Q), and the variances of the noise: diag (K, D) or spherical (K,)."""

    means: Float[Array, "components dims"]
    loadings: Float[Array, "components dims factors"]
    noise_variances: Float[Array, "components *dims"]


class Posterior:
    """The factors given a row: Normal(gain (x − μ), covariance), with covariance = (I + Λᵀ Ψ⁻¹ Λ)⁻¹.

    That matrix is formed along its own axes. In any other rotation, a column with next to no noise would round the
    weak factors away.
    """

    def __init__(self, params: LowRankParams, noise: Float[Array, "components dims"]) -> None:
        self.params, self.noise = params, noise
        self._axes = eigenvectors(lax.stop_gradient(matmul((params.loadings / noise[..., None]).mT, params.loadings)))
        self._loadings = materialise(matmul(params.loadings, self._axes))
        scaled = self._loadings / noise[..., None]
        root, whiten = factor(matmul(scaled.mT, self._loadings) + jnp.eye(scaled.shape[2]))
        self._covariance = matmul(whiten.mT, whiten)
        self._gain = matmul(scaled, self._covariance)
        self.gain = matmul(self._gain, self._axes.mT)
        self.peak = -0.5 * jnp.log(2 * math.pi * noise).sum(1) - jnp.log(diagonal(root)).sum(1)

    def explain(self, x: Table) -> tuple[Array, Array, ByComponent]:
        """The mean factors (K, Q, n), the residuals (K, D, n) and the log densities, in which nothing cancels."""
        offsets = materialise(materialise(x.T) - self.params.means[..., None])
        factors = materialise(matmul(self.gain.mT, offsets))
        errors = materialise(offsets - matmul(self.params.loadings, factors))
        distances = (errors * errors * (1 / self.noise)[..., None]).sum(1) + jnp.square(factors).sum(1)
        return factors, errors, self.peak[:, None] - 0.5 * distances

    def uncertainty(self, mass: PerComponent) -> Residuals:
        """What the factors' covariance adds to the statistics of their means."""
        spread, last = self._covariance * mass[:, None, None], ((0, 0), (0, 0), (0, 1))
        unsure = matmul(self._loadings, spread)
        gram = jnp.pad(sandwich(self._axes, spread), ((0, 0), (0, 1), (0, 1)))
        return Residuals(gram, -jnp.pad(matmul(unsure, self._axes.mT), last), (unsure * self._loadings).sum(2))

    def noise_shares(self) -> Float[Array, "components dims"]:
        """ψ_j (Σ⁻¹)_jj: how much of a column's variance, given all the others, is its own noise."""
        return jnp.maximum(1 - (self._gain * self._loadings).sum(2), 0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LowRankGaussian(BuiltIn):
    """Normal components with the covariance Λ Λᵀ + Ψ. A `Mixture` of them is a mixture of factor analysers.

    Args:
        n_factors: Q, the columns of Λ.
        noise: Ψ is "diag", or "spherical" for probabilistic PCA.
    """

    n_factors: int = field(metadata={"static": True})
    _: KW_ONLY
    noise: str = field(default="diag", metadata={"static": True})
    _grid: Array | None = field(default=None, repr=False)
    _rotates: bool = field(default=True, repr=False, metadata={"static": True})

    params_type: ClassVar[Any] = LowRankParams

    def __post_init__(self) -> None:
        check_count("n_factors", self.n_factors)
        if self.noise not in ("diag", "spherical"):
            raise ValueError(f'noise must be "diag" or "spherical", not {self.noise!r}.')

    def posterior(self, params: LowRankParams) -> Posterior:
        return Posterior(params, self._noise(params))

    def evaluator(self, params: LowRankParams) -> Evaluator:
        posterior = self.posterior(params)

        def evaluate(x: Table) -> Evaluated:
            factors, errors, log_prob = posterior.explain(x)

            def statistics(resp: ByComponent) -> Residuals:
                """At the mean factors. What their uncertainty adds needs no rows."""
                z = materialise(jnp.pad(factors, ((0, 0), (0, 1), (0, 0)), constant_values=1))
                weighted = materialise(z * resp[:, None])
                squares = (errors * errors * resp[:, None]).sum(2)
                products = partial(sum_rows, "kin,kjn->kij")
                return Residuals(products(weighted, z), products(errors, weighted), squares)

            return log_prob, statistics

        return Evaluator(evaluate, 3 * params.means.nbytes)

    def m_step(self, params: LowRankParams, mass: PerComponent, stats: Residuals) -> LowRankParams:
        """A regression of x on the factors.

        The factors' own mean and covariance are then fitted too, and folded into μ and Λ (Liu, Rubin and Wu, 1998).
        Plain EM hardly moves those where the noise is small.
        """
        at_means, stats = stats, jax.tree.map(jnp.add, stats, self.posterior(params).uncertainty(mass))
        change = stats.step(np.array([self._expands] * self.n_factors + ["means" not in self._fixed]))
        means, loadings = params.means + change[..., -1], params.loadings + change[..., :-1]
        squares = jnp.maximum(stats.after(change).squares, stats.rounding())
        noise = self._structure.over_columns(divide_or(squares, mass[:, None], 1))
        if self._expands:
            moments = divide_or(stats.gram, mass[:, None, None], jnp.eye(self.n_factors + 1))
            centre = moments[:, :-1, -1:] * ("means" not in self._fixed)
            means += matmul(loadings, centre)[..., 0]
            root = factor(moments[:, :-1, :-1] - centre * centre.mT)[0]
            # Far from a fit, the factors can be collinear to within rounding. They then keep their scale.
            loadings = matmul(loadings, jnp.where(root[:, -1:, -1:] > 0, root, jnp.eye(self.n_factors)))
        found = LowRankParams(means, loadings, self._structure.unstack(noise))
        least = self._least(found, mass / mass.sum())
        found = self.hold(self._with_noise(found, jnp.maximum(noise, least)), params)
        noise = self._better_noise(found, divide_or(at_means.after(change).squares, mass[:, None], 1))
        found = self.hold(self._with_noise(found, jnp.maximum(noise, least)), params)
        found = self.rotated(found) if self._rotates else found
        return jax.tree.map(lambda new, old: jnp.where(per_row(mass > 0, new), new, old), found, params)

    def admit(self, params: LowRankParams, weights: PerComponent) -> LowRankParams:
        return self.rotated(params)

    def rotated(self, params: LowRankParams) -> LowRankParams:
        return params._replace(loadings=_canonical(params.loadings, self._noise(params))) if self._expands else params

    def unrotated(self) -> "LowRankGaussian":
        return replace(self, _rotates=False)

    def loosen(self, params: LowRankParams) -> LowRankParams:
        """Near zero noise, the bound hardly moves and rounding hides which way the noise should go."""
        shares = self._structure.over_columns(self.posterior(params).noise_shares())
        growth = _LOOSE_SHARE / jnp.maximum(shares, 2 * jnp.finfo(shares.dtype).eps)
        noise = self._noise(params) * lax.stop_gradient(jnp.where(shares < _HEYWOOD_SHARE, growth, 1))
        return self.hold(self._with_noise(params, noise), params)

    def boundary(self, params: LowRankParams, rows: PerComponent) -> LowRankParams:
        marks = self._floored(params, rows / rows.sum())
        marks |= self._structure.over_columns(self.posterior(params).noise_shares()) < _HEYWOOD_SHARE
        return super().boundary(params, rows)._replace(noise_variances=self._structure.unstack(marks))

    def widened(self, params: LowRankParams, weights: PerComponent) -> LowRankParams:
        if self._grid is None:
            return params
        extra = self._structure.over_columns(floor.SMOOTH_SHARE * floor.squared_steps(self._grid))
        return self._with_noise(params, self._noise(params) + extra * self._floored(params, weights))

    def rebase(self, mass: PerComponent, stats: Residuals, old: LowRankParams, new: LowRankParams) -> Residuals:
        """The statistics of rows whose best fit is `new`."""
        posterior = self.posterior(new)
        gram, cross, _ = posterior.uncertainty(mass)
        squares = mass[:, None] * posterior.noise * posterior.noise_shares()
        return Residuals(mass[:, None, None] * jnp.eye(self.n_factors + 1) - gram, -cross, squares)

    def start(self, x: Table, weights: Array, labels: Array, n_components: int, key: Any = None) -> LowRankParams:
        means, variances = self._diagonal.start(x, weights, labels, n_components)
        shape = (*means.shape, self.n_factors)
        loadings = jax.random.normal(jax.random.key(0) if key is None else key, shape, x.dtype)
        loadings *= jnp.sqrt(self._structure.stack(variances, x.shape[1]) / self.n_factors)[..., None]
        mass = one_hot(labels, weights, n_components).sum(1)

        def improve(step: Array, params: LowRankParams) -> LowRankParams:
            return self.m_step(params, mass, self.evaluator(params).by_parts(x, weights, labels, n_components))

        def floored(params: LowRankParams) -> LowRankParams:
            return self._with_noise(params, jnp.maximum(self._noise(params), self._least(params, mass / mass.sum())))

        noise = _START_NOISE[self.noise] * variances
        found = lax.fori_loop(0, _START_STEPS, improve, floored(LowRankParams(means, loadings, noise)))
        few = (n_components > 1) & (mass < 2 * (self.n_factors + 2))  # Such a part would begin collapsed.
        plain = LowRankParams(means, loadings / 2, variances)
        return floored(jax.tree.map(lambda a, b: jnp.where(per_row(few, a), a, b), plain, found))

    def chart(self, params: LowRankParams, weights: PerComponent) -> Chart:
        noise, least = self._noise(params), self._least(params, weights)
        # A column's spread stands in for its noise, which can be so small that rounding would never settle.
        scale = jnp.sqrt(say(weights)[:, None] / (noise + 0.01 * jnp.square(params.loadings).sum(2)))
        # A column tells of its noise only as far as the other columns leave that to be seen.
        shares = self._structure.over_columns(self.posterior(params).noise_shares())
        spread = jnp.sqrt(0.5 * say(weights)[:, None] * jnp.maximum(shares, _LEAST_SAY))

        def to_free(other: LowRankParams) -> tuple[Array, Array, Array]:
            moves = scale * (other.means - params.means), scale[..., None] * (other.loadings - params.loadings)
            return *moves, spread * jnp.log(self._noise(other) / noise)

        def from_free(free: tuple[Array, Array, Array]) -> LowRankParams:
            moved = jnp.maximum(noise * jnp.exp(free[2] / spread), jnp.minimum(least, noise))
            means, loadings = params.means + free[0] / scale, params.loadings + free[1] / scale[..., None]
            return LowRankParams(means, loadings, self._structure.unstack(moved))

        return Chart(to_free, from_free)

    def leeway(self, params: LowRankParams, weights: PerComponent) -> Array:
        limit = 16 * self._least(params, weights) + floor.grain(params.means)
        return jnp.where((self._noise(params) < limit).any(), math.inf, floor.LEEWAY)

    def diagnose(self, params: LowRankParams, mass: PerComponent, stats: Residuals, n_rows: Array) -> Health:
        free = "noise_variances" not in self._fixed
        return health(free & self._floored(params, mass / mass.sum()), mass, n_rows, free * (self.n_factors + 1.5))

    def survey(self, sample: Rows, rows: Rows) -> Any:
        return floor.measure_grid(sample, rows)

    def prepare(self, sample: Rows, found: Any, n_components: int) -> "LowRankGaussian":
        return replace(self, _grid=found.values)

    def sample(self, params: LowRankParams, key: Array, labels: Int[Array, " rows"]) -> Table:
        return self.sample_with_factors(params, key, labels)[0]

    def sample_with_factors(self, params: LowRankParams, key: Array, labels: Array) -> tuple[Table, Array]:
        dims = params.means.shape[1]
        drawn = standard_normal(key, (len(labels), dims + self.n_factors), params.means.dtype)
        noise, factors = jnp.split(drawn, [dims], axis=1)
        rows = params.means[labels] + jnp.sqrt(self._noise(params))[labels] * noise
        return rows + (params.loadings[labels] * factors[:, None]).sum(2), factors

    def shapes(self, n_components: int, dims: int) -> tuple[tuple[int, ...], ...]:
        return (n_components, dims), (n_components, dims, self.n_factors), self._structure.shape(n_components, dims)

    def free_numbers(self, params: LowRankParams) -> tuple[int, ...]:
        """A rotation of the factors changes nothing, so it is not counted. No more count than in a full matrix."""
        means, loadings, noise = super().free_numbers(params)
        components, dims = np.shape(params.means)
        whole = components * math.comb(dims + 1, 2)
        return means, min(loadings - components * math.comb(self.n_factors, 2), whole - noise), noise

    def variances(self, params: LowRankParams) -> np.ndarray:
        return self._structure.variances(np.asarray(params.noise_variances)) + np.square(params.loadings).sum(2)

    def check_values(self, params: LowRankParams) -> None:
        check_positive(params, "noise_variances")

    def check_data(self, dataset: Dataset) -> None:
        if self.n_factors > dataset.dims:
            raise ValueError(f"n_factors is {self.n_factors}, which is more than the data's {dataset.dims} columns.")
        self._diagonal.check_data(dataset)

    @property
    def _structure(self) -> Structure:
        return STRUCTURES[self.noise]

    @property
    def _diagonal(self) -> Gaussian:
        return Gaussian(self.noise, grid=self._grid)

    @property
    def _expands(self) -> bool:
        return "loadings" not in self._fixed

    def _noise(self, params: LowRankParams) -> Array:
        return self._structure.stack(params.noise_variances, params.means.shape[1])

    def _with_noise(self, params: LowRankParams, noise: Array) -> LowRankParams:
        return params._replace(noise_variances=self._structure.unstack(noise))

    def _better_noise(self, params: LowRankParams, squares: Array) -> Array:
        """A further step in Ψ, from the mean squared residuals E at the mean factors.

        EM changes ψ by the order of ψ², so it crawls where the best noise is zero (a Heywood case). With the
        factors' covariance at its best for each Ψ, minus twice the bound is ln |Σ| + Σ_j E_j / ψ_j. The first term
        lies below its tangent, so ψ_j = √(E_j / (Σ⁻¹)_jj) raises the bound, and nears zero geometrically.
        """
        noise, damping = self._noise(params), _SHARE_ROUNDINGS * jnp.finfo(squares.dtype).eps
        seen, expected = jnp.maximum(squares, 0) / noise, self.posterior(params).noise_shares()
        seen, expected = (self._structure.over_columns(shares) + damping for shares in (seen, expected))
        return noise * jnp.sqrt(seen / expected)

    def _floored(self, params: LowRankParams, shares: Array) -> Array:
        return self._noise(params) < 2 * self._least(params, shares)

    def _least(self, params: LowRankParams, shares: Array) -> Array:
        variances = self._noise(params) + jnp.square(params.loadings).sum(2)
        limits = floor.find_floor(self._structure, self._grid, shares, params.means, variances)
        eps = jnp.finfo(variances.dtype).eps
        share = _LEAST_NOISE * eps if self.noise == "diag" else (_LEAST_DEVIATION * eps) ** 2
        return lax.stop_gradient(jnp.maximum(limits.least, share * self._structure.over_columns(variances)))


def _canonical(loadings: Array, noise: Array) -> Array:
    """The rotation in which Λᵀ Ψ⁻¹ Λ is diagonal and falls, with each factor's larger loadings positive."""
    scale = lax.rsqrt(noise)[..., None]
    loadings = matmul(loadings, diagonalise(matmul((scale * loadings).mT, scale * loadings))[1])
    return jnp.where(((scale * loadings) ** 3).sum(1, keepdims=True) < 0, -loadings, loadings)
