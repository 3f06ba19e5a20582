"""Partly labelled data: checks the labels, and numbers a start's parts to match them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.data.checks import on_host
from jaxem.data.dataset import Dataset, Labelled
from jaxem.data.rows import Rows
from jaxem.kernels.xla.layout import ROWS_FIRST
from jaxem.models.kmeans import Labels
from jaxem.models.starts import best_pairs
from jaxem.precision import matmul
from jaxem.trees import divide_or, one_hot, working_dtype


class Classes(NamedTuple):
    """The weight and sum of each component's labelled rows."""

    mass: Float[Array, " components"]
    sums: Float[Array, "components dims"]

    @property
    def means(self) -> Float[Array, "components dims"]:
        return divide_or(self.sums, self.mass[:, None], 0)


def check(dataset: Dataset, n_components: int) -> None:
    if isinstance(dataset.data, Labelled):
        labels = np.nan_to_num(on_host(dataset.data.labels), nan=-1)
        used = True if dataset.weights is None else on_host(dataset.weights) != 0
        for row in np.flatnonzero(used & ~np.isin(labels, np.arange(-1, n_components)))[:1]:
            found = f"row {dataset.first_row + row} is {labels[row]:g}"
            raise ValueError(f"labels must be from 0 to {n_components - 1}, or -1, but {found}.")


def measure(rows: Rows, n_components: int) -> Any:
    """The `Classes` of these rows, since a sample can miss a few labelled ones. None for data without labels."""
    if not isinstance(rows.data, Labelled):
        return None

    def sums(chunk: Labelled, weights: Array) -> tuple[Array, Array]:
        members = one_hot(chunk.labels, weights, n_components)
        return members.sum(1), matmul(members, jnp.nan_to_num(ROWS_FIRST.read(chunk.data, working_dtype())))

    return Classes(*rows.sum(sums, 8 * n_components + rows.guess_cost(())[1]))


def align(parts: Labels, sample: Labelled, weights: Array, classes: Classes) -> Labels:
    """Gives each part the number of the nearest class, and each labelled row its own."""
    x, n_parts = sample.data, len(classes.mass)
    centres = measure(Rows(Labelled(x, parts), weights), n_parts).means
    distances = divide_or(jnp.square(centres[:, None] - classes.means), jnp.nanvar(x, 0), 0).sum(2)
    number = best_pairs(jnp.where(classes.mass > 0, distances, 0))
    return jnp.where(sample.labels >= 0, sample.labels, number[parts]).astype(parts.dtype)
