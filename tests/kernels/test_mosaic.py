"""The Mosaic GPU kernels against float64, in the interpreter and on a card, and their lowering for CUDA."""

import contextlib
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxem.kernels import mosaic
from jaxem.kernels.forms import Centred, Moments, Polynomial
from jaxem.kernels.mosaic import availability, formats
from jaxem.kernels.mosaic.plans import plan_for

Form = Polynomial | Centred
# The library's limit on the error of the log-likelihood per row, and of a covariance in its whitened frame.
LIMIT = 1e-4
# Far outliers make a log-likelihood so large that float32 cannot hold it to LIMIT. This is eight of its roundings.
FLOAT32_LIMIT = 2.0**-21
# The float64 answer takes this many rows at a time, to bound its memory.
CHUNK = 1 << 14


class Shape(NamedTuple):
    form: str
    kind: str
    rows: int
    dims: int
    components: int
    restarts: int = 1

    def __str__(self) -> str:
        return "-".join(map(str, self))

    def abstract_form(self, *leading: int, dtype: Any = jnp.float32) -> Any:
        k, d = self.components, self.dims
        arrays: list[Any] = [jax.ShapeDtypeStruct((*leading, k, *s), dtype) for s in [(), (d,), (d, d)]]
        bias, vectors, matrices = arrays
        second: Any = {"full": matrices, "diagonal": vectors, "linear": None}[self.kind]
        return Polynomial(bias, vectors, second) if self.form == "feature" else Centred(bias, vectors, second, second)


ONE_PASS = Shape("feature", "full", 100, 5, 3, restarts=3)
TWO_PASSES = Shape("feature", "diagonal", 100, 70, 3, restarts=2)
CENTRED_FULL = Shape("centred", "full", 100, 11, 3, restarts=2)
CENTRED_DIAGONAL = Shape("centred", "diagonal", 100, 20, 3, restarts=2)
EACH_KERNEL = [ONE_PASS, TWO_PASSES, CENTRED_FULL, CENTRED_DIAGONAL]
ODD_SHAPES = [
    Shape("feature", "diagonal", 1, 1, 1),
    Shape("feature", "full", 70, 19, 5),  # An odd number of groups.
    Shape("feature", "full", 70, 13, 20, restarts=3),  # An odd number of tiles, and a half-empty panel.
    Shape("feature", "diagonal", 100, 33, 9, restarts=5),  # Two tiles and two panels in one pass.
    Shape("feature", "linear", 100, 11, 70, restarts=2),  # A restart spans two panels.
    Shape("centred", "full", 100, 70, 2),
    Shape("centred", "diagonal", 1, 70, 2),
]
WORKLOADS = {
    "narrow": Shape("feature", "full", 2**23, 8, 16),
    "full": Shape("feature", "full", 2**21, 32, 64),
    "wide": Shape("feature", "full", 2**19, 128, 32),
    "wide-centred": Shape("centred", "full", 2**19, 128, 32),
    "diag": Shape("feature", "diagonal", 2**22, 32, 64),
    "diag-centred": Shape("centred", "diagonal", 2**20, 64, 10),
    "codebook": Shape("feature", "diagonal", 2**20, 128, 1024),
    "stiff": Shape("centred", "full", 2**20, 64, 32),
    "tied": Shape("feature", "linear", 2**22 - 1, 32, 64),
    "4-restarts": Shape("feature", "full", 2**23, 8, 16, restarts=4),
    "64-restarts": Shape("feature", "full", 2**17, 8, 8, restarts=64),
}


@dataclass(frozen=True)
class Problem:
    """Gaussians with a leading axis of restarts, rows, and the factors that whiten the clusters of those rows."""

    shape: Shape
    log_priors: np.ndarray
    means: np.ndarray
    roots: np.ndarray
    x: np.ndarray
    weights: np.ndarray
    frames: np.ndarray

    def form(self) -> Form:
        whiten = np.linalg.inv(self.roots)
        bias = self.log_priors + np.log(np.diagonal(whiten, 0, -2, -1)).sum(-1)

        def own(matrices: np.ndarray) -> Any:
            return {"full": matrices, "diagonal": np.diagonal(matrices, 0, -2, -1), "linear": None}[self.shape.kind]

        precision = whiten.mT @ whiten
        linear = np.einsum("rkij,rkj->rki", precision, self.means)
        arrays: Any = bias, self.means, own(whiten), own(self.roots)
        if self.shape.form == "feature":
            arrays = bias - 0.5 * (linear * self.means).sum(-1), linear, own(-0.5 * precision)
        return jax.tree.map(np.float32, (Polynomial if self.shape.form == "feature" else Centred)(*arrays))

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        return self.x.astype(np.float32), self.weights.astype(np.float32)

    def in_units(self, unit: Any, offset: Any = 0.0) -> "Problem":
        """The same problem after x → unit × (x + offset)."""
        unit = np.broadcast_to(unit, self.shape.dims)
        means, x = (self.means + offset) * unit, (self.x + offset) * unit
        return replace(self, means=means, x=x, roots=unit[:, None] * self.roots, frames=self.frames / unit)


