"""Variational Bayes for the Gaussian mixture (Bishop, 2006, section 10.2).

The parameters are those of q(π) Π_k q(μ_k, Λ_k). Their E step is a Gaussian mixture's with other weights, so it runs on
the same kernels. The bound is that step's sum less KL(q ‖ prior), with every constant.
"""

import math
import numbers
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxem.data.convert import as_floats
from jaxem.data.dataset import Dataset
from jaxem.data.rows import Rows
from jaxem.engine.inputs import as_rows
from jaxem.engine.model import Chart
from jaxem.families import floor
from jaxem.families.builtin import check_positive
from jaxem.families.columns import BulkSums
from jaxem.families.family import PerComponent
from jaxem.families.fixed import check_names, held, refuse_own_start
from jaxem.families.gaussian import Gaussian, GaussianParams
from jaxem.families.mass import say
from jaxem.families.priors import NormalInverseWishart
from jaxem.kernels.linalg import Stack, diagonal, factor, outer, product, symmetric, times, with_diagonal
from jaxem.kernels.special import digamma_gap, gamma_divergence
from jaxem.kernels.xla.layout import Logits
from jaxem.models import safeguards
from jaxem.models.components import bare, start_rows
from jaxem.models.finite import FiniteLatent
from jaxem.models.mixture import Mixture, MixtureParams, MixtureStats
from jaxem.trees import choose, divide_or, is_traced, per_row, working_dtype

T = TypeVar("T")

_WEIGHTS = ("dirichlet_process", "dirichlet")
# A component with no more rows than this is a spare one.
_SPARE_ROWS = 0.5


