"""Out of core, a fit and its scores are those in memory."""

import h5py
import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zarr

import jaxem
from tests.support import (
    KEY,
    LINKAGE_COUNTS,
    LINKAGE_THETA,
    TEXTBOOK,
    Linkage,
    assert_close,
    blobs,
    compilations,
    mixture,
    normal_init,
    normal_log_joint,
    ordered,
    scipy_log_joint,
    sklearn_steps,
    start_near,
    stream_of,
)

pytestmark = pytest.mark.usefixtures("small_blocks")

X, LABELS, CENTRES = blobs(12_001)
WEIGHTS = np.random.default_rng(0).integers(3, size=len(X)).astype(np.float32)
MODEL, START = mixture(), start_near(CENTRES)


def on_disk(kind, folder, array=X):
    if kind == "memmap":
        np.save(folder / "x.npy", array.astype(">f8"))
        return np.load(folder / "x.npy", mmap_mode="r")
    if kind == "h5py":
        return h5py.File(folder / "x.h5", "w").create_dataset("x", data=array)
    return zarr.create_array(folder / "x.zarr", data=array, chunks=(1000, *array.shape[1:]))


@pytest.fixture(scope="module")
def in_memory():
    return jaxem.fit(MODEL, X, key=KEY)


@pytest.mark.parametrize("kind", ["stream", "memmap", "h5py", "zarr", "large"])
def test_every_source_gives_the_fit_in_memory(kind, in_memory, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxem.data.stream.room_for_data", lambda: 1000)
    monkeypatch.setattr("jaxem.engine.inputs.place", None)  # It would put all rows on the device.
    data = {"stream": stream_of(X), "large": X}[kind] if kind in ("stream", "large") else on_disk(kind, tmp_path)
    result = jaxem.fit(MODEL, data, key=KEY)
    assert result.converged
    assert_close(result.params, in_memory.params, 1e-4)
    assert_close((result.history[:2], result.restarts[0]), (in_memory.history[:2], in_memory.restarts[0]), 1e-6)


def test_all_restarts_share_each_pass_and_new_batch_sizes_compile_nothing():
    jaxem.fit(MODEL, stream_of(X), key=KEY)
    passes = []

    def reusing_one_buffer():
        passes.append(None)
        buffer = np.empty((997, 3), np.float32)
        for start in range(0, len(X), 997):
            part = X[start : start + 997]
            buffer[: len(part)] = part
            yield buffer[: len(part)]

    with compilations() as seen:
        result = jaxem.fit(MODEL, jaxem.Stream(reusing_one_buffer), key=KEY)
    assert not seen and result.converged
    assert len(passes) == 3 + result.restarts.n_iter.max()
    assert_close(result.params, jaxem.fit(MODEL, stream_of(X), key=KEY).params, 1e-6)


def test_a_stream_sorted_by_cluster_gives_the_same_fit(in_memory):
    result = jaxem.fit(MODEL, stream_of(X[np.argsort(LABELS, stable=True)]), key=KEY)
    assert_close(ordered(result.params), ordered(in_memory.params), 1e-3)


def test_weighted_batches_on_a_mesh_equal_repeated_rows():
    data, mesh = np.where(WEIGHTS[:, None] > 0, X, np.nan), jax.make_mesh((2,), ("rows",), devices=jax.devices("cpu"))
    result = jaxem.fit(MODEL, stream_of(data, WEIGHTS), init=START, max_iter=3, mesh=mesh, **TEXTBOOK)
    assert_close(result.params, sklearn_steps(START, np.repeat(X, WEIGHTS.astype(int), 0), "full", 3), 2e-5)


def test_a_default_prior_and_labels_are_measured_on_all_batches():
    model = jaxem.Mixture(jaxem.Gaussian("diag"), 3, prior=jaxem.Prior())
    labels, start = np.where(np.arange(len(X)) % 9, -1, LABELS), start_near(CENTRES, "diag")
    stream = jaxem.Stream(lambda: (jaxem.Labelled(X[i : i + 5000], labels[i : i + 5000]) for i in (0, 5000, 10_000)))
    assert_close(jaxem.em_step(model, start, stream), jaxem.em_step(model, start, jaxem.Labelled(X, labels)), 1e-5)


def test_a_model_of_the_users_streams():
    stream = stream_of(np.arange(4), LINKAGE_COUNTS, sizes=(1,))
    assert jaxem.fit(Linkage(), stream, key=KEY).params == pytest.approx(LINKAGE_THETA, abs=1e-5)


@pytest.mark.parametrize("kind", ["stream", "memmap"])
def test_scores_go_into_the_users_array(kind, tmp_path):
    data, log_joint = stream_of(X) if kind == "stream" else on_disk(kind, tmp_path), scipy_log_joint(START, X)
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.float32, (len(X), 3))
    assert MODEL.posterior(START, data, out=out) is out
    assert_close(np.asarray(out), jax.nn.softmax(log_joint, 1), 1e-5)
    assert_close(MODEL.log_prob(START, data), np.logaddexp.reduce(log_joint, 1), 1e-5)
    assert (MODEL.predict(START, data, out=np.empty(len(X), np.int8)) == log_joint.argmax(1)).all()
    for length in (len(X) - 1, len(X) + 1):
        with pytest.raises(ValueError, match="out "):
            MODEL.log_prob(START, data, out=np.empty(length))
    with pytest.raises(TypeError, match="cannot hold"):
        MODEL.log_prob(START, data, out=np.empty(len(X), int))


