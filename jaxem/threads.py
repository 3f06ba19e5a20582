"""Runs compiled calls side by side on the cores of a CPU.

XLA runs the calls of one thread in turn, and shares only large operations among the cores. A chunk of rows is a chain
of small ones, so a pass keeps little more than one core busy. Calls from different threads each get their own.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from itertools import chain, islice
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")

# Each call holds Python's lock while it is dispatched, and has its own working memory.
MOST = 16
CORES = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, MOST)
# A `with` block changes these for its own thread alone, so each call takes them from its caller.
_SETTINGS: tuple[Any, ...] = (
    jax.enable_x64,
    jax.default_device,
    jax.default_matmul_precision,
    jax.default_prng_impl,
    jax.threefry_partitionable,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
    jax.debug_nans,
    jax.debug_infs,
    jax.log_compiles,
    jax.no_tracing,
)
_NAME = "jaxem-worker"


def available(mesh: Any = None) -> int:
    """How many calls can run side by side.

    An accelerator has no use for threads. A mesh needs its calls in one order, and a debugger needs them in its thread.
    """
    meshed = mesh is not None or not jax.sharding.get_abstract_mesh().empty
    return 1 if meshed or jax.default_backend() != "cpu" or jax.config.jax_disable_jit else CORES  # type: ignore[attr-defined]


def each(function: Callable[[Any], T], items: Iterable[Any], n_threads: int) -> Iterator[T]:
    """`function(item)` for all items, in their order and on the host. The work begins before a result is asked for.

    With `n_threads` of one, the calls are made from this thread.
    """
    items = list(items)
    if len(items) == 1 or n_threads == 1 or not _can_wait_for_pool():
        started = map(function, items)
        return map(on_host, one_behind(chain(list(islice(started, 1)), started)))
    settings = [(setting, setting.value) for setting in _SETTINGS]

    def call(item: Any) -> T:
        with ExitStack() as stack:
            for setting, value in settings:
                if setting.value != value:
                    stack.enter_context(setting(value))
            return on_host(function(item))

    return _pool(n_threads).map(call, items)


def one_behind(results: Iterable[T]) -> Iterator[T]:
    """Each result, only once the next has been started.

    So the devices work on one while the next is read and transferred, and no more than two are held.
    """
    waiting: list[T] = []
    for result in results:
        yield from waiting
        waiting = [result]
    yield from waiting


def on_host(tree: T) -> T:
    """On the CPU these are views, and cost a fraction of `jax.device_get`."""
    return jax.tree.map(np.asarray, tree)


@cache
def _pool(n_threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(n_threads, thread_name_prefix=_NAME)


def _can_wait_for_pool() -> bool:
    """A pool closes when the main thread ends, and a worker that waited for its own pool could wait for ever."""
    return threading.main_thread().is_alive() and not threading.current_thread().name.startswith(_NAME)
