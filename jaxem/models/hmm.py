"""A hidden Markov model with emissions from any family."""

from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxem.compilation import Program
from jaxem.data.convert import narrowed
from jaxem.data.dataset import Dataset, Sequences, table_of
from jaxem.data.memory import check_fits
from jaxem.data.rows import Rows
from jaxem.data.sequences import as_sequences, by_sequence, holds_several, totals
from jaxem.data.stream import Stream
from jaxem.engine.inputs import batches_of, check_count, read
from jaxem.engine.model import Chart, Params, Stats, freeze, thaw
from jaxem.families.family import Family
from jaxem.families.mass import at_an_end, root_chart, say
from jaxem.families.priors import Dirichlet, Prior
from jaxem.kernels.chain import Chain, walk
from jaxem.kernels.xla.layout import ROWS_FIRST
from jaxem.models.components import Components, FamilyChart, as_probabilities, averaging_one, start_rows, without_traces
from jaxem.models.scoring import Scorer, score, score_blocks, score_dataset, write
from jaxem.precision import infinite_if_impossible, matmul
from jaxem.trees import divide_or, working_dtype

# The restarts take turns at these shares of extra probability for staying in a state.
_STICKINESS = (0.5, 0.0, 0.9)
# A pass holds this many numbers for each step and state.
_COPIES = 4
# In the chart, the first state counts as if sequences had a hundred steps.
_INITIAL_SAY = 0.01


class HMMParams(NamedTuple):
    """`initial` (K,), `transition` (K, K) with [i, j] = p(next = j | now = i), and the family's parameters."""

    initial: Float[Array, " states"]
    transition: Float[Array, "states states"]
    components: Params