def changing(*passes):
    versions = iter(passes)
    return jaxem.Stream(lambda: [next(versions, passes[-1])])


def spoilt(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: jaxem.Stream(lambda: []), "empty"),
        (lambda: jaxem.Stream(iter([X])), "spent"),
        (lambda: jaxem.Stream(lambda once=iter([X]): once), "spent"),  # noqa: B008
        (lambda: iter([X]), "Use jaxem.Stream"),
        (lambda: jaxem.Stream(lambda: [X, X[:, :2]]), "batch 1: The width changes"),
        (lambda: jaxem.Stream(lambda: [pd.DataFrame(X, columns=list(c)) for c in ("abc", "acb")]), "columns"),
        (lambda: jaxem.Stream(lambda: [X, *(pd.DataFrame(X, columns=list(c)) for c in ("abc", "acb"))]), "columns"),
        (lambda: changing(X, X, X, X[1:]), "changed length between passes: it had 12,001 rows, and now 12,000"),
        (lambda: jaxem.Stream(lambda: [pa.table(dict(zip(c, X.T, strict=True))) for c in ("abc", "acb")]), "columns"),
        (lambda: jaxem.Stream(lambda: X), "must return an iterator over batches"),
        (lambda: changing(X[1:], X), "changed length"),
        (lambda: stream_of(spoilt(X, (710, 2), np.nan)), "batch 3: .* NaN .* row 9, column 2"),
        (lambda: stream_of(X, spoilt(WEIGHTS, 710, -1)), "batch 3: sample_weight .* row 9 is negative"),
        (lambda: stream_of(X, 0 * WEIGHTS), "all zero"),
        (lambda: stream_of(X.astype(float) + 1.7e9), "float32 rounds column 0"),
        (lambda: stream_of(np.ones((9, 3)), sizes=(4,)), "1 distinct rows"),
        (lambda: jaxem.Stream(lambda: [(X, WEIGHTS)]), "weighted=True"),
        (lambda: jaxem.Stream(lambda: [X], weighted=True), "batch 0 is not"),
    ],
)
def test_a_bad_stream_is_named(make, words):
    with pytest.raises((ValueError, TypeError), match=words):
        jaxem.fit(MODEL, make(), key=KEY)


def test_a_nan_on_disk_is_named_by_its_row(tmp_path):
    data = on_disk("memmap", tmp_path, spoilt(X, (11_000, 1), np.nan))
    for call in (lambda: jaxem.fit(MODEL, data, key=KEY), lambda: MODEL.predict(START, data)):
        with pytest.raises(ValueError, match="row 11000, column 1"):
            call()


def test_what_cannot_stream_says_so():
    with pytest.raises(TypeError, match="inside jit"):
        jax.jit(lambda: jaxem.fit(MODEL, stream_of(X), key=KEY))()
    with pytest.raises(TypeError, match="goes back to the rows"):
        jaxem.fit(jaxem.DiscreteLatent(normal_log_joint, normal_init), stream_of(X), key=KEY)
    with pytest.raises(ValueError, match="carries its own weights"):
        jaxem.fit(MODEL, stream_of(X), sample_weight=WEIGHTS, key=KEY)
