"""Brings the state in a checkpoint of an earlier format up to date."""

import numpy as np

Entries = dict[str, np.ndarray]

_RUNS = "group.runs."
_SQUAREM, _SPARE = f"{_RUNS}squarem.", f"{_RUNS}squarem.spare"
# In this phase, a run's parameters were an extrapolation, and its last M step was the spare.
_ON_TRIAL = 2


def from_version_1(saved: Entries, blank: Entries) -> Entries:
    """In version 1, SQUAREM accelerated every chart. Where L-BFGS does now, it begins at the run's last M step.

    `blank` has zeros for all the entries of today's format.
    """
    entries = {name: value for name, value in saved.items() if name in blank or not name.startswith(_SQUAREM)}
    for name in saved.keys() - entries.keys():
        if name.startswith(_SPARE):
            own, on_trial = f"{_RUNS}params{name.removeprefix(_SPARE)}", saved[f"{_SQUAREM}phase"] == _ON_TRIAL
            entries[own] = np.where(on_trial.reshape(-1, *[1] * (saved[own].ndim - 1)), saved[name], saved[own])
    new = f"{_RUNS}newton.", f"{_RUNS}watch.calm"
    return entries | {name: zeros for name, zeros in blank.items() if name.startswith(new)}
