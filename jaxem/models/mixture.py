"""A finite mixture of any family."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxem.data.checks import check_distinct, check_finite
from jaxem.data.convert import as_arrays, as_floats
from jaxem.data.dataset import Dataset, Labelled, table_of
from jaxem.data.rows import Rows
from jaxem.engine.inputs import check_count
from jaxem.engine.model import INIT_ROWS, Chart, Health, Params, Stats, freeze, thaw
from jaxem.families.family import Family, say
from jaxem.families.priors import Dirichlet, Prior
from jaxem.models import labels as known
from jaxem.models.finite import FiniteLatent, Logits
from jaxem.models.starts import farthest_rows, partition
from jaxem.trees import divide_or, is_traced, one_hot, per_row, working_dtype

T = TypeVar("T")

# A component with less than this share of the mass is empty: its statistics may have underflowed.
_EMPTY_SHARE = 1e-14
# A start sees at least this many rows for each component.
_ROWS_PER_COMPONENT = 16
# It also sees this many of the farthest rows.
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
class Mixture(FiniteLatent):
    """p(x) = Σ_k π_k p(x | θ_k).

    Its data is one table, or a `Labelled` table if some rows' components are known.

    Args:
        family: The distribution of each component, such as `Gaussian("full")`.
        n_components: K.
        prior: A `Prior`, for a maximum a posteriori fit.
        fixed: The names of fields, such as "weights" or "means", that keep their values from `init`.

    Example:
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
    # What `prepare` has measured, for the starts.
    _classes: known.Classes | None = field(default=None, repr=False)
    _outliers: tuple[Array, Array] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_count("n_components", self.n_components)
        if isinstance(self.family, str | type):
            raise TypeError(f'family must be an object such as jaxem.Gaussian("full"), not {self.family!r}.')
        if isinstance(self.prior, str | bool):
            raise TypeError(f"prior must be a jaxem.Prior, such as jaxem.Prior() for a weak one, not {self.prior!r}.")
        object.__setattr__(self, "fixed", (self.fixed,) if isinstance(self.fixed, str) else tuple(self.fixed))

    def sample(self, params: MixtureParams, key: Array, n: int) -> tuple[Any, Int[Array, " n"]]:
        """n independent rows (n, D), and the component (n,) that each came from."""
        return _sample(freeze(self), self.check_params(params), key, check_count("n", n, least=0))

    def n_parameters(self, params: MixtureParams) -> int:
        """The number of free parameters, as BIC counts them."""
        return (0 if "weights" in self.fixed else self.n_components - 1) + self._family.n_parameters(params.components)

    def init(self, key: Array, data: Any, sample_weight: Array) -> MixtureParams:
        return self.nth_init(key, data, sample_weight, 0)

    def e_step(self, params: MixtureParams, data: Any, sample_weight: Array) -> tuple[MixtureStats, Array]:
        return self.sweep(params, Rows(*jax.tree.map(jnp.asarray, (data, sample_weight))))

    def m_step(self, params: MixtureParams, stats: MixtureStats) -> MixtureParams:
        mass = _without_traces(stats.mass)

        def unless_empty(new: Array, old: Array) -> Array:
            own = new.shape[:1] == mass.shape
            return jnp.where(per_row(mass == 0, new) & ~jnp.isfinite(new), old, new) if own else new

        components = jax.tree.map(
            unless_empty, self._family.m_step(params.components, mass, stats.components), params.components
        )
        counts = mass if self._weights_prior is None else mass + self._weights_prior.extra_mass()
        return self.hold(MixtureParams(counts / counts.sum(), components), params)

    # The engine's optional hooks follow. `docs/models.md` says what each is for.

    @property
    def init_rows(self) -> int:
        return max(INIT_ROWS, _ROWS_PER_COMPONENT * self.n_components)

    def read(self, data: Any, sample_weight: Any) -> Dataset:
        return as_arrays(data, sample_weight, table=True)

    def survey(self, sample: Rows, rows: Rows) -> Any:
        x, table = (replace(part, data=table_of(part.data)) for part in (sample, rows))
        outliers = farthest_rows(x.data, table, _OUTLIERS) if len(x) >= self.init_rows else None
        return self._family.survey(x, table), known.measure(rows, self.n_components), outliers

    def prepare(self, sample: Rows, found: Any) -> "Mixture":
        own, classes, outliers = found
        family = self._family.prepare(replace(sample, data=table_of(sample.data)), own, self.n_components)
        return replace(self, family=family, _classes=classes, _outliers=outliers and outliers.rows)

    def nth_init(self, key: Array, data: Any, sample_weight: Array, index: Array | int) -> MixtureParams:
        if self.fixed:
            raise ValueError(f"fixed={self.fixed} keeps values from the start, so fit needs init.")
        x = jnp.asarray(table_of(data), working_dtype()).reshape(len(sample_weight), -1)
        pinned = data.labels if isinstance(data, Labelled) else None
        if self._outliers is not None:
            x, sample_weight = map(jnp.concatenate, zip((x, sample_weight), self._outliers, strict=True))
            pinned = None if pinned is None else jnp.pad(pinned.astype(x.dtype), (0, _OUTLIERS), constant_values=-1)
        weights = sample_weight * ((sample_weight > 0).sum() / sample_weight.sum())
        labels = partition(key, x, weights, self.n_components, index)
        if pinned is not None:
            classes = self._classes or known.measure(Rows(Labelled(x, pinned), weights), self.n_components)
            labels = known.align(labels, Labelled(x, pinned), weights, classes)
        # One more row each gives an empty part a chance.
        mass = 1 + one_hot(labels, weights, self.n_components).sum(1)
        return MixtureParams(mass / mass.sum(), self._family.start(x, weights, labels, self.n_components))

    def sweep(self, params: MixtureParams, rows: Rows) -> tuple[MixtureStats, Array]:
        mass, stats, log_likelihood = self._family.sweep(params.components, _log(params.weights), rows)
        return MixtureStats(mass, stats), log_likelihood

    def scores(self, params: MixtureParams, rows: Rows, reduce: Callable[[Logits], T]) -> T:
        return self._family.scores(params.components, _log(params.weights), rows, reduce)

    def log_prior(self, params: MixtureParams) -> Array | float:
        on_weights = 0.0 if self._weights_prior is None else self._weights_prior.log_prob(params.weights)
        return on_weights + self._family.log_prior(params.components)

    def hold(self, params: MixtureParams, source: MixtureParams) -> MixtureParams:
        """`params`, with the fixed fields of `source`."""
        held = {name: getattr(source.components, name) for name in self.fixed if name != "weights"}
        components = params.components._replace(**held) if held else params.components
        return MixtureParams(source.weights if "weights" in self.fixed else params.weights, components)

    @property
    def chart(self) -> Callable[[MixtureParams], Chart]:
        """A mixture has this hook only if its family does."""
        family_chart = self._family.chart  # type: ignore[attr-defined]

        def chart(params: MixtureParams) -> Chart:
            scale, components = jnp.sqrt(say(params.weights)), family_chart(params.components, params.weights)

            def to_free(other: MixtureParams) -> tuple[Array, Any]:
                ratio = divide_or(other.weights, params.weights, 1)
                return scale * jnp.log(jnp.where(ratio > 0, ratio, 1)), components.to_free(other.components)

            def from_free(free: tuple[Array, Any]) -> MixtureParams:
                weights = params.weights * jnp.exp(free[0] / scale)
                return self.hold(MixtureParams(weights / weights.sum(), components.from_free(free[1])), params)

            return Chart(to_free, from_free, components.calibrated)

        return chart

    def rebase(self, stats: MixtureStats, old: MixtureParams, new: MixtureParams) -> MixtureStats:
        return MixtureStats(stats.mass, self._family.rebase(*stats, old.components, new.components))

    def runs_alone(self, params: MixtureParams) -> Array:
        return self._family.runs_alone(params.components, _log(params.weights))

    def leeway(self, params: MixtureParams) -> Array | float:
        return self._family.leeway(params.components, params.weights)

    def diagnose(self, params: MixtureParams, stats: MixtureStats, n_rows: Array) -> Health:
        return self._family.diagnose(params.components, _without_traces(stats.mass), stats.components, n_rows)

    def check_data(self, dataset: Dataset) -> None:
        if dataset.whole and dataset.n_rows < self.n_components:
            raise ValueError(
                f"The data has {dataset.n_rows} rows, so fewer distinct rows than the {self.n_components} components."
            )
        table = dataset._replace(data=table_of(dataset.data))
        if self._weights_prior is not None:
            self._weights_prior.checked(self.n_components)
        if dataset.whole and not is_traced(dataset):
            check_distinct(table, self.n_components, "components")
        self._family.check_data(table)

    def check_rows(self, dataset: Dataset) -> None:
        known.check(dataset, self.n_components)
        check_finite(dataset._replace(data=table_of(dataset.data)))

    def check_params(self, params: MixtureParams, dataset: Dataset | None = None) -> MixtureParams:
        if not isinstance(params, MixtureParams):
            raise TypeError(f"params must be jaxem.MixtureParams, as in result.params, not {type(params).__name__}.")
        weights = as_floats(params.weights, "weights")
        if weights.shape != (self.n_components,):
            raise ValueError(f"weights must have shape ({self.n_components},), not {weights.shape}.")
        if not is_traced(weights) and (np.min(seen := np.asarray(weights)) < 0 or abs(seen.sum() - 1) > 1e-3):
            raise ValueError(f"weights must be zero or more and add up to 1, which {seen} do not.")
        dims = None if dataset is None else dataset.dims
        return MixtureParams(weights, self._family.check_params(params.components, self.n_components, dims))

    @property
    def _family(self) -> Family:
        """The family, told of its share of `fixed` and `prior`."""
        if Family not in type(self.family).__mro__:
            raise TypeError(f"family must subclass jaxem.Family, which {type(self.family).__name__} does not.")
        if not isinstance(self.prior, Prior | None):
            raise TypeError(f"prior must be a jaxem.Prior(weights, components), not a {type(self.prior).__name__}.")
        fixed = tuple(name for name in self.fixed if name != "weights")
        return self.family.constrained(fixed, self.prior and self.prior.components)

    @property
    def _weights_prior(self) -> Dirichlet | None:
        return getattr(self.prior, "weights", None)


def _without_traces(mass: Array) -> Array:
    return jnp.where(mass < _EMPTY_SHARE * mass.sum(), 0, mass)


def _log(weights: Array) -> Array:
    """The logarithm, with a gradient of zero and not NaN at a weight of zero."""
    return jnp.where(weights == 0, -jnp.inf, jnp.log(jnp.where(weights == 0, 1, weights)))


@partial(jax.jit, static_argnums=3)
def _sample(frozen: Any, params: MixtureParams, key: Array, n: int) -> tuple[Any, Array]:
    label_key, row_key = jax.random.split(key)
    labels = jax.random.choice(label_key, len(params.weights), (n,), p=params.weights)
    return thaw(frozen).family.sample(params.components, row_key, labels), labels
