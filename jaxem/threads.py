"""Runs compiled calls side by side on the cores of a CPU.

XLA runs the calls of one thread in turn, and shares only large operations among the cores. A chunk of rows is a chain
of small ones, so a pass keeps little more than one core busy. Calls from different threads each get their own.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")

# Each call holds Python's lock while it is dispatched, and has its own working memory.
MOST = 16
CORES = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, MOST)
_POOL = ThreadPoolExecutor(CORES, thread_name_prefix="jaxem")


def available(mesh: Any = None) -> int:
    """How many calls can run side by side.

    An accelerator has no use for threads. A mesh needs its calls in one order, and a debugger needs them in its thread.
    """
    meshed = mesh is not None or not jax.sharding.get_abstract_mesh().empty
    return 1 if meshed or jax.default_backend() != "cpu" or jax.config.jax_disable_jit else CORES  # type: ignore[attr-defined]


def each(function: Callable[[Any], T], items: Iterable[Any], n_threads: int) -> Iterator[T]:
    """Starts `function(item)` for all items at once, and gives the results in their order, on the host.

    With `n_threads` of one, the calls are made from this thread.
    """
    items, wide = list(items), jax.config.jax_enable_x64  # type: ignore[attr-defined]
    if len(items) == 1 or n_threads == 1:
        return map(on_host, list(map(function, items)))

    def call(item: Any) -> T:
        with jax.enable_x64(wide):  # Each thread has its own setting.
            return on_host(function(item))

    return _POOL.map(call, items)


def on_host(tree: T) -> T:
    """On the CPU these are views, and cost a fraction of `jax.device_get`."""
    return jax.tree.map(np.asarray, tree)
