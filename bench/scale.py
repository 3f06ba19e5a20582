"""Data larger than memory: time and memory against N, a memmap pass, and online EM. Run `python -m bench.scale`.

It writes 3.2 GB to a temporary folder. On a GPU it also fits 1e9 rows that are held on the card.
"""

import re
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import jaxem
from bench.measure import timed
from jaxem.data.stream import block_rows

KEY, DIMS, COMPONENTS = jax.random.key(0), 8, 8
MODEL = jaxem.Mixture(jaxem.Gaussian(), COMPONENTS)
MEANS = np.random.default_rng(0).normal(size=(COMPONENTS, DIMS)).astype(np.float32) * 1.5
TRUTH = jaxem.MixtureParams(np.arange(1, 9) / 36, jaxem.GaussianParams(MEANS, np.stack([np.eye(DIMS)] * COMPONENTS)))
TEXTBOOK = {"init": TRUTH, "tol": 0, "accelerate": False}
_BATCH = 1_000_000


def write(path: Path, rows: int) -> np.ndarray:
    out, rng = np.lib.format.open_memmap(path, "w+", np.float32, (rows, DIMS)), np.random.default_rng(0)
    for start in range(0, rows, _BATCH):
        labels = rng.choice(COMPONENTS, _BATCH, p=TRUTH.weights)
        out[start : start + _BATCH] = MEANS[labels] + rng.standard_normal((_BATCH, DIMS), np.float32)
    out.flush()
    return np.load(path, mmap_mode="r")


def with_peak_memory(call: Callable[[], object]) -> tuple[float, float]:
    """The seconds, and the most MiB of the process's own. A file's cached pages are the system's to drop."""
    peak, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            peak.append(int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]))

    watcher = threading.Thread(target=watch)
    watcher.start()
    seconds = timed(call)
    done.set()
    watcher.join()
    return seconds, max(peak) / 1024


def pass_seconds(data: object) -> float:
    def run(steps: int) -> float:
        return timed(lambda: jaxem.fit(MODEL, data, max_iter=steps, **TEXTBOOK))

    long, short = np.min([[run(5), run(1)] for _ in range(4)], axis=0)
    return (long - short) / 4


def growth(X: np.ndarray) -> None:
    for name in ("memmap", "stream"):
        for rows in (10**7, 10**8):
            stream = jaxem.Stream(lambda rows=rows: (X[i : i + 100_000] for i in range(0, rows, 100_000)))

            def run(data: object = X[:rows] if name == "memmap" else stream) -> None:
                jaxem.fit(MODEL, data, key=KEY, n_init=1, max_iter=2)

            run()
            seconds, host = with_peak_memory(run)
            device = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", np.nan) / 2**20
            print(f"{name}, {rows:.0e} rows, 3 passes: {seconds:.2f} s, MiB: {host:.0f} host, {device:.0f} device")


def overlap(X: np.ndarray) -> None:
    def transfer() -> None:
        for start in range(0, len(X), size := block_rows(X)):
            jax.device_put(X[start : start + size], may_alias=False).block_until_ready()

    compute, moving, streamed = pass_seconds(jax.device_put(np.array(X))), timed(transfer), pass_seconds(X)
    ratio = streamed / max(compute, moving)
    print(f"a memmap pass: {streamed:.3f} s; compute {compute:.3f} s, transfer {moving:.3f} s; {ratio:.2f}× the larger")


def online(X: np.ndarray) -> None:
    started = time.perf_counter()
    state = jaxem.fit_online(MODEL, X, key=KEY)
    seconds = time.perf_counter() - started
    gap = (jaxem.fit(MODEL, X, init=TRUTH).log_likelihood - jaxem.e_step(MODEL, state.params, X)[1]) / len(X)
    print(f"two online passes: {seconds:.1f} s with compilation, {gap:.1e} per row below the batch optimum")


def billion(rows: int = 10**9, period: int = 10**6) -> None:
    """The data repeats one block, so its fit must be that of the block."""
    block = MODEL.sample(TRUTH, KEY, period)[0]
    X = jax.jit(lambda: jax.numpy.tile(block, (rows // period, 1)))()
    found, expected = (jaxem.fit(MODEL, data, max_iter=5, **TEXTBOOK).params for data in (X, block))
    errors = (
        np.abs(found.weights - expected.weights).max(),
        np.abs(found.components.means - expected.components.means).max(),
    )
    print("{:.0e} rows on the device: weights within {:.0e}, means within {:.0e}".format(rows, *errors))


def main() -> None:
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}; full covariances, D={DIMS}, K={COMPONENTS}")
    with tempfile.TemporaryDirectory() as folder:
        X = write(Path(folder, "rows.npy"), 10**8)
        growth(X)
        overlap(X[: 10**7])
        online(X[: 10**7])
    if jax.default_backend() == "gpu":
        billion()


if __name__ == "__main__":
    main()
