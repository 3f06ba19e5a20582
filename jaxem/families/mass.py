"""What a component's share of the rows means for its chart, its boundary and its health."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxem.engine.model import Chart, Health
from jaxem.families.family import PerComponent, Responsibilities
from jaxem.kernels.special import safe_sqrt
from jaxem.trees import per_row

# A component with fewer rows than this is reported as empty.
EMPTY_ROWS = 0.01
# A probability or a rate this small changes no sum, but one row that speaks clearly for it can still raise it.
RARE = 1e-14


def say(weights: PerComponent) -> PerComponent:
    """How much each component counts in a chart: its weight, and a little more so that a small one is not ignored."""
    return weights + 0.01 / len(weights)


def topped_up(members: Array, weights: Array, rows: Any) -> Responsibilities:
    """A start's responsibilities: each part's `members` (K, N), and so many more rows, spread over the whole sample."""
    return (members + rows * weights / weights.sum()).T


def tempered(concentrations: Array, mass: PerComponent) -> Array:
    """For a start: as if each part had one more row, with the spread that the parts have on average."""
    spreads = per_row(mass, concentrations) / (1 + concentrations)

    def with_mean_row(values: Array) -> Array:
        return values + values.sum(0) / mass.sum()

    return with_mean_row(spreads * concentrations) / with_mean_row(spreads)


def root_chart(rates: Array, weight: Array | float) -> Chart:
    """In the square root of a rate or a probability, the information is constant and zero is within reach.

    A zero stays as it is.
    """
    root, scale = safe_sqrt(rates), 2 * jnp.sqrt(weight)
    return Chart(
        lambda other: scale * (safe_sqrt(other) - root),
        lambda free: jnp.where(root > 0, jnp.square(root + free / scale), 0),
    )


def at_an_end(probabilities: Array, rows: Any) -> Array:
    """Whether each is 0 or 1, as far as so many rows can tell."""
    return jnp.minimum(probabilities, 1 - probabilities) * rows < EMPTY_ROWS


def health(at_floor: Array, mass: PerComponent, n_rows: Array, fewest_rows: float) -> Health:
    """From which spreads (K, directions) are at their floor, and the rows that a component needs."""
    rows = mass / mass.sum() * n_rows
    empty = rows < EMPTY_ROWS
    flat = (at_floor | empty[:, None]).all(0)
    collapsed = at_floor.all(1) | (rows < jnp.minimum(fewest_rows, n_rows - 0.5))
    return Health(jnp.where(empty, 0, (at_floor & ~flat).sum(1)), ~empty & collapsed, empty, flat.sum())