class HMMStats(NamedTuple):
    """The expected counts of first states, transitions and states, and the family's statistics."""

    firsts: Float[Array, " states"]
    pairs: Float[Array, "states states"]
    mass: Float[Array, " states"]
    components: Stats


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class HMM(Components):
    """p(x_1..T) = Σ_z p(z_1) Π_t p(z_t | z_t−1) p(x_t | θ_z_t).

    Its data is one sequence (T, D) or (T,), a list of them of any lengths, or an array (B, T, D). Weights are one for
    each sequence. A probability that starts at zero stays zero.

    Args:
        family: The distribution of each state's emissions.
        n_states: K.
        prior: A `Prior`. Its `weights` applies to the initial distribution and to each row of the transitions.
        fixed: The names of fields, such as "transition" or "means", that keep their values from `init`.

    Examples:
        >>> import jaxem
        >>> model = jaxem.HMM(jaxem.Poisson(), n_states=2)
        >>> params = jaxem.HMMParams([1, 0], [[0.9, 0.1], [0.1, 0.9]], jaxem.PoissonParams([[1.0], [9.0]]))
        >>> model.predict(params, [0, 1, 4, 0, 8, 4, 11]).tolist()
        [0, 0, 0, 0, 1, 1, 1]
    """

    family: Family
    n_states: int = field(metadata={"static": True})
    _: KW_ONLY
    prior: Prior | None = None
    fixed: tuple[str, ...] = field(default=(), metadata={"static": True})
    _active: Any = field(default=None, repr=False)

    sequential: ClassVar[bool] = True
    _own_fields: ClassVar[tuple[str, ...]] = ("initial", "transition")
    _noun: ClassVar[str] = "states"
    _weight_axes: ClassVar[int] = 2

    def __post_init__(self) -> None:
        check_count("n_states", self.n_states)
        self._check_arguments()

    def posterior(self, params: HMMParams, data: Any, *, out: Any = None) -> Any:
        """(T, K) Each step's state probabilities, given its whole sequence. For several sequences, a list.

        For a `Stream`, or with `out`, the steps of all sequences lie end to end.
        """
        return self._by_step(_posterior, params, data, out)

    def predict(self, params: HMMParams, data: Any, *, out: Any = None) -> Any:
        """(T,) The most probable path of states, by Viterbi's algorithm. It is laid out as `posterior` is."""
        return self._by_step(_path, params, data, out)

    def log_prob(self, params: HMMParams, data: Any, *, out: Any = None) -> Any:
        """ln p(x) of one sequence, or (B,) of each of several."""
        if isinstance(data, Stream):
            blocks = score_blocks(_log_probs, self, params, batches_of(self, data))
            parts = (totals(values, block.data.first) for values, block in blocks)
            return np.concatenate(list(parts)) if out is None else write(parts, out, None)
        dataset = narrowed(read(self, data), fitted=False)
        sums = totals(score_dataset(_log_probs, self, params, dataset), dataset.data.first)
        if out is not None:
            return write(iter([sums]), out, len(sums))
        return jnp.asarray(sums if holds_several(data) else sums[0])

    def sample(self, params: HMMParams, key: Array, n: int) -> tuple[Any, Int[Array, " n"]]:
        """One sequence (n, D), and its states (n,)."""
        return _sample(freeze(self), self.check_params(params), key, check_count("n", n, least=0))

    def n_parameters(self, params: HMMParams) -> int:
        """The number of free parameters, as BIC counts them. Zeros count, since a fit can end at one."""
        rows = ("initial" not in self.fixed) + self.n_states * ("transition" not in self.fixed)
        return rows * (self.n_states - 1) + self._family.n_parameters(params.components)

    def init(self, key: Array, data: Any, sample_weight: Any) -> HMMParams:
        return self.nth_init(key, *start_rows(self, data, sample_weight), 0)

    def e_step(self, params: HMMParams, data: Any, sample_weight: Any) -> tuple[HMMStats, Array]:
        data, weights = jax.tree.map(jnp.asarray, read(self, data, sample_weight)[:2])
        return self.sweep(params, Rows(data, weights, differentiated=True))

    def m_step(self, params: HMMParams, stats: HMMStats) -> HMMParams:
        """A state that is never left keeps its transitions."""
        counts = jnp.vstack([stats.firsts, stats.pairs])
        if self._chain_prior is not None:
            counts += jnp.where(_chain(params) > 0, self._chain_prior.extra_mass(), 0)
        counts = jnp.where(without_traces(counts.sum(1))[:, None] > 0, counts, 0).at[0].set(counts[0])
        chain = divide_or(counts, counts.sum(1, keepdims=True), _chain(params))
        components = self._step_components(params.components, without_traces(stats.mass), stats.components)
        return self.hold(HMMParams(chain[0], chain[1:], components), params)

    # The engine's optional hooks follow. `docs/models.md` says what each is for.

    def read(self, data: Any, sample_weight: Any) -> Dataset:
        return as_sequences(data, sample_weight, self._family.read)

    def survey(self, sample: Rows, rows: Rows) -> Any:
        return self._survey_family(sample, rows)

    def prepare(self, sample: Rows, found: Any) -> "HMM":
        return replace(self, family=self._prepared_family(sample, found))

    def nth_init(self, key: Array, data: Sequences, sample_weight: Array, index: Array | int) -> HMMParams:
        """The sample's steps are not neighbours, so they tell only of the emissions."""
        x, weights = ROWS_FIRST.read(jnp.asarray(table_of(data)), working_dtype()), averaging_one(sample_weight)
        shares, components = self._start(x, weights, self._partition(key, x, weights, index))
        sticky = jnp.array(_STICKINESS, x.dtype)[index % len(_STICKINESS)]
        transition = (1 - sticky) * shares + sticky * jnp.eye(self.n_states)
        return HMMParams(shares, transition, components)

    def admit(self, params: HMMParams) -> HMMParams:
        return self.hold(params._replace(components=self._family.admit(params.components, self.shares(params))), params)

    def sweep(self, params: HMMParams, rows: Rows) -> tuple[HMMStats, Array]:
        steps, weights = _without_weights(rows)
        log_probs, posteriors, pairs = self.chain(params, steps).smooth(weights)
        evaluate, cost, _ = self._family.evaluator(params.components)

        def sums(chunk: tuple[Array, ...], weights: Array) -> tuple[Array, Array, Stats, Array]:
            x, first, posteriors, log_probs = chunk
            resp = posteriors.T * weights
            statistics = evaluate(ROWS_FIRST.read(x, working_dtype()))[1]
            return (resp * first).sum(1), resp.sum(1), statistics(resp), (weights * log_probs).sum()

        firsts, *rest, bound = replace(rows, data=(*steps.data, posteriors, log_probs)).sum(sums, cost)
        return HMMStats(firsts, jnp.nan_to_num(pairs), *rest), bound

    def held_bytes(self, n_rows: int) -> int:
        return _COPIES * (n_rows + self.n_states) * self.n_states * working_dtype().itemsize

    def chain(self, params: HMMParams, rows: Rows) -> Chain:
        rows.refuse_mosaic("HMM")
        check_fits(
            self.held_bytes(len(rows)),
            f"{len(rows):,} steps of {self.n_states:,} states",
            "Use a mesh, or a Stream of fewer steps at a time.",
        )
        table, even = replace(rows, data=rows.data.data), jnp.zeros_like(params.initial)
        log_emissions = self._family.scores(params.components, even, table, jnp.transpose)
        return Chain(params.initial, params.transition, log_emissions, rows.data.first, rows.differentiated)

    def log_prior(self, params: HMMParams) -> Array | float:
        prior, chain = self._chain_prior, _chain(params)
        # Where the prior adds to a count, only a zero in the start gives a zero, and it is no part of the model.
        on_chain = 0.0 if prior is None else prior.log_prob(chain, (chain != 0) | (prior.extra_mass() == 0))
        return on_chain + self._family.log_prior(params.components)

    def _chart(self, family_chart: FamilyChart, params: HMMParams) -> Chart:
        shares = self.shares(params)
        parts = (
            _chain_chart(params.initial, _INITIAL_SAY),
            _chain_chart(params.transition, say(shares)[:, None]),
            family_chart(params.components, shares),
        )
        return Chart.of_parts(parts, lambda fields: self.hold(HMMParams(*fields), params))

    def leeway(self, params: HMMParams) -> Array | float:
        return self._family.leeway(params.components, self.shares(params))

    def _check_distinct(self, table: Dataset) -> None:
        """States can differ in what follows them, so there may be more of them than of distinct values."""

    def check_params(self, params: HMMParams, dataset: Dataset | None = None) -> HMMParams:
        if not isinstance(params, HMMParams):
            raise TypeError(f"params must be jaxem.HMMParams, as in result.params, not {type(params).__name__}.")
        return HMMParams(
            as_probabilities(params.initial, "initial", (self.n_states,)),
            as_probabilities(params.transition, "Each row of transition", (self.n_states, self.n_states)),
            self._check_components(params.components, dataset),
        )

    # What the analyses of a fit use.

    def take(self, params: HMMParams, index: Any) -> HMMParams:
        components = self._family.take(params.components, index)
        return HMMParams(params.initial[index], params.transition[index][:, index], components)

    def boundary(self, params: HMMParams, n_rows: Array) -> HMMParams:
        rows = self.shares(params) * n_rows
        initial, transition = at_an_end(params.initial, 10.0), at_an_end(params.transition, rows[:, None])
        return HMMParams(initial, transition, self._family.boundary(params.components, rows))

    def complete_log_likelihood(self, params: HMMParams, rows: Rows) -> Array:
        steps, _weights = _without_weights(rows)
        return replace(rows, data=self.chain(params, steps).viterbi()[1]).sum(lambda scores, w: (w * scores).sum(), 4)

    def simulate(self, params: HMMParams, key: Array, data: Sequences) -> Sequences:
        (state_key, row_key), x = jax.random.split(key), ROWS_FIRST.read(data.data, working_dtype())
        states = walk(_chain(params), state_key, data.first)
        return Sequences(self._family.simulate(params.components, row_key, states, x), data.first)

    def _by_step(self, scorer: Scorer, params: HMMParams, data: Any, out: Any) -> Any:
        if isinstance(data, Stream) or out is not None or not holds_several(data):
            return score(scorer, self, params, data, out)
        dataset = narrowed(read(self, data), fitted=False)
        return by_sequence(score_dataset(scorer, self, params, dataset), dataset.data.first)

    def shares(self, params: HMMParams) -> Array:
        """The mean of the first two steps from a uniform start."""
        shares = jnp.ones_like(params.initial) * self._used
        return (shares + matmul(shares, params.transition)) / (2 * shares.sum())

    def arrivals(self, params: HMMParams) -> Array:
        return matmul(self.shares(params), params.transition * (1 - jnp.eye(self.n_states)))

    @property
    def _chain_prior(self) -> Dirichlet | None:
        """The prior on the rows of `_chain`. A matrix of concentrations is for the transitions alone."""
        if self._weights_prior is None or jnp.ndim(given := jnp.asarray(self._weights_prior.concentration)) < 2:
            return self._weights_prior
        return Dirichlet(jnp.pad(given, ((1, 0), (0, 0)), constant_values=1))


