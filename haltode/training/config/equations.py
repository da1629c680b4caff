"""Reading a config's equations, and finding the columns that their other names stand for."""

from collections.abc import Iterable, Mapping, Sequence
from graphlib import CycleError
from typing import NamedTuple, TypeVar

from haltode.errors import ConfigError
from haltode.models.equations.expressions import (
    FUNCTIONS,
    ExpressionError,
    NetCall,
    Node,
    as_name,
    parse,
)
from haltode.models.equations.specification import PI, TIME, Parameter, Specification
from haltode.spelling import nearest, suggest
from haltode.training.config.sections import DataConfig, ModelConfig

Problems = list[tuple[str, str]]
Entry = TypeVar("Entry")

_MOST_CHARACTERS, _MOST_NETS, _MOST_LISTED = 50_000, 16, 40
_OF_EXPRESSIONS = ("definitions", "states", "derivatives", "observe")


def specify(model: ModelConfig, targets: Sequence[str]) -> Specification:
    """Raises `ConfigError` with each problem, at the key of its own line."""
    _raise(_missing_parts(model))
    trees, nets = _parse_all(model)
    problems: Problems = []
    observed = _by_target("observe", trees["observe"], targets, problems)
    for target in (target for target in targets if target not in observed):
        if len(states := matching(target, model.states)) == 1:
            observed[target] = Node("name", name=states[0])
        elif not problems:
            text = (
                f"The target {target!r} is not a state. Say what it measures in model.observe, as "
                f"in `{target}: {nearest(target, list(model.states)) or next(iter(model.states))}`"
                ", or correct data.targets."
            )
            problems.append(("model.observe" if model.observe else "model.states", text))
    errors = dict.fromkeys(targets, model.errors)
    if isinstance(model.errors, dict):
        errors = {**_by_target("errors", model.errors, targets, problems)}
    _raise(problems)

    declared, columns = {TIME, PI, *_declared(model)}, dict[str, str]()
    for key, named in trees.items():
        for name, tree in named.items():
            for column in (other for other in tree.names if other not in declared):
                columns.setdefault(column, f"model.{key}.{name}")
    specification = Specification(
        parameters=[_parameter(name, model) for name in model.parameters],
        definitions=trees["definitions"],
        initial_values=trees["states"],
        derivatives={name: trees["derivatives"][name] for name in model.states},
        observed=[observed[target] for target in targets],
        is_proportional=[errors.get(target) == "proportional" for target in targets],
        nets=nets,
        columns=columns,
    )
    _raise(_circles(specification))
    _raise(_unused(specification) + _misplaced_nets(specification))
    return specification


def _raise(problems: Problems) -> None:
    if problems:
        raise ConfigError(problems)


def _declared(model: ModelConfig) -> list[str]:
    return [*model.parameters, *model.states, *model.definitions]


def _missing_parts(model: ModelConfig) -> Problems:
    if not model.states:
        return [("model.states", "Give each state its initial value, as in `x: 1`.")]
    problems, states = [], list(model.states)
    strays = [name for name in model.derivatives if name not in model.states]
    for name in (name for name in states if name not in model.derivatives):
        text = f"{name} has no derivative. Add `{name}: …` to model.derivatives"
        if likely := nearest(name, strays):
            text += f", where {likely!r} may be meant for it"
        problems.append((f"model.states.{name}", f"{text}."))
    for key, names in (("derivatives", strays), ("doses", model.doses)):
        for name in (name for name in names if name not in model.states):
            text = f"{name} is not in model.states. Give it an initial value there. "
            problems.append((f"model.{key}.{name}", text + suggest(name, states[:_MOST_LISTED])))
    first: dict[str, str] = {}
    for key in ("parameters", "states", "definitions"):
        for name in getattr(model, key):
            if first.setdefault(name, key) != key:
                text = f"{name} is in model.{first[name]} too. Rename one, as in {name}0."
                problems.append((f"model.{key}.{name}", text))
    return problems


def _parse_all(model: ModelConfig) -> tuple[dict[str, dict[str, Node]], dict[str, NetCall]]:
    trees: dict[str, dict[str, Node]] = {key: {} for key in _OF_EXPRESSIONS}
    nets: dict[str, NetCall] = {}
    problems, characters = [], 0
    for key in _OF_EXPRESSIONS:
        for name, text in getattr(model, key).items():
            try:
                trees[key][name], own = parse(text, place := f"{key}.{name}")
            except ExpressionError as error:
                problems.append((f"model.{place}", str(error)))
            else:
                nets |= own
            if (characters := characters + len(str(text))) > _MOST_CHARACTERS or (
                len(nets) > _MOST_NETS
            ):
                limits = f"{_MOST_CHARACTERS:,} characters and {_MOST_NETS} nets"
                too_much = (
                    f"The equations may have {limits} in all. Write a larger model in Python."
                )
                raise ConfigError(problems or [(f"model.{place}", too_much)])
    _raise(problems)
    return trees, nets


def _parameter(name: str, model: ModelConfig) -> Parameter:
    given = model.parameters[name]
    low, high = given.bounds
    if given.each_series == "population":
        return Parameter(name, given.start, max(low, 0.0), high, "population")
    return Parameter(name, given.start, low, high, "independent" if given.each_series else "shared")


