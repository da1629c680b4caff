"""What a call of the user's functions changes in the variables within their reach.

The kernel does not call them. So a number that a call raises by a whole amount, as `self.nfe += 1`
does, is afterwards set to what it would be had the field been called at every stage. And if another
solver runs after all, it finds the variables as they were before the functions were traced.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from operator import is_
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor, nn

from haltode import _torch
from haltode.core.functions import innermost
from haltode.core.system import System
from haltode.errors import TracingError

_DEPTH = 6  # Within a module, its submodules are no deeper than itself.
_LARGEST_CONTAINER = 64
_MISSING, _LENGTH = object(), object()
_WITHOUT_VARIABLES = {int, float, bool, str, type(None), nn.Parameter, ModuleType, type}

Values = dict[Any, Any]
_Place = tuple[int, Any]  # a store, and a key in it
Steps = dict[_Place, int]


class _Store:
    """Some variables, by name. These are the items of a dict, or the attributes of an `owner`."""

    def __init__(self, container: Any, owner: object = None) -> None:
        self.container, self.owner = container, owner

    def read(self) -> Values:
        return self.container.copy()

    def write(self, key: Any, value: Any) -> None:
        if value is _MISSING:
            del self.container[key]
        else:
            self.container[key] = value


class _Globals(_Store):
    def read(self) -> Values:
        return {name: self.container.get(name, _MISSING) for name in self.owner}  # type: ignore[attr-defined]


class _List(_Store):
    def read(self) -> Values:
        return {_LENGTH: len(self.container), **dict(enumerate(self.container[: self.owner]))}

    def write(self, key: Any, value: Any) -> None:
        if key is _LENGTH:
            del self.container[value:]
        else:
            self.container[key : key + 1] = [value]


class _Cell(_Store):
    def read(self) -> Values:
        return {0: self.container.cell_contents}

    def write(self, key: Any, value: Any) -> None:
        self.container.cell_contents = value


class _SingleNumber(_Store):
    def read(self) -> Values:
        return {0: self.container.item()}

    def write(self, key: Any, value: Any) -> None:
        self.container.detach().fill_(value)


class Watch(NamedTuple):
    """The objects whose attributes were all that a field changed. Searching again takes long."""

    field: Callable[[], object] | None  # a weak reference, or None for any field of this kind
    owners: tuple[Callable[[], object], ...]


class SideEffects:
    def __init__(self, system: System, watch: Watch | None) -> None:
        field = innermost(system.field.function)
        self._one_system, self._stores = system.field.one_system, list[_Store]()
        field = getattr(field, "function", field) if self._one_system else field
        self._field = getattr(field, "__self__", field)
        self._given = (
            watch if watch and (watch.field is None or watch.field() is self._field) else None
        )
        if self._given is None:
            seen: set[int] = set()
            for function in system.callables():
                _find_stores(function, _DEPTH, seen, self._stores)
        else:
            owners = (owner() for owner in self._given.owners)
            self._stores = [_Store(vars(owner), owner) for owner in owners if owner is not None]
        self._start, self._has_measured = self.read(), False
        self._changed: set[_Place] = set()  # by a call of the functions
        # For each function, what its last call added at each place, and if a stage calls it.
        self._steps: dict[str, tuple[Steps, bool]] = {}
        self._generator_state: Tensor | None = None
        self._draws = 0

    @property
    def any_found(self) -> bool:
        return bool(self._changed)

    def next_watch(self, is_new_recording: bool) -> Watch | None:
        """Where the next solve has to look, unless that is everywhere."""
        if self._given is not None:
            return None if is_new_recording else self._given
        if not (self._changed or self._one_system):
            return Watch(None, ())
        changed = [self._stores[i] for i in {i for i, _ in self._changed}]
        # A list may become a log at any time, by a flag that changes no call of torch.
        if any(type(store) is _List for store in self._stores):
            return None
        if any(type(store) is not _Store or store.owner is None for store in changed):
            return None
        with suppress(TypeError):  # One of them cannot be referred to weakly.
            return Watch(ref(self._field), tuple(ref(store.owner) for store in changed))
        return None

    def read(self) -> list[Values]:
        return [store.read() for store in self._stores]

    def before_a_call(self) -> list[Values]:
        is_first, self._has_measured = not self._has_measured, True
        return self._start if is_first else self.read()

    def _changes(self, old: list[Values], new: list[Values]) -> Iterator[tuple[_Place, Any, Any]]:
        for i, (a, b) in enumerate(zip(old, new, strict=True)):
            if len(a) == len(b) and all(map(is_, a.values(), b.values())):
                continue
            for key in a | b:
                before, after = a.get(key, _MISSING), b.get(key, _MISSING)
                if before is not after and not (type(before) in (int, float) and before == after):
                    yield (i, key), before, after

    def _number(self, place: _Place, value: Any) -> float:
        if value is _MISSING:  # A class's number becomes the instance's own at the first `+=`.
            value = getattr(type(self._stores[place[0]].owner), str(place[1]), None)
        if type(value) is Tensor and _is_single_number(value):
            return value.item()
        return value if type(value) in (int, float) else math.nan

    def measure(self, before: list[Values], name: str, at_each_stage: bool) -> Steps | None:
        """Call this after each call of a function, with what `before_a_call` gave.

        Returns what it added to each counter, or None if it set anything else but a tensor.
        """
        steps, sets_others = {}, False
        for place, old, new in self._changes(before, self.read()):
            self._changed.add(place)
            rise = self._number(place, new) - self._number(place, old)
            if rise > 0 and rise % 1 == 0:
                steps[place] = int(rise)
            elif not isinstance(new, Tensor):
                sets_others = True
        self._steps[name] = steps, at_each_stage
        return None if sets_others else steps

    def before_a_draw(self) -> None:
        """Call this once for each recording that draws random numbers."""
        if not self._draws:
            self._generator_state = torch.get_rng_state()
        self._draws += 1

    def check_all_can_be_kept(self) -> None:
        """Raises `TracingError` for a list that grows, or a count of an event's calls."""
        for name, (steps, at_each_stage) in self._steps.items():
            if steps and not (at_each_stage and all(key is not _LENGTH for _, key in steps)):
                raise TracingError(f"`{name}` keeps a record of its calls")

    def count(self, evaluations: int, since_the_start: bool = True) -> None:
        """Raise the counters by so many calls of the field."""
        totals: Steps = {}
        for steps, at_each_stage in self._steps.values():
            for place, step in steps.items() if at_each_stage else ():
                totals[place] = totals.get(place, 0) + step
        for (i, key), step in totals.items():
            if key is _LENGTH:
                continue
            now = self._stores[i].read().get(key, _MISSING)
            base = self._start[i].get(key, _MISSING) if since_the_start else now
            if math.isfinite(count := self._number((i, key), base) + step * evaluations):
                is_tensor = isinstance(now, Tensor)
                self._stores[i].write(key, torch.full_like(now, count) if is_tensor else count)

    def forget_the_start(self) -> None:
        """A tensor that was kept then holds the last solve's graph, which holds the one before."""
        self._start = []

    def undo(self) -> None:
        """What another thread has changed in the meantime stays."""
        changes = [x for x in self._changes(self._start, self.read()) if x[0] in self._changed]
        for (i, key), old, _ in changes:
            self._stores[i].write(key, old)
        # Numbers that were drawn once and kept out of reach must not come a second time.
        is_dropped = self._draws > 1 or any(isinstance(new, Tensor) for *_, new in changes)
        if self._generator_state is not None and is_dropped:
            torch.set_rng_state(self._generator_state)
        self._steps, self._draws = {}, 0