def _chain(params: HMMParams) -> Array:
    return jnp.vstack([params.initial, params.transition])


def _without_weights(rows: Rows) -> tuple[Rows, Array]:
    """Each step of weight zero becomes a sequence of its own, with harmless values."""
    (x, first), weights = rows.reader(len(rows))(0)
    return replace(rows, data=Sequences(x, first | (weights == 0)), weights=None, count=None), weights


def _posterior(model: HMM, params: HMMParams, rows: Rows) -> tuple[Array, Array]:
    log_probs, posteriors, _ = model.chain(params, rows).smooth(jnp.ones(len(rows), working_dtype()))
    return posteriors, jnp.isfinite(log_probs)


def _path(model: HMM, params: HMMParams, rows: Rows) -> tuple[Array, Array]:
    states, scores = model.chain(params, rows).viterbi()
    return states, jnp.isfinite(scores)


def _log_probs(model: HMM, params: HMMParams, rows: Rows) -> tuple[Array, Array]:
    log_probs = model.chain(params, rows).log_probs()
    return infinite_if_impossible(log_probs), jnp.isfinite(log_probs)


@partial(Program, static_argnums=3)
def _sample(frozen: Any, params: HMMParams, key: Array, n: int) -> tuple[Any, Array]:
    state_key, row_key = jax.random.split(key)
    states = walk(_chain(params), state_key, jnp.arange(n) == 0)
    return thaw(frozen).family.sample(params.components, row_key, states), states


def _chain_chart(probabilities: Array, weight: Array | float) -> Chart:
    """Many of a chain's probabilities fall steadily to zero, so a small one must count for little."""
    to_free, from_free, _ = root_chart(probabilities, weight)
    return Chart(to_free, lambda free: (moved := from_free(free)) / moved.sum(-1, keepdims=True))
