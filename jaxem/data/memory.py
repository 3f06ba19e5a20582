"""How much a device can hold, and the host memory that it takes without a copy."""

import math
import os

import jax
import numpy as np

# The CPU has no memory of its own to run out of, but it may copy an array to cast or align it.
_CPU_RESIDENT_BYTES = 1 << 30
# JAX takes an array without a copy if it begins at a multiple of this many bytes.
ALIGNED_BYTES = 64


def room_for_data() -> int:
    """The bytes of data that one device should take."""
    memory = jax.local_devices()[0].memory_stats()
    return _CPU_RESIDENT_BYTES if not memory else int(0.8 * (memory["bytes_limit"] - memory["bytes_in_use"]))


def capacity() -> float:
    """The bytes that one device has. Windows does not say."""
    if memory := jax.local_devices()[0].memory_stats():
        return memory["bytes_limit"]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf


def check_fits(n_bytes: int, what: str, advice: str) -> None:
    """Refuses at once what would exhaust the device after a long wait."""
    if n_bytes > (limit := capacity()):
        raise ValueError(
            f"{what} would need about {n_bytes / 1e9:,.0f} GB of memory, and there are {limit / 1e9:,.0f} GB. {advice}"
        )


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + ALIGNED_BYTES, np.uint8)
    return memory[-memory.ctypes.data % ALIGNED_BYTES :][:size].view(dtype).reshape(shape)
