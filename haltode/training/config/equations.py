"""Reading a config's equations, and checking that they are a whole system."""

from collections.abc import Mapping, Sequence
from graphlib import CycleError
from typing import TypeVar

from haltode.errors import ConfigError
from haltode.models.equations.expressions import ExpressionError, NetCall, Node, parse
from haltode.models.equations.specification import PI, TIME, Parameter, Specification
from haltode.spelling import nearest, suggest
from haltode.training.config.equation_names import MOST_LISTED, Problems, Spellings
from haltode.training.config.sections import ModelConfig

Entry = TypeVar("Entry")
Trees = dict[str, dict[str, Node]]  # by the key of `model`, and then by name

_MOST_CHARACTERS, _MOST_NETS, _MOST_COLUMNS = 50_000, 16, 100
_TOO_MUCH = (
    f"The equations may have {_MOST_CHARACTERS:,} characters and {_MOST_NETS} nets in all. Write a "
    "larger model in Python."
)


def specify(model: ModelConfig, targets: Sequence[str]) -> Specification:
    """Raises `ConfigError` with the problems, each at the key of its own line."""
    _check_the_parts(model)
    trees, nets = _parse_all(model)
    errors: Mapping[str, object] = dict.fromkeys(targets, model.errors)
    if isinstance(model.errors, dict):
        errors = _by_target("errors", model.errors, targets)
    specification = Specification(
        parameters=[_parameter(name, model) for name in model.parameters],
        definitions=trees["definitions"],
        initial_values=trees["states"],
        derivatives={name: trees["derivatives"][name] for name in model.states},
        observed=_observed(model, _by_target("observe", trees["observe"], targets), targets),
        is_proportional=[errors.get(target) == "proportional" for target in targets],
        nets=nets,
        columns=_columns(model, trees),
    )
    _check_the_order(specification)
    _check_that_all_is_used(specification)
    return specification


def _check_the_parts(model: ModelConfig) -> None:
    if not model.states:
        raise ConfigError([("model.states", "Give each state its initial value, as in `x: 1`.")])
    problems, states = Problems(), list(model.states)
    strays = [name for name in model.derivatives if name not in model.states]
    for name in (name for name in states if name not in model.derivatives):
        text = f"{name} has no derivative. Add `{name}: …` to model.derivatives"
        if likely := nearest(name, strays):
            text += f", where {likely!r} may be meant for it"
        problems.add(f"model.states.{name}", f"{text}.")
    for key, names in (("derivatives", strays), ("doses", model.doses)):
        for name in (name for name in names if name not in model.states):
            text = f"{name} is not in model.states. Give it an initial value there. "
            problems.add(f"model.{key}.{name}", text + suggest(name, states[:MOST_LISTED]))
    first: dict[str, str] = {}
    for key in ("parameters", "states", "definitions"):
        for name in getattr(model, key):
            if first.setdefault(name, key) != key:
                text = f"{name} is in model.{first[name]} too. Rename one, as in {name}0."
                problems.add(f"model.{key}.{name}", text)
    problems.raise_any()


def _parse_all(model: ModelConfig) -> tuple[Trees, dict[str, NetCall]]:
    trees: Trees = {key: {} for key in ("definitions", "states", "derivatives", "observe")}
    nets: dict[str, NetCall] = {}
    problems, characters = Problems(), 0
    for key, own_trees in trees.items():
        for name, text in getattr(model, key).items():
            try:
                own_trees[name], own_nets = parse(text, place := f"{key}.{name}")
            except ExpressionError as error:
                problems.add(f"model.{place}", str(error))
                continue
            nets, characters = nets | own_nets, characters + len(str(text))
            if characters > _MOST_CHARACTERS or len(nets) > _MOST_NETS:
                raise ConfigError([(f"model.{place}", _TOO_MUCH)])
    problems.raise_any()
    return trees, nets


def _parameter(name: str, model: ModelConfig) -> Parameter:
    given = model.parameters[name]
    low, high = given.bounds
    if given.each_series == "population":
        return Parameter(name, given.start, max(low, 0.0), high, "population")
    return Parameter(name, given.start, low, high, "independent" if given.each_series else "shared")


