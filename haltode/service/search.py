"""A sweep that searches: its settings, and choosing each trial from the results of the others."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, Field, model_validator

from haltode.training.config.values import NUMBER, ConfigSection
from haltode.training.trials import ObjectiveName

Point = dict[str, Any]  # a value for each dotted key
Curve = dict[str, list[float]]  # a job's costs on the validation split, by the epoch's number

_RANDOM_TRIALS = 8  # With fewer results than this, there is too little to fit a model to.
_MOST_DRAWS = 200
_FEWEST_CURVES = 3  # that make a median worth stopping a trial for
_GRACE = 0.25  # the share of its epochs that a trial always gets

_End = Annotated[int | float, Field(ge=-1e18, le=1e18), NUMBER]


class Range(ConfigSection):
    low: _End
    high: _End
    log: bool = False

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        if not self.low < self.high:
            raise ValueError("`low` should be below `high`")
        if self.log and self.low <= 0:
            raise ValueError("A logarithmic range should be above zero")
        return self


class Search(BaseModel, frozen=True):
    """What a search is stored as, beside its sweep's `grid`, which holds the choices."""

    config: dict[str, Any]
    ranges: dict[str, Range]
    whole: list[str]  # the keys of the ranges that take whole numbers
    trials: int
    objectives: list[ObjectiveName]
    prune: bool
    kind_defaults: bool = False  # Stored searches without this keep the defaults they began with.


class Trial(NamedTuple):
    point: Point
    ended: bool
    costs: list[float] | None  # the means over its seeds, if each of them has a result


def next_point(
    search: Search,
    choices: Mapping[str, Sequence[Any]],
    trials: Sequence[Trial],
    seed: int,
    is_valid: Callable[[Point], bool],
) -> Point:
    """Ask Optuna's tree-structured Parzen estimator for a point that is valid and new.

    The study is made again from `trials` each time. So the job store is the only record, and a
    restart, or another host, goes on from exactly there.
    """
    import optuna  # It is slow to load, and most servers never search.
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
    from optuna.trial import TrialState

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    # A choice may be a list or a mapping, which Optuna cannot hold, so it gets the indices.
    space: dict[str, Any] = {k: CategoricalDistribution(range(len(v))) for k, v in choices.items()}
    for key, (low, high, log) in ((k, (r.low, r.high, r.log)) for k, r in search.ranges.items()):
        if key in search.whole:
            space[key] = IntDistribution(int(low), int(high), log=log)
        else:
            space[key] = FloatDistribution(low, high, log=log)
    own_seed = (seed * 1_000_003 + len(trials)) % 2**32
    # With `constant_liar`, it keeps away from the trials that are still running.
    sampler = optuna.samplers.TPESampler(
        n_startup_trials=_RANDOM_TRIALS, constant_liar=True, seed=own_seed
    )
    study = optuna.create_study(sampler=sampler, directions=["minimize"] * len(search.objectives))
    for point, ended, costs in trials:
        # Optuna ignores a failed trial, and would draw near it again. A pruned one counts as bad.
        state = TrialState.COMPLETE if costs else TrialState.PRUNED
        study.add_trial(
            optuna.trial.create_trial(
                state=state if ended else TrialState.RUNNING,
                values=costs if ended else None,
                params={k: choices[k].index(x) if k in choices else x for k, x in point.items()},
                distributions=space,
            )
        )
    tried = [trial.point for trial in trials]
    for _ in range(_MOST_DRAWS):
        drawn = study.ask(space).params
        point = {key: choices[key][drawn[key]] if key in choices else drawn[key] for key in space}
        if point not in tried and is_valid(point):
            return point
        study.sampler = optuna.samplers.RandomSampler(own_seed := (own_seed + 7919) % 2**32)
    return first_point(choices, search.ranges)  # This was checked when the search was submitted.


def first_point(choices: Mapping[str, Sequence[Any]], ranges: Mapping[str, Range]) -> Point:
    return {k: values[0] for k, values in choices.items()} | {k: r.low for k, r in ranges.items()}


def medians(curves: Iterable[Curve], epochs: int) -> Curve:
    """What a new trial of so many epochs must keep up with, after each epoch that has a say."""
    by_epoch = defaultdict(list)
    for curve in curves:
        for epoch, costs in curve.items():
            by_epoch[epoch].append(costs)
    return {
        epoch: [statistics.median(column) for column in zip(*found, strict=True)]
        for epoch, found in by_epoch.items()
        if len(found) >= _FEWEST_CURVES and _GRACE * epochs <= int(epoch) < epochs
    }
