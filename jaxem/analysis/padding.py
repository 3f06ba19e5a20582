"""Lets models that differ only in their number of components share one compilation."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxem.engine.model import freeze
from jaxem.engine.result import FitResult
from jaxem.families.builtin import BuiltIn
from jaxem.models.components import Components


def padded(models: list) -> list:
    """Each model with as many components as the largest that is like it, of which it uses its own number."""
    kinds = [_kind(model) or index for index, model in enumerate(models)]

    def widened(model: Components, own: Any) -> Components:
        most = max(other.size for other, kind in zip(models, kinds, strict=True) if kind == own)
        return model.resized(most, active=float(model.size))

    return [widened(*pair) if isinstance(pair[0], Components) else pair[0] for pair in zip(models, kinds, strict=True)]


def unpadded(model: Any, wide: Any, result: FitResult) -> FitResult:
    """The result of `model`, from that of its padded form."""
    if not isinstance(model, Components) or model.size == wide.size:
        return result
    result, used = jax.device_get(result), np.arange(model.size)
    health: Any = result.health
    return jax.device_put(replace(result, params=wide.take(result.params, used), health=health.take(used)))


def _kind(model: Any) -> Any:
    """A prior would count the unused components, and only a built-in family says which axes are theirs."""
    if not isinstance(model, Components) or model.prior is not None:
        return None
    built_in = all(isinstance(own, BuiltIn) for own in getattr(model.family, "families", [model.family]))
    return jax.tree.structure(freeze(model.resized(1))) if built_in else None
