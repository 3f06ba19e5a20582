"""Says which fit this is, in words that are the same in every process and on any devices."""

import dataclasses
import enum
import hashlib
import itertools
import numbers
import sys
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxem.data.dataset import Sequences
from jaxem.data.rows import Rows
from jaxem.engine.model import thaw
from jaxem.engine.plan import Settings
from jaxem.engine.program import Inputs
from jaxem.trees import per_row, working_dtype

# The entry for what the model's own objects hold. A checkpoint may lack it.
CONTENTS = "setting in its model"
# Objects can refer to each other without end.
_MOST_OBJECTS = 64


def describe_arguments(settings: Settings, inputs: Inputs) -> dict[str, str]:
    parts = {"model": thaw(inputs.frozen), "key": inputs.key, "init": inputs.starts, "tol": inputs.tol}
    parts |= {name: getattr(settings, name) for name in ("n_init", "max_iter", "accelerate", "race")}
    opaque: list[Any] = []
    texts = {"precision": working_dtype().name} | {name: describe(value, opaque) for name, value in parts.items()}
    packages = {_package(value) for value in (*opaque, parts["model"])} - set(sys.stdlib_module_names)
    # The list grows by what its objects hold.
    contents = [describe(_contents(value, packages), opaque) for value in itertools.islice(opaque, _MOST_OBJECTS)]
    return texts | {CONTENTS: ", ".join(contents)}


def describe_data(source: Any) -> str:
    """One pass. The order of the rows does not count, since a stream may shuffle them."""
    n_rows, checksum = source.total(_checksum)
    return f"{int(n_rows):,} rows with the checksum {int(checksum):08x}"


def describe(value: Any, opaque: list[Any]) -> str:
    """Like `repr`, without addresses, and without fields at their defaults, of which a later version may have more.

    Objects of any other kind are only named, and added to `opaque`.
    """
    inner = partial(describe, opaque=opaque)
    if dataclasses.is_dataclass(value):
        fields = {field.name: (getattr(value, field.name), field.default) for field in dataclasses.fields(value)}
        given = [
            f"{name}={text}" for name, (own, usual) in fields.items() if (text := inner(own)) != describe(usual, [])
        ]
        return f"{type(value).__name__}({', '.join(given)})"
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return inner(jax.random.key_data(value))
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        array = np.asarray(value)
        return str(array) if array.ndim == 0 else f"array{array.shape}:{_digest(array)}"
    if isinstance(value, partial):
        return inner((value.func, value.args, value.keywords) if value.args or value.keywords else value.func)
    if isinstance(value, dict):
        return inner([(key, value[key]) for key in sorted(value, key=_any_order)])
    if isinstance(value, tuple | list):
        return f"({', '.join(map(inner, value))})"
    if isinstance(value, numbers.Number | str | None):
        return repr(value)
    opaque += [] if hasattr(value, "__qualname__") else [value]
    return getattr(value, "__qualname__", type(value).__qualname__)


def _digest(array: np.ndarray) -> str:
    raw = describe(array.tolist(), []).encode() if array.dtype.kind in "OSUT" else array.astype(np.float64).tobytes()
    return hashlib.sha256(raw).hexdigest()[:16]


def _any_order(key: Any) -> tuple[int, Any]:
    return (0, key) if isinstance(key, numbers.Real) else (1, str(key))


def _package(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _contents(value: Any, packages: set[str]) -> Any:
    """Objects of other packages, such as loggers, have a state that differs from run to run, and are not opened."""
    if isinstance(value, set | frozenset):
        return sorted(describe(member, []) for member in value)
    if isinstance(value, enum.Enum | bytes | range | np.dtype):
        return repr(value)
    if hasattr(value, "__array__"):
        return np.asarray(value)
    if _package(value) not in packages and not type(value).__name__.endswith("Namespace"):
        return None
    attributes = getattr(value, "__dict__", {}).items()
    return {name: own for name, own in attributes if not isinstance(getattr(type(value), name, None), cached_property)}


def _checksum(rows: Rows) -> tuple[Array, Array]:
    if isinstance(rows.data, Sequences):  # Within a sequence the order does count.
        x, first = rows.data
        rows = replace(rows, data=(x, first, jnp.where(per_row(first, x), 0, jnp.roll(x, 1, axis=0))))

    def words(leaf: Array) -> Array:
        wide = leaf if leaf.dtype.itemsize >= 4 else leaf.astype(working_dtype())
        return lax.bitcast_convert_type(wide, jnp.uint32).reshape(len(leaf), -1)

    def sums(chunk: Any, weights: Array) -> tuple[Array, Array]:
        bits = jnp.hstack([words(leaf) for leaf in jax.tree.leaves((chunk, weights))])
        places = _scramble(jnp.arange(1, bits.shape[1] + 1, dtype=jnp.uint32))
        hashes = _scramble(_scramble(bits + places).sum(1, dtype=jnp.uint32))
        return (weights > 0).sum(dtype=jnp.uint32), jnp.where(weights > 0, hashes, 0).sum(dtype=jnp.uint32)

    return rows.sum(sums, 4 * rows.guess_cost(())[1] + 16)


def _scramble(bits: Array) -> Array:
    """A permutation of 32-bit words in which each bit affects all others."""
    for _ in range(2):
        bits = (bits ^ (bits >> 15)) * np.uint32(0x9E3779B1)
    return bits ^ (bits >> 15)
