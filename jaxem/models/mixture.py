"""A finite mixture of any family."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxem.compilation import Program
from jaxem.data.convert import as_floats
from jaxem.data.dataset import Dataset, Labelled, is_seen, table_of
from jaxem.data.rows import Rows
from jaxem.engine.inputs import as_rows, check_count
from jaxem.engine.model import Chart, Params, Stats, freeze, thaw
from jaxem.families import conditioning
from jaxem.families.family import Family
from jaxem.families.mass import EMPTY_ROWS, say
from jaxem.families.priors import Prior
from jaxem.kernels.special import safe_log
from jaxem.kernels.xla.layout import ROWS_FIRST, Logits
from jaxem.models import labels as known
from jaxem.models.components import (
    Components,
    FamilyChart,
    as_probabilities,
    averaging_one,
    bare,
    simplex_chart,
    start_rows,
    without_traces,
)
from jaxem.models.finite import FiniteLatent
from jaxem.models.scoring import score
from jaxem.models.starts import farthest_rows
from jaxem.trees import working_dtype

T = TypeVar("T")

# A start also sees this many of the farthest rows.
_OUTLIERS = 16


class MixtureParams(NamedTuple):
    """Weights (K,) that add up to one, and the family's parameters for all K components."""

    weights: Float[Array, " components"]
    components: Params


