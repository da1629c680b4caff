"""Keeping count for a field that counts its own calls, as with `self.nfe += 1`.

The kernel does not call the field. So each number within its reach that a call raises by a whole
amount is afterwards set to what it would be had the field been called at every stage.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from operator import getitem, setitem
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from haltode._torch import is_wrapped
from haltode.core.system import System
from haltode.errors import EngineError

_DEPTH = 4  # Within a module, its submodules are no deeper than itself.
_LARGEST_CONTAINER = 64


class _Place(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object] | None  # None for the length of a list


class Counters:
    def __init__(self, system: System) -> None:
        functions: list[object] = []
        system.wrapped_in(lambda function: functions.append(function) or function)  # type: ignore[func-returns-value]
        self._places = list(_places_in(functions, _DEPTH + 1, set()))
        self._start = self._read()
        # For each function, what its last call added at each place, and if a stage calls it.
        self._steps: dict[str, tuple[dict[int, int], bool]] = {}

    def _read(self) -> list[float]:
        return [_as_number(place) for place in self._places]

    @contextmanager
    def measuring(self, name: str, at_each_stage: bool) -> Iterator[None]:
        """Put this around one call of a function."""
        before = self._read()
        yield
        changes = enumerate(new - old for old, new in zip(before, self._read(), strict=True))
        steps = {i: int(change) for i, change in changes if change > 0 and change % 1 == 0}
        self._steps[name] = steps, at_each_stage

    def any_found(self) -> bool:
        return any(steps for steps, _ in self._steps.values())

    def check_all_can_be_kept(self) -> None:
        """Raises `EngineError` for a list that grows, or a count of an event's calls."""
        for name, (steps, at_each_stage) in self._steps.items():
            if steps and not (at_each_stage and all(self._places[i].write for i in steps)):
                raise EngineError(f"`{name}` keeps a record of its calls")

    def settle(self, evaluations: Tensor) -> None:
        """`evaluations` are each row's. The field would have been called for the most of them."""
        totals: Counter[int] = Counter()
        for steps, at_each_stage in self._steps.values():
            if at_each_stage:
                totals.update(steps)
        for i, step in totals.items():
            read, write = self._places[i]
            count = self._start[i] + step * max(evaluations.tolist(), default=0)
            if isinstance(value := read(), Tensor):
                value.detach().fill_(count)
            elif write is not None:
                write(type(value)(count))


def _is_number(value: object) -> bool:
    if type(value) is Tensor:
        return value.numel() == 1 and not value.requires_grad and not is_wrapped(value)
    return type(value) in (int, float)


def _as_number(place: _Place) -> float:
    try:
        value = place.read()
    except LookupError:
        return math.nan
    return (
        (value.item().real if isinstance(value, Tensor) else value)
        if _is_number(value)
        else math.nan
    )


def _places_in(thing: Any, depth: int, seen: set[int]) -> Iterator[_Place]:
    """Those of the numbers in a container, or in what a function or an object refers to."""
    if not depth or id(thing) in seen or isinstance(thing, Tensor | ModuleType | str):
        return
    seen.add(id(thing))
    places, others = [], []
    if isinstance(thing, list):
        yield _Place(thing.__len__, None)
    if isinstance(thing, list | dict | tuple):
        if len(thing) <= _LARGEST_CONTAINER:
            places = _items(thing, thing if isinstance(thing, dict) else range(len(thing)))
    elif isinstance(thing, FunctionType):
        places = _items(thing.__globals__, set(thing.__code__.co_names) & thing.__globals__.keys())
        places += _items(vars(thing), vars(thing))
        places += map(_cell, thing.__closure__ or ())
        others = list(thing.__defaults__ or ())
    elif isinstance(thing, MethodType):
        others = [thing.__self__, thing.__func__]
    elif isinstance(thing, partial):
        others = [thing.func, *thing.args, *thing.keywords.values()]
    elif not isinstance(thing, type) and hasattr(thing, "__dict__"):
        # A class's number becomes the instance's own at the first `+=`.
        names = {*vars(thing), *(name for name, x in vars(type(thing)).items() if _is_number(x))}
        places = [_attribute(thing, name) for name in names]
        others = [getattr(type(thing), "forward", None)]
        if isinstance(thing, nn.Module):
            for part in thing.children():
                yield from _places_in(part, depth, seen)
    for place in places:
        with suppress(LookupError):
            if _is_number(value := place.read()):
                yield place
            else:
                others.append(value)
    for other in others:
        yield from _places_in(other, depth - 1, seen)


def _items(container: Any, keys: Iterable[Any]) -> list[_Place]:
    return [
        _Place(partial(getitem, container, key), partial(setitem, container, key)) for key in keys
    ]


def _attribute(owner: object, name: str) -> _Place:
    return _Place(partial(getattr, owner, name, None), partial(setattr, owner, name))


def _cell(cell: CellType) -> _Place:
    def read() -> Any:
        with suppress(ValueError):  # The variable has no value yet.
            return cell.cell_contents

    return _Place(read, partial(setattr, cell, "cell_contents"))