class VariationalParams(NamedTuple):
    """The posterior, in scikit-learn's shapes.

    Attributes:
        concentration: (K,) of a Dirichlet on the weights, or (2, K) of a Beta on each stick.
        strength: (K,) μ_k ~ Normal(means_k, (strength_k Λ_k)⁻¹).
        means: (K, D).
        df: (K,), or () if tied. Λ_k ~ Wishart(df_k, (df_k covariances_k)⁻¹).
        covariances: The inverse of each precision's mean.
    """

    concentration: Float[Array, "*sides components"]
    strength: PerComponent
    means: Float[Array, "components dims"]
    df: Float[Array, "*components"]
    covariances: Float[Array, "..."]

    @property
    def normal(self) -> GaussianParams:
        return GaussianParams(self.means, self.covariances)

    @property
    def weights(self) -> PerComponent:
        """The mean weights, scaled to add up to one."""
        concentration = jnp.asarray(self.concentration)
        if concentration.ndim == 2:
            taken, left = concentration / concentration.sum(0)
            concentration = taken * jnp.cumprod(jnp.append(1, left[:-1]))
        return concentration / concentration.sum()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class VariationalMixture(FiniteLatent):
    """A Bayesian Gaussian mixture, which empties the components that it does not need.

    Diagonal and spherical covariances restrict the scale matrix of each Wishart. A tied one has the prior K times.

    Args:
        family: A `Gaussian` that is full, tied, diag or spherical.
        n_components: The most components.
        weights: The prior on the weights: "dirichlet_process" or "dirichlet".
        concentration: Its parameter. By default 1 / K.
        prior: The prior on the components. What is None in it is scikit-learn's: the data's mean, D, and the data's
            covariance.
        fixed: The names of fields that keep their values from `init`.
    """

    family: Gaussian
    n_components: int = field(metadata={"static": True})
    _: KW_ONLY
    weights: str = field(default="dirichlet_process", metadata={"static": True})
    concentration: float | None = None
    prior: NormalInverseWishart = NormalInverseWishart(strength=1.0)  # noqa: RUF009
    fixed: tuple[str, ...] = field(default=(), metadata={"static": True})
    # The plain mixture that gives the starts, once it is prepared; and the total weight.
    _prepared: tuple[Mixture, Array] | None = field(default=None, repr=False)

    exact: ClassVar[bool] = False
    counts_rows: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "fixed", Mixture(self.family, self.n_components, fixed=self.fixed).fixed)
        check_names(self.fixed, VariationalParams._fields, self)
        if self.weights not in _WEIGHTS:
            raise ValueError(f"weights must be one of {_WEIGHTS}, not {self.weights!r}.")
        if isinstance(self.concentration, numbers.Real) and not 0 < self.concentration < math.inf:
            raise ValueError(f"concentration must be above zero, not {self.concentration}.")

    def mixture(self, params: VariationalParams) -> tuple[Mixture, MixtureParams]:
        """The plain mixture at the posterior's mean weights, means and precisions."""
        return Mixture(self.family, self.n_components), MixtureParams(params.weights, params.normal)

    def log_prob(self, params: VariationalParams, data: Any, *, out: Any = None) -> Float[Array, " rows"]:
        """(N,) The log density of each row under `mixture(params)`."""
        model, point = self.mixture(self.check_params(params))
        return model.log_prob(point, data, out=out)

    def sample(self, params: VariationalParams, key: Array, n: int) -> tuple[Array, Array]:
        """n rows from `mixture(params)`, and their components."""
        model, point = self.mixture(self.check_params(params))
        return model.sample(point, key, n)

    def n_parameters(self, params: VariationalParams) -> int:
        model, point = self.mixture(params)
        return model.n_parameters(point)

    def init(self, key: Array, data: Any, sample_weight: Array) -> VariationalParams:
        return self.nth_init(key, *start_rows(self, data, sample_weight), 0)

    def e_step(self, params: VariationalParams, data: Any, sample_weight: Array) -> tuple[MixtureStats, Array]:
        return self.sweep(params, as_rows(self, data, sample_weight))

    def m_step(self, params: VariationalParams, stats: MixtureStats) -> VariationalParams:
        return self.hold(self.from_statistics(params.means, stats), params)

    def from_statistics(self, means: Array, stats: MixtureStats) -> VariationalParams:
        """The best posterior, from statistics about `means`. The prior on a mean acts as rows at its own mean."""
        mass, (first, second) = stats
        family, prior, scale = self._normal, self.prior, self._scale
        structure, offsets, strength = family.structure, prior.mean - means, prior.strength + mass
        first, second = first + prior.strength * offsets, second + prior.strength * outer(offsets, offsets, second)
        shift = 0 * first if "means" in self.fixed else first / strength[:, None]
        own = structure.over_columns(symmetric(second - outer(first, shift, second)))
        scatter, rows = own + self._copies * scale, structure.over_components(mass)
        scatter = with_diagonal(
            scatter, diagonal(scatter) + rows[:, None] * (0 if family.reg_covar is None else family.reg_covar)
        )
        df = prior.df + rows / self._copies
        stack = floor.apply_floor(
            scatter / per_row(self._copies * df, scatter), _only_ridge(scale), _collinear(own, scale)
        )
        df = df[0] if structure.shared else df
        return VariationalParams(self._concentration(mass), strength, means + shift, df, structure.unstack(stack))

    # The engine's optional hooks follow. `docs/models.md` says what each is for.

    @property
    def init_rows(self) -> int:
        return self._plain.init_rows

    def read(self, data: Any, sample_weight: Any) -> Dataset:
        if not isinstance(self.family, Gaussian) or self.family.structure.code:
            raise TypeError(f"family must be a Gaussian that is full, tied, diag or spherical, not {self.family!r}.")
        if not isinstance(self.prior, NormalInverseWishart):
            raise TypeError(f"The prior of a VariationalMixture is a NormalInverseWishart, not {self.prior!r}.")
        return self._plain.read(data, sample_weight)

    def survey(self, sample: Rows, rows: Rows) -> Any:
        products = self.family.structure.correlated and self.prior.scale is None
        return self._plain.survey(sample, rows), BulkSums.survey(bare(sample), bare(rows), products)

    def prepare(self, sample: Rows, found: Any) -> "VariationalMixture":
        (mean, spread), weight = found[1].moments(bare(sample)), found[1].weight.max()
        varies, variances = floor.unless_constant(mean, diagonal(spread := spread[None]))
        spread = with_diagonal(spread * outer(varies, varies, spread), variances)
        spread = floor.apply_floor(spread, _only_ridge(spread))[0] * weight / jnp.maximum(weight - 1, weight / 2)
        prior = self.prior.with_defaults(mean, len(mean), spread)
        return replace(self, prior=prior, _prepared=(self._plain.prepare(sample, found[0]), weight))

    def nth_init(self, key: Array, data: Any, sample_weight: Array, index: Array | int) -> VariationalParams:
        refuse_own_start(self.fixed)
        weights, normal = self._plain.nth_init(key, data, sample_weight, index)
        # The stick-breaking prior favours the first components, and EM cannot reorder them.
        order = jnp.arange(self.n_components) if self._plain._classes else jnp.argsort(-weights)
        stack, structure = self._normal.stack(normal), self.family.structure
        mass = weights[order] * (sample_weight.sum() if self._prepared is None else self._prepared[1])
        second = per_row(structure.over_components(mass), stack) * (stack if structure.shared else stack[order])
        return self.from_statistics(normal.means[order], MixtureStats(mass, (0 * normal.means, second)))

    def sweep(self, params: VariationalParams, rows: Rows) -> tuple[MixtureStats, Array]:
        mass, stats, bound = self._normal.sweep(params.normal, self._log_weights(params), rows)
        return MixtureStats(mass, stats), bound

    def scores(self, params: VariationalParams, rows: Rows, reduce: Callable[[Logits], T]) -> T:
        return self._normal.scores(params.normal, self._log_weights(params), rows, reduce)

    def log_prior(self, params: VariationalParams) -> Array:
        """−KL(q ‖ prior), in terms that do not grow with the rows."""
        prior, dims = self.prior, params.means.shape[1]
        alpha, usual = params.concentration, self._weights_prior
        on_weights = gamma_divergence(alpha, usual).sum() - gamma_divergence(alpha.sum(0), usual.sum(0)).sum()
        (root, whiten), ratio = factor(self._normal.stack(params.normal)), prior.strength / params.strength
        distances = jnp.square(times(whiten, params.means - prior.mean)).sum()
        on_means = 0.5 * (dims * (ratio - 1 - jnp.log(ratio)).sum() + prior.strength * distances)
        prior_root, prior_df = factor(self._copies * self._scale)[0], self._copies * prior.df
        log_ratios = jnp.log(jnp.sqrt(self._df(params))[:, None] * diagonal(root) / diagonal(prior_root))
        shapes = gamma_divergence(_halves(self._df(params), dims), _halves(prior_df, dims))
        traces = jnp.square(product(whiten, prior_root)).sum()
        on_precisions = (shapes + prior_df * (log_ratios - 0.5)).sum() + traces / 2
        return -(on_weights + on_means + on_precisions)

    def hold(self, params: VariationalParams, source: VariationalParams) -> VariationalParams:
        return held(params, source, self.fixed)

    def rebase(self, stats: MixtureStats, old: VariationalParams, new: VariationalParams) -> MixtureStats:
        return MixtureStats(stats.mass, self._normal.rebase(*stats, old.normal, new.normal))

    def fewest_rows(self, params: VariationalParams) -> float:
        return self._plain.fewest_rows(self.mixture(params)[1])

    def safeguarded(
        self, params: VariationalParams, before: VariationalParams, start: Any, stats: MixtureStats, n_rows: Array
    ) -> VariationalParams:
        """As for a mixture, but a spare component does not wait. One that does stays as sure of its place."""
        rows = jnp.maximum(start.strength - self.prior.strength, 0)
        waiting = safeguards.waiting(params.normal, stats.mass, start.weights, n_rows) & (rows > _SPARE_ROWS)
        shares = safeguards.within_reach(stats.mass / stats.mass.sum(), divide_or(rows, rows.sum(), 0), waiting, n_rows)
        means, covariances = self._normal.held_back(params.normal, before.normal, waiting)
        strength = jnp.maximum(params.strength, waiting * before.strength)
        df = params.df if self.family.structure.shared else jnp.maximum(params.df, waiting * before.df)
        mended = VariationalParams(self._concentration(shares * stats.mass.sum()), strength, means, df, covariances)
        return choose(waiting.any(), self.hold(mended, params), params)

    def chart(self, params: VariationalParams) -> Chart:
        """Each count moves by its logarithm. All three follow the mass, so only one has its full say."""
        normal, scale = self._normal.chart(params.normal, params.weights), jnp.sqrt(say(params.weights))
        least_df, minor = params.means.shape[1] - 1, 0.1 * scale
        scales = minor, scale, minor.mean() if params.df.ndim == 0 else minor

        def counts(params: VariationalParams) -> tuple[Array, ...]:
            return params.concentration, params.strength, params.df - least_df

        def to_free(other: VariationalParams) -> Any:
            logs = jax.tree.map(lambda s, new, old: s * jnp.log(new / old), scales, counts(other), counts(params))
            return logs, normal.to_free(other.normal)

        def from_free(free: Any) -> VariationalParams:
            alpha, strength, df = jax.tree.map(lambda s, f, old: old * jnp.exp(f / s), scales, free[0], counts(params))
            means, covariances = normal.from_free(free[1])
            return self.hold(VariationalParams(alpha, strength, means, df + least_df, covariances), params)

        return Chart(to_free, from_free)

    def runs_alone(self, params: VariationalParams) -> Array:
        return self._normal.runs_alone(params.normal, self._log_weights(params))

    def leeway(self, params: VariationalParams) -> Array | float:
        return self._normal.leeway(params.normal, params.weights)

    def check_prior(self, dims: int) -> None:
        self.prior.checked(self.family.structure._replace(correlated=True), dims)

    def check_data(self, dataset: Dataset) -> None:
        self.family.check_size(self.n_components, dataset.dims)
        self.family.check_data(dataset.bare())

    def check_rows(self, dataset: Dataset) -> None:
        self._plain.check_rows(dataset)

    def check_params(self, params: VariationalParams, dataset: Dataset | None = None) -> VariationalParams:
        if not isinstance(params, VariationalParams):
            raise TypeError(f"params must be jaxem.VariationalParams, not {type(params).__name__}.")
        self.family.check_params(params.normal, self.n_components, None if dataset is None else dataset.dims)
        params, count = VariationalParams(*map(as_floats, params, params._fields)), self.n_components
        sides, own = (2,) * (self.weights != "dirichlet"), (count,) * (not self.family.structure.shared)
        for name, shape in (("concentration", (*sides, count)), ("strength", (count,)), ("df", own)):
            if getattr(params, name).shape != shape:
                raise ValueError(f"{name} must have shape {shape}, not {getattr(params, name).shape}.")
        if not is_traced(params):
            check_positive(jax.tree.map(np.asarray, params), "concentration", "strength", "df")
        return params

    @property
    def _plain(self) -> Mixture:
        return Mixture(self.family, self.n_components) if self._prepared is None else self._prepared[0]

    @property
    def _normal(self) -> Any:
        return self._plain.family

    @property
    def _copies(self) -> int:
        return self.n_components if self.family.structure.shared else 1

    @property
    def _scale(self) -> Stack:
        return self.prior.scale_for(self.family.structure)

    @property
    def _weights_prior(self) -> Array:
        given = 1 / self.n_components if self.concentration is None else self.concentration
        own = jnp.full(self.n_components, given, working_dtype())
        return own if self.weights == "dirichlet" else jnp.stack([jnp.ones_like(own), own])

    def _concentration(self, mass: PerComponent) -> Array:
        later = jnp.append(jnp.cumsum(mass[:0:-1])[::-1], 0)
        return self._weights_prior + (mass if self.weights == "dirichlet" else jnp.stack([mass, later]))

    def _df(self, params: VariationalParams) -> Array:
        return self._copies * jnp.atleast_1d(params.df)

    def _log_weights(self, params: VariationalParams) -> PerComponent:
        """E[ln π] + E[ln p(x | μ, Λ)] − ln p(x | means, covariances), which does not depend on x."""
        alpha, dims, df = params.concentration, params.means.shape[1], self._df(params)
        logs = jnp.log(alpha / alpha.sum(0)) - digamma_gap(alpha) + digamma_gap(alpha.sum(0))
        if alpha.ndim == 2:
            logs = logs[0] + jnp.append(0, jnp.cumsum(logs[1, :-1]))
        halves = _halves(df, dims)
        return (
            logs + 0.5 * (jnp.log(2 * halves / df[:, None]) - digamma_gap(halves)).sum(1) - dims / 2 / params.strength
        )


def _halves(df: Array, dims: int) -> Array:
    """The shapes of the gamma variables that make up a Wishart."""
    return (df[..., None] - jnp.arange(dims)) / 2


def _only_ridge(spread: Stack) -> floor.Floor:
    """The prior keeps variances from zero, so all that is left of the floor is its ridge."""
    total = lax.stop_gradient(diagonal(spread)[0])
    return floor.Floor(0 * total, total, total < 0)


def _collinear(scatter: Stack, scale: Stack) -> Array | bool:
    """Whether the rows, and the prior but for its ridge, are flat in some direction.

    All components then get the ridge. Else a small one would lose and regain it as its rows come and go.
    """
    if scatter.ndim == 2:
        return False
    pooled, scale = lax.stop_gradient((scatter.sum(0, keepdims=True), scale))
    pooled = with_diagonal(pooled, diagonal(pooled) + jnp.finfo(scale.dtype).eps * diagonal(scale))
    return floor.needs_ridge(pooled) & floor.has_ridge(scale, _only_ridge(scale))
