"""How much a device and a process can hold."""

import functools
import gc
import os
import time
from pathlib import Path

import jax

# The CPU has no memory of its own to run out of, but it may copy an array to cast or align it.
_CPU_RESIDENT_BYTES = 1 << 30
# A process's memory mappings are counted this often, in seconds, and may reach this share of their limit.
_INTERVAL, _MOST_MAPPINGS = 5, 0.7
_MAPPINGS, _MAPPING_LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")


def room_for_data() -> int:
    """The bytes of data that one device should take."""
    memory = jax.local_devices()[0].memory_stats()
    return _CPU_RESIDENT_BYTES if not memory else int(0.8 * (memory["bytes_limit"] - memory["bytes_in_use"]))


def check_fits(n_bytes: int, what: str, advice: str) -> None:
    """Refuses at once what would exhaust the device after a long wait."""
    if memory := jax.local_devices()[0].memory_stats():
        limit = memory["bytes_limit"]
    else:  # Windows does not say.
        limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else n_bytes
    if n_bytes > limit:
        raise ValueError(
            f"{what} would need about {n_bytes / 1e9:,.0f} GB of memory, and there are {limit / 1e9:,.0f} GB. {advice}"
        )


def make_room_to_compile() -> None:
    """Drops JAX's compiled programs before they crash the process.

    On the CPU a fit's kernels take about 1,000 memory mappings. Linux allows 65,530, and XLA does not check.
    """
    _count_mappings(time.monotonic() // _INTERVAL)


@functools.lru_cache(maxsize=1)
def _count_mappings(period: float) -> None:
    if _MAPPING_LIMIT.exists() and _MAPPINGS.read_bytes().count(b"\n") > _MOST_MAPPINGS * int(
        _MAPPING_LIMIT.read_text()
    ):
        jax.clear_caches()
        gc.collect()
