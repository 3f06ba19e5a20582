"""Keeps compiled programs from using up the memory mappings of a process."""

import functools
import gc
import time
from pathlib import Path

import jax

# A process's memory mappings are counted this often, in seconds, and may reach this share of their limit.
_INTERVAL, _MOST_MAPPINGS = 5, 0.7
_MAPPINGS, _MAPPING_LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")


def make_room_to_compile() -> None:
    """Drops JAX's compiled programs before they crash the process.

    On the CPU a fit's kernels take about 1,000 memory mappings. Linux allows 65,530, and XLA does not check.
    """
    _count_mappings(time.monotonic() // _INTERVAL)


@functools.lru_cache(maxsize=1)
def _count_mappings(period: float) -> None:
    limit = int(_MAPPING_LIMIT.read_text()) if _MAPPING_LIMIT.exists() else None
    if limit and _MAPPINGS.read_bytes().count(b"\n") > _MOST_MAPPINGS * limit:
        jax.clear_caches()
        gc.collect()
