"""Where the kernels can run, and where they are known to be right."""

from contextlib import AbstractContextManager
from enum import Enum, auto

import jax
import jax.numpy as jnp

from jaxem.kernels.forms import Centred, Polynomial
from jaxem.kernels.mosaic.plans import plan_for

# Older versions cannot lower these kernels.
_OLDEST_JAX = (0, 11, 2)
# Older interpreters cannot multiply operands that are held in registers.
_OLDEST_INTERPRETER = (0, 12, 2)
# Only Hopper has the wgmma instruction: later cards dropped it.
_HOPPER = "9.0"

# For each JAX version, the kernels (by their plan's name) that have passed their GPU tests. See docs/kernels.md.
PROVEN: dict[str, set[str]] = {
    "0.11.2": {
        "feature/linear/one pass",
        "feature/diagonal/one pass",
        "feature/diagonal/two passes",
        "feature/full/one pass",
        "feature/full/two passes",
        "centred/diagonal",
        "centred/full",
    }
}


class _Target(Enum):
    CARD = auto()
    ABSENT_CARD = auto()
    INTERPRETER = auto()


_target = jax.make_user_context(_Target.CARD)


def interpreted() -> AbstractContextManager[None]:
    """A context in which the kernels run in Pallas's interpreter, on the CPU. It is part of `jit`'s cache key."""
    return _target(_Target.INTERPRETER)


def without_card() -> AbstractContextManager[None]:
    """A context in which the kernels are traced as for a Hopper card, so that they can be lowered without one."""
    return _target(_Target.ABSENT_CARD)


def is_interpreted() -> bool:
    return _target.value is _Target.INTERPRETER


def obstacle(form: Polynomial | Centred) -> str | None:
    """Why the kernels cannot run here, or None if they can. Reads only the form's types."""
    oldest = _OLDEST_INTERPRETER if is_interpreted() else _OLDEST_JAX
    if jax.__version_info__ < oldest:
        purpose = " in the interpreter" if is_interpreted() else ""
        return f"the Mosaic kernels need jax {'.'.join(map(str, oldest))} or later{purpose}, not {jax.__version__}"
    for leaf in jax.tree.leaves(form):
        if leaf.dtype != jnp.float32:
            return f"the Mosaic kernels compute in float32, not {leaf.dtype}"
    if _target.value is _Target.CARD:
        device = _default_device()
        if getattr(device, "compute_capability", None) != _HOPPER:
            return (
                f"the Mosaic kernels need a GPU of compute capability {_HOPPER} (H100, H200), not {device.device_kind}"
            )
    return None


def proven(form: Polynomial | Centred) -> bool:
    """Whether the kernel for this form has passed its tests on a real card, with this version of JAX."""
    return plan_for(form).name in PROVEN.get(jax.__version__, ())


def _default_device() -> jax.Device:
    chosen = jax.default_device.value  # None, a platform's name, or a device.
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]
