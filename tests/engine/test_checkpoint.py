import contextlib
import enum
import logging
import shutil
import signal
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxem
from jaxem import archive
from jaxem.data.convert import narrowed
from jaxem.data.placement import Placement, place
from jaxem.engine import driver, schedule
from jaxem.engine.identity import describe_data
from jaxem.engine.inputs import read
from jaxem.engine.migration import from_version_1
from tests.support import KEY, Linkage, assert_close, assert_same_bits, blobs, mixture, python, stream_of

X, MODEL = blobs(spread=1.5)[0], mixture("diag")
FIXTURES = Path(__file__).parents[1] / "fixtures"

# Dies in the middle of its third write.
KILLED = """
import os, signal, sys, numpy as np, jaxem
from jaxem.engine import driver
from tests.engine.test_checkpoint import KEY, MODEL, X

savez, writes = np.savez, []
def dying(file, **arrays):
    savez(file, **arrays)
    writes.append(None)
    if len(writes) == 3:
        file.truncate(file.tell() // 2)
        os.kill(os.getpid(), signal.SIGKILL)

np.savez, driver._FIRST_TURNS, driver._SECONDS = dying, 5, 0
jaxem.fit(MODEL, X, key=KEY, checkpoint=jaxem.Checkpoint(sys.argv[1], seconds=0))
"""

ENDLESS = """
import signal, sys, numpy as np, jaxem
from tests.support import KEY, TEXTBOOK, Linkage
signal.signal(signal.SIGINT, signal.default_int_handler)
data = np.arange(1_000_000) % 4
jaxem.fit(Linkage(), data, key=KEY, max_iter=1_000_000, checkpoint=sys.argv[1], **TEXTBOOK)
"""


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the killed process runs on the CPU")
def test_a_fit_killed_in_mid_write_resumes_to_the_same_bits(tmp_path):
    path = tmp_path / "fit.npz"
    process = python("-c", KILLED, path)
    expected = jaxem.fit(MODEL, X, key=KEY)
    errors = process.communicate()[1]
    assert process.returncode == -signal.SIGKILL, errors
    assert archive.read(path, "checkpoint")[1]["group.runs.passes"].sum() == 6
    assert_same_bits(jaxem.fit(MODEL, X, key=KEY, checkpoint=path), expected)


def test_ctrl_c_stops_a_fit_that_would_take_hours(tmp_path):
    path = tmp_path / "fit.npz"
    process = python("-c", ENDLESS, path)
    try:
        while not path.exists() and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert archive.read(path, "checkpoint")[1]["group.runs.passes"].sum() > 0


def test_groups_and_races_resume_from_any_pause(tmp_path, monkeypatch):
    for backend in ("CPU", "ACCELERATOR"):
        monkeypatch.setattr(schedule, backend, schedule.CPU._replace(state_bytes=2000))
    monkeypatch.setattr(driver, "_FIRST_TURNS", 4)
    monkeypatch.setattr(driver, "_SECONDS", 0)
    options = {"key": KEY, "n_init": 5, "max_iter": 9, "race": jaxem.Race(3, 2)}
    expected, write, path = jaxem.fit(MODEL, X, **options), archive.write, tmp_path / "fit.npz"
    legs = []

    def crash(path, kind, header, arrays):
        write(path, kind, header, arrays)
        legs.append(header["leg"])
        if len(legs) % 2 == 0:
            raise MemoryError

    monkeypatch.setattr(archive, "write", crash)
    result = None
    while result is None:
        with contextlib.suppress(MemoryError):
            result = jaxem.fit(MODEL, X, checkpoint=jaxem.Checkpoint(path, seconds=0), **options)
    assert len({leg[:2] for leg in legs}) >= 5
    assert_same_bits(result, expected)


def test_a_stream_resumes_without_repeating_its_passes(tmp_path):
    path, passes = tmp_path / "fit.npz", []

    def batches():
        passes.append(None)
        if len(passes) == 12:
            raise KeyboardInterrupt
        return [X[:100], X[100:]]

    with pytest.raises(KeyboardInterrupt):
        jaxem.fit(MODEL, jaxem.Stream(batches), key=KEY, checkpoint=path)
    result = jaxem.fit(MODEL, jaxem.Stream(batches), key=KEY, checkpoint=path)
    assert_same_bits(result, jaxem.fit(MODEL, stream_of(X), key=KEY))
    assert len(passes) == 4 + 1 + 4 + result.restarts.n_iter.max()