def ordinary(shape: Shape) -> Problem:
    """Overlapping clusters, uneven weights of which some are zero, and restarts near the truth."""
    rng, (_, kind, n, d, k, restarts) = np.random.default_rng(0), shape
    means = rng.normal(size=(k, d)) * 2 / d**0.5
    roots = np.eye(d) * np.exp(0.1 * rng.normal(size=(k, 1, d)))
    if kind == "full":
        roots += np.tril(rng.normal(size=(k, d, d)), -1) * 0.3 / d**0.5
    x = rng.normal(size=(n, d))
    for c in range(k):
        x[c::k] = x[c::k] @ roots[c].T + means[c]
    weights = rng.uniform(0.1, 3, n) * (np.arange(n) % 7 != 6)
    starts = means + rng.normal(size=(restarts, k, d)) * 0.3 / d**0.5
    log_priors = np.log(rng.dirichlet(np.full(k, 10), restarts))
    return Problem(shape, log_priors, starts, np.stack([roots] * restarts), x, weights, np.linalg.inv(roots))


def changed(a: np.ndarray, index: Any, value: Any) -> np.ndarray:
    a = a.copy()
    a[index] = value
    return a


def tiny_variance(p: Problem) -> Problem:
    """The first cluster shrinks towards the origin, until its variance is 1e-14 of the data's."""
    k, unit = p.shape.components, 1e-7
    return replace(
        p,
        x=changed(p.x, np.s_[::k], p.x[::k] * unit),
        means=changed(p.means, np.s_[:, 0], p.means[:, 0] * unit),
        roots=changed(p.roots, np.s_[:, 0], p.roots[:, 0] * unit),
        frames=changed(p.frames, 0, p.frames[0] / unit),
    )


def correlated(p: Problem) -> Problem:
    """Variances over three decades, along axes that are rotated if the covariances are full."""
    d = p.shape.dims
    axes = np.linalg.qr(np.random.default_rng(1).normal(size=(d, d)))[0] if p.shape.kind == "full" else np.eye(d)
    mixing = axes * np.logspace(0, -1.5, d)
    roots = np.linalg.cholesky(mixing @ p.roots @ p.roots.mT @ mixing.T)
    return replace(p, x=p.x @ mixing.T, means=p.means @ mixing.T, roots=roots, frames=np.linalg.inv(roots[0]))


def broad_start(p: Problem) -> Problem:
    tight = p.in_units(1e-5)
    return replace(tight, roots=p.roots)


HARD_CASES: dict[str, Callable[[Problem], Problem]] = {
    "ordinary": lambda p: p,
    "far-outlier": lambda p: replace(p, x=changed(p.x, (1, 0), 1e6)),
    "outlier-of-no-weight": lambda p: replace(p, x=changed(p.x, 1, 1e6), weights=changed(p.weights, 1, 0)),
    "little-mass": lambda p: replace(p, log_priors=changed(p.log_priors, (0, 1), -12)),
    "almost-no-mass": lambda p: replace(p, log_priors=changed(p.log_priors, (0, 1), -50)),
    "absent": lambda p: replace(p, log_priors=changed(p.log_priors, (0, 0), -np.inf)),
    "tiny-variance": tiny_variance,
    "broad-start": broad_start,
    "tiny-weights": lambda p: replace(p, weights=p.weights * 1e-20),
    "mixed-weights": lambda p: replace(p, weights=p.weights * np.where(np.arange(len(p.x)) % 2, 1e20, 1e-20)),
    "no-weight": lambda p: replace(p, weights=0 * p.weights),
}
RAW_CASES: dict[str, Callable[[Problem], Problem]] = {
    "mixed-units": lambda p: p.in_units(np.logspace(-12, 12, p.shape.dims)),
    "correlated": correlated,
    "large-offset": lambda p: p.in_units(1.0, offset=1e5),
    "tight-start": lambda p: replace(p, roots=p.roots * 1e-6),
}


