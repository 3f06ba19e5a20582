"""The shape of a fit: its settings, and how its restarts are grouped and batched."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxem.data.memory import capacity
from jaxem.data.parts import worth_threads
from jaxem.data.rows import Rows
from jaxem.engine.model import Params, Stats, chart_of, is_generalised, is_stochastic
from jaxem.engine.passes import local_sums, maximise
from jaxem.engine.race import COSTLY_ROWS, Race
from jaxem.engine.run import Rules, begin
from jaxem.engine.schedule import schedule
from jaxem.engine.setup import Setup
from jaxem.trees import Static, ceil_div, size_in_bytes, working_dtype

# Where a pass holds all its rows, the restarts that run side by side take at most this share of the memory.
_HELD_SHARE = 0.25


class Settings(NamedTuple):
    """The static arguments of a fit."""

    n_init: int
    max_iter: int
    accelerate: bool
    race: Race | Literal["auto"] | None
    gradient: str
    by_change: bool = False


@jax.tree_util.register_static
@dataclass(frozen=True)
class Plan:
    """Restarts run `group` at a time, through loops that advance `widths` of them in turn.

    In a `threaded` fit, the host shares out each pass among the cores of the CPU.
    """

    settings: Settings
    give_up: bool
    chart_size: int
    group: int
    widths: tuple[int, ...]
    threaded: bool
    _shapes: tuple[tuple[Any, ...], Any]

    @property
    def shapes(self) -> tuple[Params, Stats]:
        """The types of one restart's parameters and statistics."""
        return jax.tree.unflatten(self._shapes[1], self._shapes[0])

    @property
    def firsts(self) -> range:
        """The number of each group's first restart."""
        return range(0, self.settings.n_init, self.group)

    @property
    def stages(self) -> list[int]:
        """The passes after which a group is judged."""
        race, end = self.settings.race, self.settings.max_iter + 1
        return [race.passes, end] if isinstance(race, Race) and race.passes < end else [end]

    def rules(self, setup: Setup, tol: Array) -> Rules:
        return _rules(self.settings, self.give_up, self.chart_size, setup, tol)


def make_plan(sizes: Static, setup: Setup) -> Plan:
    """`sizes` holds the settings, and what `Shards` says of its rows."""
    settings, n_rows, length, n_lanes, n_threads, divisible = sizes.value
    n_init, max_iter, _, race = settings[:4]
    give_up = race == "auto" and n_rows >= COSTLY_ROWS and min(n_init, max_iter) > 1
    params, stats = shapes = _shapes(setup)
    chart_size = _calibrated_size(setup.model, params)
    rules = _rules(settings, give_up, chart_size, setup, jnp.zeros(()))
    state = jax.eval_shape(lambda params: begin(jnp.zeros((), int), params, stats, rules), params)
    state_bytes = size_in_bytes(state) + max_iter * working_dtype().itemsize
    params_bytes = size_in_bytes(params)
    threaded = worth_threads(n_rows, params_bytes, n_threads) > 1 and not is_generalised(setup.model)
    group, widths = schedule(ceil_div(n_init, n_lanes), length, params_bytes, state_bytes * n_lanes)
    if threaded and not divisible:  # Each thread then takes a restart.
        threaded, widths = group > 1, (1,)
    if hasattr(setup.model, "held_bytes"):
        room = max(_HELD_SHARE * capacity() / setup.model.held_bytes(length), 1)
        widths = tuple(dict.fromkeys(int(min(width, room)) for width in widths))
        threaded &= min(group, n_threads) <= room
    leaves, structure = jax.tree.flatten(shapes)
    return Plan(settings, give_up, chart_size, group * n_lanes, widths, threaded, (tuple(leaves), structure))


def _rules(settings: Settings, give_up: bool, chart_size: int, setup: Setup, tol: Array) -> Rules:
    weight, noisy = setup.totals.weight, is_stochastic(setup.model)
    return Rules(settings.max_iter, settings.accelerate, chart_size, give_up, noisy, settings.by_change, tol, weight)


def _calibrated_size(model: Any, params: Params) -> int:
    """The number of coordinates in the model's chart, if it has a calibrated one."""

    def origin(params: Params) -> Any:
        chart = chart_of(model, params)
        return chart.to_free(params) if chart.calibrated else ()

    return sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(origin, params)))


def _shapes(setup: Setup) -> tuple[Params, Stats]:
    """The types of the parameters and statistics in the loop. A start may be narrower, such as an integer."""
    model, rows, zero = setup.model, Rows(*setup.sample), jnp.zeros((), int)

    def step(params: Params) -> tuple[Params, Stats]:
        stats, _ = local_sums(model, params, rows, setup.pass_key(zero, zero))
        return maximise(model, params, stats, rows), stats

    start = jax.eval_shape(setup.start, zero)
    stepped, stats = jax.eval_shape(step, start)
    _refuse_type(start, "params", jax.dtypes.prng_key, "A model with stochastic = True gets a key in its e_step.")
    _refuse_type(stats, "stats", jnp.bool_, "Every statistic must be a sum over rows, each times its weight.")
    before, after = (jax.tree.map(jnp.shape, params) for params in (start, stepped))
    if [(path, leaf.shape) for path, leaf in jax.tree.leaves_with_path(start)] != [
        (path, leaf.shape) for path, leaf in jax.tree.leaves_with_path(stepped)
    ]:
        raise ValueError(f"m_step must return parameters like the start, with shapes {before}, not {after}.")

    def widest(*leaves: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaves[0].shape, jnp.result_type(*leaves))

    return jax.tree.map(widest, start, stepped), jax.tree.map(widest, stats)


def _refuse_type(tree: Any, name: str, dtype: Any, advice: str) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if jnp.issubdtype(leaf.dtype, dtype):
            raise TypeError(
                f"{name}{jax.tree_util.keystr(path)} has type {leaf.dtype}, and must hold numbers. {advice}"
            )
