"""Partly labelled data: checks the labels, and numbers a start's parts to match them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.data.convert import Dataset, Labelled
from jaxem.data.rows import Rows
from jaxem.families.family import ROWS_FIRST
from jaxem.kernels.precision import matmul
from jaxem.models.kmeans import Labels
from jaxem.trees import divide_or, one_hot, working_dtype


class Classes(NamedTuple):
    """The weight and mean of each component's labelled rows."""

    mass: Float[Array, " components"]
    means: Float[Array, "components dims"]


def table(data: Any) -> Any:
    return data.data if isinstance(data, Labelled) else data


def check(dataset: Dataset, n_components: int) -> None:
    if isinstance(dataset.data, Labelled):
        labels = np.nan_to_num(np.asarray(dataset.data.labels), nan=-1)
        used = True if dataset.weights is None else np.asarray(dataset.weights) != 0
        for row in np.flatnonzero(used & ~np.isin(labels, np.arange(-1, n_components)))[:1]:
            raise ValueError(f"labels must be from 0 to {n_components - 1}, or -1, but row {row} is {labels[row]:g}.")


def measure(rows: Rows, n_components: int) -> Any:
    """The `Classes` of all rows, since a sample can miss a few labelled ones. None for data without labels."""
    if not isinstance(rows.data, Labelled):
        return None

    def sums(chunk: Labelled, weights: Array) -> tuple[Array, Array]:
        members = one_hot(chunk.labels, weights, n_components)
        return members.sum(1), matmul(members, ROWS_FIRST.read(chunk.data, working_dtype()))

    mass, total = rows.add_shards(rows.sum(sums, 8 * n_components + rows.guess_cost(())[1]))
    return Classes(mass, divide_or(total, mass[:, None], 0))


def align(parts: Labels, sample: Labelled, weights: Array, classes: Classes) -> Labels:
    """Gives each part the number of the nearest class, and each labelled row its own."""
    import optax  # It takes as long to import as JAX, and most fits never need it.

    x, n_parts = sample.data, len(classes.mass)
    centres = measure(Rows(Labelled(x, parts), weights), n_parts).means
    distances = divide_or(jnp.square(centres[:, None] - classes.means), x.var(0), 0).sum(2)
    found, number = optax.assignment.hungarian_algorithm(jnp.nan_to_num(jnp.where(classes.mass > 0, distances, 0)))
    return jnp.where(sample.labels >= 0, sample.labels, number[jnp.argsort(found)][parts]).astype(parts.dtype)
