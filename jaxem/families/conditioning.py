"""Gaussian components given less or more: the marginal, the conditional, and the signal under noise."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.data.convert import as_floats
from jaxem.families.evaluator import ByComponent
from jaxem.families.family import Family, Table
from jaxem.families.gaussian import Gaussian, GaussianParams
from jaxem.families.low_rank import LowRankGaussian
from jaxem.families.product import Product
from jaxem.families.student_t import StudentT
from jaxem.kernels.incomplete import Incomplete
from jaxem.kernels.linalg import Stack, diagonal, factor, product, symmetric, times, transpose, with_diagonal
from jaxem.precision import matmul
from jaxem.trees import is_traced


def with_missing(family: Family) -> Family:
    """A Gaussian that was fitted to complete rows can still fill in others."""
    if isinstance(family, Product):
        return replace(family, families=tuple(map(with_missing, family.families)))
    return replace(family, missing=True) if isinstance(family, Gaussian) else family


def marginal(family: Any, params: GaussianParams, columns: Any) -> tuple[Gaussian, GaussianParams]:
    stack, kept = _stack(family, params), _positions(columns, params)
    return _plain(family, params.means[:, kept], _block(stack, kept, kept))


def covariance_block(family: Any, params: Any, columns: list[int]) -> tuple[Array, Array]:
    """The means (K, C) of one or two columns and their covariances (K, C, C), or for Student's t their scales."""
    if isinstance(family, Product):
        for own, own_params, group in zip(family.families, params, family.columns, strict=True):
            if set(columns) <= set(group):
                return covariance_block(own, own_params, [group.index(column) for column in columns])
        means, blocks = zip(*(covariance_block(family, params, [column]) for column in columns), strict=True)
        return jnp.hstack(means), jnp.hstack(blocks) * np.eye(len(columns))
    kept, shared = np.array(columns), jnp.zeros(())
    if isinstance(family, LowRankGaussian):
        shared = matmul(params.loadings[:, kept], params.loadings[:, kept].mT)
        family, params = Gaussian(family.noise), GaussianParams(params.means, params.noise_variances)
    elif isinstance(family, StudentT):
        family, params = Gaussian(family.covariance), params.normal
    block = _block(_stack(family, params), kept, kept)
    block = block if block.ndim == 3 else block[:, None] * np.eye(len(kept))
    return params.means[:, kept], jnp.broadcast_to(block + shared, (len(params.means), *block.shape[1:]))


def conditional(family: Any, params: GaussianParams, columns: Any, values: Array) -> tuple[Gaussian, GaussianParams]:
    stack, given = _stack(family, params), _positions(columns, params)
    rest = np.setdiff1d(np.arange(params.means.shape[1]), given)
    if not len(rest):
        raise ValueError("All columns are given, which leaves none for the conditional mixture.")
    means, spread = params.means[:, rest], _block(stack, rest, rest)
    if stack.ndim == 3:
        whiten = factor(_block(stack, given, given))[1]
        gain = matmul(_block(stack, rest, given), whiten.mT)
        means += times(gain, times(whiten, values - params.means[:, given]))
        spread = symmetric(spread - matmul(gain, gain.mT))
    return _plain(family, means, spread)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Noisy(Gaussian):
    """Its covariances include `noise`, and what it expects of a row is the signal."""

    noise: Any = field(default=None, kw_only=True)

    def expected(self, params: GaussianParams, x: Table, resp: ByComponent) -> Table:
        """y − N (Σ + N)⁻¹ (y − μ), averaged over the components. Each fills in any gaps of y in its own way."""
        form = self.form(params)
        offsets = Incomplete(form, x).offsets.mT if self.missing else x - params.means[:, None]
        precision = product(transpose(form.whiten), form.whiten)
        pulls = matmul(offsets, precision) if precision.ndim == 3 else offsets * precision[:, None]
        if self.missing:
            x = jnp.where(jnp.isnan(x), (resp[..., None] * (params.means[:, None] + offsets)).sum(0), x)
        return x - self.noise * (resp[..., None] * pulls).sum(0)


def noisy(family: Any, params: GaussianParams, noise: Any) -> tuple[Gaussian, GaussianParams]:
    stack, noise = _stack(family, params), as_floats(noise, "noise")
    if noise.shape not in ((), params.means.shape[1:]) or (not is_traced(noise) and noise.min() < 0):
        raise ValueError(f"noise must be a variance, or {params.means.shape[1]} of them, and not negative.")
    name = "diag" if stack.ndim == 2 else family.structure.name
    widened = _Noisy(name, noise=noise, missing=family.missing)
    return widened, GaussianParams(
        params.means, widened.structure.unstack(with_diagonal(stack, diagonal(stack) + noise))
    )


def _stack(family: Any, params: GaussianParams) -> Stack:
    if not isinstance(family, Gaussian):
        raise TypeError(f"This needs Gaussian components, not {type(family).__name__}.")
    return family.stack(params)


def _positions(columns: Any, params: GaussianParams) -> np.ndarray:
    given, dims = np.ravel(columns), params.means.shape[1]
    if (
        given.dtype.kind not in "iu"
        or len(set(given % dims)) != len(given)
        or not -dims <= given.min() <= given.max() < dims
    ):
        raise ValueError(f"columns must be different positions among the {dims} columns, not {columns!r}.")
    return given % dims


def _block(stack: Stack, rows: np.ndarray, columns: np.ndarray) -> Stack:
    return stack[:, rows[:, None], columns] if stack.ndim == 3 else stack[:, rows]


def _plain(family: Gaussian, means: Float[Array, "components dims"], stack: Stack) -> tuple[Gaussian, GaussianParams]:
    """A part of constrained covariances need not meet the constraint."""
    plain = Gaussian(family.structure.name, missing=family.missing)
    return plain, GaussianParams(means, plain.structure.unstack(stack))
