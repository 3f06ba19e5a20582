"""Weighted least squares from the statistics of residuals, which stay accurate however well the model fits."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.kernels.linalg import diagonal, factor, sandwich, with_diagonal
from jaxem.precision import matmul
from jaxem.trees import divide_or

Coefficients = Float[Array, "components outputs inputs"]

# The ridge, in roundings of the Gram matrix. It shortens a step and is not a penalty, so it moves no fixed point.
_RIDGE = 32


class Residuals(NamedTuple):
    """For inputs z and residuals e: Σ r z zᵀ, Σ r e zᵀ and Σ r e²."""

    gram: Float[Array, "components inputs inputs"]
    cross: Coefficients
    squares: Float[Array, "components outputs"]

    def step(self, free: np.ndarray) -> Coefficients:
        """The best change in the coefficients of the `free` inputs."""
        scale = free * jnp.sqrt(divide_or(jnp.ones(()), diagonal(self.gram), 0) + (diagonal(self.gram) <= 0))
        correlation = self.gram * scale[:, :, None] * scale[:, None, :]
        ridge = _RIDGE * jnp.finfo(scale.dtype).eps * len(free) ** 0.5
        whiten = factor(with_diagonal(correlation, jnp.full_like(scale, 1 + ridge)))[1] * scale[:, None, :]
        return matmul(matmul(self.cross, whiten.mT), whiten)

    def after(self, change: Coefficients) -> "Residuals":
        cross = self.cross - matmul(change, self.gram)
        return Residuals(self.gram, cross, self.squares - (change * (self.cross + cross)).sum(2))

    def shifted(self, shift: Float[Array, "components others"]) -> "Residuals":
        """With `shift` added to the other inputs, where the last is one."""
        size = self.gram.shape[1]
        move = jnp.eye(size) + jnp.pad(shift[..., None], ((0, 0), (0, 1), (size - 1, 0)))
        return Residuals(sandwich(move, self.gram), matmul(self.cross, move.mT), self.squares)

    def rounding(self) -> Float[Array, "components outputs"]:
        """How much of the squares after a step can be rounding error."""
        return 8 * jnp.finfo(self.squares.dtype).eps * self.squares
