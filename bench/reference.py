"""One EM step in NumPy float64, and the distance of a library's step from it."""

from typing import NamedTuple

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
    total, mass, first, second = 0.0, 0.0, 0.0, 0.0
    for row in range(0, len(X), _BLOCK):
        x = X[row : row + _BLOCK].astype(np.float64)
        if covariance == "full":
            distances = np.stack([np.square((x - m) @ w.T).sum(1) for m, w in zip(means, whiten, strict=True)], 1)
        else:
            z, centres, p = (x, means, whiten**2) if covariance == "diag" else (x @ whiten[0].T, means @ whiten[0].T, 1)
            p = np.broadcast_to(p, centres.shape)
            distances = z**2 @ p.T - 2 * z @ (p * centres).T + (p * centres**2).sum(1)
        logits = bias - distances / 2
        top = logits.max(1, keepdims=True)
        resp = np.exp(np.maximum(logits - top, -300))
        norm = resp.sum(1, keepdims=True)
        resp /= norm
        total, mass, first = total + (top + np.log(norm)).sum(), mass + resp.sum(0), first + resp.T @ x
        if covariance == "full":
            second = second + np.stack([(x.T * r) @ x for r in resp.T])
        else:
            second = second + (resp.T @ x**2 if covariance == "diag" else x.T @ x)
    means, identity = first / mass[:, None], np.eye(X.shape[1])
    if covariance == "diag":
        covariances = second / mass[:, None] - means**2 + reg_covar
    elif covariance == "tied":
        covariances = (second - first.T @ means) / len(X) + reg_covar * identity
    else:
        covariances = second / mass[:, None, None] - means[:, :, None] * means[:, None] + reg_covar * identity
    return total / len(X), Params(mass / len(X), means, covariances)


def covariance_error(found: np.ndarray, true: np.ndarray, covariance: str) -> float:
    """The largest error of any covariance, in that component's whitened frame."""
    whiten, error = _whitening(true, covariance), np.asarray(found, np.float64) - true
    return float(np.abs(error * whiten**2 if covariance == "diag" else whiten @ error @ whiten.mT).max())


def _whitening(covariances: np.ndarray, covariance: str) -> np.ndarray:
    if covariance == "diag":
        return covariances**-0.5
    return np.linalg.inv(np.linalg.cholesky(covariances.reshape(-1, *covariances.shape[-2:])))
