"""Fits on which EM crawls: their passes, and how far short of a maximum they stop. Run `python -m bench.slow`."""

from collections.abc import Callable

import jax
import numpy as np

import jaxem

_ROWS, _SEEDS, _TOL, _MORE_PASSES = 20_000, range(100, 120), 1e-6, 400


def _near(spread: float, dims: int, k: int) -> Callable[[np.random.Generator], np.ndarray]:
    return lambda rng: rng.normal(size=(_ROWS, dims)) + spread * rng.normal(size=(k, dims))[rng.integers(k, size=_ROWS)]


def _counts(rng: np.random.Generator) -> np.ndarray:
    return rng.poisson(4 * np.exp(0.2 * rng.normal(size=(3, 3)))[rng.integers(3, size=_ROWS)])


def _factors(rng: np.random.Generator) -> np.ndarray:
    noise = rng.normal(size=(_ROWS // 5, 12)) * rng.uniform(0.2, 1.5, 12)
    return noise + rng.normal(size=(len(noise), 3)) @ rng.normal(size=(3, 12))


_CASES = {
    "one column, K = 2": (jaxem.Mixture(jaxem.Gaussian(), 2), _near(1.0, 1, 2)),
    "diag, D = 3, K = 3": (jaxem.Mixture(jaxem.Gaussian("diag"), 3), _near(0.5, 3, 3)),
    "full, D = 3, K = 3": (jaxem.Mixture(jaxem.Gaussian(), 3), _near(0.6, 3, 3)),
    "Poisson, D = 3, K = 3": (jaxem.Mixture(jaxem.Poisson(), 3), _counts),
    "three components for two": (jaxem.Mixture(jaxem.Gaussian(), 3), _near(1.5, 1, 2)),
    "five factors for three": (jaxem.FactorAnalysis(5), _factors),
}


def _shortfall(model: jaxem.Model, params: object, data: np.ndarray) -> float:
    """What many more passes gain in float64, per row."""
    with jax.enable_x64(True):
        start = jax.tree.map(lambda leaf: np.asarray(leaf, float), params)
        further = jaxem.fit(model, data, init=start, tol=0, max_iter=_MORE_PASSES)
        return float(further.lower_bound - jaxem.e_step(model, start, data)[1]) / len(data)


def main() -> None:
    print(f"{'':28}{'passes':>8}{'converged':>11}{'over tol short':>16}{'worst':>10}")
    for name, (model, make) in _CASES.items():
        passes, shortfalls = [], []
        for seed in _SEEDS:
            data = make(np.random.default_rng(seed)).astype(np.float32)
            result = jaxem.fit(model, data, key=jax.random.key(seed), tol=_TOL)
            passes.append(result.restarts.n_iter)
            if result.converged:
                shortfalls.append(_shortfall(model, result.params, data))
        counts = f"{len(shortfalls):11}{sum(gap > _TOL for gap in shortfalls):16}"
        print(f"{name:28}{np.mean(passes):8.0f}{counts}{max(shortfalls):10.0e}", flush=True)


if __name__ == "__main__":
    main()
