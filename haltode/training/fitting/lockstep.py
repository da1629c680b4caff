"""Several of SciPy's least-squares searches at once, with one batch for all their next points."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from greenlet import getcurrent, greenlet
from numpy.typing import NDArray

Array = NDArray[np.float64]
Linear = tuple[Array, Any]  # the residuals, which are NaN if the solve failed, and their Jacobian
Evaluate = Callable[[list[int], Array], Iterable[Linear]]  # (which searches, their points)

# The residuals have the solver's error, so a smaller gain or step is noise.
_TOLERANCES = {"ftol": 1e-9, "xtol": 1e-8, "gtol": 1e-14}
_MOST_EVALUATIONS_IN_AN_ITERATION = 20


class Outcome(NamedTuple):
    point: Array
    cost: float  # the sum of squares, or inf if its start could not be solved
    has_converged: bool


class _BadStart(Exception):
    pass


def minimise(
    evaluate: Evaluate, starts: Array, low: Array, high: Array, iterations: int
) -> list[Outcome]:
    """Take up to so many iterations from each start.

    SciPy calls back for each point. So each search is a greenlet, which is put aside there until
    all the others have a point too.
    """
    searches = [greenlet(partial(_search, start, low, high, iterations)) for start in starts]
    latest = [search.switch() for search in searches]  # a point to evaluate, or an outcome
    while waiting := [i for i, search in enumerate(searches) if not search.dead]:
        answers = evaluate(waiting, np.stack([latest[i] for i in waiting]))
        for i, answer in zip(waiting, answers, strict=True):
            latest[i] = searches[i].switch(answer)
    return latest


def _search(start: Array, low: Array, high: Array, iterations: int) -> Outcome:
    from scipy.optimize import least_squares  # It takes half a second to load.

    # SciPy's first trust region is as large as its start, which would stall a search from zero.
    shift, jacobian, caller = start - 1, None, getcurrent().parent
    assert caller is not None

    def residuals(x: Array) -> Array:
        nonlocal jacobian
        found, slopes = caller.switch(x + shift)
        if not np.isfinite(found @ found) and jacobian is None:
            raise _BadStart
        jacobian = slopes  # SciPy asks for it only at the latest point.
        return found if np.isfinite(found @ found) else found * np.nan

    def count(intermediate_result: Any) -> None:
        if intermediate_result.nit >= iterations:
            raise StopIteration

    try:
        with np.errstate(all="ignore"):
            found = least_squares(
                residuals,
                np.ones_like(start).clip(low - shift, high - shift),
                lambda _: jacobian,
                (low - shift, high - shift),
                max_nfev=_MOST_EVALUATIONS_IN_AN_ITERATION * iterations,
                callback=count,
                **_TOLERANCES,
            )
    except (_BadStart, np.linalg.LinAlgError):
        return Outcome(start, np.inf, True)
    return Outcome((found.x + shift).clip(low, high), 2 * found.cost, found.status > 0)
