"""A sweep's request: one config, the values to try for some of its keys, and the seeds."""

import hashlib
import itertools
import json
import math
import reprlib
from collections.abc import Callable, Container, Iterator
from typing import Annotated, Any, NamedTuple, get_args

from pydantic import BeforeValidator, Field, ValidationError

from haltode.errors import ConfigError
from haltode.service.search import Point, Range, Search, first_point
from haltode.spelling import fold, suggest
from haltode.training.config.documents import with_key
from haltode.training.config.limits import Limits
from haltode.training.config.schema import Config
from haltode.training.config.values import (
    ConfigSection,
    Count,
    Options,
    Seed,
    Title,
    explain,
    worded,
)
from haltode.training.trials import ObjectiveName

SweepGrid = dict[str, list[Any]]

_MOST_BYTES = 64 << 20  # of all the configs together
_MOST_SEEDS, _MOST_CHOICES = 1_000_000, 1000


def _counted(seeds: object) -> object:
    if type(seeds) is int and 0 < seeds <= _MOST_SEEDS:
        return list(range(seeds))
    if seeds is None or (isinstance(seeds, list) and seeds):
        return seeds
    raise ValueError("Input should be a list of seeds, or how many to use, from 1 to 1,000,000")


def _objectives(given: object) -> object:
    names, valid = [given] if isinstance(given, str) else given, get_args(ObjectiveName)
    if not isinstance(names, list) or not 0 < len(set(map(fold, names))) == len(names) <= 2:
        raise ValueError("Input should be one objective or two, as in [accuracy, evaluations]")
    for name in names:
        if fold(name) not in valid:
            raise worded(f"Unknown objective {reprlib.repr(name)}. {suggest(name, valid)}")
    return list(map(fold, names))


class _Request(ConfigSection):
    name: Title | None = None
    config: dict[str, Any]
    grid: Options = Field(default_factory=dict)
    seeds: Annotated[list[Seed] | None, BeforeValidator(_counted)] = None
    trials: Count | None = None
    ranges: Options = Field(default_factory=dict)
    objectives: Annotated[list[Any], BeforeValidator(_objectives)] = Field(default=["accuracy"])
    prune: bool = True


class SweepPlan(NamedTuple):
    name: str | None
    grid: SweepGrid
    seeds: list[int]
    configs: list[Config]  # one for each of the grid's `points`; a search makes its own later
    search: Search | None = None

    @property
    def job_count(self) -> int:
        return (self.search.trials if self.search else len(self.configs)) * len(self.seeds)

    @property
    def fingerprint(self) -> str:
        parts = [self.name, self.seeds, *(config.model_dump_json() for config in self.configs)]
        if self.search:
            parts += [json.dumps(self.grid), self.search.model_dump_json()]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def jobs(self) -> Iterator[tuple[int, Config]]:
        """Yield each job's point and config, seed by seed, so that the table fills evenly."""
        for seed in self.seeds:
            for point, config in enumerate(self.configs):
                yield point, config.with_keys("train", seed=seed)


def points(grid: SweepGrid) -> Iterator[dict[str, Any]]:
    return (dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))


def plan(given: object, limits: Limits, admit: Callable[[Config], None]) -> SweepPlan:
    """Check and `admit` every config of a request. The first bad one raises `ConfigError`."""
    try:
        request = _Request.model_validate(given)
    except ValidationError as error:
        raise ConfigError([explain(_Request, details) for details in error.errors()]) from None
    grid, seeds = _tidy(request.grid), request.seeds
    if seeds and len(set(seeds)) < len(seeds):
        raise ConfigError([("seeds", "A seed appears twice, which would hide the spread.")])
    if (
        count := (request.trials or math.prod(map(len, grid.values()))) * len(seeds or [0])
    ) > limits.sweep:
        what = f"The sweep has {count:,} jobs" if count < 1e18 else "The sweep has countless jobs"
        text = limits.refusal("sweep", what, "Use fewer values, trials or seeds")
        raise ConfigError([("trials" if request.trials else "grid" if grid else "seeds", text)])
    if request.trials:
        return _plan_search(request, request.trials, grid, admit)
    if extra := sorted(request.model_fields_set & {"ranges", "objectives", "prune"}):
        raise ConfigError([(extra[0], "This is for a search. Give its budget in `trials`.")])
    configs: dict[str, Config] = {}
    size = 0
    for point in points(grid):
        config = _admitted(request.config, point, admit)
        if (text := config.model_dump_json()) in configs:
            raise ConfigError(
                [("grid", f"{describe_point(point)} repeats an earlier config. Remove it.")]
            )
        configs[text], size = config, size + len(text) * len(seeds or [0])
        _check_size(size)
    return SweepPlan(request.name, grid, seeds or [config.train.seed], list(configs.values()))


def _check_size(size: int) -> None:
    if size > _MOST_BYTES:
        text = f"The sweep's configs have more than {_MOST_BYTES:,} bytes in all. Split it."
        raise ConfigError([("config", text)])


