"""Data as users hold it gives the fit of the clean array, or an error that names the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse

import jaxem
from tests.support import KEY, assert_close, assert_same_bits, blobs, mixture, ordered, start_near

BLOBS, _, CENTRES = blobs()
X = np.round(8 * BLOBS + 128).clip(0, 255)
MODEL, NAMES = mixture(), ["a", "b", "c"]


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


FORMS = {
    "int64": lambda x: x.astype(int),
    "float64": lambda x: x.astype(float),
    "long double": lambda x: x.astype(np.longdouble),
    "Fortran order": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "read-only": read_only,
    "byte-swapped": lambda x: x.astype(">f4"),
    "lists": lambda x: x.tolist(),
    "list of arrays": list,
    "objects": lambda x: x.astype(object),
    "masked": np.ma.masked_invalid,
    "jax": jnp.asarray,
    "pandas": lambda x: pd.DataFrame(x, columns=NAMES),
    "pandas nullable": lambda x: pd.DataFrame(x, columns=NAMES).astype({"a": "Int64", "b": "Float32", "c": "UInt8"}),
    "polars": lambda x: pl.DataFrame(x, schema=NAMES).cast({"a": pl.Int32}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_bits(form):
    clean, data = jaxem.fit(MODEL, X, key=KEY), FORMS[form](X)
    assert_same_bits(jaxem.fit(MODEL, data, key=KEY), clean)
    assert_same_bits(MODEL.log_prob(clean.params, data), MODEL.log_prob(clean.params, X))


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, jnp.bfloat16, bool])
def test_narrow_types_are_widened_chunk_by_chunk(dtype):
    data = (X > 128 if dtype is bool else X).astype(dtype)
    start = start_near(data[:3].astype(float), variance=100.0)
    assert_close(jaxem.em_step(MODEL, start, data), jaxem.em_step(MODEL, start, data.astype(np.float32)), 1e-6)


def test_narrow_types_can_start_a_fit_and_a_memmap_is_an_array(tmp_path):
    np.save(tmp_path / "x.npy", X.astype(np.uint8))
    result = jaxem.fit(MODEL, np.load(tmp_path / "x.npy", mmap_mode="r"), key=KEY)
    assert_close(ordered(result.params), ordered(jaxem.fit(MODEL, X, key=KEY).params), 1e-4)


def spoilt(value, dtype=float):
    data = X.astype(dtype)
    data[41, 2] = value
    return data


BAD_DATA = {
    "NaN": (spoilt(np.nan), r"NaN.* row 41, column 2"),
    "infinity": (spoilt(-np.inf), "infinity in row 41, column 2"),
    "on the device": (jnp.asarray(spoilt(np.nan)), r"NaN.* row 41, column 2"),
    "None": (spoilt(None, object).tolist(), r"NaN.* row 41, column 2"),
    "masked": (np.ma.masked_equal(spoilt(-9), -9), r"NaN.* row 41, column 2"),
    "masked rows": (list(np.ma.masked_equal(spoilt(-9), -9)), r"NaN.* row 41, column 2"),
    "a query": (pl.DataFrame(X, schema=NAMES).lazy(), r"LazyFrame.*collect"),
    "pandas NA": (pd.DataFrame(spoilt(np.nan), columns=NAMES).astype("Int64"), r"row 41, column 2 \('c'\)"),
    "polars null": (pl.DataFrame(spoilt(np.nan), schema=NAMES).fill_nan(None), r"row 41, column 2 \('c'\)"),
    "too large to square": (spoilt(1e30, np.float32), "row 41, column 2, which is too large"),
    "too large to hold": (spoilt(1e300), "row 41, column 2, which is too large"),
    "too small": (X * [1, 1e-25, 1], "column 1 .* too small"),
    "text": (spoilt("n/a", object).tolist(), "row 41, column 2 holds text"),
    "text column": (pd.DataFrame({"a": X[:, 0], "kind": "oak"}), "Column 'kind' is not numeric"),
    "polars text": (pl.DataFrame({"a": X[:2, 0], "kind": ["oak", "elm"]}), "Column 'kind' is not numeric"),
    "dates": (pd.DataFrame({"a": X[:, 0], "day": pd.Timestamp(0)}), "Column 'day' has type datetime"),
    "complex": (X.astype(complex), "complex"),
    "sparse": (scipy.sparse.csr_array(X), "sparse"),
    "ragged": ([[1.0, 2.0], [3.0]], "ragged"),
    "no rows": (X[:0], "no rows"),
    "no columns": (X[:, :0], "D ≥ 1"),
    "three axes": (X[None], r"shape \(N, D\)"),
    "fewer rows than K": (X[:2], "2 rows"),
    "fewer distinct rows than K": (np.tile(X[:2], (50_000, 1)), "2 distinct rows"),
    "a tuple of columns": (tuple(X.T), "not a tuple of arrays"),
    "a path": ("data.csv", "must be an array"),
}


@pytest.mark.parametrize("case", BAD_DATA)
def test_bad_data_is_named(case):
    data, words = BAD_DATA[case]
    with pytest.raises((ValueError, TypeError), match=words):
        jaxem.fit(MODEL, data, key=KEY)


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        (np.ones(599), r"shape \(600,\)"),
        (np.ones((600, 1)), r"shape \(600,\)"),
        (np.where(np.arange(600) == 7, -1, 1), "row 7 is negative"),
        (np.where(np.arange(600) == 7, np.nan, 1), "row 7 is nan"),
        (np.zeros(600), "all zero"),
        (np.full(600, 1e-30), "Divide it by its mean"),
    ],
)
def test_bad_weights_are_named(weights, words):
    with pytest.raises(ValueError, match=f"sample_weight.*{words}"):
        jaxem.fit(MODEL, X, key=KEY, sample_weight=weights)


def test_steps_and_scores_refuse_bad_input_too():
    start = start_near(CENTRES)
    for call in (MODEL.predict, MODEL.posterior, MODEL.log_prob, lambda *a: jaxem.em_step(MODEL, *a)):
        with pytest.raises(ValueError, match="row 41, column 2"):
            call(start, spoilt(np.nan))
        with pytest.raises(ValueError, match=r"has 2 columns.* for 3 columns"):
            call(start, X[:, :2])
    with pytest.raises(ValueError, match="negative"):
        jaxem.e_step(MODEL, start, X, -np.ones(600))
    assert jax.jit(MODEL.predict)(start, spoilt(np.nan))[41] == -1


@pytest.mark.parametrize("gap", [60, 86_400 * 30])
@pytest.mark.parametrize("dtype", [float, int])
def test_timestamps_that_float32_would_blur_are_refused(gap, dtype):
    rng = np.random.default_rng(0)
    seconds = 1.7e9 + gap * rng.integers(2, size=600) + 5 * rng.normal(size=600)
    with pytest.raises(ValueError, match=r"column 1 \('when'\).*Subtract an offset.*jax_enable_x64"):
        jaxem.fit(MODEL, pd.DataFrame({"x": X[:, 0], "when": seconds.astype(dtype)}), key=KEY)


def test_timestamps_fit_in_float64(float64):
    rng = np.random.default_rng(0)
    seconds = 1.7e9 + 60 * rng.integers(2, size=2000) + 5 * rng.normal(size=2000)
    params = ordered(jaxem.fit(mixture(k=2), seconds, key=KEY).params)
    np.testing.assert_allclose(params.components.means.ravel() - 1.7e9, [0, 60], atol=0.5)
    np.testing.assert_allclose(params.components.covariances.ravel(), 25, rtol=0.1)


def test_timestamps_are_refused_on_a_device_too():
    seconds = jnp.asarray(1_700_000_000 + np.random.default_rng(0).integers(600, size=200), jnp.int32)
    for model, data in ((MODEL, seconds), (jaxem.Mixture(jaxem.LinearRegression(), 1), (seconds, jnp.ones(200)))):
        with pytest.raises(ValueError, match="rounds column 0"):
            jaxem.fit(model, data, key=KEY)


def test_a_prior_can_hold_a_series(tmp_path):
    frame, start = pd.DataFrame(X, columns=NAMES), start_near(8 * CENTRES + 128)
    series, array = (
        jaxem.Mixture(jaxem.Gaussian(), 3, prior=jaxem.Prior(components=jaxem.NormalInverseWishart(mean, 50.0)))
        for mean in (frame.mean(), frame.mean().to_numpy())
    )
    assert_same_bits(jaxem.em_step(series, start, frame), jaxem.em_step(array, start, frame))
    jaxem.save(tmp_path / "model.npz", series, start)
    assert_same_bits(jaxem.load(tmp_path / "model.npz")[0], array)
