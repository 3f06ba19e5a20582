"""One run of EM: its state, and the pass that advances it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxem.data.rows import Rows
from jaxem.engine.model import Model, Params, Stats, unrotated
from jaxem.engine.passes import log_prior, maximise
from jaxem.engine.quasi_newton import QuasiNewton
from jaxem.engine.result import Status
from jaxem.engine.squarem import Squarem
from jaxem.engine.stopping import Drift, Watch, has_settled, rounding_error, slack
from jaxem.trees import choose, typed_like, working_dtype, zeros_like

RUNNING = -1


class Rules(NamedTuple):
    """What a run obeys. `chart_size` is zero unless the chart is calibrated. `weight` is the data's total."""

    max_iter: int
    accelerate: bool
    chart_size: int
    give_up: bool
    stochastic: bool
    by_change: bool
    tol: Float[Array, ""]
    weight: Float[Array, ""]


class Point(NamedTuple):
    """Parameters with the result of their own E step, and the pass that made it."""

    params: Params
    stats: Stats
    bound: Float[Array, ""]
    data_bound: Float[Array, ""]
    pass_index: Int[Array, ""]


class Run(NamedTuple):
    """One restart between two passes.

    Attributes:
        params: What the next pass will score.
        kept: What the run would return now.
        peak: The bound that a point must match to be kept.
        crest: The highest bound since the last extrapolation. A fall from it is the M step's own doing.
        regularised: Whether a floor or a regulariser acted in the last pass.
    """

    number: Int[Array, ""]
    params: Params
    kept: Point
    peak: Float[Array, ""]
    crest: Float[Array, ""]
    regularised: Bool[Array, ""]
    passes: Int[Array, ""]
    status: Int[Array, ""]
    watch: Watch
    drift: Drift | None
    squarem: Squarem | None
    newton: QuasiNewton | None


def begin(number: Array, params: Params, stats_like: Stats, rules: Rules) -> Run:
    lowest, zero = jnp.array(-jnp.inf, working_dtype()), jnp.int32(0)
    unknown = jnp.full_like(lowest, jnp.nan)
    return Run(
        number=number,
        params=params,
        kept=Point(params, zeros_like(stats_like), unknown, unknown, zero),
        peak=lowest,
        crest=lowest,
        regularised=jnp.asarray(False),
        passes=zero,
        status=jnp.int32(RUNNING),
        watch=Watch(lowest, lowest, zero, jnp.zeros_like(lowest), jnp.zeros_like(lowest)),
        drift=Drift.start(params, zero) if rules.stochastic else None,
        squarem=Squarem.start(params) if rules.accelerate and not rules.chart_size else None,
        newton=QuasiNewton.start(params, rules.chart_size) if rules.accelerate and rules.chart_size else None,
    )


def advance(
    model: Model, rows: Rows | None, rules: Rules, run: Run, stats: Stats, data_bound: Array
) -> tuple[Run, Float[Array, ""]]:
    """What follows the E step of `run.params` over all rows. Returns the new state and its entry in the history."""
    params, index = run.params, run.passes
    bound = data_bound + log_prior(model, params)
    stepped = typed_like(params, maximise(model if run.newton is None else unrotated(model), params, stats, rows))

    # An extrapolation is only tried. Whatever is kept or judged came out of an M step, so it obeys the constraints.
    accelerator = run.squarem if run.newton is None else run.newton
    plain = jnp.asarray(True) if accelerator is None else ~accelerator.on_trial
    sound = jnp.isfinite(bound) & ~_any(jax.tree.map(jnp.isnan, params))
    rounding, allowed = rounding_error(bound, rules.weight), slack(bound, rules.weight)
    leeway = model.leeway(params) if hasattr(model, "leeway") else jnp.inf if rules.stochastic else 0.0
    faulty = plain & sound & (run.crest - bound > allowed + leeway * rules.weight)
    usable = plain & sound & ~faulty
    # Where a regulariser pulls the bound down, the run follows it, since the higher points were not regularised.
    fell = usable & jnp.isinf(leeway) & (run.crest - bound > rounding)
    shortfall = run.peak - bound
    accepted = ~plain & sound & (shortfall <= allowed)

    moved, settled = _move_on(model, rules, run, stepped, accepted)
    fall = jnp.where(fell, run.crest - bound, 0)
    watch = choose(usable, run.watch.see(bound, fall, rules.tol, rules.weight, index), run.watch)
    if moved.newton is not None:
        watch = watch.see_step(moved.newton.gradient, index)
    drift, stalled = (None, watch.has_stalled(index)) if run.drift is None else run.drift.see(params, stepped, index)
    converged = usable & (rules.tol > 0) & (settled | stalled)
    if rules.by_change:
        watch = run.watch.see_change(bound, rules.tol * rules.weight, index)
        converged = usable & (run.watch.since < index - 1)

    # Where bounds differ by rounding alone, the later parameters are the more accurate.
    textbook = ((rules.tol == 0) | rules.by_change) & (not rules.accelerate)
    keep = usable & ((shortfall <= rounding) | fell | settled | textbook)
    kept = choose(keep, Point(params, stats, bound, data_bound, index), run.kept)
    peak = jnp.where(usable & (fell | (shortfall < 0)), bound, run.peak)
    crest = jnp.where(accepted | fell | (usable & (bound > run.crest)), bound, run.crest)

    status = jnp.int32(RUNNING)
    for condition, outcome in (
        (index >= rules.max_iter, Status.MAX_ITER),
        (converged, Status.CONVERGED),
        (faulty, Status.BOUND_DECREASED),
        (plain & ~sound, Status.NON_FINITE),
    ):
        status = jnp.where(condition, jnp.int32(outcome), status)

    entry = jnp.where(plain & ~usable, bound, kept.bound) if rules.accelerate else bound
    state = moved._replace(kept=kept, peak=peak, crest=crest, regularised=jnp.isinf(leeway))
    return state._replace(passes=index + 1, status=status, watch=watch, drift=drift), entry


def _move_on(model: Any, rules: Rules, run: Run, stepped: Params, accepted: Array) -> tuple[Run, Bool[Array, ""]]:
    """The run with the parameters for its next pass, and whether those of this pass have stopped moving."""
    params, may_try = run.params, run.passes + 1 < rules.max_iter
    if run.newton is not None:
        newton, following, settled = run.newton.advance(
            model.chart(params), stepped, accepted, rules.tol, run.passes, may_try
        )
        return run._replace(params=typed_like(params, following), newton=typed_like(run.newton, newton)), settled
    if rules.chart_size:
        return run._replace(params=stepped), has_settled(model.chart(params).to_free(stepped), rules.tol)
    settled = ~_any(jax.tree.map(jnp.not_equal, params, stepped))
    if run.squarem is None:
        return run._replace(params=stepped), settled
    squarem, following = run.squarem.advance(model.chart(params), params, stepped, accepted, may_try)
    return run._replace(params=typed_like(params, following), squarem=squarem), settled


def _any(flags: object) -> Array:
    return jnp.asarray([leaf.any() for leaf in jax.tree.leaves(flags)]).any()
