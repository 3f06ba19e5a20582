"""Covariance structures: what the components share, and what that does to shapes and counts."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.kernels.linalg import Stack


class Structure(NamedTuple):
    """Whether columns are correlated, components share one covariance, and columns share one variance.

    Users see scikit-learn's shapes. All else sees a stack: (K, D, D), (1, D, D) or (K, D). Where the components
    share only a volume, shape or orientation, `code` has the three letters that say which.
    """

    correlated: bool
    shared: bool = False
    isotropic: bool = False
    code: str = ""

    @property
    def name(self) -> str:
        """Of the plain structure with these shapes."""
        return ("tied" if self.shared else "full") if self.correlated else "spherical" if self.isotropic else "diag"

    @property
    def alike(self) -> bool:
        """Whether all components have the same covariance."""
        return self.shared or self.code in ("EII", "EEI")

    def shape(self, components: int, dims: int) -> tuple[int, ...]:
        return (components,) * (not self.shared) + (dims,) * (0 if self.isotropic else 1 + self.correlated)

    def n_parameters(self, components: int, dims: int) -> int:
        if self.code:
            copies = ({"I": 0, "E": 1, "V": components}[letter] for letter in self.code)
            return sum(n * size for n, size in zip(copies, (1, dims - 1, math.comb(dims, 2)), strict=True))
        each = dims * (dims + 1) // 2 if self.correlated else 1 if self.isotropic else dims
        return each * (1 if self.shared else components)

    def check(self, covariances: np.ndarray) -> None:
        if not self.variances(covariances).min() > 0:
            raise ValueError("covariances must be positive definite, but a variance is zero or negative.")
        if not self.correlated:
            return
        stack = covariances.reshape(-1, *covariances.shape[-2:])
        scale = np.sqrt(stack.diagonal(0, 1, 2))
        if (uneven := np.abs(stack - stack.mT) > 1e-3 * scale[:, None] * scale[..., None]).any():
            raise ValueError(f"covariances must be symmetric, but matrix {uneven.any((1, 2)).argmax()} is not.")
        try:
            np.linalg.cholesky(stack)
        except np.linalg.LinAlgError:
            worst = np.linalg.eigvalsh(stack / scale[:, None] / scale[..., None])[:, 0].argmin()
            raise ValueError(f"covariances must be positive definite, but matrix {worst} is not.") from None

    def stack(self, covariances: Array, dims: int) -> Stack:
        if self.isotropic:
            return jnp.repeat(covariances[:, None], dims, axis=1)
        return covariances[None] if self.shared else covariances

    def variances(self, covariances: np.ndarray) -> np.ndarray:
        """On the host, in a shape that broadcasts to (K, D)."""
        own = covariances.diagonal(0, -2, -1) if self.correlated else covariances
        return own.reshape(1 if self.shared else len(own), -1)

    def from_matrices(self, matrices: Array) -> Array:
        """The covariances in this structure's shape, from K full matrices."""
        stack = matrices if self.correlated else matrices.diagonal(0, 1, 2)
        return stack.mean(0) if self.shared else stack.mean(1) if self.isotropic else stack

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
        if self.alike:
            return 0.0
        return (rank if self.correlated and self.code[1:2] != "E" else 1) + 1.5


STRUCTURES = {
    "full": Structure(correlated=True),
    "tied": Structure(correlated=True, shared=True),
    "diag": Structure(correlated=False),
    "spherical": Structure(correlated=False, isotropic=True),
}
_PLAIN = {"VVV": "full", "EEE": "tied", "VVI": "diag", "VII": "spherical"}
STRUCTURES |= {code: STRUCTURES[name] for code, name in _PLAIN.items()} | {
    code: Structure(correlated=code[2] != "I", isotropic=code[1] == "I", code=code)
    for code in ("EII", "EEI", "VEI", "EVI", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV")
}
