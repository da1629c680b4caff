"""The types of config values, the base class of sections, and the wording of their errors."""

import json
import math
import re
import reprlib
import unicodedata
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from haltode import registry
from haltode.spelling import fold, suggest


def worded(text: str) -> PydanticCustomError:
    """An error that `explain` passes on as it is."""
    return PydanticCustomError("worded", "{text}", {"text": text})


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _device(value: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]{1,3})?", value := value.strip().lower()):
        raise ValueError("Input should be auto, cpu, cuda, cuda:N or mps")
    return value


def _printable(value: str) -> str:
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in value):
        raise ValueError("Input should be one line of printable text")
    return value


def _name(kind: registry.PluginKind, value: object, info: ValidationInfo) -> str:
    name = fold(value)
    is_a_name = name in registry.BUILT_IN[kind] or registry.NAME.fullmatch(name)
    if not isinstance(value, str) or not is_a_name:
        valid = suggest(value, registry.BUILT_IN[kind])
        raise worded(f"{reprlib.repr(value)} is not the name of a {kind}. {valid}")
    if kind == "dataset" and name in ("csv", "parquet", "npz"):
        raise worded("A file's format is read from the file. Set data.name to file.")
    if (info.context or {}).get("here") and (problem := registry.why_unknown(kind, name)):
        raise worded(problem)
    return name


def _losses(value: object, info: ValidationInfo) -> str | dict[str, float]:
    if not isinstance(value, dict | list):
        return _name("loss", value, info)
    weights = value.values() if isinstance(value, dict) else ()
    numbers = all(type(w) in (int, float) and 0 <= w < math.inf for w in weights)
    if not numbers or not any(weights) or "auto" in map(fold, value):
        raise worded(
            "A sum gives each loss a weight of zero or more, as in {cross_entropy: 1, mse: 0.1}, "
            f"but this is {reprlib.repr(value)}."
        )
    terms = {_name("loss", name, info): w for name, w in zip(value, weights, strict=True)}
    if len(terms) < len(value):
        raise worded("A loss appears twice, spelled differently.")
    return terms


def _plain_data(value: object) -> object:
    try:
        text = json.dumps({} if value is None else value, allow_nan=False, ensure_ascii=False)
        return json.loads(text.encode())
    except (TypeError, ValueError, RecursionError):
        raise ValueError("Input should hold finite numbers, text, lists and mappings") from None


def _as_list(value: object) -> object:
    return [] if value is None else [value] if isinstance(value, str | int | float) else value


NUMBER = BeforeValidator(_not_boolean)
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), NUMBER]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), NUMBER]
Fraction = Annotated[float, Field(ge=0, lt=1), NUMBER]
Count = Annotated[int, Field(ge=1, le=10**9), NUMBER]
Seed = Annotated[int, Field(ge=0, lt=2**32), NUMBER]
Width = Annotated[int, Field(ge=1, le=16_384), NUMBER]
Widths = Annotated[list[Width], Field(max_length=64)]
Title = Annotated[str, Field(max_length=200), AfterValidator(_printable)]
Word = Annotated[str, Field(min_length=1), AfterValidator(_printable)]
Columns = Annotated[list[Word], BeforeValidator(_as_list)]
RowNumber = Annotated[int, Field(ge=0, lt=2**32), NUMBER]
RowNumbers = Annotated[list[RowNumber], Field(max_length=1000), BeforeValidator(_as_list)]
MissingMarks = Annotated[
    list[Annotated[str, AfterValidator(_printable)]],
    Field(max_length=100),
    BeforeValidator(_as_list),
]
Device = Annotated[str, AfterValidator(_device)]
Options = Annotated[dict[str, Any], BeforeValidator(_plain_data)]
DatasetName = Annotated[str, BeforeValidator(partial(_name, "dataset"))]
FieldName = Annotated[str, BeforeValidator(partial(_name, "field"))]
HaltingName = Annotated[str, BeforeValidator(partial(_name, "halting"))]
StemName = Annotated[str, BeforeValidator(partial(_name, "stem"))]
ModelName = Annotated[str, BeforeValidator(partial(_name, "model"))]
MetricName = Annotated[str, BeforeValidator(partial(_name, "metric"))]
MetricNames = Annotated[list[MetricName], Field(max_length=64), BeforeValidator(_as_list)]
Losses = Annotated[str | dict[str, float], BeforeValidator(_losses)]


class ConfigSection(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _forgive_spelling(cls, given: Any) -> Any:
        """Reads `Max-Steps` as `max_steps`, `RK4` as `rk4`, and an empty section as no keys."""
        if not isinstance(given, dict):
            return {} if given is None else given
        tidy: dict[str, Any] = {}
        for spelling, value in given.items():
            if (key := fold(spelling)) in tidy:
                raise ValueError(f"The key {key!r} appears twice, spelled differently")
            is_choice = key in cls.model_fields and _choices(cls.model_fields[key].annotation)
            tidy[key] = fold(value) if is_choice and isinstance(value, str) else value
        return cls._complete(tidy)

    @classmethod
    def _complete(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Adds the keys that follow from others."""
        return given


def _choices(annotation: object) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [name for part in get_args(annotation) for name in _choices(part)]


def _sections(
    section: type[ConfigSection], path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], type[ConfigSection]]]:
    yield path, section
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, ConfigSection):
            yield from _sections(field.annotation, (*path, name))


def _section_at(root: type[ConfigSection], path: tuple[str, ...]) -> type[ConfigSection]:
    """A path may also lead through a mapping from users' names to sections."""
    place: Any = root
    for key in path:
        is_mapping = get_origin(place) is dict
        place = (
            get_args(get_args(place)[1])[0] if is_mapping else place.model_fields[key].annotation
        )
    return place


def _where_it_belongs(
    path: tuple[str, ...], sections: dict[tuple[str, ...], type[ConfigSection]]
) -> str:
    """Advice for a key that is unknown at this path, if it is known in another section."""
    *found_in, key = path
    if (key,) in sections:
        return f"`{key}:` begins a section, so indent it no more than the other sections' names."
    homes = [home for home, section in sections.items() if home and key in section.model_fields]
    if not homes:
        return ""
    names = " or ".join(".".join((*home, key)) for home in homes)
    is_too_shallow = all(len(home) > len(found_in) for home in homes)
    return f"Did you mean {names}?" + " Indent it under its section's name." * is_too_shallow


def explain(root: type[ConfigSection], error: ErrorDetails) -> tuple[str, str]:
    """Turn one of pydantic's errors into the dotted key at fault and a message for the user."""
    path, sections = tuple(str(x) for x in error["loc"] if x != "[key]"), dict(_sections(root))
    given = reprlib.repr(error["input"])
    match error["type"]:
        case "extra_forbidden":
            hint = path[:-1] in sections and _where_it_belongs(path, sections)
            valid = list(_section_at(root, path[:-1]).model_fields)
            text = f"Unknown key. {hint or suggest(path[-1], valid)}"
        case "literal_error":
            valid = _choices(sections[path[:-1]].model_fields[path[-1]].annotation)
            text = f"Unknown value {given}. {suggest(error['input'], valid)}"
        case "missing":
            text = "This is required."
        case "model_type":
            what = "This section" if path else "A config"
            text = f"{what} must be a mapping of `key: value` lines, but it is {given}."
        case "worded":
            text = error["msg"]
        case kind:
            text = f"{error['msg'].removeprefix('Value error, ')}, but it is {given}."
            if kind == "float_parsing" and "," in given:
                text += " Write decimals with a point."
    return ".".join(path), text
