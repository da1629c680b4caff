"""The columns that the other names in a config's equations stand for."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from haltode.errors import ConfigError
from haltode.models.equations.expressions import FUNCTIONS, as_name
from haltode.models.equations.specification import TIME, Specification
from haltode.spelling import nearest, suggest
from haltode.training.config.sections import DataConfig, ModelConfig

MOST_LISTED = 40
_MOST_PROBLEMS = 10


class Problems:
    """Those of a config. It raises once there are many, since each likely fix takes a search."""

    def __init__(self) -> None:
        self.found: list[tuple[str, str]] = []

    def add(self, key: str, text: str) -> None:
        self.found.append((key, text))
        if len(self.found) >= _MOST_PROBLEMS:
            self.raise_any()

    def raise_any(self) -> None:
        if self.found:
            raise ConfigError(self.found)


class Spellings:
    """Finds those that are a name; or else are written so in expressions; or else, in any case."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names: dict[tuple[int, str], list[str]] = defaultdict(list)
        for name in names:
            for spelling in _spellings(name):
                self._names[spelling].append(name)

    def of(self, name: str) -> list[str]:
        return next(filter(None, map(self._names.get, _spellings(name))), [])


def _spellings(name: str) -> Iterable[tuple[int, str]]:
    return enumerate([name, written := as_name(name), written.casefold()])


class Columns(NamedTuple):
    """Each maps a name in the equations to its column."""

    inputs: dict[str, str]
    constants: dict[str, str]
    doses: dict[str, str]


def find_columns(
    specification: Specification, model: ModelConfig, data: DataConfig, available: Sequence[str]
) -> Columns:
    """Raises `ConfigError` for a name that stands for nothing, or for what it may not."""
    columns, problems, found = Spellings(available), Problems(), Columns({}, {}, {})
    inputs = {column for name in data.inputs for column in columns.of(name)}
    taken = {column: "a target" for name in data.targets or ["y"] for column in columns.of(name)}
    taken |= dict.fromkeys(columns.of(data.time or ""), "the time")
    for state, name in model.doses.items():
        if len(own := columns.of(name)) != 1:
            hint = suggest(name, available[:MOST_LISTED])
            problems.add(f"model.doses.{state}", f"The data has no one column {name!r}. {hint}")
        elif own[0] in taken:
            text = f"{own[0]!r} is {taken[own[0]]}. Name the column of doses."
            problems.add(f"model.doses.{state}", text)
        else:
            found.doses[state] = own[0]
    usable = [as_name(column) for column in available if column not in taken]
    valid = [*model.parameters, *model.states, *model.definitions, TIME, *usable]
    for name, key in specification.columns.items():
        if len(own := columns.of(name)) == 1 and own[0] not in taken:
            (found.inputs if own[0] in inputs else found.constants)[name] = own[0]
        else:
            problems.add(key, _why_no_column(name, own, taken, valid))
    problems.raise_any()
    return found


def _why_no_column(name: str, found: list[str], taken: dict[str, str], valid: list[str]) -> str:
    if len(found) > 1:
        return f"{name!r} could be any of the columns {found[:MOST_LISTED]}. Rename them."
    if found and taken[found[0]] == "the time":
        return f"{name!r} is the column of the time. Write t."
    hint = f" Did you mean {likely!r}?" if (likely := nearest(name, valid)) else ""
    if found:
        return f"{name!r} is the column of a target. Use the state that it measures.{hint}"
    if name in (*FUNCTIONS, "net"):
        return f"{name} is a function. Write {name}(…)."
    listed = ", ".join(valid[:MOST_LISTED]) + ", …" * (len(valid) > MOST_LISTED)
    return f"Unknown name {name!r}.{hint} To fit it, add it to model.parameters. Known: {listed}."
