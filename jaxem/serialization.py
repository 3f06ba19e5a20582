"""Saves a built-in model with its parameters, and loads them again. Nothing is pickled."""

import dataclasses
import os
from typing import Any

import numpy as np

import jaxem
from jaxem import archive
from jaxem.engine.model import Params

_KIND = "model"
_CONTAINERS: dict[str, Any] = {"tuple": tuple, "list": list}


def save(path: str | os.PathLike, model: Any, params: Params) -> None:
    """Writes one `.npz` file, at exactly `path`. A crash leaves any earlier file as it was.

    Args:
        path: The file.
        model: A built-in model. A file holds no code, so for a model of your own give None.
        params: Its parameters; or with None, any tuples, lists and dicts of arrays.
    """
    if hasattr(model, "check_params"):
        model.check_params(params)
    arrays: dict[str, np.ndarray] = {}
    header = {name: _encode(value, name, arrays) for name, value in (("model", model), ("params", params))}
    archive.write(path, _KIND, header, arrays)


def load(path: str | os.PathLike) -> tuple[Any, Params]:
    """The model and parameters that `save` wrote. Arrays come back as NumPy arrays, in the precision that they had."""
    header, arrays = archive.read(path, _KIND)
    try:
        return _decode(header["model"], arrays), _decode(header["params"], arrays)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is corrupt, or holds a model that needs a newer jaxem: {error!r}") from error


def _public_class(name: str) -> Any:
    found = getattr(jaxem, name, None) if name in jaxem.__all__ else None
    return found if dataclasses.is_dataclass(found) or hasattr(found, "_fields") else None


def _encode(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """JSON for a value. Its arrays go into `arrays`, named by their place in it."""
    kind = type(value)
    if isinstance(value, np.integer | np.str_ | np.bool_):
        return value.item()
    if hasattr(value, "__array__"):
        arrays[name] = np.asarray(value)
        if arrays[name].dtype.kind not in "biufc":
            raise TypeError(f"Cannot save {name}: an .npz file has no type {value.dtype}. Convert it to float32.")
        return {"scalar" if isinstance(value, np.generic) else "array": name}
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in (tuple, list):
        return {kind.__name__: [_encode(item, f"{name}.{index}", arrays) for index, item in enumerate(value)]}
    if kind is dict:
        return {"dict": _encode(list(value.items()), name, arrays)}
    if _public_class(kind.__name__) is not kind or kind is jaxem.DiscreteLatent:
        raise TypeError(
            f"Cannot save {name}: a {kind.__name__} needs your own code, and a file holds none. Save the parameters "
            "alone, as tuples, lists and dicts of arrays, with save(path, None, params)."
        )
    fields = getattr(value, "_fields", None) or [f.name for f in dataclasses.fields(value) if f.name[0] != "_"]
    return {"class": kind.__name__, "fields": {f: _encode(getattr(value, f), f"{name}.{f}", arrays) for f in fields}}


def _decode(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    if not isinstance(node, dict):
        return node
    if "class" in node:
        if (kind := _public_class(node["class"])) is None:
            raise KeyError(node["class"])
        return kind(**{name: _decode(value, arrays) for name, value in node["fields"].items()})
    ((tag, content),) = node.items()
    if tag == "dict":
        return dict(_decode(content, arrays))
    if tag in ("array", "scalar"):
        return arrays[content] if tag == "array" else arrays[content][()]
    return _CONTAINERS[tag](_decode(item, arrays) for item in content)
