"""One EM step in float64, from its definition, and the distance of a library's step from it."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_BLOCK = 4096


class Params(NamedTuple):
    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray


def em_step(X: np.ndarray, start: Params, covariance: str, reg_covar: float) -> tuple[float, Params]:
    """The log-likelihood per row at `start`, and the next parameters."""
    weights, means, covariances = (np.asarray(a, np.float64) for a in start)
    whiten = _whitening(covariances, covariance)
    scales = whiten if covariance == "diag" else np.diagonal(whiten, 0, 1, 2)
    bias = np.log(weights) + np.log(scales).sum(1) - X.shape[1] / 2 * np.log(2 * np.pi)
    with jax.enable_x64(True):
        block_sums = partial(_sums, covariance, *jax.device_put((bias, means, whiten)))
        sums = (0.0,) * 4
        for row in range(0, len(X), _BLOCK):
            sums = block_sums(X[row : row + _BLOCK], sums)
        total, mass, first, second = jax.device_get(sums)
    means, identity = first / mass[:, None], np.eye(X.shape[1])
    if covariance == "diag":
        covariances = second / mass[:, None] - means**2 + reg_covar
    elif covariance == "tied":
        covariances = (second - first.T @ means) / len(X) + reg_covar * identity
    else:
        covariances = second / mass[:, None, None] - means[:, :, None] * means[:, None] + reg_covar * identity
    return total / len(X), Params(mass / len(X), means, covariances)


@partial(jax.jit, static_argnums=0)
def _sums(covariance: str, bias: jax.Array, means: jax.Array, whiten: jax.Array, x: jax.Array, before: tuple) -> tuple:
    """Adds a block's log-likelihood and raw moments to those before it."""
    x = x.astype(jnp.float64)
    if covariance == "full":
        distances = jnp.square((x - means[:, None]) @ whiten.mT).sum(2).T
    else:
        z, centres, p = (x, means, whiten**2) if covariance == "diag" else (x @ whiten[0].T, means @ whiten[0].T, 1)
        p = jnp.broadcast_to(p, centres.shape)
        distances = z**2 @ p.T - 2 * z @ (p * centres).T + (p * centres**2).sum(1)
    logits = bias - distances / 2
    top = logits.max(1, keepdims=True)
    resp = jnp.exp(jnp.maximum(logits - top, -300))
    norm = resp.sum(1, keepdims=True)
    resp = (resp / norm).T
    second = (resp[:, None] * x.T) @ x if covariance == "full" else resp @ x**2 if covariance == "diag" else x.T @ x
    return jax.tree.map(jnp.add, before, ((top + jnp.log(norm)).sum(), resp.sum(1), resp @ x, second))


def covariance_error(found: np.ndarray, true: np.ndarray, covariance: str) -> float:
    """The largest error of any covariance, in that component's whitened frame."""
    whiten, error = _whitening(true, covariance), np.asarray(found, np.float64) - true
    return float(np.abs(error * whiten**2 if covariance == "diag" else whiten @ error @ whiten.mT).max())


def _whitening(covariances: np.ndarray, covariance: str) -> np.ndarray:
    if covariance == "diag":
        return covariances**-0.5
    return np.linalg.inv(np.linalg.cholesky(covariances.reshape(-1, *covariances.shape[-2:])))
