"""Turns `vmap` over a form into a leading axis of restarts, so that they share one launch."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array

from jaxem.kernels.forms import Centred, Moments, Polynomial

Form = TypeVar("Form", Polynomial, Centred)


def sharing_rows(moments: Callable[[Form, Array, Array], Moments], form: Form, rows: Array, weights: Array) -> Moments:
    """Applies `moments`, whose form and result have a leading axis of restarts, to a single form."""

    @custom_vmap
    def stacked(forms: Form, rows: Array, weights: Array) -> Moments:
        return moments(forms, rows, weights)

    @stacked.def_vmap
    def batched(size: int, is_batched: list[Any], forms: Form, *data: Array) -> tuple[Moments, Moments]:
        forms = jax.tree.map(lambda a, has: a if has else jnp.broadcast_to(a, (size, *a.shape)), forms, is_batched[0])
        if any(is_batched[1:]):  # Rows that differ have nothing to share.

            def one(i: Array) -> Moments:
                own = (a[i] if has else a for a, has in zip(data, is_batched[1:], strict=True))
                return stacked(jax.tree.map(lambda a: a[i], forms), *own)

            result = lax.map(one, jnp.arange(size))
        else:
            merged = stacked(jax.tree.map(lambda a: lax.collapse(a, 0, 2), forms), *data)
            result = jax.tree.map(lambda a: a.reshape(size, -1, *a.shape[1:]), merged)
        return result, jax.tree.map(lambda _: True, result)

    return jax.tree.map(lambda a: a[0], stacked(jax.tree.map(lambda a: a[None], form), rows, weights))