@jax.jit
def exact_moments(form: Any, x: Any, weights: Any) -> Moments:
    """One restart's moments in float64, from their definitions."""
    form, x, weights = jax.tree.map(lambda a: a.astype(jnp.float64), (form, x, weights))
    centred = isinstance(form, Centred)
    matrices = form.whiten if centred else form.quadratic
    full = matrices is not None and matrices.ndim == 3
    offsets = x - form.means[:, None] if centred else x
    if centred:
        logits = -0.5 * jnp.square(offsets @ matrices.mT if full else offsets * matrices[:, None]).sum(2)
    elif full:
        logits = form.linear @ x.T + (x @ matrices * x).sum(2)
    else:
        logits = form.linear @ x.T + (0 if matrices is None else matrices @ (x * x).T)
    logits += form.bias[:, None]
    likelihoods = jax.nn.logsumexp(logits, 0)
    r = jnp.exp(logits - likelihoods) * weights
    if not centred and not full:
        return Moments(weights @ likelihoods, r.sum(1), r @ x, None if matrices is None else r @ (x * x))
    weighted = r[..., None] * offsets
    second = weighted.mT @ offsets if full else (weighted * offsets).sum(1)
    return Moments(weights @ likelihoods, r.sum(1), weighted.sum(1), second)


def whitened(moments: Any, frames: np.ndarray, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The means and covariances of the kept components. Those that a form lacks are given as zeros."""
    mass, frames = moments.mass[kept, None], frames[kept]
    means = moments.first[kept] / mass
    covariances = np.zeros_like(frames)
    if moments.second is not None and moments.second.ndim == 3:
        covariances = moments.second[kept] / mass[..., None] - means[:, :, None] * means[:, None]
    elif moments.second is not None:
        covariances = (moments.second[kept] / mass - means**2)[..., None] * np.eye(means.shape[1])
    return np.einsum("kij,kj->ki", frames, means), frames @ covariances @ frames.mT


def errors(problem: Problem, result: Moments, restart: int) -> dict[str, float]:
    """Each error of one restart, to be compared with LIMIT."""
    form, got = jax.tree.map(lambda a: np.asarray(a[restart], np.float64), (problem.form(), result))
    x, weights = problem.data()
    with jax.enable_x64(True):
        form = jax.device_put(form)
        chunks = [exact_moments(form, x[i : i + CHUNK], weights[i : i + CHUNK]) for i in range(0, len(x), CHUNK)]
    want = jax.tree.map(lambda *terms: sum(terms), *jax.device_get(chunks))
    assert jax.tree.map(np.shape, got) == jax.tree.map(np.shape, want)
    assert all(np.isfinite(a).all() for a in jax.tree.leaves(got))
    tiny = float(np.finfo(np.float32).tiny)
    kept = want.mass > tiny
    assert not got.mass[~kept].any()
    (means, covariances), (true_means, true_covariances) = (whitened(m, problem.frames, kept) for m in (got, want))
    # A component that takes in a far outlier is judged by its new spread.
    spread = np.sqrt(np.maximum(np.diagonal(true_covariances, 0, 1, 2), 1))
    size = max(weights.sum(dtype=np.float64), abs(want.log_likelihood) * FLOAT32_LIMIT / LIMIT, tiny)
    return {
        "log_likelihood": abs(got.log_likelihood - want.log_likelihood) / size,
        "mass": abs(got.mass[kept] / want.mass[kept] - 1).max(initial=0),
        "mean": (abs(means - true_means) / spread).max(initial=0),
        "covariance": (abs(covariances - true_covariances) / spread[:, None] / spread[..., None]).max(initial=0),
    }


def assert_accurate(problem: Problem, result: Moments) -> None:
    for restart in range(problem.shape.restarts):
        found = errors(problem, result, restart)
        print(problem.shape, restart, {name: f"{error:.0e}" for name, error in found.items()})
        assert all(error < LIMIT for error in found.values()), found


def moments(form: Form, x: Any, weights: Any) -> Moments:
    if isinstance(form, Polynomial):
        return mosaic.feature_moments(form, x, weights)
    return mosaic.centred_moments(form, x, weights)


over_restarts = partial(jax.vmap, in_axes=(0, None, None))
compiled = jax.jit(over_restarts(moments))


@contextlib.contextmanager
def kernels_in(context: contextlib.AbstractContextManager[None]) -> Iterator[None]:
    with context, jax.enable_x64(False):
        if reason := mosaic.obstacle(ONE_PASS.abstract_form()):
            pytest.skip(reason)
        yield


@pytest.fixture(params=["interpreter", pytest.param("card", marks=pytest.mark.gpu)])
def device(request: pytest.FixtureRequest) -> Iterator[None]:
    with kernels_in(mosaic.interpreted() if request.param == "interpreter" else contextlib.nullcontext()):
        yield


@pytest.fixture
def absent_card() -> Iterator[None]:
    with kernels_in(mosaic.without_card()):
        yield


@pytest.fixture
def narrow_format_only(monkeypatch: pytest.MonkeyPatch) -> None:
    """Makes the wide format too coarse to pass, so that a needless fall back to it fails a test."""
    monkeypatch.setattr(formats, "WIDE", formats.WIDE._replace(parts=1))


def fresh(function: Callable[..., Moments]) -> Callable[..., Moments]:
    """`jit`, without the traces of other tests."""
    return jax.jit(lambda *arguments: function(*arguments))


@pytest.mark.usefixtures("device")
@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning:jax")  # The interpreter, when float16 overflows.
class TestValues:
    @pytest.mark.usefixtures("narrow_format_only")
    @pytest.mark.parametrize("shape", ODD_SHAPES, ids=str)
    def test_odd_shapes(self, shape: Shape) -> None:
        problem = ordinary(shape)
        assert_accurate(problem, fresh(over_restarts(moments))(problem.form(), *problem.data()))

    @pytest.mark.parametrize("case", HARD_CASES)
    @pytest.mark.parametrize("shape", EACH_KERNEL, ids=str)
    def test_hard_cases(self, shape: Shape, case: str) -> None:
        problem = HARD_CASES[case](ordinary(shape))
        assert_accurate(problem, compiled(problem.form(), *problem.data()))

    @pytest.mark.parametrize("case", RAW_CASES)
    @pytest.mark.parametrize("shape", [CENTRED_FULL, CENTRED_DIAGONAL], ids=str)
    def test_raw_data(self, shape: Shape, case: str) -> None:
        problem = RAW_CASES[case](ordinary(shape))
        assert_accurate(problem, compiled(problem.form(), *problem.data()))

    @pytest.mark.parametrize("value", [np.nan, np.inf])
    @pytest.mark.parametrize("shape", EACH_KERNEL, ids=str)
    def test_a_bad_row_spoils_every_restart(self, shape: Shape, value: float) -> None:
        problem = ordinary(shape)
        x, weights = problem.data()
        assert not np.isfinite(compiled(problem.form(), changed(x, (3, -1), value), weights).log_likelihood).any()

    @pytest.mark.parametrize("shape", EACH_KERNEL, ids=str)
    def test_a_bad_form_spoils_only_its_restart(self, shape: Shape) -> None:
        problem = ordinary(shape)
        leaves, structure = jax.tree.flatten(problem.form())
        for i, leaf in enumerate(leaves):
            bad = changed(leaf, (0,) * leaf.ndim, np.nan)
            result = compiled(jax.tree.unflatten(structure, [*leaves[:i], bad, *leaves[i + 1 :]]), *problem.data())
            assert not np.isfinite(result.log_likelihood[0])
            assert all(error < LIMIT for error in errors(problem, result, 1).values())

    def test_blocks_take_uneven_shares_of_the_rows(self, monkeypatch: pytest.MonkeyPatch) -> None:
        monkeypatch.setattr("jaxem.kernels.mosaic.sweeps._BLOCKS", 3)
        problem = ordinary(Shape("centred", "diagonal", 500, 33, 1))
        assert_accurate(problem, fresh(over_restarts(moments))(problem.form(), *problem.data()))

    @pytest.mark.usefixtures("narrow_format_only")
    def test_vmap_over_rows_and_nested_vmap(self) -> None:
        problem = ordinary(Shape("feature", "linear", 50, 3, 2, restarts=4))
        problems = [problem, replace(problem, x=-problem.x)]
        square = jax.tree.map(lambda a: a.reshape(2, 2, *a.shape[1:]), problem.form())
        function = jax.vmap(over_restarts(over_restarts(moments)), in_axes=(None, 0, None))
        result = fresh(function)(square, np.stack([p.data()[0] for p in problems]), problem.data()[1])
        for i, own in enumerate(problems):
            assert_accurate(own, jax.tree.map(lambda a, i=i: lax.collapse(a[i], 0, 2), result))


@pytest.mark.gpu
@pytest.mark.parametrize("outlier", [False, True], ids=["float16", "bfloat16"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_at_full_size(name: str, outlier: bool, request: pytest.FixtureRequest) -> None:
    with kernels_in(contextlib.nullcontext()):
        problem = ordinary(WORKLOADS[name])
        if name == "stiff":
            problem = correlated(problem)
        if outlier:
            problem = HARD_CASES["outlier-of-no-weight"](problem)
        else:
            request.getfixturevalue("narrow_format_only")
        run = partial(fresh(over_restarts(moments)), *jax.device_put((problem.form(), *problem.data())))
        result = run()
        for _ in range(10):  # A race would show as a change of bits.
            jax.tree.map(np.testing.assert_array_equal, run(), result)
        assert_accurate(problem, result)


def launches(function: Callable[..., Any], shape: Shape, *leading: int) -> int:
    """Lowers for CUDA, which checks each kernel's layouts and shared memory, and counts the kernels."""
    data = (jax.ShapeDtypeStruct(s, jnp.float32) for s in [(shape.rows, shape.dims), (shape.rows,)])
    traced = fresh(function).trace(shape.abstract_form(*leading), *data)  # type: ignore[attr-defined]
    return traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic_gpu")


@pytest.mark.usefixtures("absent_card")
class TestLowering:
    @pytest.mark.parametrize("shape", [*WORKLOADS.values(), ODD_SHAPES[0], ODD_SHAPES[3], CENTRED_FULL], ids=str)
    def test_restarts_share_their_launches(self, shape: Shape) -> None:
        plan = plan_for(shape.abstract_form())
        passes, tries = 1 if getattr(plan, "fused", False) else 2, 1 if plan.name == "centred/diagonal" else 2
        assert launches(over_restarts(moments), shape, shape.restarts) == passes * tries

    def test_inside_control_flow_and_shard_map(self) -> None:
        mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("rows",))
        whole, split = jax.P(), jax.P("rows")

        @partial(jax.shard_map, mesh=mesh, in_specs=(whole, split, split), out_specs=whole, check_vma=False)
        def climb(forms: Polynomial, x: jax.Array, weights: jax.Array) -> jax.Array:
            def bound(form: Polynomial) -> jax.Array:
                chunks = x.reshape(2, -1, x.shape[1]), weights.reshape(2, -1)
                return lax.psum(lax.map(lambda chunk: moments(form, *chunk).log_likelihood, chunks).sum(), "rows")

            def run(form: Polynomial) -> Any:
                return lax.while_loop(lambda b: b < 0, lambda b: lax.cond(x[0, 0] > 0, bound, lambda _: b, form), -1.0)

            return jax.vmap(run)(forms)

        assert launches(climb, Shape("feature", "linear", 100, 3, 2), 4) == 2


