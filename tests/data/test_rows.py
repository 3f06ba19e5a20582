import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxem
from jaxem.data.census import census
from jaxem.data.convert import as_arrays, narrowed
from jaxem.data.placement import Placement, place
from jaxem.data.rows import Rows
from jaxem.data.sample import draw
from tests.support import KEY, TEXTBOOK, assert_close, assert_same_bits, blobs, mixture, start_near


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 300), st.integers(1, 320))
def test_chunks_visit_every_row_once(n, chunk_size):
    def both(x):
        rows = Rows(x, chunk_size=chunk_size)
        return rows.sum(lambda chunk, w: w @ chunk, 4), rows.map(lambda chunk: 2 * chunk, 4)

    total, doubled = jax.jit(both)(np.arange(1.0, n + 1))
    assert total == n * (n + 1) / 2
    np.testing.assert_array_equal(doubled, 2 * np.arange(1, n + 1))


def test_chunks_grow_with_the_size_of_their_sums():
    codes, lengths = np.arange(20_001) % 7_000, []

    def tally(chunk, weights):
        lengths.append(len(chunk))
        return jnp.zeros(50_000).at[chunk].add(weights)

    np.testing.assert_array_equal(Rows(codes, threaded=True).sum(tally, 8), np.bincount(codes, minlength=50_000))
    assert lengths[-1] > 5_000


def test_many_chunks_lose_nothing_to_rounding():
    x = np.full(200_000, 0.1, np.float32)
    assert abs(np.cumsum(x)[-1] / 20_000 - 1) > 1e-4
    assert Rows(x, chunk_size=1).sum(lambda chunk, w: w @ chunk, 4) == pytest.approx(20_000, 2e-7)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.slow
def test_working_memory_does_not_grow_with_the_rows(weighted):
    model = mixture(k=16)

    def job(x, weights):
        params = jaxem.fit(model, x, key=KEY, sample_weight=weights).params
        return model.sample(params, KEY, 1) if weighted else model.posterior(params, x)

    x, weights = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((10**9, 8), (10**9,)))
    memory = jax.jit(job).lower(x, weights if weighted else None).compile().memory_analysis()
    assert memory.temp_size_in_bytes < (64 << 20 if jax.default_backend() == "cpu" else 1 << 30)


def test_integer_weights_equal_repeated_rows():
    X, _, centres = blobs()
    counts, options = np.random.default_rng(0).integers(4, size=len(X)), {"init": start_near(centres), "max_iter": 9}
    weighted = jaxem.fit(mixture(), X, sample_weight=counts, **options, **TEXTBOOK)
    assert_close(weighted, jaxem.fit(mixture(), np.repeat(X, counts, axis=0), **options, **TEXTBOOK), 1e-5)


@pytest.mark.parametrize("n", [600, 100_000])
@pytest.mark.slow
def test_a_row_of_weight_zero_affects_nothing(n):
    X, weights = blobs(n)[0], np.ones(n)
    weights[[0, 17, n - 1]] = 0
    clean = jaxem.fit(mixture(), X, key=KEY, sample_weight=weights)
    for junk in (1e30, np.nan, -np.inf, 1e300):
        dirty = np.where(weights[:, None] > 0, X.astype(float), junk)
        assert_same_bits(jaxem.fit(mixture(), dirty, key=KEY, sample_weight=weights), clean)
    for scale in (1e-15, 1e15):
        scaled = jaxem.fit(mixture(), X, key=KEY, sample_weight=scale * weights)
        assert scaled.converged and scaled.log_likelihood / scale == pytest.approx(float(clean.log_likelihood), 1e-5)


def sample_of(x, weights, devices):
    mesh = devices and jax.make_mesh((devices,), ("rows",), devices=jax.devices("cpu"))
    shards = place(narrowed(as_arrays(x, weights)), Placement(mesh))
    return jax.jit(lambda s: s.run(lambda rows: draw(rows, len(x), census(rows, len(x)), KEY, 1000)))(shards)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_sample_follows_the_weights_on_any_number_of_devices(weighted):
    x = np.arange(600_001)
    weights = np.select([x < 100_000, x > 500_000], [1.0, 3.0]) if weighted else None
    rows, shares = sample_of(x, weights, None)
    # Rounding in the cumulative weight can move a pick to the next row.
    np.testing.assert_allclose(sample_of(x, weights, 8)[0], rows, atol=int(weighted))
    assert shares.sum() == pytest.approx(400_001 if weighted else 600_001, 1e-5)
    expected = [250, 0, 0, 0, 0, 750] if weighted else [1000 / 6] * 6
    np.testing.assert_allclose(np.histogram(rows, np.arange(7) * 100_000 + 0.5)[0], expected, atol=1.5)