def _plan_search(
    request: _Request, trials: int, choices: SweepGrid, admit: Callable[[Config], None]
) -> SweepPlan:
    """Check each choice and each end of a range, with the other keys at their first values."""
    ranges = _ranges(request.ranges)
    candidates = [*choices.items(), *((key, [r.low, r.high]) for key, r in ranges.items())]
    if not candidates:
        raise ConfigError([("ranges", "A search needs a key to vary, here or in `grid`.")])
    if sum(len(values) for _, values in candidates) > _MOST_CHOICES:
        raise ConfigError([("grid", f"A search may have {_MOST_CHOICES:,} choices. Use a range.")])
    for (one, _), (other, _) in itertools.permutations(candidates, 2):
        if f"{one}.".startswith(f"{other}."):
            raise ConfigError([("grid", f"{one} and {other} set the same thing. Keep one.")])
    start, whole, size = first_point(choices, ranges), [], 0
    for key, values in candidates:
        configs = [_admitted(request.config, start | {key: x}, admit, ranges) for x in values]
        size = max(size, *(len(config.model_dump_json()) for config in configs))
        if not all(config.data.validation_fraction for config in configs):
            text = "A search chooses on the validation split, never the test set. Set this to 0.1."
            raise ConfigError([("config.data.validation_fraction", text)])
        if key in ranges:
            kinds = {type(_value_at(config, key)) for config in configs}
            if not kinds <= {int, float}:
                text = "This key is not a number. List its choices in `grid`."
                raise ConfigError([(f"ranges.{key}", text)])
            whole += [key] * (kinds == {int})
    count = math.prod(map(len, choices.values())) * math.prod(
        r.high - r.low + 1 if key in whole else math.inf for key, r in ranges.items()
    )
    if count < trials:
        text = f"There are only {count:,.0f} points to try. Lower this, or widen the search."
        raise ConfigError([("trials", text)])
    first = config_at(request.config, start)
    seeds = request.seeds or [first.train.seed]
    _check_size(size * trials * len(seeds))
    search = Search(
        config=first.model_dump(mode="json", exclude_unset=True),
        ranges=ranges,
        whole=whole,
        trials=trials,
        objectives=request.objectives,
        prune=request.prune,
        kind_defaults=True,
    )
    return SweepPlan(request.name, choices, seeds, [], search)


def admit_again(
    stored: dict[str, Any], choices: SweepGrid, admit: Callable[[Config], None]
) -> None:
    """Check a stored search's choices again, since what a server allows may have changed."""
    search = Search.model_validate(stored)
    start = first_point(choices, search.ranges)
    for point in (start, *(start | {key: x} for key, values in choices.items() for x in values)):
        _admitted(search.config, point, admit)


def _ranges(given: dict[str, Any]) -> dict[str, Range]:
    ranges: dict[str, Range] = {}
    for spelling, value in given.items():
        field = f"ranges.{spelling}"
        try:
            found = Range.model_validate(value)
        except ValidationError as error:
            part, text = explain(Range, error.errors()[0])
            text += " A range looks like {low: 1e-4, high: 0.1, log: true}."
            raise ConfigError([(f"{field}.{part}".rstrip("."), text)]) from None
        if problem := _why_not_swept(key := _folded(spelling), [], ranges):
            raise ConfigError([(field, problem)])
        ranges[key] = found
    return ranges


def _value_at(config: Config, key: str) -> object:
    node = config.model_dump()
    for part in key.split("."):
        node = node[part] if part in node else node[fold(part)]
    return node


def _folded(spelling: str) -> str:
    parts = spelling.split(".")  # Deeper parts are users' option names, whose spelling stays.
    return ".".join([*map(fold, parts[:2]), *parts[2:]])


def _why_not_swept(key: str, values: list[Any], earlier: Container[str]) -> str | None:
    if key == "train.seed" or (
        key == "train" and any("seed" in v for v in values if isinstance(v, dict))
    ):
        return "List these in `seeds`, so that the table can average over them."
    if key in earlier:
        return "This key appears twice, spelled differently."
    return "No key of a config is this deep." if key.count(".") >= 8 else None


def _tidy(given: dict[str, Any]) -> SweepGrid:
    grid: SweepGrid = {}
    for spelling, values in given.items():
        key, problem = _folded(spelling), None
        if not isinstance(values, list) or not values:
            problem = (
                "Give a dotted key a list of values, as in loss.ponder_weight: [0.01, 0.1], but "
                f"this is {reprlib.repr(values)}."
            )
        if problem := problem or _why_not_swept(key, values, grid):
            raise ConfigError([(f"grid.{spelling}", problem)])
        grid[key] = values
    return grid


def config_at(
    base: dict[str, Any], point: Point, here: bool = True, kind_defaults: bool = True
) -> Config:
    for key, value in point.items():
        base = with_key(base, key.split("."), value)
    return Config.check(base, here=here, kind_defaults=kind_defaults)


def _admitted(
    base: dict[str, Any], point: Point, admit: Callable[[Config], None], ranges: Container[str] = ()
) -> Config:
    try:
        admit(config := config_at(base, point))
    except ConfigError as error:
        problems = [_blame(field, text, point, ranges) for field, text in error.problems]
        raise ConfigError(problems) from None
    return config


def _blame(field: str, text: str, point: Point, ranges: Container[str]) -> tuple[str, str]:
    """Attribute a config's error to the swept key that caused it, or else to the base config."""
    for key in point:
        if f"{field}.".startswith(f"{key}.") or key.startswith(f"{field}."):
            return f"{'ranges' if key in ranges else 'grid'}.{key}", text
    where = f" (With {describe_point(point)}.)" if point else ""
    return f"config.{field}".rstrip("."), text + where


def describe_point(point: dict[str, Any]) -> str:
    shown = (f"{x:.6g}" if isinstance(x, float) else reprlib.repr(x) for x in point.values())
    return ", ".join(f"{key} = {value}" for key, value in zip(point, shown, strict=True))
