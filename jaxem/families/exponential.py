"""Exponential families, whose whole E step is two matrix products."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxem.data.dataset import Labelled
from jaxem.data.rows import Rows
from jaxem.engine.model import Params, Stats
from jaxem.families.builtin import BuiltIn
from jaxem.families.evaluator import ByComponent, Evaluated, Evaluator
from jaxem.families.family import PerComponent, Responsibilities, Table
from jaxem.families.hooked import Hooked
from jaxem.kernels.dispatch import polynomial_moments, takes_kernel
from jaxem.kernels.forms import Polynomial
from jaxem.kernels.frame import condition_limit
from jaxem.kernels.xla.layout import ROWS_FIRST, Layout, materialise, sum_rows
from jaxem.precision import einsum, impossible, matmul
from jaxem.trees import any_in_batch, one_hot, size_in_bytes, working_dtype

Sums = Float[Array, "components features"]

# The other terms are taken to be within a few dozen times the log normaliser.
_ROUNDINGS = 128
# Below this many rows × bytes of parameters, compiling a second form would never repay itself.
_SMALL_PASS = 1 << 18


class ExponentialFamily(Hooked):
    """ln p(x | θ_k) = log_base(x) + η_k · features(x) − A_k.

    Subclass it as a frozen dataclass, and write `features`, `natural`, `from_moments` and, unless it is zero,
    `log_base`. The mixture then runs on the same kernels as the Gaussian's feature form.
    """

    @abstractmethod
    def features(self, x: Table) -> Float[Array, "rows features"]:
        """The sufficient statistics of each row."""

    @abstractmethod
    def natural(self, params: Params) -> tuple[Float[Array, "components features"], PerComponent]:
        """The natural parameters η and the log normalisers A."""

    @abstractmethod
    def from_moments(self, means: Float[Array, "components features"]) -> Params:
        """The parameters under which the features have these means."""

    def log_base(self, x: Table) -> Float[Array, " rows"]:
        """The terms of ln p(x) that hold no parameter."""
        return jnp.zeros(len(x), x.dtype)

    def feature_parts(self, x: Table) -> list[Array]:
        """The features in groups. A group in the shape of x is quick to compute, and to join them is slow."""
        return [self.features(x)]

    def init(self, x: Table, resp: Responsibilities) -> Params:
        return self.m_step(None, resp.sum(0), self.statistics(None, x, resp))

    def log_prob(self, params: Params, x: Table) -> Float[Array, "rows components"]:
        return _by_products(self, params).evaluate(x)[0].T

    def statistics(self, params: Params, x: Table, resp: Responsibilities) -> Sums:
        return matmul(resp.T, self.features(x))

    def m_step(self, params: Params, mass: PerComponent, stats: Stats) -> Params:
        return self.from_moments(stats / mass[:, None])

    def sweep(self, params: Params, log_weights: PerComponent, rows: Rows) -> tuple[PerComponent, Sums, Array]:
        natural, log_normaliser = _natural(self, params)
        polynomial = Polynomial(log_weights - log_normaliser, natural, None)
        if isinstance(rows.data, Labelled):
            return super().sweep(params, log_weights, rows)
        if not takes_kernel(polynomial, rows):
            return _by_products(self, params).sweep(log_weights, rows)

        def read(chunk: Array, weights: Array, layout: Layout) -> tuple[Array, Array]:
            x = ROWS_FIRST.read(chunk, working_dtype())
            return layout.read(self.features(x), x.dtype), (weights * self.log_base(x)).sum()

        total, base = polynomial_moments(polynomial, rows, read)
        return total.mass, total.first, total.log_likelihood + base

    def leeway(self, params: Params, weights: PerComponent) -> Array | float:
        """The terms of ln p(x) can be far larger than their sum, as with counts in the thousands."""
        log_normaliser = jnp.where(weights > 0, jnp.abs(self.natural(params)[1]), 0)
        return _ROUNDINGS * jnp.finfo(weights.dtype).eps * (weights * log_normaliser).sum()

    def rules_out(self, params: Params) -> Array:
        return jnp.isinf(self.natural(params)[0]).any()


def _natural(family: ExponentialFamily, params: Params) -> tuple[Array, Array]:
    natural, log_normaliser = family.natural(params)
    if natural.ndim != 2 or log_normaliser.shape != natural.shape[:1]:
        shapes = f"{natural.shape} and {log_normaliser.shape}"
        raise ValueError(f"natural must return shapes (components, features) and (components,), not {shapes}.")
    return jnp.clip(natural, -impossible(natural.dtype), impossible(natural.dtype)), log_normaliser


def _by_products(family: ExponentialFamily, params: Params) -> Evaluator:
    natural, log_normaliser = _natural(family, params)

    def evaluate(x: Table) -> Evaluated:
        parts = materialise(family.feature_parts(x))
        slopes = jnp.split(natural, np.cumsum([part.shape[1] for part in parts[:-1]], dtype=int), axis=1)
        logits = sum(map(partial(einsum, "kf,nf->kn"), slopes, parts), family.log_base(x) - log_normaliser[:, None])
        return logits, lambda resp: jnp.hstack([sum_rows("kn,nf->kf", resp, part) for part in parts])

    return Evaluator(evaluate, 2 * log_normaliser.nbytes + natural[0].nbytes)


class TwoForms(BuiltIn, ExponentialFamily):
    """An exponential family that leaves the products for a centred form where they would cancel.

    Its `log_base` or a feature is NaN for a row outside the support.
    """

    @abstractmethod
    def feature_parts(self, x: Table) -> list[Array]: ...

    @abstractmethod
    def term_size(self, params: Params, x: Array) -> Array | float:
        """About how many times larger than their sum the terms of the products are. A float is known in advance."""

    @abstractmethod
    def centred(self, params: Params) -> Evaluator:
        """The form that never cancels."""

    def features(self, x: Table) -> Array:
        return jnp.hstack(self.feature_parts(x))

    def from_sums(self, params: Params, mass: PerComponent, sums: Sums) -> Stats:
        """The centred form's statistics, from the sums of the features."""
        return sums

    def init(self, x: Table, resp: Responsibilities) -> Params:
        return self.from_moments(matmul(resp.T, self.features(x)) / resp.sum(0)[:, None])

    def fit_parts(self, x: Table, weights: Array, labels: Array, n_parts: int) -> tuple[PerComponent, Params]:
        """Each part's mass and its own fit, however narrow. The usual start is too wide to keep narrow parts apart."""
        rough, mass = Hooked.start(self, x, weights, labels, n_parts), one_hot(labels, weights, n_parts).sum(1)
        return mass, self.m_step(rough, mass, self.centred(rough).by_parts(x, weights, labels, n_parts))

    def evaluator(self, params: Params) -> Evaluator:
        products, centred = _by_products(self, params), self.centred(params)

        def evaluate(x: Table) -> Evaluated:
            def statistics(resp: ByComponent) -> Stats:
                return self._either(
                    params,
                    x,
                    lambda: self.from_sums(params, resp.sum(1), products.evaluate(x)[1](resp)),
                    lambda: centred.evaluate(x)[1](resp),
                )

            return self._either(params, x, lambda: products.evaluate(x)[0], lambda: centred.evaluate(x)[0]), statistics

        return Evaluator(evaluate, centred.row_bytes)

    def sweep(self, params: Params, log_weights: PerComponent, rows: Rows) -> tuple[PerComponent, Stats, Array]:
        if isinstance(rows.data, Labelled):
            return Hooked.sweep(self, params, log_weights, rows)

        def by_products() -> tuple[PerComponent, Stats, Array]:
            mass, sums, log_likelihood = ExponentialFamily.sweep(self, params, log_weights, rows)
            return mass, self.from_sums(params, mass, sums), log_likelihood

        small = len(rows) * size_in_bytes(params) < _SMALL_PASS and rows.implementation != "mosaic"
        return self._either(
            params, rows.data, by_products, lambda: self.centred(params).sweep(log_weights, rows), small
        )

    def leeway(self, params: Params, weights: PerComponent) -> Array | float:
        """What the products can lose before the centred form takes over, in a few hundred columns."""
        return 16 * condition_limit(weights.dtype) * float(jnp.finfo(weights.dtype).eps)

    def _either(self, params: Params, x: Array, products: Callable, centred: Callable, small: bool = False) -> Any:
        size = self.term_size(params, x)
        cancels = size > condition_limit(working_dtype())
        if isinstance(size, float):
            return centred() if cancels else products()
        return centred() if small else lax.cond(any_in_batch(cancels), centred, products)
