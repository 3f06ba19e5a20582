"""Covariance structures: what the components share, and what that does to shapes and counts."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.kernels.linalg import Stack


class Structure(NamedTuple):
    """Whether columns are correlated, components share one covariance, and columns share one variance.

    Users see scikit-learn's shapes. All else sees a stack: (K, D, D), (1, D, D) or (K, D).
    """

    correlated: bool
    shared: bool = False
    isotropic: bool = False

    def shape(self, components: int, dims: int) -> tuple[int, ...]:
        return (components,) * (not self.shared) + (dims,) * (0 if self.isotropic else 1 + self.correlated)

    def n_parameters(self, components: int, dims: int) -> int:
        each = dims * (dims + 1) // 2 if self.correlated else 1 if self.isotropic else dims
        return each * (1 if self.shared else components)

    def check(self, covariances: np.ndarray) -> None:
        if not (covariances.diagonal(0, -2, -1) if self.correlated else covariances).min() > 0:
            raise ValueError("covariances must be positive definite, but a variance is zero or negative.")
        for index, matrix in enumerate(covariances.reshape(-1, *covariances.shape[-2:]) if self.correlated else ()):
            scale = np.sqrt(matrix.diagonal())
            if (np.abs(matrix - matrix.T) > 1e-3 * np.outer(scale, scale)).any():
                raise ValueError(f"covariances must be symmetric, but matrix {index} is not.")
            try:
                np.linalg.cholesky(matrix)
            except np.linalg.LinAlgError:
                raise ValueError(f"covariances must be positive definite, but matrix {index} is not.") from None

    def stack(self, covariances: Array, dims: int) -> Stack:
        if self.isotropic:
            return jnp.repeat(covariances[:, None], dims, axis=1)
        return covariances[None] if self.shared else covariances

    def unstack(self, stack: Stack) -> Array:
        return stack[:, 0] if self.isotropic else stack[0] if self.shared else stack

    def over_components(self, values: Float[Array, "components ..."]) -> Array:
        """Adds up what the components share."""
        return values.sum(0, keepdims=True) if self.shared else values

    def over_columns(self, values: Float[Array, "... dims"]) -> Array:
        """Averages what the columns share."""
        return jnp.broadcast_to(values.mean(-1, keepdims=True), values.shape) if self.isotropic else values

    def fewest_rows(self, rank: Array) -> Array | float:
        """A component on fewer rows can reach any likelihood. It is half a row more than its covariance needs."""
        return 0.0 if self.shared else (rank if self.correlated else 1) + 1.5


STRUCTURES = {
    "full": Structure(correlated=True),
    "tied": Structure(correlated=True, shared=True),
    "diag": Structure(correlated=False),
    "spherical": Structure(correlated=False, isotropic=True),
}
