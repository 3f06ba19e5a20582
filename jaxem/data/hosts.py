"""Keeps the processes of a mesh in step. Where the mesh has one process, none of this communicates."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jaxem.trees import is_tracing

T = TypeVar("T")

_MESSAGE_BYTES = 1024


def spans_hosts(mesh: Any) -> bool:
    """Inside `jit` nothing can be communicated, and the arrays are global already."""
    return isinstance(mesh, Mesh) and mesh.is_multi_process and not is_tracing()


def is_leader(mesh: Any) -> bool:
    return not spans_hosts(mesh) or jax.process_index() == 0


def gather(mesh: Any, values: Any) -> Any:
    """Each leaf, with a leading axis over the processes.

    It travels as bytes, since JAX would narrow 64 bits. So it must have the same type in all of them.
    """

    def gathered(leaf: Any) -> np.ndarray:
        array = np.asarray(leaf)
        if not spans_hosts(mesh) or not array.size:
            return np.stack([array] * (jax.process_count() if spans_hosts(mesh) else 1))
        parts = multihost_utils.process_allgather(np.frombuffer(array.tobytes(), np.uint8))
        return np.array(parts).view(array.dtype).reshape(-1, *array.shape)

    return jax.tree.map(gathered, values)


def from_leader(mesh: Any, values: T) -> T:
    return jax.tree.map(lambda leaf: leaf[0], gather(mesh, values)) if spans_hosts(mesh) else values


def check_same(mesh: Any, what: str, text: str) -> None:
    if len(set(texts := _gather_text(mesh, text))) > 1:
        raise ValueError(f"Every process must give the same {what}, but they give {texts}.")


@contextmanager
def together(mesh: Any) -> Iterator[None]:
    """An error in one process is raised in all, which would otherwise wait for it for ever.

    The block must not communicate.
    """
    try:
        yield
    except Exception as error:
        _gather_text(mesh, f"{type(error).__name__}: {error}")
        raise
    for process, message in enumerate(_gather_text(mesh, "")):
        if message:
            raise ValueError(f"Process {process} failed with {message}")


def _gather_text(mesh: Any, text: str) -> list[str]:
    if not spans_hosts(mesh):
        return [text]
    padded = np.frombuffer(text.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES), np.uint8)
    return [row.tobytes().decode(errors="ignore").rstrip() for row in gather(mesh, padded)]
