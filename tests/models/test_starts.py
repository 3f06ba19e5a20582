import jax
import jax.numpy as jnp
from sklearn.metrics import adjusted_rand_score

from jaxem.models.starts import partition
from tests.support import blobs


def test_the_first_start_finds_every_one_of_many_clusters_where_seeds_alone_do_not():
    X, truth, _ = blobs(4000, 40, 30, spread=2.0)
    labels = jax.jit(lambda seed, index: partition(jax.random.key(seed), jnp.array(X), jnp.ones(len(X)), 30, index))
    refined, seeded = ([adjusted_rand_score(labels(seed, index), truth) for seed in range(5)] for index in (0, 1))
    assert min(refined) > 0.99
    assert max(seeded) < 0.9