def matching(name: str, candidates: Iterable[str]) -> list[str]:
    """Those that are the name; or else are written so in expressions; or else, in any case."""
    candidates = list(candidates)
    for spelled in (str, as_name, lambda text: as_name(text).casefold()):
        if found := [other for other in candidates if spelled(other) == spelled(name)]:
            return found
    return []


def _by_target(
    key: str, given: Mapping[str, Entry], targets: Sequence[str], problems: Problems
) -> dict[str, Entry]:
    found: dict[str, Entry] = {}
    for name, entry in given.items():
        if len(own := matching(name, targets)) != 1:
            text = f"{name!r} is not in data.targets. {suggest(name, targets[:_MOST_LISTED])}"
            problems.append((f"model.{key}.{name}", text))
        elif own[0] in found:
            problems.append((f"model.{key}.{name}", f"{own[0]!r} appears twice. Remove one."))
        else:
            found[own[0]] = entry
    return found


def _circles(specification: Specification) -> Problems:
    every = [Node("name", name=x) for x in (*specification.definitions, *specification.states)]
    try:
        specification.steps_to(every, at_start=True)
    except CycleError as error:
        name, *_ = circle = error.args[1]
        key = "states" if name in specification.states else "definitions"
        advice = "Remove one of these uses."
        if key == "states":
            advice = f"To fit its initial value, add a parameter {name}0, and write that here."
        text = f"{name} is defined by itself ({' → '.join(circle[:_MOST_LISTED])}). {advice}"
        return [(f"model.{key}.{name}", text)]
    return []


def _unused(specification: Specification) -> Problems:
    """A name that is used nowhere has often been mistyped where it was meant."""
    roots = (specification.initial_values, specification.derivatives)
    nodes = specification.nodes_of([*(x for own in roots for x in own.values())])
    used = {node.name for node in (*nodes, *specification.nodes_of(specification.observed))}
    sections = {parameter.name: "parameters" for parameter in specification.parameters}
    sections |= dict.fromkeys(specification.definitions, "definitions")
    problems = []
    for name in (name for name in sections if name not in used):
        if slip := nearest(name, list(specification.columns)):
            text = f"{slip!r} is no parameter, state or definition. Did you mean {name!r}?"
            problems.append((specification.columns[slip], text))
        text = f"{name} is not used by any equation. Use it, or remove it."
        problems.append((f"model.{sections[name]}.{name}", text))
    if not specification.parameters and not specification.nets:
        problems.append(("model.parameters", "There is nothing to fit. Add one, as in `k: 0.1`."))
    return problems


def _misplaced_nets(specification: Specification) -> Problems:
    return [
        (f"model.states.{name}", "An initial value cannot have a net. Fit it as a parameter.")
        for name, tree in specification.initial_values.items()
        if any(x.operation == "net" for x in specification.nodes_of([tree]))
    ]


class Columns(NamedTuple):
    """Each maps a name in the equations to its column."""

    inputs: dict[str, str]
    constants: dict[str, str]
    doses: dict[str, str]


def find_columns(
    specification: Specification, model: ModelConfig, data: DataConfig, available: Sequence[str]
) -> Columns:
    """Raises `ConfigError` for a name that stands for nothing, or for what it may not."""

    def columns(*names: str | None) -> list[str]:
        return [column for name in names if name for column in matching(name, available)]

    inputs, problems, found = columns(*data.inputs), [], Columns({}, {}, {})
    unfit = dict.fromkeys(
        columns(*data.targets or ["y"]), "a target. Use the state that it measures"
    )
    unfit |= dict.fromkeys(columns(data.time), "the time. Write t")
    for state, name in model.doses.items():
        if len(own := matching(name, available)) != 1:
            hint = suggest(name, available[:_MOST_LISTED])
            problems.append(
                (f"model.doses.{state}", f"The data has no one column {name!r}. {hint}")
            )
        elif own[0] in unfit:
            what = unfit[own[0]].partition(".")[0]
            problems.append((f"model.doses.{state}", f"{own[0]!r} is {what}. Name that of doses."))
        else:
            found.doses[state] = own[0]
    usable = [as_name(column) for column in available if column not in unfit]
    valid = [*_declared(model), TIME, *usable]
    for name, key in specification.columns.items():
        if len(own := matching(name, available)) == 1 and own[0] not in unfit:
            (found.inputs if own[0] in inputs else found.constants)[name] = own[0]
        else:
            problems.append((key, _why_no_column(name, own, unfit, valid)))
    _raise(problems)
    return found


def _why_no_column(name: str, found: list[str], unfit: dict[str, str], valid: list[str]) -> str:
    if len(found) > 1:
        return f"{name!r} could be any of the columns {found[:_MOST_LISTED]}. Rename them."
    likely = nearest(name, valid)
    hint = f" Did you mean {likely!r}?" if likely else ""
    if found:
        return f"{name!r} is the column of {unfit[found[0]]}.{hint}"
    if name in (*FUNCTIONS, "net"):
        return f"{name} is a function. Write {name}(…)."
    listed = ", ".join(valid[:_MOST_LISTED]) + ", …" * (len(valid) > _MOST_LISTED)
    return f"Unknown name {name!r}.{hint} To fit it, add it to model.parameters. Known: {listed}."
