"""The progress bar."""

import jax
import numpy as np

from jaxem.engine.checkpoint import State
from jaxem.engine.plan import Plan
from jaxem.engine.run import RUNNING


class Bar:
    """Counts the passes of the restart that has made the most, out of `max_iter`, for each group in turn."""

    def __init__(self, plan: Plan) -> None:
        # In a notebook this loads the widgets, which a fit without a bar should not pay for.
        from tqdm.auto import tqdm

        self._plan, self._best, self._first = plan, np.nan, 0
        self._bar = tqdm(total=plan.settings.max_iter, desc="EM", unit="pass")

    def show(self, state: State) -> None:
        runs, n_init, first = state.group.runs, self._plan.settings.n_init, state.leg.first
        passes, statuses, bounds = jax.device_get((runs.passes, runs.status, runs.kept.bound))
        if first < n_init:
            self._best = np.fmax.reduce(bounds, initial=self._best)
            running = (statuses == RUNNING).sum() + max(n_init - first - len(statuses), 0)
            if first != self._first:
                self._first = first
                self._bar.reset()
        else:
            assert state.standings is not None
            self._best, running, self._bar.total = float(state.standings.best.summary.lower_bound), 0, self._bar.n
        self._bar.set_postfix_str(f"bound={self._best:.8g}, running={running}/{n_init}", refresh=False)
        self._bar.update(min(int(passes.max()), self._bar.total) - self._bar.n)

    def close(self) -> None:
        self._bar.close()
