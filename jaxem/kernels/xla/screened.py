"""The centred form for only those components that can matter to a row.

Where the feature form cancels, its logits are still good enough to rule out most components, given a bound on their
error. A component is ruled out only if its responsibility would underflow, so the result is the centred form's.
The survivors are scored exactly, in rounds that each take one survivor from every row.

Often only a few components cancel, such as those on a single row. The others are trusted to the feature form.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxem.kernels.forms import Centred, Moments
from jaxem.kernels.frame import Expansion
from jaxem.kernels.linalg import diagonal
from jaxem.kernels.xla.feature import FeatureForm
from jaxem.kernels.xla.layout import ROWS_FIRST, Logits, softmax, sum_rows
from jaxem.trees import any_in_batch, zeros_like

T = TypeVar("T")

# A round costs about as much as the centred form of this many components.
_ROUND_COST = 3
_MOST_ROUNDS = 16
# With fewer columns, the centred form of every component costs no more than the screen.
_FEWEST_DIMS = 8


def most_rounds(form: Centred) -> int:
    """How many survivors a row may have for screening to pay. It never does where each would need its own matrix."""
    (components, dims), own_matrices = form.means.shape, form.whiten.ndim == 3 and len(form.whiten) > 1
    rounds = min(components // _ROUND_COST, _MOST_ROUNDS)
    return 0 if own_matrices or dims < _FEWEST_DIMS or rounds < 2 else rounds


class Screened:
    """One chunk with its survivors. `rough` is the expansion's polynomial."""

    def __init__(
        self, form: Centred, expansion: Expansion, rough: FeatureForm, trusted: Bool[Array, " components"], chunk: Array
    ) -> None:
        self.form, self.x = form, ROWS_FIRST.read(chunk, form.means.dtype)
        self._expansion, self._rough, self._trusted = expansion, rough, trusted[:, None]
        z = self._z = expansion.frame.enter(chunk, rough.layout)
        features = self._features = rough.features(z)
        logits = self._rough_logits = rough.logits(features)
        limits, present = jnp.finfo(z.dtype), (form.bias != -jnp.inf)[:, None]
        # A sum of F terms errs by at most F ε Σ|terms|, and Cauchy-Schwarz bounds the sum. Doubling that allows for
        # the rounding in the coefficients and the features.
        squares = sum(jnp.square(part).sum(rough.layout.across) for part in features)
        size = jnp.outer(jnp.linalg.norm(rough.coefficients, axis=1), jnp.sqrt(squares)) + jnp.abs(rough.bias)[:, None]
        error = 2 * (rough.coefficients.shape[1] + 4) * limits.eps * jnp.where(present, size, 0)
        cutoff = (logits - error).max(0) + math.log(limits.tiny)
        # Numbered in floats, the survivors can be found by a vectorised maximum, where argmax is a scalar loop.
        self.numbers = jnp.arange(len(present), dtype=z.dtype)[:, None]
        self.survivors = jnp.where(present & ~self._trusted & ~(logits + error < cutoff), self.numbers, -1)
        self.rounds = (self.survivors >= 0).sum(0, dtype=z.dtype).max()

    def crowded(self) -> Array:
        """Whether some row has so many survivors that the chunk should take the centred form whole."""
        return any_in_batch(self.rounds > most_rounds(self.form))

    def logits(self) -> Logits:
        whiten = self.form.whiten

        def score(logits: Array, taken: Array, index: Array, offsets: Array) -> Array:
            y = offsets * whiten[index] if whiten.ndim == 2 else ROWS_FIRST.apply(whiten[0], offsets)
            return jnp.where(taken, self.form.bias[:, None] - 0.5 * jnp.square(y).sum(1), logits)

        def by_features() -> Logits:
            return jnp.where(
                self._trusted, self._rough_logits + self._expansion.shared_term(self._z, self._rough.layout), -jnp.inf
            )

        return self._each_round(score, self._if_any_trusted(by_features, jnp.full_like(self.survivors, -jnp.inf)))

    def moments(self, weights: Float[Array, " rows"]) -> tuple[Moments, Array]:
        """Also returns the size of the feature form's terms, as `Expansion.about_means` does."""
        resp, log_likelihood = softmax(self.logits(), weights)

        def add(sums: tuple[Array, Array], taken: Array, _: Array, offsets: Array) -> tuple[Array, Array]:
            share = jnp.where(taken, resp, 0)
            if self.form.whiten.ndim == 2:
                second = sum_rows("kn,nd->kd", share, ROWS_FIRST.columnwise(jnp.square, offsets))
            else:
                second = ROWS_FIRST.contract(offsets * share.sum(0)[:, None], offsets)[None]
            return sums[0] + sum_rows("kn,nd->kd", share, offsets), sums[1] + second

        zeros = zeros_like(((self.form.means, self.form.root), diagonal(self.form.root)))
        sums, size = self._if_any_trusted(lambda: self._feature_moments(jnp.where(self._trusted, resp, 0)), zeros)
        return Moments(log_likelihood, resp.sum(1), *self._each_round(add, sums)), size

    def _feature_moments(self, resp: Logits) -> tuple[tuple[Array, Any], Array]:
        rough, expansion = self._rough, self._expansion
        unused, mass, first, own = rough.moments(jnp.zeros(()), resp.sum(1), rough.weighted(resp, self._features))
        second: Any = expansion.shared_moment(self._z, resp.sum(0), rough.layout) if own is None else own
        total, size = expansion.about_means(unused, mass, first, second)
        return (total.first, total.second), size

    def _if_any_trusted(self, function: Callable[[], T], otherwise: T) -> T:
        return lax.cond(any_in_batch(self._trusted.any()), function, lambda: otherwise)

    def _each_round(self, update: Callable[[T, Array, Array, Array], T], start: T) -> T:
        """Folds `update(value, taken, index, x − mean)` over the rounds. `taken` (K, n) marks each row's survivor."""
        means = self.form.means

        def take_one(value: T, previous: Array) -> tuple[T, Array]:
            number = jnp.where(self.survivors < previous, self.survivors, -1).max(0)
            index = jnp.maximum(number, 0).astype(int)
            return update(value, self.numbers == number, index, self.x - means[index]), number

        def turn(index: Array, carry: tuple[T, Array]) -> tuple[T, Array]:
            # A loop of fixed length that skips, unlike one that ends early, can be differentiated.
            return lax.cond(any_in_batch(index < self.rounds), take_one, lambda *carry: carry, *carry)

        return lax.fori_loop(0, most_rounds(self.form), turn, (start, jnp.full(len(self.x), jnp.inf, means.dtype)))[0]
