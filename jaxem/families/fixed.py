"""The argument `fixed`: names of fields that keep their values from the start."""

from collections.abc import Iterable
from typing import Any


def as_names(fixed: str | Iterable[str]) -> tuple[str, ...]:
    return (fixed,) if isinstance(fixed, str) else tuple(fixed)


def check_names(fixed: tuple[str, ...], fields: Iterable[str], owner: Any) -> None:
    if unknown := set(fixed) - set(fields := tuple(fields)):
        raise ValueError(f"fixed may name {fields} of a {type(owner).__name__}, but not {sorted(unknown)}.")


def refuse_own_start(fixed: tuple[str, ...]) -> None:
    if fixed:
        raise ValueError(f"fixed={fixed} keeps values from the start, so fit needs init.")


def held(params: Any, source: Any, names: Iterable[str]) -> Any:
    return params._replace(**{name: getattr(source, name) for name in names})