def test_a_checkpoint_of_another_fit_is_refused_by_name_and_kept(tmp_path):
    path, changed = tmp_path / "fit.npz", X.copy()
    changed[311, 1] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        jaxem.fit(MODEL, changed, key=KEY, checkpoint=path)
    jaxem.fit(MODEL, X, key=KEY, checkpoint=path)
    changed[311, 1], before = X[311, 1] + 1e-3, path.read_bytes()
    for words, arguments in {
        "another model: .*n_components=3.*n_components=2": {"model": mixture("diag", 2)},
        "other data": {"data": changed},
        "other data: it has 600 rows": {"sample_weight": np.full(len(X), 2)},
        "another key": {"key": jax.random.key(1)},
        "another tol": {"tol": 1e-3},
    }.items():
        with pytest.raises(ValueError, match=words):
            jaxem.fit(**{"model": MODEL, "data": X, "key": KEY, "checkpoint": path, **arguments})
    with pytest.raises(ValueError, match="holds a checkpoint, not a model"):
        jaxem.load(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_each_version_resumes(version, tmp_path):
    path = shutil.copy(FIXTURES / f"checkpoint_v{version}.npz", tmp_path)
    x = np.array([0, 1, 2, 3, 5, 8, 9, 10, 12, 13], np.float32)
    resumed, fresh = (
        jaxem.fit(mixture("diag", 2), x, key=KEY, n_init=2, max_iter=50, checkpoint=c) for c in (path, None)
    )
    assert resumed.converged
    assert_close(resumed.params, fresh.params, 1e-4)


def test_version_1_goes_on_from_its_last_m_steps_and_loses_no_result():
    saved = archive.read(FIXTURES / "checkpoint_v1.npz", "checkpoint")[1]
    shared = {name: 0 * value for name, value in saved.items() if "squarem" not in name}
    moved = from_version_1(saved, shared)
    assert saved["group.runs.squarem.phase"].tolist() == [2, 1]  # Only the first run is on trial.
    for name in shared:
        spare = saved[name.replace("runs.params", "runs.squarem.spare")]
        np.testing.assert_array_equal(moved[name], [spare[0], saved[name][1]])
    kept = {name: value for name, value in saved.items() if "mark" not in name}
    np.testing.assert_equal(from_version_1(saved, kept), kept)


def test_a_checkpoint_resumes_where_more_restarts_would_fit_in_memory(tmp_path, monkeypatch):
    options, write = {"key": KEY, "n_init": 6, "max_iter": 9}, archive.write

    def crash(path, kind, header, arrays):
        write(path, kind, header, arrays)
        if header["leg"].first:
            raise MemoryError

    with monkeypatch.context() as patch:
        for backend in ("CPU", "ACCELERATOR"):
            patch.setattr(schedule, backend, schedule.CPU._replace(state_bytes=8000))
        patch.setattr(archive, "write", crash)
        with pytest.raises(MemoryError):
            jaxem.fit(MODEL, X, checkpoint=jaxem.Checkpoint(tmp_path / "fit.npz", seconds=0), **options)
    jax.clear_caches()
    assert archive.read(tmp_path / "fit.npz", "checkpoint")[0]["fit"]["group size"] == "2"
    resumed, fresh = (jaxem.fit(MODEL, X, checkpoint=c, **options) for c in (tmp_path / "fit.npz", None))
    assert_close(resumed.restarts, fresh.restarts, 1e-4)


def test_progress_shows_the_bound_and_changes_nothing(capsys):
    quiet = jaxem.fit(MODEL, X, key=KEY)
    assert capsys.readouterr() == ("", "")
    assert_same_bits(jaxem.fit(MODEL, X, key=KEY, progress=True), quiet)
    assert f"bound={float(quiet.lower_bound):.8g}, running=0/4" in capsys.readouterr().err


def test_the_checksum_sees_the_order_of_steps_and_all_of_float64(float64):
    def checksum(model, data):
        return describe_data(place(narrowed(read(model, data)), Placement()))

    x, hmm = 1.7e9 + np.arange(9.0), jaxem.HMM(jaxem.Gaussian(), 2)
    swapped = x[[0, 2, 1, *range(3, 9)]]
    assert checksum(MODEL, x) == checksum(MODEL, swapped) != checksum(MODEL, x + 1)
    assert checksum(hmm, [x, x[:4]]) == checksum(hmm, [x[:4], x]) != checksum(hmm, [swapped, x[:4]])


class Side(enum.Enum):
    LEFT, RIGHT = range(2)


class Plain:
    """A model that is neither a dataclass nor a pytree."""

    init, e_step, m_step = Linkage.init, Linkage.e_step, Linkage.m_step

    def __init__(self, setting):
        self._setting, self.levels, self.log = setting, {None: np.array(["a"]), "b": 1}, logging.getLogger()


def test_what_a_model_of_ones_own_holds_is_part_of_its_identity(tmp_path):
    def fitted(setting):
        return jaxem.fit(Plain(setting), np.arange(4), key=KEY, n_init=1, checkpoint=tmp_path / "fit.npz")

    own = 1.0, Side.LEFT, frozenset("ab")
    assert_same_bits(fitted(own), fitted(own))
    for other in ((2.0, *own[1:]), (1.0, Side.RIGHT, own[2]), (*own[:2], frozenset("ac"))):
        with pytest.raises(ValueError, match="another setting in its model"):
            fitted(other)
