"""Time and memory at ten times each size, beside the growth that the mathematics needs. Run `python -m bench.growth`.

A job is a whole fit with its starts and 20 passes. Each size runs in a process of its own.
"""

import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

import jaxem
from bench.features import KEY, clusters
from bench.measure import peak_bytes, timed

_PASSES = 20


class Sizes(NamedTuple):
    rows: int = 50_003
    dims: int = 13
    parts: int = 11
    restarts: int = 4
    length: int = 1


class Case(NamedTuple):
    """A model from its number of parts, its usual sizes, and for each size the power with which a pass grows."""

    model: Callable[[int], jaxem.Model]
    usual: Sizes
    powers: dict[str, int]


_LINEAR = {"rows": 1, "dims": 1, "parts": 1, "restarts": 1}
CASES = {
    "full": Case(partial(jaxem.Mixture, jaxem.Gaussian("full")), Sizes(), _LINEAR | {"dims": 2}),
    "tied": Case(partial(jaxem.Mixture, jaxem.Gaussian("tied")), Sizes(), _LINEAR | {"dims": 2}),
    "diag": Case(partial(jaxem.Mixture, jaxem.Gaussian("diag")), Sizes(), _LINEAR),
    "binary": Case(partial(jaxem.Mixture, jaxem.Bernoulli()), Sizes(), _LINEAR),
    "factors": Case(jaxem.FactorAnalysis, Sizes(dims=70, parts=3), _LINEAR | {"parts": 2}),
    "HMM": Case(
        partial(jaxem.HMM, jaxem.Gaussian("diag")),
        Sizes(rows=47, dims=3, parts=5, length=1_009),
        _LINEAR | {"parts": 2, "length": 1},
    ),
}


def measure(name: str, sizes: Sizes) -> list[float]:
    """The seconds of the first call and of a later one, and the MiB that a later one adds to the data."""
    X = clusters(sizes.rows * sizes.length, sizes.dims, sizes.parts, "full" if name == "full" else "diag")
    X = (X > 0).astype(np.float32) if name == "binary" else X
    X = jax.device_put(X.reshape(sizes.rows, sizes.length, -1) if name == "HMM" else X)
    model = CASES[name].model(sizes.parts)

    def run(*_: object) -> None:
        jax.block_until_ready(jaxem.fit(model, X, key=KEY, n_init=sizes.restarts, max_iter=_PASSES, tol=0, race=None))

    first, later = timed(run), timed(run)
    later = min(later, timed(run), timed(run)) if later < 1 else later
    return [first, later, peak_bytes(run, X.nbytes, jax.default_backend() == "gpu") / 2**20]


def in_own_process(name: str, sizes: Sizes) -> list[float]:
    code = f"from bench.growth import *; print(measure({name!r}, {sizes!r}))"
    return json.loads(subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    print(f"{'':24}{'first s':>9}{'later s':>9}{'MiB':>7}{'grew':>7}{'needs':>7}")
    for name in sys.argv[1:] or CASES:
        _, usual, powers = CASES[name]
        first, base, memory = in_own_process(name, usual)
        print(f"{name:24}{first:9.1f}{base:9.3f}{memory:7.0f}  {usual}", flush=True)
        for size, power in powers.items():
            first, later, memory = in_own_process(name, usual._replace(**{size: 10 * getattr(usual, size)}))
            print(f"  10 × {size:17}{first:9.1f}{later:9.3f}{memory:7.0f}{later / base:7.1f}{10**power:7}", flush=True)


if __name__ == "__main__":
    main()