class TestAvailability:
    def test_importing_leaves_pallas_alone(self) -> None:
        code = "import sys, jaxem.kernels.mosaic; assert 'jax.experimental.pallas' not in sys.modules"
        subprocess.run([sys.executable, "-c", code], check=True)

    def test_obstacles_name_their_cause(self, monkeypatch: pytest.MonkeyPatch) -> None:
        form = ONE_PASS.abstract_form()
        monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
        with jax.default_device("cpu"):
            assert "compute capability 9.0" in str(mosaic.obstacle(form))
        with mosaic.interpreted():
            assert "0.12.2 or later in the interpreter" in str(mosaic.obstacle(form))
        with mosaic.without_card():
            assert mosaic.obstacle(form) is None
            assert "float64" in str(mosaic.obstacle(ONE_PASS.abstract_form(dtype=np.float64)))
            monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
            assert "0.11.2 or later" in str(mosaic.obstacle(form))

    def test_each_context_has_its_own_trace(self) -> None:
        traces: list[bool] = []
        function = jax.jit(lambda: traces.append(availability.is_interpreted()))
        contexts: list[Any] = [contextlib.nullcontext, mosaic.interpreted, mosaic.without_card]
        for context in contexts * 2:
            with context():
                function()
        assert traces == [False, True, False]

    def test_a_proof_holds_for_one_kernel_and_one_version(self, monkeypatch: pytest.MonkeyPatch) -> None:
        table = {jax.__version__: {"feature/full/one pass"}, "0.0.0": {"centred/full"}}
        monkeypatch.setattr(availability, "PROVEN", table)
        assert mosaic.proven(ONE_PASS.abstract_form())
        assert not mosaic.proven(WORKLOADS["full"].abstract_form())
        assert not mosaic.proven(CENTRED_FULL.abstract_form())

    def test_only_two_passes_store_something_for_each_component(self) -> None:
        assert mosaic.row_bytes(WORKLOADS["diag"].abstract_form()) < 4 * 64
        assert mosaic.row_bytes(WORKLOADS["codebook"].abstract_form()) > 4 * 1024
        assert mosaic.row_bytes(WORKLOADS["stiff"].abstract_form()) > 4 * (64 + 32)
