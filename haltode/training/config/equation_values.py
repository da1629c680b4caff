"""The types of the values with which a config writes equations."""

import datetime
import math
import reprlib
import unicodedata
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from haltode.models.equations.expressions import as_name, is_name
from haltode.models.equations.specification import TIME
from haltode.spelling import fold, suggest
from haltode.training.config.values import NUMBER, ConfigSection, Word, worded

ErrorKind = Literal["additive", "proportional"]

_LONGEST_NAME = 64
_IS_BOOLEAN = "YAML reads true, false, yes, no, on and off, in any case, as booleans. Quote a name."


def _not_boolean(given: object) -> object:
    if isinstance(given, bool):
        raise worded(_IS_BOOLEAN)
    return given


def _name(given: str) -> str:
    name = unicodedata.normalize("NFKC", given).strip()
    if name == TIME:
        raise worded("t is the time. Choose another name.")
    if len(name) > _LONGEST_NAME:
        raise worded(f"A name may have {_LONGEST_NAME} characters. Shorten this one.")
    if not is_name(name):
        advice = f"Write it as {as_name(name)}."
        if name.count(")") > name.count("("):
            advice = "Within {…} a comma ends a value, so quote the expression before this."
        raise worded(f"A name has letters, digits and underscores, and no digit first. {advice}")
    return name


def _expression(given: object) -> object:
    if given is None:
        raise worded(
            "This has no expression. Within {…} a comma ends a value, so there put one with commas "
            "in quotes."
        )
    is_number = isinstance(_not_boolean(given), int | float)
    if not isinstance(given, str) and not (is_number and abs(given) < 1e308):  # type: ignore[arg-type]
        raise worded(f"Write a number or an expression, such as -k * x, not {reprlib.repr(given)}.")
    return given


def _scope(given: object) -> object:
    scope = {"true": True, "false": False, "population": "population"}.get(fold(given))
    if scope is None:
        raise worded(f"This is true, false or population, and not {reprlib.repr(given)}.")
    return scope


def _errors(given: object) -> object:
    def kind(value: object) -> str:
        if (name := fold(value)) not in get_args(ErrorKind):
            valid = suggest(value, get_args(ErrorKind))
            raise worded(f"Unknown value {reprlib.repr(value)}. {valid}")
        return name

    return {key: kind(x) for key, x in given.items()} if isinstance(given, dict) else kind(given)


def _moment(given: object) -> object:
    if isinstance(given, datetime.date):
        return given.isoformat()
    if isinstance(given, str) and given.isprintable() and len(given) <= _LONGEST_NAME:
        return given
    if type(given) not in (int, float) or not abs(given) < math.inf:  # type: ignore[arg-type]
        raise worded(f"Write a number, or a date such as 2026-01-31, not {reprlib.repr(given)}.")
    return given


Number = Annotated[float, Field(allow_inf_nan=False), NUMBER]
Name = Annotated[Word, BeforeValidator(_not_boolean), AfterValidator(_name)]
Column = Annotated[Word, BeforeValidator(_not_boolean)]
Expression = Annotated[int | float | str, BeforeValidator(_expression)]
Errors = Annotated[ErrorKind | dict[Word, ErrorKind], BeforeValidator(_errors)]
Moment = Annotated[float | str, BeforeValidator(_moment)]
EMPTY_IF_BLANK = BeforeValidator(lambda given: {} if given is None else given)


class ParameterConfig(ConfigSection):
    start: Number
    """Where the fit begins. Other starts lie within a factor of 100."""
    min: Number | None = None
    """The least value that it may take."""
    max: Number | None = None
    """The greatest."""
    each_series: Annotated[bool | Literal["population"], BeforeValidator(_scope)] = False
    """With `true`, each series has its own value. With `population`, those come from a log-normal
    distribution, whose median and spread are fitted too."""

    @property
    def bounds(self) -> tuple[float, float]:
        return (
            -math.inf if self.min is None else self.min,
            math.inf if self.max is None else self.max,
        )

    @model_validator(mode="after")
    def _start_is_within_bounds(self) -> Self:
        low, high = self.bounds
        if low >= high:
            raise worded("Its min must be under its max. For a fixed value, use model.definitions.")
        if not low <= self.start <= high:
            raise worded(f"Its start, {self.start:g}, is outside its bounds. Move one of them.")
        if self.each_series == "population" and self.start <= 0:
            raise worded("A population is log-normal, so give it a start above zero.")
        return self


def _by_start(given: Any) -> Any:
    return given if isinstance(given, dict | ParameterConfig) else {"start": given}


Parameters = Annotated[
    dict[Name, Annotated[ParameterConfig, BeforeValidator(_by_start)]],
    Field(max_length=100),
    EMPTY_IF_BLANK,
]
Expressions = Annotated[dict[Name, Expression], Field(max_length=200), EMPTY_IF_BLANK]
Observations = Annotated[dict[Column, Expression], Field(max_length=200), EMPTY_IF_BLANK]
Doses = Annotated[dict[Name, Column], Field(max_length=200), EMPTY_IF_BLANK]
