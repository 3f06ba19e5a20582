"""Measures one library on one workload. `python -m bench` runs this in a process of its own."""

import ctypes
import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from bench.libraries import LIBRARIES, Run
from bench.reference import Params, covariance_error
from bench.workloads import WORKLOADS

# The longer run should take about this long, within these numbers of steps. A GPU's times vary far less.
_SECONDS, _GPU_SECONDS, _STEPS = 0.8, 0.08, (4, 300)
# Each run is timed this often, or one time less if it is slow. The best time counts.
_REPEATS, _SLOW_SECONDS = 4, 2.0
# OpenBLAS and OpenMP keep their threads spinning for less than this.
_REST_SECONDS = 0.25


def timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def after_a_rest(call: Callable[[], object], repeats: int) -> float:
    """The least time of some calls. First the threads that another library has left spinning get time to stop."""
    time.sleep(_REST_SECONDS)
    return min(timed(call) for _ in range(repeats))


def seconds_per_step(run: Run, gpu: bool = False) -> float:
    """The slope of time against steps, which leaves out whatever a fit does only once."""
    steps = int(np.clip(2 * (_GPU_SECONDS if gpu else _SECONDS) / timed(lambda: run(1)), *_STEPS))
    made: dict[int, int] = {}
    times: list[list[float]] = []
    while len(times) < _REPEATS - (len(times) > 1 and times[-1][0] > _SLOW_SECONDS):
        times.append([timed(lambda n=n: made.update({n: run(n)[0]})) for n in (steps, 1)])
    long, short = np.min(times, axis=0)
    return (long - short) / (made[steps] - made[1])


def peak_bytes(run: Run, data_bytes: int, gpu: bool) -> float:
    """The most memory that a compiled fit holds, beyond the data."""
    if gpu and "torch" in sys.modules:
        return sys.modules["torch"].cuda.max_memory_allocated() - data_bytes
    if gpu:
        return sys.modules["jax"].devices()[0].memory_stats()["peak_bytes_in_use"] - data_bytes
    if sys.platform != "linux":
        return np.nan
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = _high_water_mark()
    run(1)
    return _high_water_mark() - before


def _high_water_mark() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def main(library: str, name: str, path: str, platform: str) -> None:
    workload, saved, gpu = WORKLOADS[name], np.load(path), platform == "gpu"
    X, start = saved["X"], Params(*(saved[field] for field in Params._fields))
    run = LIBRARIES[library][1](X, start, workload, gpu)
    _, log_likelihood, covariances = run(1)
    figures = {
        "seconds": seconds_per_step(run, gpu) * workload.restarts,
        "bytes": peak_bytes(run, X.nbytes, gpu),
        "likelihood_error": abs(log_likelihood - float(saved["log_likelihood"])),
        "covariance_error": covariance_error(covariances, saved["stepped"], workload.covariance),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