def _by_target(key: str, given: Mapping[str, Entry], targets: Sequence[str]) -> dict[str, Entry]:
    found: dict[str, Entry] = {}
    problems, spellings = Problems(), Spellings(targets)
    for name, entry in given.items():
        if len(own := spellings.of(name)) != 1:
            text = f"{name!r} is not in data.targets. {suggest(name, targets[:MOST_LISTED])}"
            problems.add(f"model.{key}.{name}", text)
        elif own[0] in found:
            problems.add(f"model.{key}.{name}", f"{own[0]!r} appears twice. Remove one.")
        else:
            found[own[0]] = entry
    problems.raise_any()
    return found


def _observed(model: ModelConfig, given: dict[str, Node], targets: Sequence[str]) -> list[Node]:
    """What each target measures: by default, the state of its name."""
    states, spellings = list(model.states), Spellings(model.states)
    for target in (target for target in targets if target not in given):
        if len(own := spellings.of(target)) != 1:
            text = (
                f"The target {target!r} is not a state. Say what it measures in model.observe, as "
                f"in `{target}: {nearest(target, states) or states[0]}`, or correct data.targets."
            )
            raise ConfigError([("model.observe" if model.observe else "model.states", text)])
        given[target] = Node("name", name=own[0])
    return [given[target] for target in targets]


def _columns(model: ModelConfig, trees: Trees) -> dict[str, str]:
    declared = {TIME, PI, *model.parameters, *model.states, *model.definitions}
    columns: dict[str, str] = {}
    for key, own_trees in trees.items():
        for name, tree in own_trees.items():
            for column in (other for other in tree.names if other not in declared):
                columns.setdefault(column, f"model.{key}.{name}")
    if len(columns) > _MOST_COLUMNS:
        name, key = next(iter(columns.items()))
        text = f"Over {_MOST_COLUMNS} names, such as {name!r}, would be columns. Define them."
        raise ConfigError([(key, text)])
    return columns


def _check_the_order(specification: Specification) -> None:
    """Nothing may be defined by itself, and no initial value by a net."""
    every = [Node("name", name=x) for x in (*specification.definitions, *specification.states)]
    try:
        steps = specification.steps_to(every, at_start=True)
    except CycleError as error:
        name, *_ = circle = error.args[1]
        key, advice = "definitions", "Remove one of these uses."
        if name in specification.states:
            key, advice = "states", f"To fit it, add a parameter {name}0, and write that here."
        text = f"{name} is defined by itself ({' → '.join(circle[:MOST_LISTED])}). {advice}"
        raise ConfigError([(f"model.{key}.{name}", text)]) from None
    learned: set[str] = set()
    for name, tree in steps.items():
        if any(x.operation == "net" or x.name in learned for x in tree.walk()):
            learned.add(name)
    if states := [name for name in specification.states if name in learned]:
        text = "An initial value cannot have a net. Fit it as a parameter."
        raise ConfigError([(f"model.states.{states[0]}", text)])


def _check_that_all_is_used(specification: Specification) -> None:
    """A name that is used nowhere has often been mistyped where it was meant."""
    roots = [*specification.initial_values.values(), *specification.derivatives.values()]
    used = {node.name for node in specification.nodes_of([*roots, *specification.observed])}
    sections = {parameter.name: "parameters" for parameter in specification.parameters}
    sections |= dict.fromkeys(specification.definitions, "definitions")
    problems = Problems()
    for name in (name for name in sections if name not in used):
        if slip := nearest(name, list(specification.columns)):
            text = f"{slip!r} is no parameter, state or definition. Did you mean {name!r}?"
            problems.add(specification.columns[slip], text)
        text = f"{name} is not used by any equation. Use it, or remove it."
        problems.add(f"model.{sections[name]}.{name}", text)
    if not specification.parameters and not specification.nets:
        problems.add("model.parameters", "There is nothing to fit. Add one, as in `k: 0.1`.")
    problems.raise_any()
