"""Any model on any awkward data gives a finite fit with a truthful status, or a clear error."""

import random

import jax
import numpy as np
import pytest

import jaxem
from jaxem import Gaussian, Mixture, Status
from tests.support import KEY, TEXTBOOK

ROWS, DIMS = 60, 3
# Drawn evenly and by seed alone. Hypothesis favours simple cases, and its draws change with the code under test.
N_CASES = 100


def with_gaps(x):
    return np.where(np.arange(x.size).reshape(x.shape) % 7 == 6, np.nan, x)


def counts(x):
    return np.round(np.minimum(np.abs(x), 1e7))


def levels(n):
    return lambda x: with_gaps(counts(x) % n)


def directions(x):
    x = x + (np.abs(x).sum(1, keepdims=True) == 0)
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def same(x):
    return x


# Each model, and how real numbers become its data.
MODELS = {
    "full": (Mixture(Gaussian(), 2), same),
    **{code: (Mixture(Gaussian(code), 2), same) for code in ("tied", "spherical", "EVI", "VEE", "VVE", "VEV")},
    "prior": (Mixture(Gaussian(), 2, prior=jaxem.Prior()), same),
    "missing": (Mixture(Gaussian(missing=True), 2), with_gaps),
    "student t": (Mixture(jaxem.StudentT(), 2), same),
    "tied t": (Mixture(jaxem.StudentT("tied"), 2), same),
    "low rank": (Mixture(jaxem.LowRankGaussian(1), 2), same),
    "regression": (Mixture(jaxem.LinearRegression(), 2), lambda x: (x[:, 1:], x[:, 0])),
    "gamma": (Mixture(jaxem.Gamma(), 2), lambda x: np.abs(x) + 1e-20),
    "directions": (Mixture(jaxem.VonMisesFisher(), 2), directions),
    "poisson": (Mixture(jaxem.Poisson(), 2), lambda x: with_gaps(counts(x))),
    "multinomial": (Mixture(jaxem.Multinomial(), 2), counts),
    "binomial": (Mixture(jaxem.Binomial(4), 2), levels(5)),
    "product": (Mixture(jaxem.Product([jaxem.Bernoulli(), jaxem.Categorical(3)], [[0], [1, 2]]), 2), levels(2)),
    "factors": (jaxem.FactorAnalysis(1), same),
    "principal components": (jaxem.FactorAnalysis(2, noise="spherical"), same),
    "variational": (jaxem.VariationalMixture(Gaussian(), 3), same),
    "hmm": (jaxem.HMM(Gaussian("diag"), 2), lambda x: list(x.reshape(-1, 5, DIMS))),
}


def each(*names):
    return pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "full")) for n in names])


def two_clusters(seed, gap):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(ROWS, DIMS)) + gap * (rng.random((ROWS, 1)) < 0.5) + rng.normal(size=(ROWS, 1))


def draw_powers(draws):
    return draws.choices([-12, -5, 0, 0, 3, 12], k=DIMS)


def draw_awkward(number):
    draws = random.Random(number)
    return (
        draws.randrange(1000),
        draws.choice([0, 4, 1e4]),
        draw_powers(draws),
        draws.choice([0, 0, 1e3, 1e5]),
        draws.choice([1, 2, 5, ROWS, ROWS]),
        draws.choice(["plain", "plain", "constant", "collinear", "rounded"]),
        draws.choice([1, 2, 4, 30, ROWS, ROWS]),
    )


# Cases too rare for the draws to meet, each of which needs a safeguard of its own.
RARE = [
    (727, 0, [-5, -12, -5], 1e3, ROWS, "plain", ROWS),  # Axes across unlike scales.
    (586, 0, [-12, -12, 12], 0, ROWS, "plain", ROWS),  # Underflow in a blend of covariances.
    (802, 0, [-12, 0, -12], 0, 2, "constant", 2),  # Underflow in the least eigenvalue.
    (591, 1e4, [0, -12, 0], 1e5, ROWS, "rounded", 4),  # Gaps filled from rounded means.
    (246, 1e4, [-12, 0, 12], 0, ROWS, "plain", 2),  # Correlations of a component on one row.
    (13, 0, [0, 0, -5], 1e5, ROWS, "collinear", 2),  # Noise below the rounding of its mean.
    (692, 4, [12, -5, 0], 0, ROWS, "collinear", ROWS),  # A ridge that small components lose and regain.
    (533, 0, [3, 0, 0], 1e5, 2, "collinear", 4),  # Covariances of a column that varies by rounding alone.
    (692, 4, [-12, 0, 0], 0, 5, "plain", ROWS),  # Degrees of freedom at their lower limit.
    (527, 0, [-5, -12, 0], 0, ROWS, "rounded", 30),  # A weak factor beside a strong one.
    (834, 0, [0, 0, 0], 0, 2, "constant", ROWS),  # Spherical noise in a constant column.
]


