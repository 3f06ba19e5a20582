import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxem
from jaxem.data.dataset import Dataset
from jaxem.data.placement import Placement, place
from tests.support import KEY, TEXTBOOK, assert_close, blobs, mixture, start_near

X, _, CENTRES = blobs(30_001)
MODEL, START = mixture(), start_near(CENTRES)


def cpu_mesh(*shape, kind=AxisType.Explicit):
    return jax.make_mesh(shape, ("rows", "more")[: len(shape)], (kind,) * len(shape), devices=jax.devices("cpu"))


@pytest.mark.parametrize(("devices", "kind"), [(1, AxisType.Explicit), (2, AxisType.Auto), (8, AxisType.Explicit)])
@pytest.mark.slow
def test_any_number_of_devices_gives_the_same_fit(devices, kind):
    alone, spread = (
        jaxem.fit(MODEL, X, key=KEY, mesh=mesh, max_iter=40, **TEXTBOOK)
        for mesh in (None, cpu_mesh(devices, kind=kind))
    )
    assert_close(spread.params, alone.params, 5e-5)
    assert_close(spread.restarts.lower_bound[:3], alone.restarts.lower_bound[:3], 1e-6)
    assert (MODEL.predict(spread.params, jax.device_put(X, jax.devices()[0])) >= 0).all()


@pytest.mark.parametrize("n", [5, 1003])
def test_weights_with_whole_shards_of_nothing(n):
    weights = np.arange(n) * (np.arange(n) > n // 3)
    dirty = np.where(weights[:, None] > 0, X[:n], np.nan)
    assert_close(
        jaxem.e_step(MODEL, START, dirty, weights, mesh=cpu_mesh(4, 2)),
        jaxem.e_step(MODEL, START, X[:n], weights),
        1e-4,
    )


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_sharded_data_is_used_as_it_lies(kind):
    mesh, rows = cpu_mesh(8, kind=kind), X[:30_000]
    sharded = jax.device_put(rows, NamedSharding(mesh, PartitionSpec("rows")))
    assert_close(jaxem.em_step(MODEL, START, sharded), jaxem.em_step(MODEL, START, rows), 1e-5)
    scores = MODEL.log_prob(START, sharded)
    assert scores.sharding.is_equivalent_to(NamedSharding(mesh, PartitionSpec("rows")), 1)
    assert_close(scores, MODEL.log_prob(START, rows), 1e-5)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.slow
def test_a_pass_has_one_collective(kind):
    mesh = cpu_mesh(8, kind=kind)
    sharded = jax.device_put(X[:30_000], NamedSharding(mesh, PartitionSpec("rows")))
    program = jax.jit(lambda x: jaxem.fit(MODEL, x, key=KEY, mesh=mesh)).lower(sharded).compile()
    collectives = re.findall(r" (?:all-\w+|collective-\w+)\S*\(.*op_name=\S*", program.as_text())
    assert len([line for line in collectives if "while/body" in line]) == 1
    assert program(sharded).converged


def test_rows_that_do_not_divide_inside_jit():
    mesh = cpu_mesh(8)
    with jax.set_mesh(mesh):
        spread = jax.jit(lambda x: jaxem.em_step(MODEL, START, x, mesh=mesh))(X)
    assert_close(spread, jaxem.em_step(MODEL, START, X), 1e-5)


@pytest.mark.slow
def test_a_second_axis_spreads_the_restarts():
    X, model = blobs(1001)[0], mixture("diag")
    mesh = jax.make_mesh((2, 4), ("rows", "other"), devices=jax.devices("cpu"))
    shards = place(Dataset(X), Placement(mesh), restarts=True)
    assert (shards.axes, shards.lanes) == (("rows",), ("other",))
    spread, alone = (jaxem.fit(model, X, key=KEY, n_init=7, max_iter=4, mesh=m, **TEXTBOOK) for m in (mesh, None))
    assert len(np.unique(alone.restarts.lower_bound)) > 2
    assert_close(spread, alone, 1e-5)
