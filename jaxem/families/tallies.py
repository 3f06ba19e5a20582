"""What Bernoulli, Binomial, Categorical and Multinomial share: each tallies draws over the levels of some groups."""

from abc import abstractmethod
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.data.checks import check_finite, check_observed, refuse
from jaxem.data.dataset import Dataset
from jaxem.engine.model import Chart, Params
from jaxem.families.columns import filled
from jaxem.families.evaluator import ByComponent, Evaluated, Evaluator
from jaxem.families.exponential import Sums, TwoForms
from jaxem.families.family import PerComponent, Responsibilities, Table
from jaxem.families.mass import RARE, at_an_end, root_chart, say, topped_up
from jaxem.families.priors import Dirichlet
from jaxem.kernels.special import deviance, log_factorial, safe_log, stirling_of_count
from jaxem.kernels.xla.layout import entrywise, sum_rows
from jaxem.precision import matmul
from jaxem.trees import divide_or, one_hot, per_row

Cells = Float[Array, "components groups levels"]

# A start adds this to every count. A level that its sample lacks would otherwise be impossible for ever.
START_COUNT = 0.1
# It also takes this share from the data as a whole. A hard partition lies near a corner, which EM seldom leaves.
# But it moves a count by no more than that share of a row's noise, or large counts would swamp the partition.
_START_BLEND = 0.2


def members_for_counts(labels: Array, weights: Array, n_parts: int) -> Responsibilities:
    """Only an empty part gets a share of all rows, whose counts may be far larger than its own."""
    members = one_hot(labels, weights, n_parts)
    return topped_up(members, weights, members.sum(1, keepdims=True) == 0)


def unless_counts(x: Table, values: Array, most: Any = jnp.inf) -> Array:
    """`values`, with NaN wherever x is neither missing nor a whole number from 0 to `most`."""
    return jnp.where((x < 0) | (x > most) | jnp.isinf(x) | (jnp.floor(x) < x), jnp.nan, values)


def check_counts(dataset: Dataset, most: Any, rule: str, missing: bool = True) -> None:
    check_finite(dataset, missing)
    refuse(dataset, lambda x: (x < 0) | (x > most) | (np.floor(x.astype(float)) < x), f", but {rule}.")