@each(*MODELS)
def test_awkward_data(name):
    for case in (*RARE, *map(draw_awkward, range(N_CASES))):
        print(case)  # The last line of a failure's output names its case.
        check_awkward_data(name, *case)


def check_awkward_data(name, seed, gap, powers, offset, distinct, column, used):
    x = two_clusters(seed, gap)[np.arange(ROWS) % distinct]
    x[:, 2] = {"plain": x[:, 2], "constant": 1.5, "collinear": x[:, 0] - x[:, 1], "rounded": x[:, 2].round()}[column]
    model, convert = MODELS[name]
    data = jax.tree.map(lambda part: part.astype(np.float32), convert((x + offset) * 10.0 ** np.array(powers)))
    weights = (np.arange(len(data) if name == "hmm" else ROWS) < used).astype(np.float32)
    try:
        result = jaxem.fit(model, data, sample_weight=weights, key=KEY, n_init=2)
    except ValueError as error:
        assert any(cause in str(error) for cause in ("distinct rows", "to square", "all missing"))
        return
    assert result.status < Status.BOUND_DECREASED
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((result.params, result.lower_bound)))
    sound = result.health is None or not (result.health.floored.any() or result.health.flat)
    if result.converged and sound and offset < 1e5 and gap < 1e4:
        further = jaxem.fit(model, data, sample_weight=weights, init=result.params, n_init=2, max_iter=20, **TEXTBOOK)
        assert further.lower_bound - result.lower_bound < 1e-2 * ROWS


@each("full", "tied", "missing", "student t", "low rank", "regression", "factors", "variational", "hmm")
def test_units_and_the_order_of_the_rows_change_nothing(name):
    for seed in range(N_CASES):
        draws = random.Random(seed)
        check_units_and_order(name, seed, draw_powers(draws), draws.choice([0, 30, -100]))


def check_units_and_order(name, seed, powers, offset):
    """The same key gives the matching start. The order is changed from that start, as it decides the draws."""
    (model, convert), x, scales = MODELS[name], two_clusters(seed, 6), 10.0 ** np.array(powers)
    data, options = convert(x), {"max_iter": 5, "n_init": 1, **TEXTBOOK}
    plain, moved = (jaxem.fit(model, rows, key=KEY, **options) for rows in (data, convert((x + offset) * scales)))
    modelled = (
        np.log(scales[0]) * ROWS
        if name == "regression"
        else (np.log(scales) * ~np.isnan(with_gaps(x) if name == "missing" else x)).sum()
    )
    assert moved.lower_bound + modelled == pytest.approx(float(plain.lower_bound), abs=1e-3 * ROWS)
    backwards = data[::-1] if name == "hmm" else jax.tree.map(lambda part: part[::-1], data)
    forth, back = (jaxem.fit(model, rows, init=plain.params, **options) for rows in (data, backwards))
    assert back.lower_bound == pytest.approx(float(forth.lower_bound), abs=1e-4 * ROWS)


@pytest.mark.parametrize(
    "model", [Mixture(Gaussian(), 4), jaxem.HMM(jaxem.StudentT("tied"), 4), jaxem.VariationalMixture(Gaussian(), 4)]
)
def test_what_cannot_fit_in_memory_is_refused_at_once(model):
    with pytest.raises(ValueError, match=r"500000, 500000\) would need about [\d,]+ GB .* LowRankGaussian"):
        jaxem.fit(model, np.random.default_rng(0).random((5, 500_000), np.float32), key=KEY)
