"""Imports what only an extra installs."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'This needs {module}. In a clone of jaxem, run pip install ".[{extra}]". That installs jaxem[{extra}].',
            name=module,
        ) from error
