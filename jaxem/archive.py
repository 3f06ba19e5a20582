"""The file format of saved models and checkpoints: one `.npz` of plain arrays, with a header in JSON."""

import json
import os
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

VERSIONS = {"model": 1, "checkpoint": 2}
_HEADER = "jaxem"


def write(path: str | os.PathLike, kind: str, header: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Replaces the file in one step, so that a crash leaves either the old one or the new one."""
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    text = json.dumps({"version": VERSIONS[kind], "kind": kind, **header})
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    try:
        with partial.open("xb") as file:
            np.savez(file, allow_pickle=False, **{_HEADER: text}, **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def read(path: str | os.PathLike, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with open(path, "rb") as file:
        if not b"PK".startswith(file.read(2)):
            raise ValueError(f"{path} is not a jaxem file: it is not an .npz archive.")
        file.seek(0)
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as entries:
                arrays = dict(entries) if _HEADER in entries else {}
            header = json.loads(str(arrays.pop(_HEADER, "null")))
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError) as error:
            raise ValueError(f"{path} is truncated or corrupt: {error}") from error
    if not isinstance(header, dict) or not isinstance(header.get("version"), int):
        raise ValueError(f"{path} is not a jaxem file: it has no jaxem header.")
    if (version := header["version"]) > (newest := VERSIONS.get(str(header.get("kind")), VERSIONS[kind])):
        raise ValueError(
            f"{path} has format version {version}, which is newer than this jaxem's {newest}. Upgrade jaxem."
        )
    if header.get("kind") != kind:
        raise ValueError(f"{path} holds a {header.get('kind')}, not a {kind}.")
    return header, arrays
