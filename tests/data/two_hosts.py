"""One of two processes. It prints what each of several fits gave, as JSON."""

import json
import sys

import jax

PORT, PROCESS = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(f"127.0.0.1:{PORT}", 2, PROCESS, coordinator_bind_address=f"127.0.0.1:{PORT}")

import numpy as np  # noqa: E402

import jaxem  # noqa: E402
from jaxem.engine import driver  # noqa: E402
from tests.support import KEY, blobs, mixture, ordered, stream_of  # noqa: E402

# Left to itself, each process would pause the loop at other turns.
driver._FIRST_TURNS, driver._SECONDS = 2, (1e3, 1e-3)[PROCESS]

X, labels, _ = blobs(1001)
mine = np.split(X[np.argsort(labels)], [150])[PROCESS]
mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("rows", "restarts"))
spoilt = np.where((np.arange(len(mine)) == 7)[:, None] & (PROCESS == 1), np.nan, mine)


def outcome(data, key=KEY, tol=1e-9, **options):
    try:
        result = jaxem.fit(mixture("diag"), data, key=key, tol=tol, mesh=mesh, **options)
    except ValueError as error:
        return str(error)
    return [leaf.tolist() for leaf in jax.tree.leaves((ordered(result.params), result.log_likelihood))]


def inside_jit():
    rows = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("rows")), X[500 * PROCESS :][:500])
    return float(jax.jit(lambda x: jaxem.fit(mixture("diag", 1), x, key=KEY, n_init=1, mesh=mesh).log_likelihood)(rows))


checkpoint = f"{sys.argv[3]}/only_{PROCESS}.npz"
outcomes = {
    "arrays": outcome(mine, checkpoint=checkpoint),
    "resumed": outcome(mine, checkpoint=checkpoint),
    "streams": outcome(stream_of(mine, sizes=(100,) * 3 * PROCESS + (9,))),
    "mixed": outcome(stream_of(mine) if PROCESS else mine),
    "jit": inside_jit(),
    "nan": outcome(spoilt),
    "nan in a stream": outcome(stream_of(spoilt)),
    "text": outcome([["a"] * 3] if PROCESS else mine),
    "width": outcome(mine[:, PROCESS:]),
    "empty stream": outcome(jaxem.Stream(lambda: [] if PROCESS else [mine])),
    "key": outcome(mine, key=jax.random.key(PROCESS)),
    "argument": outcome(mine, tol=-PROCESS),
}
print(json.dumps(outcomes))