class Tallies(TwoForms):
    """The features are the counts of each level of each group. A missing answer has none."""

    prior_type: ClassVar[Any] = Dirichlet

    @abstractmethod
    def slots(self, dims: int) -> np.ndarray:
        """(groups, levels) The feature that counts each level, or -1 where a group has fewer levels."""

    @abstractmethod
    def cells(self, params: Params) -> Cells:
        """The probability of each level."""

    @abstractmethod
    def from_cells(self, cells: Cells) -> Params: ...

    @abstractmethod
    def draws(self, x: Table) -> Float[Array, "rows groups"]:
        """How many draws each group has."""

    def typical_draws(self) -> Any:
        return 1.0

    def concentration(self) -> Dirichlet:
        """The prior, in a shape that broadcasts against the cells."""
        return self._prior

    def natural(self, params: Params) -> tuple[Array, Array]:
        probabilities = self._by_feature(params)[0]
        return safe_log(probabilities), jnp.zeros_like(probabilities[:, 0])

    def log_base(self, x: Table) -> Array:
        return log_factorial(self.draws(x)).sum(1) - sum(
            entrywise(log_factorial, part).sum(1) for part in self.feature_parts(x)
        )

    def centred(self, params: Params) -> Evaluator:
        probabilities, groups = self._by_feature(params)

        def evaluate(x: Table) -> Evaluated:
            counts, draws = self.features(x), self.draws(x)
            deviances = deviance(counts.T, probabilities[..., None] * draws.T[groups]).sum(1)
            base = stirling_of_count(draws).sum(1) - stirling_of_count(counts).sum(1)
            return base - deviances, lambda resp: sum_rows("kn,nd->kd", resp, counts)

        return Evaluator(evaluate, probabilities.nbytes)

    def tally(self, x: Table, resp: ByComponent) -> Sums:
        return matmul(resp, self.features(x))

    def init(self, x: Table, resp: Responsibilities) -> Params:
        own, mass = self.tally(x, resp.T), resp.sum(0)[:, None]
        whole = mass * own.sum(0) / resp.sum()
        noise = jnp.sqrt(mass * (own + mass))
        counts = own + _START_BLEND * jnp.clip(whole - own, -noise, noise) + START_COUNT
        return self.from_moments(_in_cells(counts, self.slots(x.shape[1])))

    def start(self, x: Table, weights: Array, labels: Array, n_components: int) -> Params:
        return self.init(x, members_for_counts(labels, weights, n_components))

    def from_moments(self, means: Array) -> Params:
        return self.from_cells(means / means.sum(2, keepdims=True))

    def m_step(self, params: Params, mass: PerComponent, stats: Sums) -> Params:
        """Each probability is its level's share of the counts. A group with no counts keeps its own."""
        slots = self.slots(self.dims(params))
        counts = _in_cells(stats, slots)
        if self._prior is not None:
            counts += jnp.where(slots >= 0, self.concentration().extra_mass(), 0)
        return self.from_cells(divide_or(counts, counts.sum(2, keepdims=True), self.cells(params)))

    def chart(self, params: Params, weights: PerComponent) -> Chart:
        to_free, from_free, _ = root_chart(self.cells(params), say(weights)[:, None, None] * self.typical_draws())
        return Chart(lambda other: to_free(self.cells(other)), lambda free: self.from_moments(from_free(free)))

    def reopened(self, params: Params) -> Params:
        return self.from_cells(jnp.maximum(self.cells(params), RARE * (self.slots(self.dims(params)) >= 0)))

    def log_prior(self, params: Params) -> Array | float:
        if self._prior is None:
            return 0.0
        dims = self.dims(params)
        return self.concentration().log_prob(self.cells(params), self.slots(dims) >= 0)

    def boundary(self, params: Params, rows: PerComponent) -> Params:
        return self.params_type(at_an_end(params[0], per_row(rows, params[0]) * self.typical_draws()))

    def weak_prior(self) -> Any:
        return Dirichlet(1.5)

    def embed(self, x: Table, weights: Array, kind: Any = 0) -> tuple[Table, bool]:
        draws = self.draws(x)[:, _places(self.slots(x.shape[1]))[0]]
        return filled(jnp.sqrt(self.features(x) / draws), weights), False

    def free_numbers(self, params: Params) -> tuple[int, ...]:
        slots = self.slots(self.dims(params))
        return (len(params[0]) * int((slots >= 0).sum() - len(slots)),)

    def shapes(self, n_components: int, dims: int) -> tuple[tuple[int, ...], ...]:
        return ((n_components, dims),)

    def check_values(self, params: Params) -> None:
        (probabilities,) = params
        if probabilities.min() < 0 or probabilities.max() > 1:
            raise ValueError("probabilities must be from 0 to 1.")

    def check_prior(self, dims: int) -> None:
        if self._prior is not None:
            self.concentration().checked(self.slots(dims).shape)

    def check_data(self, dataset: Dataset) -> None:
        self.slots(dataset.dims)  # It refuses another number of columns.
        check_observed(dataset)

    def _by_feature(self, params: Params) -> tuple[Array, np.ndarray]:
        """Each feature's probability, and its group."""
        groups, levels = _places(self.slots(self.dims(params)))
        return self.cells(params)[:, groups, levels], groups


def _places(slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    groups, levels = np.nonzero(slots >= 0)
    order = np.argsort(slots[groups, levels])
    return groups[order], levels[order]


def _in_cells(sums: Sums, slots: np.ndarray) -> Cells:
    return jnp.where(slots >= 0, sums[:, slots], 0)


def check_sums(probabilities: np.ndarray, name: str = "probabilities") -> None:
    if probabilities.min() < 0 or np.abs(probabilities.sum(-1) - 1).max() > 1e-3:
        raise ValueError(f"{name} must be zero or more and add up to 1, which {probabilities} do not.")
