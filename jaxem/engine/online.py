"""Stepwise EM (Cappé and Moulines, 2009): s ← (1 − γ_t) s + γ_t s(batch), and an M step on s after each batch."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxem.compilation import Program
from jaxem.data.census import weigh
from jaxem.data.convert import narrowed
from jaxem.data.placement import Placement, place
from jaxem.data.rows import Rows
from jaxem.data.shards import Shards, differentiable
from jaxem.engine.inputs import accept_params, check_key, check_prior, explain, read
from jaxem.engine.model import Model, Params, Stats, freeze, is_generalised, is_stochastic, thaw
from jaxem.engine.passes import local_sums
from jaxem.engine.setup import set_up
from jaxem.trees import Static, choose, divide_or, is_traced, typed_like, working_dtype, zeros_like

Schedule = Callable[[Array], Any]


def _decay(step: Array) -> Array:
    """Powers from 1/2 to 1 converge. Those near 1/2 forget the start soonest."""
    return (step + 1.0) ** -0.6


class OnlineState(NamedTuple):
    """A pytree.

    Attributes:
        params: The current parameters.
        stats: The running mean of the statistics, per unit of weight.
        bound: The running mean of the bound per unit of weight, without any prior.
        step: The batches that have been used.
        weight: Their total weight.
        frozen: The model, with what it has measured on the data given to `init`.
        start: The parameters given to `init`.
    """

    params: Params
    stats: Stats
    bound: Float[Array, ""]
    step: Int[Array, ""]
    weight: Float[Array, ""]
    frozen: Any
    start: Params = None


@dataclass(frozen=True)
class OnlineEM:
    """A pure `init` and `update` for a training loop. Both work inside `jit`, `vmap` and `scan`.

    Args:
        model: A `Model` whose statistics add over rows.
        schedule: An optax schedule, or any function from the step to γ in [0, 1]. By default (step + 1) ** -0.6.
            The first batch always counts in full. If it has too few rows for a mixture, the next are pooled with it.
        total_weight: The rows in the whole data set, against which a prior is weighed. By default, those seen so far.

    Examples:
        >>> import jaxem
        >>> em = jaxem.OnlineEM(jaxem.Mixture(jaxem.Gaussian("diag"), 1), schedule=lambda step: 1 / (step + 1))
        >>> state = em.init(jaxem.MixtureParams([1.0], jaxem.GaussianParams([[0.0]], [[1.0]])), [0.0, 2.0])
        >>> for batch in ([0.0, 2.0], [4.0, 6.0]):
        ...     state = em.update(state, batch)
        >>> state.params.components.means.tolist(), state.params.components.covariances.tolist()
        ([[3.0]], [[5.0]])
    """

    model: Model
    schedule: Schedule | None = None
    _: KW_ONLY
    total_weight: float | None = None

    def __post_init__(self) -> None:
        if is_generalised(self.model):
            raise TypeError(f"Online EM averages statistics, and a {type(self.model).__name__} has none.")
        if self.schedule is not None and not callable(self.schedule):
            raise TypeError("schedule must be a function of the step, such as optax.constant_schedule(0.1).")

    def init(self, params: Params, data: Any, sample_weight: Any = None) -> OnlineState:
        """The state before any update. `data`, such as the first batch, only sets the floor and a default prior."""
        dataset = narrowed(read(self.model, data, sample_weight))
        check_prior(self.model, dataset)
        return _init(place(dataset, Placement()), freeze(self.model), accept_params(self.model, params, dataset))

    def update(self, state: OnlineState, data: Any, sample_weight: Any = None, *, key: Any = None) -> OnlineState:
        """One step. A batch with no weight changes nothing. Nor does a bad one inside `jit`; outside, it raises."""
        dataset = narrowed(read(self.model, data, sample_weight))
        if hasattr(self.model, "check_params"):
            self.model.check_params(state.params, dataset)
        shards = place(dataset, Placement())
        new, sound = shards.release(step_on(self, shards, state, key))
        if not is_traced(sound) and not sound:
            explain_step(self.model, [dataset])
        return new


def step_on(em: OnlineEM, shards: Shards, state: OnlineState, key: Any) -> tuple[OnlineState, Array]:
    """`update` for rows that are in place, and whether it was sound."""
    key = check_key(key, "A stochastic model") if is_stochastic(em.model) else None
    return _update(shards, state, key, Static(em.schedule or _decay), em.total_weight)


def explain_step(model: Model, parts: Any) -> None:
    """Raises the cause of a step that was not sound."""
    explain(model, parts, allow_all_zero=True)
    raise ValueError(
        "A step of online EM was not finite. Check that the schedule lies in [0, 1], and use larger batches or a "
        "prior: the parameters may have ruled out a row."
    )


@Program
def _init(shards: Shards, frozen: Any, params: Params) -> OnlineState:
    setup = set_up(shards, frozen, jax.random.key(0), params)
    key, zero = setup.pass_key(0, 0), jnp.zeros((), working_dtype())  # type: ignore[arg-type]
    stats = zeros_like(jax.eval_shape(lambda: local_sums(setup.model, params, Rows(*setup.sample), key)[0]))
    stepped = jax.eval_shape(setup.model.m_step, params, stats)
    params = typed_like(stepped, params)
    return OnlineState(params, stats, zero, jnp.int32(0), zero, setup.frozen, params)


@Program
def _update(shards: Shards, *arguments: Any) -> tuple[OnlineState, Array]:
    def step(rows: Rows, state: OnlineState, key: Any, schedule: Static, total_weight: Any) -> Any:
        own = (rows.sum(lambda _, weights: weights.sum(), 4),) * 2 if rows.weights is None else weigh(rows)
        sums, (weight, n_rows) = rows.add_shards((local_sums(thaw(state.frozen), state.params, rows, key), own))
        # Without weight the step is NaN, and is dropped. Its gradient must be too.
        inputs = state, sums, weight, n_rows, total_weight
        new, sound = _stepped(schedule.value, *choose(weight > 0, inputs, jax.lax.stop_gradient(inputs)))
        return OnlineState._make(choose(sound, new, state[:-2]) + state[-2:]), sound | (weight == 0)

    return differentiable(lambda shards, *rest: shards.run(step, *rest), shards, *arguments)


def _stepped(
    schedule: Schedule, state: OnlineState, sums: tuple[Stats, Array], weight: Array, n_rows: Array, total_weight: Any
) -> tuple[tuple, Array]:
    """The fields of the state that a batch with these sums changes, and whether they are sound."""
    model, old = thaw(state.frozen), state.params
    rate, seen = jnp.where(state.step == 0, 1, schedule(state.step)), state.weight + weight
    # An M step on too few rows would lose components for good, so the first batches may be pooled.
    needed = (model.fewest_rows(old) if hasattr(model, "fewest_rows") else 0) / n_rows
    earlier = jnp.maximum(state.step, state.weight / weight)  # Both are in batches like this one.
    if schedule is _decay:
        rate = jnp.minimum(rate, divide_or(1.0, needed, 1))
    # A batch counts by its weight, so that a short one cannot drag the parameters about.
    usual = jnp.where(state.step == 0, weight, state.weight / jnp.maximum(state.step, 1))
    share = jnp.where(earlier < needed, weight / seen, rate * weight / (rate * weight + (1 - rate) * usual))
    stats, bound = jax.tree.map(lambda a, b: a + share * (b / weight - a), (state.stats, state.bound), sums)
    scale = seen if total_weight is None else total_weight
    scaled = jax.tree.map(lambda leaf: leaf * scale, stats)
    params = model.m_step(old, scaled)
    if hasattr(model, "safeguarded"):
        # Between the batches in the running mean and all so far, so that a constant γ holds nothing back for ever.
        n_batches = jnp.sqrt(seen / weight / share)
        params = model.safeguarded(params, old, state.start or old, scaled, n_batches * jnp.maximum(n_rows, weight))
    moved = model.rebase(stats, old, params) if hasattr(model, "rebase") else stats
    params, stats = choose(earlier + 1 < needed, (old, stats), (params, moved))
    new = typed_like(state[:-2], (params, stats, bound, state.step + 1, seen))
    finite = jnp.isfinite(bound) & ~jnp.isnan(sum(leaf.sum() for leaf in jax.tree.leaves(params)))
    return new, finite & (rate >= 0) & (rate <= 1)