def _is_single_number(x: Tensor) -> bool:
    if x.numel() != 1 or x.requires_grad:
        return False
    return not (x.is_complex() or x.is_meta or _torch.is_wrapped(x))


def _add_module(module: nn.Module, depth: int, seen: set[int], stores: list[_Store]) -> list[Any]:
    """Returns what else it refers to."""
    # Its first call makes a lazy module another, for good. A scripted one is not in Python.
    if isinstance(module, (nn.modules.lazy.LazyModuleMixin, torch.jit.ScriptModule)):
        return []
    attributes, (parameters, buffers) = vars(module), _torch.tensor_stores(module)
    stores.append(_Store(attributes, module))
    for child in (children := _torch.children_of(module)).values():
        _find_stores(child, depth, seen, stores)
    if type(module).__module__.startswith("torch.") and not buffers:
        return []
    stores += _Store(parameters), _Store(buffers), _Store(children)
    own = [attributes[name] for name in attributes.keys() - _torch.MODULE_ATTRIBUTES]
    return [*own, *buffers.values(), type(module).forward]


def _find_stores(thing: Any, depth: int, seen: set[int], stores: list[_Store]) -> None:
    """Add those of a container, or of what a function or an object refers to."""
    if not depth or id(thing) in seen:
        return
    seen.add(id(thing))
    own: list[_Store] = []
    others: list[Any] = []
    if isinstance(thing, Tensor):
        if type(thing) is Tensor and _is_single_number(thing):
            stores.append(_SingleNumber(thing))
    elif isinstance(thing, nn.Module):
        others = _add_module(thing, depth, seen, stores)
    elif isinstance(thing, list):
        own = [_List(thing, len(thing) if len(thing) <= _LARGEST_CONTAINER else 0)]
    elif isinstance(thing, dict):
        own = [_Store(thing)] if len(thing) <= _LARGEST_CONTAINER else []
    elif isinstance(thing, tuple):
        others = list(thing[:_LARGEST_CONTAINER])
    elif isinstance(thing, FunctionType):
        own = [_Globals(thing.__globals__, thing.__code__.co_names), _Store(vars(thing))]
        others = list(thing.__defaults__ or ())
        for cell in thing.__closure__ or ():
            _find_stores(cell, depth, seen, stores)
    elif isinstance(thing, CellType):
        with suppress(ValueError):  # The variable has no value yet.
            others, own = [thing.cell_contents], [_Cell(thing)]
    elif isinstance(thing, MethodType):
        others = [thing.__self__, thing.__func__]
    elif isinstance(thing, partial):
        others = [thing.func, *thing.args, *thing.keywords.values()]
    elif not isinstance(thing, type | ModuleType) and type(getattr(thing, "__dict__", 0)) is dict:
        own, others = [_Store(vars(thing), thing)], [getattr(type(thing), "forward", None)]
    for store in own:
        others += store.read().values()
    stores += own
    for other in others:
        if type(other) not in _WITHOUT_VARIABLES and other is not _MISSING:
            _find_stores(other, depth - 1, seen, stores)
