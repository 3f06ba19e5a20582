"""Times one EM iteration of jaxem and of each installed peer, and checks it against float64."""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from bench.libraries import LIBRARIES
from bench.reference import covariance_error, em_step
from bench.workloads import WORKLOADS, make

# These two make OpenBLAS use slow kernels, which would flatter jaxem.
_HANDICAPS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


def measure(library: str, name: str, path: Path, backend: str, timeout: float) -> dict[str, float] | str:
    """The figures, or why there are none."""
    env = {key: value for key, value in os.environ.items() if key not in _HANDICAPS}
    env |= {"SCIPY_ARRAY_API": "1"} if backend == "gpu" else {}
    command = [sys.executable, "-W", "ignore", "-m", "bench.measure", library, name, str(path), backend]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=env)
    except subprocess.TimeoutExpired:
        return f"did not finish in {timeout:g} s"
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "Error" in line] or [f"exit status {done.returncode}"]
        return f"failed: {errors[-1][:70]}"
    return json.loads(done.stdout.splitlines()[-1])


def run_workload(name: str, libraries: list[str], backend: str, options: argparse.Namespace) -> dict:
    workload = WORKLOADS[name]
    rows = int((workload.gpu_rows if backend == "gpu" else workload.cpu_rows) * options.scale)
    X, start = make(workload, rows)
    log_likelihood, stepped = em_step(X, start, workload.covariance, workload.reg_covar)
    rounding = covariance_error(stepped.covariances.astype(np.float32), stepped.covariances, workload.covariance)
    print(
        f"\n{name}: {workload.covariance}, N={rows:,}, D={workload.dims}, K={workload.components}"
        f"{f', {workload.restarts} restarts' * (workload.restarts > 1)}"
        f" (storing the true covariances in float32 errs by {rounding:.0e})"
    )
    results: dict = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "workload.npz")
        np.savez(path, X=X, **start._asdict(), log_likelihood=log_likelihood, stepped=stepped.covariances)
        for library in libraries:
            if workload.covariance in LIBRARIES[library][2]:
                results[library] = measure(library, name, path, backend, options.timeout)
                print(f"  {library:14}{_row(results[library], results.get('jaxem'))}", flush=True)
    return results


def _row(figures: dict[str, float] | str, ours: dict[str, float] | str | None) -> str:
    if isinstance(figures, str):
        return figures
    ratio = figures["seconds"] / ours["seconds"] if isinstance(ours, dict) else np.nan
    return (
        f"{figures['seconds'] * 1e3:12.3f}{ratio:10.1f}{figures['bytes'] / 2**20:10.0f}"
        f"{figures['likelihood_error']:12.0e}{figures['covariance_error']:12.0e}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="workload", help=f"of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, help="default: all that are installed")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one library on one workload")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of rows")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The measuring processes need the card's memory.
    import jax

    backend = jax.default_backend()
    libraries = options.libraries or [
        name
        for name, (module, *_) in LIBRARIES.items()
        if importlib.util.find_spec(module) and (backend == "gpu" or not name.startswith("jaxem-"))
    ]
    versions = {name: importlib.metadata.version(name) for name in ("jax", *libraries) if "jaxem" not in name}
    machine = f"{jax.devices()[0].device_kind}, {os.cpu_count()} {platform.machine()} cores"
    print(f"{machine}; {', '.join(f'{name} {version}' for name, version in versions.items())}")
    print(f"{'':16}{'ms/iteration':>12}{'× jaxem':>10}{'peak MiB':>10}{'ll error':>12}{'cov error':>12}")
    results = {name: run_workload(name, libraries, backend, options) for name in options.workloads or WORKLOADS}
    if options.json:
        options.json.write_text(json.dumps({"machine": machine, "versions": versions, "results": results}, indent=1))


if __name__ == "__main__":
    main()
