import gc
import json
from pathlib import Path

import jax
import pandas as pd
import pytest

jax.config.update("jax_num_cpu_devices", 8)

REFERENCE = Path(__file__).parents[2] / "shared" / "reference"


@pytest.fixture
def small_blocks(monkeypatch):
    """Blocks of 48 kB, so that small data takes several."""
    for name in ("_CPU_BLOCK_BYTES", "_ACCELERATOR_BLOCK_BYTES"):
        monkeypatch.setattr(f"jaxem.data.stream.{name}", 48 << 10)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def room_to_compile():
    """Drops compiled programs between tests, or jaxem would do so in the middle of one that counts compilations."""
    if (maps := Path("/proc/self/maps")).exists() and maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def reference():
    """`reference(id)` gives a published case, with its whole file as "table", and its columns."""
    if not REFERENCE.is_dir():
        pytest.skip("the reference data sets are not in ../shared/reference")
    cases = {case["id"]: case for case in json.loads((REFERENCE / "expected.json").read_text())["cases"]}

    def load(name):
        table = pd.read_csv(REFERENCE / cases[name]["file"])
        return cases[name] | {"table": table}, table[cases[name]["columns"]]

    return load
