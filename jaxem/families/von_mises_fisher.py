"""Directions: rows of unit length, such as normalised embeddings."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxem.data.checks import blocks, check_finite
from jaxem.data.dataset import Dataset
from jaxem.engine.model import Chart, Health
from jaxem.families.evaluator import ByComponent, Evaluated, Evaluator
from jaxem.families.exponential import Sums, TwoForms
from jaxem.families.family import PerComponent, Table
from jaxem.families.mass import health, say, tempered
from jaxem.kernels.special import safe_sqrt
from jaxem.kernels.xla.layout import standard_normal
from jaxem.trees import ceil_div, divide_or

# A row may be this far from unit length, as in half precision. It is then scaled to it.
_LENGTH_ERROR = 0.01
# The least mean of 1 − cos θ: a spread of angles that is a few hundred times float32's resolution.
_LEAST_GAP = 1e-10
# The density of the angle is integrated over this many standard deviations each way, at this many points.
_REACH, _NODES = 14, 96
# An angle is drawn from a table of this many cells, a power of two.
_CELLS = 4096
# A long μ · x is added in parts. Some CPUs add its terms one by one, and κ magnifies their rounding.
_PART_DIMS, _MOST_PARTS = 128, 4


class VonMisesFisherParams(NamedTuple):
    """Mean directions (K, D) of unit length, and concentrations (K,)."""

    directions: Float[Array, "components dims"]
    concentrations: PerComponent


class DirectionStats(NamedTuple):
    """Σ r (x − μ) and Σ r (1 − μ · x), which is half the squared distance."""

    first: Float[Array, "components dims"]
    gap: PerComponent


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class VonMisesFisher(TwoForms):
    """p(x) ∝ exp(κ μ · x) on the unit sphere, in two or more columns. The density is per unit of its area."""

    params_type: ClassVar[Any] = VonMisesFisherParams

    def feature_parts(self, x: Table) -> list[Array]:
        return jnp.array_split(_unit(x), min(ceil_div(x.shape[1], _PART_DIMS), _MOST_PARTS), axis=1)

    def natural(self, params: VonMisesFisherParams) -> tuple[Array, Array]:
        directions, kappa = params
        return kappa[:, None] * _unit(directions), kappa + _Angle(kappa, directions.shape[1]).log_total()

    def log_base(self, x: Table) -> Array:
        return jnp.where(jnp.abs(_length(x)[:, 0] - 1) <= _LENGTH_ERROR, 0, jnp.nan).astype(x.dtype)

    def term_size(self, params: VonMisesFisherParams, x: Array) -> Array:
        """The log density itself is of the order of D."""
        return params.concentrations.max() / (1 + params.directions.shape[1] / 16)

    def centred(self, params: VonMisesFisherParams) -> Evaluator:
        directions, kappa = _unit(params.directions), params.concentrations
        log_total = _Angle(kappa, directions.shape[1]).log_total()

        def evaluate(x: Table) -> Evaluated:
            offsets = _unit(x).T - directions[..., None]
            gaps = 0.5 * jnp.square(offsets).sum(1)

            def statistics(resp: ByComponent) -> DirectionStats:
                return DirectionStats((offsets * resp[:, None]).sum(2), (gaps * resp).sum(1))

            return self.log_base(x) - kappa[:, None] * gaps - log_total[:, None], statistics

        return Evaluator(evaluate, directions.nbytes)

    def from_sums(self, params: VonMisesFisherParams, mass: PerComponent, sums: Sums) -> DirectionStats:
        directions = _unit(params.directions)
        first = sums - mass[:, None] * directions
        return DirectionStats(first, -(first * directions).sum(1))

    def from_moments(self, means: Sums) -> VonMisesFisherParams:
        directions = divide_or(means, _length(means), 1 / math.sqrt(means.shape[1]))
        return VonMisesFisherParams(directions, _rough_kappa(jnp.clip(1 - _length(means)[:, 0], 1e-5), means.shape[1]))

    def start(self, x: Table, weights: Array, labels: Array, n_components: int) -> VonMisesFisherParams:
        mass, own = self.fit_parts(x, weights, labels, n_components)
        return own._replace(concentrations=tempered(own.concentrations, mass))

    def m_step(self, params: VonMisesFisherParams, mass: PerComponent, stats: DirectionStats) -> VonMisesFisherParams:
        """The direction is that of the mean, and κ matches the mean of 1 − cos θ about it."""
        old, dims = _unit(params.directions), params.directions.shape[1]
        shift, gap = divide_or(stats.first, mass[:, None], 0), divide_or(stats.gap, mass, 1)
        directions, least = params.directions, _LEAST_GAP + 4 * jnp.finfo(gap.dtype).eps * gap
        if "directions" not in self._fixed:
            length = _length(old + shift)
            directions = divide_or(old + shift, length, old)
            gap = (2 * gap - jnp.square(shift).sum(1)) / (1 + length[:, 0])
        gap = jnp.clip(gap, least, 1)

        def newton(_: Array, kappa: Array) -> Array:
            mean, variance = _Angle(kappa, dims).gap_moments()
            return jnp.maximum(kappa + (mean - gap) / variance, kappa / 2)

        kappa = lax.fori_loop(0, 4, newton, _rough_kappa(gap, dims))
        return VonMisesFisherParams(directions, jnp.where(mass > 0, kappa, params.concentrations))

    def rebase(self, mass: PerComponent, stats: DirectionStats, old: Any, new: Any) -> DirectionStats:
        shift = _unit(new.directions) - _unit(old.directions)
        first = stats.first - mass[:, None] * shift
        return DirectionStats(first, stats.gap - 0.5 * (shift * (stats.first + first)).sum(1))

    def chart(self, params: VonMisesFisherParams, weights: PerComponent) -> Chart:
        directions, kappa = params
        gap, variance = _Angle(kappa, directions.shape[1]).gap_moments()
        # In ln(κ + 1), so that a uniform component is no special case.
        turn = jnp.sqrt(say(weights) * (kappa * (1 - gap) + 1e-3))[:, None]
        spread = jnp.sqrt(say(weights) * variance) * (kappa + 1)

        def to_free(other: VonMisesFisherParams) -> tuple[Array, Array]:
            return turn * (other.directions - directions), spread * jnp.log((other.concentrations + 1) / (kappa + 1))

        def from_free(free: tuple[Array, Array]) -> VonMisesFisherParams:
            moved = jnp.maximum(kappa + (kappa + 1) * jnp.expm1(free[1] / spread), 0)
            return VonMisesFisherParams(_unit(directions + free[0] / turn), moved)

        return Chart(to_free, from_free)

    def leeway(self, params: VonMisesFisherParams, weights: PerComponent) -> Array:
        dims = params.directions.shape[1]
        return jnp.where(self._at_floor(params, 100).any(), math.inf, super().leeway(params, weights) * (1 + dims / 64))

    def diagnose(self, params: VonMisesFisherParams, mass: PerComponent, stats: Any, n_rows: Array) -> Health:
        free = "concentrations" not in self._fixed
        return health(free & self._at_floor(params, 2)[:, None], mass, n_rows, 2.5 * free)

    def embed(self, x: Table, weights: Array, kind: Any = 0) -> tuple[Table, bool]:
        return x, False

    def sample(self, params: VonMisesFisherParams, key: Array, labels: Int[Array, " rows"]) -> Table:
        """The angle from the mean by its distribution function, and a uniform direction at right angles to it."""
        directions, (angle_key, side_key) = params.directions[labels], jax.random.split(key)
        angle = _Angle(params.concentrations, directions.shape[1]).draw(angle_key, labels)[:, None]
        side = standard_normal(side_key, directions.shape, directions.dtype)
        side = _unit(side - directions * (side * directions).sum(1, keepdims=True))
        return _unit(jnp.cos(angle) * directions + jnp.sin(angle) * side)

    def shapes(self, n_components: int, dims: int) -> tuple[tuple[int, ...], ...]:
        return (n_components, dims), (n_components,)

    def free_numbers(self, params: VonMisesFisherParams) -> tuple[int, ...]:
        components, dims = np.shape(params.directions)
        return components * (dims - 1), components

    def check_values(self, params: VonMisesFisherParams) -> None:
        if np.abs(np.linalg.norm(params.directions, axis=1) - 1).max() > _LENGTH_ERROR:
            raise ValueError("directions must have unit length.")
        if np.min(params.concentrations) < 0:
            raise ValueError("concentrations must be zero or more.")

    def check_data(self, dataset: Dataset) -> None:
        if dataset.dims < 2:
            raise ValueError("VonMisesFisher needs two or more columns. For angles, give their cosines and sines.")

    def check_rows(self, dataset: Dataset) -> None:
        check_finite(dataset)
        for numbers, rows in blocks(dataset):
            lengths = np.linalg.norm(rows.astype(float), axis=1)
            for row in np.flatnonzero(np.abs(lengths - 1) > _LENGTH_ERROR)[:1]:
                raise ValueError(
                    f"The data's {dataset.row_label(numbers[row])} has length {lengths[row]:.4g}, but VonMisesFisher "
                    "takes rows of unit length. Divide each row by its length."
                )

    def _at_floor(self, params: VonMisesFisherParams, margin: float) -> Array:
        return params.concentrations * margin * _LEAST_GAP > (params.directions.shape[1] - 1) / 2


def _length(x: Array) -> Array:
    return safe_sqrt(jnp.square(x).sum(1, keepdims=True))


def _unit(x: Array) -> Array:
    return x / _length(x)


def _rough_kappa(gap: Array, dims: int) -> Array:
    """The approximation of Banerjee et al. (2005)."""
    return (1 - gap) * (dims - jnp.square(1 - gap)) / (gap * (2 - gap))


@cache
def _gauss_legendre() -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    return (nodes + 1) / 2, weights / 2


class _Angle:
    """The angle θ from the mean direction, whose density is proportional to exp(−κ (1 − cos θ)) sin^(D−2) θ.

    Its integrals are Bessel functions of order D / 2, which overflow. As sums of positive terms they are accurate.
    """

    def __init__(self, kappa: PerComponent, dims: int) -> None:
        self._kappa, self._dims, power = kappa[:, None], dims, dims - 2
        steady = lax.stop_gradient(self._kappa) + 1e-3
        curvature = jnp.hypot(power, 2 * steady)
        cosine = 2 * steady / (power + curvature)
        mode = jnp.arctan2(jnp.sqrt(power * cosine / steady), cosine)
        reach = _REACH * lax.rsqrt(curvature if power else steady)
        self._low = jnp.maximum(mode - reach, 0)
        self._width = jnp.minimum(mode + reach, math.pi) - self._low
        nodes, weights = (values.astype(kappa.dtype) for values in _gauss_legendre())
        self._gaps, log_density = self._at(nodes)
        self._logs = log_density + jnp.log(self._width * weights)

    def _at(self, fractions: Any) -> tuple[Array, Array]:
        angles = self._low + self._width * fractions
        gaps = 2 * jnp.square(jnp.sin(angles / 2))
        return gaps, (self._dims - 2) * jnp.log(jnp.sin(angles)) - self._kappa * gaps

    def log_total(self) -> PerComponent:
        """ln ∫ exp(−κ (1 − μ · x)) dx over the sphere."""
        half = (self._dims - 1) / 2
        return jax.nn.logsumexp(self._logs, axis=1) + math.log(2) + half * math.log(math.pi) - math.lgamma(half)

    def gap_moments(self) -> tuple[PerComponent, PerComponent]:
        """The mean and variance of 1 − cos θ."""
        shares = jax.nn.softmax(self._logs, axis=1)
        mean = (shares * self._gaps).sum(1)
        return mean, (shares * jnp.square(self._gaps - mean[:, None])).sum(1)

    def draw(self, key: Array, labels: Array) -> Array:
        ends = jnp.cumsum(jax.nn.softmax(self._at((jnp.arange(_CELLS) + 0.5) / _CELLS)[1], axis=1), axis=1)
        which, within = jax.random.uniform(key, (2, len(labels)), ends.dtype)
        cell = jnp.zeros_like(labels)
        for bit in reversed(range(_CELLS.bit_length() - 1)):  # A binary search in each row's own table.
            cell += (ends[labels, cell + (1 << bit) - 1] < which * ends[labels, -1]) << bit
        return self._low[labels, 0] + self._width[labels, 0] * (cell + within) / _CELLS
