import jax
import jax.numpy as jnp
import numpy as np
from sklearn.metrics import adjusted_rand_score

from jaxem.data.rows import Rows
from jaxem.models.starts import farthest_rows, partition
from tests.support import blobs


def test_the_first_start_finds_every_one_of_many_clusters_where_seeds_alone_do_not():
    X, truth, _ = blobs(4000, 40, 30, spread=2.0)
    labels = jax.jit(lambda seed, index: partition(jax.random.key(seed), jnp.array(X), jnp.ones(len(X)), 30, index))
    refined, seeded = ([adjusted_rand_score(labels(seed, index), truth) for seed in range(5)] for index in (0, 1))
    assert min(refined) > 0.99
    assert max(seeded) < 0.9


def test_the_farthest_rows_of_a_long_chunk_are_found_wherever_they_lie():
    x = np.random.default_rng(0).normal(size=(50_001, 1)).astype(np.float32)
    x[[*range(700, 705), -1]] *= 100
    sample = Rows(jnp.array([[-1.0], [1.0]] * 8))
    found = farthest_rows(sample, Rows(x, chunk_size=len(x)), 16).rows[0]
    np.testing.assert_array_equal(found, x[np.argsort(-np.abs(x[:, 0]))[:16]])
