"""Two real processes on loopback, with unequal rows that are sorted by cluster."""

import json
import socket
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxem
from tests.support import KEY, assert_close, blobs, mixture, ordered, python

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    script, folder = Path(__file__).with_name("two_hosts.py"), tmp_path_factory.mktemp("hosts")
    processes = [python(script, port, number, folder) for number in range(2)]
    try:
        outputs = [process.communicate(timeout=240) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], outputs
    return [json.loads(out.splitlines()[-1]) for out, _ in outputs]


@pytest.mark.parametrize("case", ["arrays", "resumed", "streams", "mixed"])
def test_all_processes_get_the_fit_of_all_rows(outcomes, case):
    alone = jaxem.fit(mixture("diag"), blobs(1001)[0], key=KEY, tol=1e-9)
    assert outcomes[0][case] == outcomes[1][case]
    expected = jax.tree.leaves((ordered(alone.params), alone.log_likelihood))
    assert_close([np.array(leaf) for leaf in outcomes[0][case]], expected, 1e-4)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("nan", "row 7, column 0"),
        ("nan in a stream", "batch 0"),
        ("text", "not numeric"),
        ("width", "same kind of rows"),
        ("empty stream", "empty"),
        ("key", "same key"),
        ("argument", "tol must be"),
    ],
)
def test_bad_input_in_one_process_raises_in_both(outcomes, case, words):
    assert words in outcomes[0][case] and words in outcomes[1][case]


def test_inside_jit_the_arrays_are_global(outcomes):
    expected = -500 * np.log(2 * np.pi * np.e * blobs(1001)[0][:1000].var(0)).sum()
    assert outcomes[0]["jit"] == outcomes[1]["jit"] == pytest.approx(expected, 1e-5)