class MixtureStats(NamedTuple):
    """Each component's total responsibility, and the family's statistics."""

    mass: Float[Array, " components"]
    components: Stats


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mixture(Components, FiniteLatent):
    """p(x) = Σ_k π_k p(x | θ_k).

    Its data is one table, or a `Labelled` table if some rows' components are known.

    Args:
        family: The distribution of each component, such as `Gaussian("full")`.
        n_components: K.
        prior: A `Prior`, for a maximum a posteriori fit.
        fixed: The names of fields, such as "weights" or "means", that keep their values from `init`.

    Examples:
        >>> import jaxem
        >>> model = jaxem.Mixture(jaxem.Gaussian("spherical"), n_components=2)
        >>> params = jaxem.MixtureParams([0.5, 0.5], jaxem.GaussianParams([[0.0], [4.0]], [1.0, 1.0]))
        >>> model.predict(params, [-1.0, 5.0]).tolist(), model.posterior(params, [2.0]).tolist()
        ([0, 1], [[0.5, 0.5]])
    """

    family: Family
    n_components: int = field(metadata={"static": True})
    _: KW_ONLY
    prior: Prior | None = None
    fixed: tuple[str, ...] = field(default=(), metadata={"static": True})
    # What the survey has measured, for the starts.
    _classes: known.Classes | None = field(default=None, repr=False)
    _outliers: tuple[Array, Array] | None = field(default=None, repr=False)
    _active: Any = field(default=None, repr=False)

    _own_fields: ClassVar[tuple[str, ...]] = ("weights",)
    _noun: ClassVar[str] = "components"
    _weight_axes: ClassVar[int] = 1

    def __post_init__(self) -> None:
        check_count("n_components", self.n_components)
        self._check_arguments()

    def sample(self, params: MixtureParams, key: Array, n: int) -> tuple[Any, Int[Array, " n"]]:
        """n independent rows (n, D), and the component (n,) that each came from."""
        return _sample(freeze(self), self.check_params(params), key, check_count("n", n, least=0))

    def n_parameters(self, params: MixtureParams) -> int:
        """The number of free parameters, as BIC counts them."""
        return (0 if "weights" in self.fixed else self.n_components - 1) + self._family.n_parameters(params.components)

    def impute(self, params: MixtureParams, data: Any, *, out: Any = None) -> Float[Array, "rows dims"]:
        """The data with each NaN replaced by its mean given the rest of its row, or by its most probable level."""
        return score(_impute, replace(self, family=conditioning.with_missing(self.family)), params, data, out)

    def denoise(self, params: MixtureParams, data: Any, noise: Any, *, out: Any = None) -> Float[Array, "rows dims"]:
        """E[x | y] for rows y = x + Gaussian noise, whose variance is a number or (D,). For Gaussian components."""
        params = self.check_params(params)
        family, components = conditioning.noisy(self.family, params.components, noise)
        return score(_expected, Mixture(family, self.n_components), params._replace(components=components), data, out)

    def marginal(self, params: MixtureParams, columns: Any) -> tuple["Mixture", MixtureParams]:
        """The mixture of these columns alone, in this order. For Gaussian components."""
        params = self.check_params(params)
        family, components = conditioning.marginal(self.family, params.components, columns)
        return Mixture(family, self.n_components), params._replace(components=components)

    def conditional(self, params: MixtureParams, columns: Any, values: Any) -> tuple["Mixture", MixtureParams]:
        """The mixture of the other columns, given one value for each of these. For Gaussian components."""
        params, values = self.check_params(params), jnp.ravel(as_floats(values, "values"))
        given, given_params = self.marginal(params, columns)
        weights = given.posterior(given_params, values[None])[0]
        family, components = conditioning.conditional(self.family, params.components, columns, values)
        return Mixture(family, self.n_components), MixtureParams(weights, components)

    def init(self, key: Array, data: Any, sample_weight: Array) -> MixtureParams:
        return self.nth_init(key, *start_rows(self, data, sample_weight), 0)

    def e_step(self, params: MixtureParams, data: Any, sample_weight: Array) -> tuple[MixtureStats, Array]:
        return self.sweep(params, as_rows(self, data, sample_weight))

    def m_step(self, params: MixtureParams, stats: MixtureStats) -> MixtureParams:
        mass = without_traces(stats.mass)
        counts = mass if self._weights_prior is None else mass + self._weights_prior.extra_mass()
        components = self._step_components(params.components, mass, stats.components)
        return self.hold(MixtureParams(counts / counts.sum(), components), params)

    # The engine's optional hooks follow. `docs/models.md` says what each is for.

    def read(self, data: Any, sample_weight: Any) -> Dataset:
        return self._family.read(data, sample_weight)

    def survey(self, sample: Rows, rows: Rows) -> Any:
        outliers = farthest_rows(bare(sample), bare(rows), _OUTLIERS) if len(sample) >= self.init_rows else None
        return self._survey_family(sample, rows), known.measure(rows, self.n_components), outliers

    def prepare(self, sample: Rows, found: Any) -> "Mixture":
        own, classes, outliers = found
        family = self._prepared_family(sample, own)
        return replace(self, family=family, _classes=classes, _outliers=outliers and outliers.rows)

    def nth_init(self, key: Array, data: Any, sample_weight: Array, index: Array | int) -> MixtureParams:
        x = ROWS_FIRST.read(jnp.asarray(table_of(data)), working_dtype())
        pinned = data.labels if isinstance(data, Labelled) else None
        if self._outliers is not None:
            x, sample_weight = map(jnp.concatenate, zip((x, sample_weight), self._outliers, strict=True))
            pinned = None if pinned is None else jnp.pad(pinned.astype(x.dtype), (0, _OUTLIERS), constant_values=-1)
        weights = averaging_one(sample_weight)
        labels = self._partition(key, x, weights, index)
        if pinned is not None:
            classes = self._classes or known.measure(Rows(Labelled(x, pinned), weights), self.n_components)
            labels = known.align(labels, Labelled(x, pinned), weights, classes)
        return MixtureParams(*self._start(x, weights, labels))

    def admit(self, params: MixtureParams) -> MixtureParams:
        return self.hold(params._replace(components=self._family.admit(params.components, params.weights)), params)

    def sweep(self, params: MixtureParams, rows: Rows) -> tuple[MixtureStats, Array]:
        mass, stats, log_likelihood = self._family.sweep(params.components, safe_log(params.weights), rows)
        return MixtureStats(mass, stats), log_likelihood

    def scores(self, params: MixtureParams, rows: Rows, reduce: Callable[[Logits], T]) -> T:
        return self._family.scores(params.components, safe_log(params.weights), rows, reduce)

    def log_prior(self, params: MixtureParams) -> Array | float:
        on_weights = 0.0 if self._weights_prior is None else self._weights_prior.log_prob(params.weights)
        return on_weights + self._family.log_prior(params.components)

    def _chart(self, family_chart: FamilyChart, params: MixtureParams) -> Chart:
        parts = simplex_chart(params.weights, say(params.weights)), family_chart(params.components, params.weights)
        return Chart.of_parts(parts, lambda fields: self.hold(MixtureParams(*fields), params))

    def runs_alone(self, params: MixtureParams) -> Array:
        return self._family.runs_alone(params.components, safe_log(params.weights))

    def leeway(self, params: MixtureParams) -> Array | float:
        return self._family.leeway(params.components, params.weights)

    def check_rows(self, dataset: Dataset) -> None:
        known.check(dataset, self.n_components)
        super().check_rows(dataset)

    def check_params(self, params: MixtureParams, dataset: Dataset | None = None) -> MixtureParams:
        if not isinstance(params, MixtureParams):
            raise TypeError(f"params must be jaxem.MixtureParams, as in result.params, not {type(params).__name__}.")
        weights = as_probabilities(params.weights, "weights", (self.n_components,))
        return MixtureParams(weights, self._check_components(params.components, dataset))

    # What the analyses of a fit use.

    def take(self, params: MixtureParams, index: Any) -> MixtureParams:
        return MixtureParams(params.weights[index], self._family.take(params.components, index))

    def boundary(self, params: MixtureParams, n_rows: Array) -> MixtureParams:
        rows = params.weights * n_rows
        return MixtureParams(rows < EMPTY_ROWS, self._family.boundary(params.components, rows))

    def complete_log_likelihood(self, params: MixtureParams, rows: Rows) -> Array:
        def total(chunk: Any, weights: Array) -> Array:
            return (weights * is_seen(chunk) * self.scores(params, Rows(chunk), lambda logits: logits.max(0))).sum()

        return rows.sum(total, 16 * self.n_components)

    def simulate(self, params: MixtureParams, key: Array, data: Any) -> Any:
        label_key, row_key = jax.random.split(key)
        labels = jax.random.choice(label_key, self.n_components, (len(data),), p=params.weights)
        return self._family.simulate(params.components, row_key, labels, ROWS_FIRST.read(data, working_dtype()))

    def shares(self, params: MixtureParams) -> Array:
        return params.weights


@partial(Program, static_argnums=3)
def _sample(frozen: Any, params: MixtureParams, key: Array, n: int) -> tuple[Any, Array]:
    label_key, row_key = jax.random.split(key)
    labels = jax.random.choice(label_key, len(params.weights), (n,), p=params.weights)
    return thaw(frozen).family.sample(params.components, row_key, labels), labels


def _expected(model: Mixture, params: MixtureParams, rows: Rows, keep_seen: bool = False) -> tuple[Array, Array]:
    evaluator = model._family.evaluator(params.components)

    def expected(chunk: Any) -> tuple[Array, Array]:
        x, logits = (
            ROWS_FIRST.read(table_of(chunk), working_dtype()),
            evaluator.log_joint(safe_log(params.weights), chunk)[0],
        )
        values = model._family.expected(params.components, x, jax.nn.softmax(logits, axis=0))
        return jnp.where(keep_seen & ~jnp.isnan(x), x, values), jnp.isfinite(logits.max(0))

    return rows.map(expected, 2 * evaluator.row_bytes)


_impute = partial(_expected, keep_seen=True)
