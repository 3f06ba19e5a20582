"""The data sets and starts that every library is timed on."""

from typing import NamedTuple

import numpy as np

from bench.reference import Params, em_step


class Workload(NamedTuple):
    source: str
    covariance: str
    cpu_rows: int
    gpu_rows: int
    dims: int
    components: int
    restarts: int = 1
    reg_covar: float = 0.0


WORKLOADS = {
    "narrow": Workload("overlapping", "full", 2**19, 2**23, 8, 16),
    "full": Workload("overlapping", "full", 2**16, 2**21, 32, 64),
    "wide": Workload("overlapping", "full", 2**15, 2**19, 128, 32),
    "diag": Workload("overlapping", "diag", 2**18, 2**22, 32, 64),
    "codebook": Workload("overlapping", "diag", 2**15, 2**20, 128, 1024),
    "tied": Workload("overlapping", "tied", 2**18, 2**22, 32, 64),
    "stiff": Workload("stiff", "full", 2**16, 2**20, 64, 32),
    "restarts": Workload("overlapping", "full", 2**17, 2**17, 8, 8, restarts=64),
    # Real data has constant and nearly collinear columns, so all libraries get the same explicit regulariser.
    "digits": Workload("digits", "diag", 2**17, 2**21, 64, 10, reg_covar=1e-6),
    "patches": Workload("patches", "full", 2**16, 2**20, 64, 16, reg_covar=1e-5),
    "pixels": Workload("pixels", "full", 273_280, 273_280, 3, 16, reg_covar=1e-5),
    "odd-full": Workload("overlapping", "full", 150_001, 3_000_001, 13, 7),
    "odd-diag": Workload("overlapping", "diag", 99_991, 2_000_003, 50, 37),
    "apart-full": Workload("apart", "full", 100_003, 2_000_003, 21, 11),
    "apart-diag": Workload("apart", "diag", 100_003, 2_000_003, 45, 23),
    "apart-tied": Workload("apart", "tied", 100_003, 2_000_003, 45, 23),
    "spiked": Workload("spiked", "diag", 50_003, 2_000_003, 39, 256),
    "small": Workload("overlapping", "full", 1_000, 1_000, 5, 3),
}


def make(workload: Workload, rows: int) -> tuple[np.ndarray, Params]:
    """float32 rows, and a start that float32 holds exactly."""
    rng = np.random.default_rng(0)
    real = workload.source in ("digits", "patches", "pixels")
    X, start = (_real if real else _synthetic)(workload, rows, rng)
    return X, Params(*(a.astype(np.float32) for a in start))


def _synthetic(workload: Workload, rows: int, rng: np.random.Generator) -> tuple[np.ndarray, Params]:
    """Equally likely components in random order, with a start near the truth.

    "overlapping" means lie about 6 standard deviations apart. "apart" ones differ by 40 in every column.
    "stiff" components are like image patches: no means, and variances over five decades along similar axes.
    "spiked" is "overlapping" with five components a thousand times as narrow, as repeated rows make in a codebook.
    """
    source, covariance, _, _, dims, k, *_ = workload
    means = rng.normal(size=(k, dims)) * {"apart": 30, "stiff": 0}.get(source, 4 / dims**0.5)
    widths = np.where((np.arange(k) < 5) & (source == "spiked"), 1e-3, 1)[:, None]
    if covariance == "diag":
        roots = widths * np.exp(0.1 * rng.normal(size=(k, dims)))
    else:
        roots = np.eye(dims) + 0.3 / dims**0.5 * rng.normal(size=(1 if covariance == "tied" else k, dims, dims))
    if source == "stiff":
        axes, _ = np.linalg.qr(rng.normal(size=(dims, dims)) + 1e-3 * rng.normal(size=(k, dims, dims)))
        roots = roots * np.geomspace(1, 10**-2.5, dims) @ axes
    X, labels = rng.standard_normal((rows, dims), np.float32), rng.permutation(rows) % k
    for label, members in enumerate(np.split(np.argsort(labels), np.cumsum(np.bincount(labels))[:-1])):
        root = roots[label % len(roots)]
        X[members] = means[label] + (X[members] * root if covariance == "diag" else X[members] @ root)
    covariances = roots**2 if covariance == "diag" else roots.mT @ roots
    guess = means + widths * rng.normal(size=(k, dims)) * (0.003 if source == "stiff" else 0.3) / dims**0.5
    return X, Params(np.full(k, 1 / k), guess, covariances[0] if covariance == "tied" else covariances)


def uneven_groups(rng: np.random.Generator, rows: int, dims: int, k: int, ratio: float) -> tuple[np.ndarray, Params]:
    """Rows from groups of uneven sizes whose widths span `ratio`, and their true diagonal parameters."""
    weights = 0.85 * rng.dirichlet(np.full(k, 2)) + 0.15 / k
    means = rng.normal(size=(k, dims)) * 10 / dims**0.5
    deviations = ratio ** rng.uniform(-0.5, 0.5, (k, 1)) * np.exp(0.3 * rng.normal(size=(k, dims)))
    labels = rng.choice(k, rows, p=weights)
    return rng.normal(means[labels], deviations[labels]).astype(np.float32), Params(weights, means, deviations**2)


def _real(workload: Workload, rows: int, rng: np.random.Generator) -> tuple[np.ndarray, Params]:
    """Data that scikit-learn ships, repeated to the length asked for, with a start a few EM steps into a fit."""
    from sklearn.datasets import load_digits, load_sample_image

    if workload.source == "digits":
        table = load_digits().data
    else:
        photograph = load_sample_image("china.jpg") / 255
        windows = np.lib.stride_tricks.sliding_window_view(photograph.mean(2), (8, 8))
        table = photograph.reshape(-1, 3) if workload.source == "pixels" else windows.reshape(-1, 64)
    X = table.astype(np.float32)[np.resize(rng.permutation(len(table)), rows)]
    k, variances = workload.components, X[:8192].var(0) + 1e-2
    covariances = np.stack([variances if workload.covariance == "diag" else np.diag(variances)] * k)
    start = Params(np.full(k, 1 / k), X[:k], covariances)
    for _ in range(8):
        _, start = em_step(X[: 2**15], start, workload.covariance, workload.reg_covar)
    return X, start
