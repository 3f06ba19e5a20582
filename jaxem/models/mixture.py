"""A finite mixture of any family."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxem.data.checks import check_distinct, check_finite
from jaxem.data.convert import Dataset, as_dataset, as_floats
from jaxem.data.rows import Rows
from jaxem.data.shards import Shards, place
from jaxem.engine.inputs import check_count
from jaxem.engine.model import Chart, Health, Params, Stats, freeze, thaw
from jaxem.families.family import Family, say
from jaxem.models.starts import partition
from jaxem.trees import divide_or, first_largest, is_traced, one_hot, working_dtype

# A component with less than this share of the mass is empty: its statistics may have underflowed.
_EMPTY_SHARE = 1e-14
# A start sees at least this many rows for each component.
_ROWS_PER_COMPONENT = 16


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
class Mixture:
    """p(x) = Σ_k π_k p(x | θ_k).

    The methods that take `data` accept what `fit` does, work through it in chunks, and can be used inside `jit`.

    Args:
        family: The distribution of each component, such as `Gaussian("full")`.
        n_components: K.

    Example:
        >>> import jaxem
        >>> model = jaxem.Mixture(jaxem.Gaussian("spherical"), n_components=2)
        >>> params = jaxem.MixtureParams([0.5, 0.5], jaxem.GaussianParams([[0.0], [4.0]], [1.0, 1.0]))
        >>> model.predict(params, [-1.0, 5.0]).tolist(), model.posterior(params, [2.0]).tolist()
        ([0, 1], [[0.5, 0.5]])
    """

    family: Family
    n_components: int = field(metadata={"static": True})

    tabular: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_count("n_components", self.n_components)
        if isinstance(self.family, str | type):
            raise TypeError(f'family must be an object such as jaxem.Gaussian("full"), not {self.family!r}.')

    def posterior(self, params: MixtureParams, data: Any) -> Float[Array, "rows components"]:
        """(N, K) The probability of each component, given each row."""
        return self._score(_posterior, params, data)

    def predict(self, params: MixtureParams, data: Any) -> Int[Array, " rows"]:
        """(N,) The most probable component of each row. Inside `jit`, a row that cannot be scored gets -1."""
        return self._score(_label, params, data)

    def log_prob(self, params: MixtureParams, data: Any) -> Float[Array, " rows"]:
        """(N,) ln p(x) of each row."""
        return self._score(_log_prob, params, data)

    def sample(self, params: MixtureParams, key: Array, n: int) -> tuple[Any, Int[Array, " n"]]:
        """n independent rows (n, D), and the component (n,) that each came from."""
        return _sample(freeze(self), self.check_params(params), key, check_count("n", n, least=0))

    def n_parameters(self, params: MixtureParams) -> int:
        """The number of free parameters, as BIC counts them."""
        return self.n_components - 1 + self.family.n_parameters(params.components)

    def init(self, key: Array, data: Array, sample_weight: Array) -> MixtureParams:
        return self.nth_init(key, data, sample_weight, 0)

    def e_step(self, params: MixtureParams, data: Array, sample_weight: Array) -> tuple[MixtureStats, Array]:
        return self.sweep(params, Rows(*jax.tree.map(jnp.asarray, (data, sample_weight))))

    def m_step(self, params: MixtureParams, stats: MixtureStats) -> MixtureParams:
        mass = _without_traces(stats.mass)
        return MixtureParams(mass / mass.sum(), self.family.m_step(params.components, mass, stats.components))

    # The engine's optional hooks follow. `Model` says what each is for.

    @property
    def init_rows(self) -> int:
        return _ROWS_PER_COMPONENT * self.n_components

    def prepare(self, sample: Array, rows: Rows) -> "Mixture":
        return replace(self, family=self.family.prepare(sample, rows))

    def nth_init(self, key: Array, data: Array, sample_weight: Array, index: Array | int) -> MixtureParams:
        x = jnp.asarray(data, working_dtype()).reshape(len(data), -1)
        weights = sample_weight * ((sample_weight > 0).sum() / sample_weight.sum())
        labels = partition(key, x, weights, self.n_components, index)
        # One more row each gives an empty part a chance.
        mass = 1 + one_hot(labels, weights, self.n_components).sum(1)
        return MixtureParams(mass / mass.sum(), self.family.start(x, weights, labels, self.n_components))

    def sweep(self, params: MixtureParams, rows: Rows) -> tuple[MixtureStats, Array]:
        mass, stats, log_likelihood = self.family.sweep(params.components, _log(params.weights), rows)
        return MixtureStats(mass, stats), log_likelihood

    def chart(self, params: MixtureParams) -> Chart:
        scale, components = jnp.sqrt(say(params.weights)), self.family.chart(params.components, params.weights)

        def to_free(other: MixtureParams) -> tuple[Array, Any]:
            ratio = divide_or(other.weights, params.weights, 1)
            return scale * jnp.log(jnp.where(ratio > 0, ratio, 1)), components.to_free(other.components)

        def from_free(free: tuple[Array, Any]) -> MixtureParams:
            weights = params.weights * jnp.exp(free[0] / scale)
            return MixtureParams(weights / weights.sum(), components.from_free(free[1]))

        return Chart(to_free, from_free)

    def runs_alone(self, params: MixtureParams) -> Array:
        return self.family.runs_alone(params.components, _log(params.weights))

    def leeway(self, params: MixtureParams) -> Array | float:
        return self.family.leeway(params.components, params.weights)

    def diagnose(self, params: MixtureParams, stats: MixtureStats, n_rows: Array) -> Health:
        return self.family.diagnose(params.components, _without_traces(stats.mass), stats.components, n_rows)

    def check_data(self, dataset: Dataset) -> None:
        if dataset.n_rows < self.n_components:
            raise ValueError(
                f"The data has {dataset.n_rows} rows, so fewer distinct rows than the {self.n_components} components."
            )
        if not is_traced(dataset):
            check_distinct(dataset.data, dataset.weights, self.n_components)
            self.family.check_data(dataset)

    def check_params(self, params: MixtureParams, dataset: Dataset | None = None) -> MixtureParams:
        if not isinstance(params, MixtureParams):
            raise TypeError(f"params must be jaxem.MixtureParams, as in result.params, not {type(params).__name__}.")
        weights = as_floats(params.weights, "weights")
        if weights.shape != (self.n_components,):
            raise ValueError(f"weights must have shape ({self.n_components},), not {weights.shape}.")
        if not is_traced(weights) and (np.min(seen := np.asarray(weights)) < 0 or abs(seen.sum() - 1) > 1e-3):
            raise ValueError(f"weights must be zero or more and add up to 1, which {seen} do not.")
        dims = None if dataset is None else dataset.data.size // dataset.n_rows
        return MixtureParams(weights, self.family.check_params(params.components, self.n_components, dims))

    def _score(self, reduce: Callable[[Array], Array], params: MixtureParams, data: Any) -> Array:
        dataset = as_dataset(data, table=True)
        scores, sound = _score(reduce, freeze(self), self.check_params(params, dataset), place(dataset))
        if not is_traced(sound) and not np.all(np.asarray(sound)):
            check_finite(*dataset)
        return scores


def _without_traces(mass: Array) -> Array:
    return jnp.where(mass < _EMPTY_SHARE * mass.sum(), 0, mass)


def _log(weights: Array) -> Array:
    """The logarithm, with a gradient of zero and not NaN at a weight of zero."""
    return jnp.where(weights == 0, -jnp.inf, jnp.log(jnp.where(weights == 0, 1, weights)))


def _posterior(logits: Array) -> Array:
    return jax.nn.softmax(logits, axis=0).T


def _label(logits: Array) -> Array:
    return jnp.where(jnp.isfinite(logits.max(0)), first_largest(logits), -1)


def _log_prob(logits: Array) -> Array:
    return jax.nn.logsumexp(logits, axis=0)


@partial(jax.jit, static_argnums=0)
def _score(reduce: Callable[[Array], Array], frozen: Any, params: MixtureParams, shards: Shards) -> tuple[Array, Array]:
    """The scores, and for each device whether all its rows could be scored."""

    def on_device(rows: Rows, frozen: Any, params: MixtureParams) -> tuple[Array, Array]:
        def with_check(logits: Array) -> tuple[Array, Array]:
            return reduce(logits), jnp.isfinite(logits.max(0))

        scores, sound = thaw(frozen).family.scores(params.components, _log(params.weights), rows, with_check)
        return scores, sound.all()[None]

    return shards.run(on_device, frozen, params, per_row=True)


@partial(jax.jit, static_argnums=3)
def _sample(frozen: Any, params: MixtureParams, key: Array, n: int) -> tuple[Any, Array]:
    label_key, row_key = jax.random.split(key)
    labels = jax.random.choice(label_key, len(params.weights), (n,), p=params.weights)
    return thaw(frozen).family.sample(params.components, row_key, labels), labels
