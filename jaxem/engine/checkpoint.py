"""Saves the state of a fit as it goes, and takes it up again."""

import numbers
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxem import archive
from jaxem.data import hosts
from jaxem.engine.identity import CONTENTS, describe_data
from jaxem.engine.loop import Group
from jaxem.engine.migration import Entries, from_version_1
from jaxem.engine.program import Job
from jaxem.engine.restarts import Standings

_KIND, _GROUP = "checkpoint", "group size"


@dataclass(frozen=True)
class Checkpoint:
    """Where a fit keeps its state, and how often.

    Attributes:
        path: One file. If it exists, the fit goes on from it.
        seconds: The time between writes. The state is also written after the first passes, on Ctrl-C and at the end.
    """

    path: str | os.PathLike
    seconds: float = 30.0

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike):
            raise TypeError(f"checkpoint must be a path or a jaxem.Checkpoint, not {self.path!r}.")
        if not (isinstance(self.seconds, numbers.Real) and self.seconds >= 0):
            raise ValueError(f"seconds must be a number that is zero or more, not {self.seconds!r}.")


class Leg(NamedTuple):
    """A place in a fit: the group's first restart, the stage's last pass, and which of its loops."""

    first: int
    until: int
    loop: int


class State(NamedTuple):
    leg: Leg
    group: Group
    standings: Standings | None


class Keeper:
    """The checkpoint of one fit. Of several processes, only the first touches the file."""

    def __init__(self, checkpoint: Checkpoint, job: Job, arguments: dict[str, str]) -> None:
        self._path, self._seconds, self._job = Path(checkpoint.path), checkpoint.seconds, job
        self._identity = arguments | {"data": describe_data(job.source)}
        self._mesh, self._due = job.source.mesh, -np.inf

    def restore(self) -> State | None:
        if not hosts.from_leader(self._mesh, self._path.exists()):
            return None
        with hosts.together(self._mesh):
            found = self._read() if hosts.is_leader(self._mesh) else None
        # Other devices, or another jaxem, may have held another number of restarts together.
        self._job.regroup(int(hosts.from_leader(self._mesh, int(found[0]["fit"][_GROUP]) if found else 0)))
        state = State(Leg(0, 0, 0), *self._job.blank())
        with hosts.together(self._mesh):
            state = self._filled(state, *found) if found else state
        leg, group, standings = hosts.from_leader(self._mesh, state)
        finished = leg.first >= self._job.plan.settings.n_init
        return State(Leg(*map(int, leg)), group, standings if finished or len(self._job.plan.firsts) > 1 else None)

    def offer(self, state: State) -> None:
        finished = state.leg.first >= self._job.plan.settings.n_init
        bounds: Any = (
            state.standings.best.kept.bound if state.standings and state.leg.first else state.group.runs.kept.bound
        )
        # A fit that bad input has stopped is not worth keeping, and its file would block the corrected one.
        failed = np.isnan(np.asarray(bounds)).all()
        with hosts.together(self._mesh):
            if not failed and (finished or time.monotonic() >= self._due):
                self.write(state)

    def write(self, state: State) -> None:
        if hosts.is_leader(self._mesh):
            fit = self._identity | {_GROUP: str(self._job.plan.group)}
            archive.write(self._path, _KIND, {"fit": fit, "leg": state.leg}, _by_name(state))
        self._due = time.monotonic() + self._seconds

    def _read(self) -> tuple[dict[str, Any], Entries]:
        header, saved = archive.read(self._path, _KIND)
        for name, own in self._identity.items():
            if (other := header.get("fit", {}).get(name, own if name == CONTENTS else None)) != own:
                what = "other data" if name == "data" else f"another {name}"
                raise ValueError(
                    f"The checkpoint {self._path} is of a fit with {what}: "
                    f"it has {other}, and this fit {own}. Use another path, or delete the file to start again."
                )
        if (size := int(header["fit"][_GROUP])) % (n_lanes := self._job.source.n_lanes):
            raise ValueError(
                f"The checkpoint {self._path} holds {size} restarts together, which {n_lanes} devices cannot share. "
                "Use a mesh whose last axis divides that number."
            )
        return header, saved

    def _filled(self, blank: State, header: dict[str, Any], saved: Entries) -> State:
        arrays = _by_name(blank)
        saved = from_version_1(saved, arrays) if header["version"] == 1 else saved
        needed = {name for name in arrays if name.startswith("group") or header["leg"][0] > 0}
        if needed - set(saved) or any(arrays.get(name, np.zeros(())).shape != saved[name].shape for name in saved):
            raise ValueError(f"The checkpoint {self._path} is of another model: its parameters or statistics differ.")
        leaves = [*header["leg"], *(arrays | saved).values()]
        return jax.tree.unflatten(jax.tree.structure(blank), leaves)


def _by_name(state: State) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state._replace(leg=None))  # type: ignore[arg-type]
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
