"""A family that has the methods of `Family` without inheriting from it."""

from dataclasses import dataclass
from typing import Any

import jax

from jaxem.families.family import Family

_NEEDED = ("init", "log_prob", "statistics", "m_step")
_OPTIONAL = ("sample", "n_parameters", "rebase", "chart", "take")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Adopted(Family):
    """The user's methods, and the defaults of `Family` for the rest."""

    own: Any

    def __getattribute__(self, name: str) -> Any:
        if name in _NEEDED + _OPTIONAL and hasattr(self.own, name):
            return getattr(self.own, name)
        return object.__getattribute__(self, name)

    # They come from `own`, and so are not abstract.
    init = log_prob = statistics = m_step = None  # type: ignore[assignment]


def as_family(family: Any) -> Family:
    if Family in type(family).__mro__:
        return family
    if missing := [name for name in _NEEDED if not hasattr(family, name)]:
        raise TypeError(f"A jaxem.Family has the methods {_NEEDED}, and {type(family).__name__} lacks {missing}.")
    return _Adopted(family)
