"""Recording what the user's functions ask of torch, while they run on a few rows.

This happens at every call, so a changed attribute, branch, weight or hook is always seen. It is
cheap because an operation really runs only the first time that it comes at its place in a
recording. After that the same result is handed back, whose values nothing reads.

Work that no sample touches is left to torch, which also carries its gradient. Its results become
inputs of the program, as Python numbers do. A tensor that may have been made for the batch, such as
`zeros(len(y))`, is both: it is recorded, and it is real until a sample is written into it.
"""

import sys
import weakref
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from haltode import _torch
from haltode.core.functions import refuse_varying_layer
from haltode.core.interpolant import Interpolant
from haltode.core.nested import map_tensors, numbers_in, shares_memory, tensors_in
from haltode.solvers.fused.program.graph import UntraceableError
from haltode.solvers.fused.tracing.number_types import check_type
from haltode.solvers.fused.tracing.record import (
    ROWS,
    Call,
    Container,
    Indices,
    Memo,
    Reference,
    references_in,
)
from haltode.solvers.fused.tracing.traits import Traits, traits_of

_PLAIN, _SEQUENCES = (Tensor, nn.Parameter), (list, tuple)
_ITERABLES = (*_SEQUENCES, range)
_LITERALS = str, torch.dtype, torch.device, torch.memory_format, torch.layout
_PLAIN_ENDS, _WHOLE_SLICE = {int, type(None)}, Container(slice, (None, None, None))
_TRUTHS = Container(bool, (False,)), Container(bool, (True,))


def _count_with_two_lists() -> int:
    lists = [[object()]]
    lists.append(list(lists[0]))
    return max(map(sys.getrefcount, lists[0]))


_HELD_BY_TWO_LISTS = _count_with_two_lists()


class StopTracing(BaseException):
    """Stops a user's function at once. It is no `Exception`, so their `except` lets it pass."""


class Recorder(TorchFunctionMode):
    """After the first thing that cannot be traced, it notes the `reason` and only passes calls on.

    Args:
        memo, traced: The earlier recordings, and each of their tensors by its id.
    """

    def __init__(self, memo: Memo, traced: dict[int, Reference], dtype: torch.dtype) -> None:
        self.path = [memo]
        self.shared: list[Tensor] = []
        self.numbers: list[float] = []
        self.reason: str | None = None
        self.row_tables: dict[int, int] = {}  # where each interpolant of `args` is in the data
        # Once the functions know the size of the batch, it may be in any Python number. These are
        # the ones that they then pass to calls which are not recorded.
        self.asked_size = False
        self.other_numbers: list[object] = []
        self._traced, self._dtype, self._dual_level = traced, dtype, _torch.dual_level()
        self._tensors: list[Tensor] = []
        self._shared: dict[int, Reference] = {}
        # The real tensors that are recorded too, by id; and the ids of those with no sample yet.
        self._real: dict[int, Tensor] = {}
        self._without_sample: set[int] = set()

    def calls(self) -> tuple[Call, ...]:
        return tuple(memo.call for memo in self.path if memo.call)

    def has_sample(self, tensor: Tensor) -> bool:
        return id(tensor) in self._traced and id(tensor) not in self._without_sample

    def add_input(
        self, source: tuple[object, ...], make: Callable[..., Tensor], *arguments: Any
    ) -> Tensor:
        """`source` says what `make(*arguments)` is, and must settle its shape and type."""
        return self._remembered(("input", source, (), False), make, *arguments)

    def add_output(self, tensor: Tensor, name: str, number: int) -> None:
        reference = self._traced.get(id(tensor)) or self._encode(tensor)
        self._remembered(("output", (reference, name, number), (), False), tuple)

    def finish(self) -> None:
        """Raises `UntraceableError` if the functions have kept a tensor that has stale values."""
        wrote_and_kept = bool(self._real) and self._release_real_tensors()
        if wrote_and_kept or max(map(sys.getrefcount, self._tensors)) > _HELD_BY_TWO_LISTS:
            self._show_lost_gradients()
            raise UntraceableError("keep a tensor for later, such as in a list or an attribute")
        self._tensors.clear()

    def _release_real_tensors(self) -> bool:
        """Returns whether one that a sample was written into lives on."""
        written = [weakref.ref(x) for x in self._real.values() if self.has_sample(x)]
        for identity in self._real:
            del self._traced[identity]
        self._real.clear()
        return any(tensor() is not None for tensor in written)

    def _show_lost_gradients(self) -> None:
        """A kept tensor has no graph. If it should have one, let it require grad all the same.

        Should a function use it again, the next engine then sees that it comes from outside.
        """
        tracked: set[int] = set()
        for call in self.calls():
            references = (x for x in references_in(call[1:3]) if not call.detached)
            if any(
                x.shape_and_type[-1]
                if x.source == "shared"
                else x.source == "traced" and x.number in tracked
                for x in references
            ):
                tracked.update(
                    number for number, _, dtype in call.results if dtype.is_floating_point
                )
        with torch.enable_grad():
            for tensor in (self._tensors[number] for number in tracked):
                tensor.data = tensor.detach().clone()  # Its entries may have shared memory.
                tensor.add_(tensor.new_zeros((), requires_grad=True))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, traits = kwargs or {}, traits_of(func)
        if traits.is_question or self.reason is not None:
            if traits.tells_size and args and id(args[0]) in self._traced:
                self.asked_size = True
            return func(*args, **kwargs)
        try:
            if traits.may_vary or "out" in kwargs or "max_norm" in kwargs:
                _check_options(func, args, kwargs)
            if func is Interpolant._sample:
                if id(args[0]) in self.row_tables or self._any_traced(args):
                    return self._interpolate(*args)
            elif self._any_traced(args[traits.value_arguments]) or (
                kwargs and self._any_traced(kwargs.values())
            ):
                return self._trace(func, traits, args, kwargs)
            self._check_shared_work(traits, args, kwargs)
        except UntraceableError as error:
            self.reason = str(error)
        out = func(*args, **kwargs)
        if self.asked_size and self.reason is None:
            if traits.may_be_for_the_batch and out.numel() and out.numel() % ROWS == 0:
                return self._record_real(func, traits, args, kwargs, out)
            self.other_numbers += numbers_in((args, kwargs))
        return out

    def _any_traced(self, values: Iterable[Any]) -> bool:
        for value in values:
            if id(value) in self._traced:
                return True
            if type(value) is slice:
                value = (value.start, value.stop, value.step)
            if isinstance(value, _SEQUENCES) and self._any_traced(value):
                return True
        return False

    def _check_shared_work(self, traits: Traits, args: Any, kwargs: dict[str, Any]) -> None:
        if traits.is_random:
            raise UntraceableError(f"draws random numbers, by `{traits.name}`")
        if _torch.are_transforms_active() or _torch.dual_level() != self._dual_level:
            raise UntraceableError("uses `torch.func` or forward mode, not `autograd.grad`")
        if not (self.shared and (traits.writes or kwargs.get("inplace"))):
            return
        # The program reads each shared tensor once, after the functions have run.
        for target in tensors_in(args[:1] or kwargs):
            if traits.name == "requires_grad":
                wanted = args[1] if args[1:] else kwargs.get("requires_grad", True)
                changes = wanted != target.requires_grad and id(target) in self._shared
            else:
                changes = any(shares_memory(target, x) for x in self.shared)
            if changes:
                raise UntraceableError("changes a tensor that it also uses")

    def _trace(self, func: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        if not _torch.is_forward_mode_enabled():
            raise UntraceableError("has a part with its own gradient, such as an autograd Function")
        if _torch.is_any_autocast_enabled():
            raise UntraceableError("turns on autocast")
        if traits.is_outside_the_graph:
            return self._outside_the_graph(func, traits, args, kwargs)
        writes = traits.writes or (kwargs and kwargs.get("inplace"))
        if writes and not (args and id(args[0]) in self._traced):
            raise StopTracing("writes into a tensor that is not its own")
        if self._without_sample:
            leaves = tensors_in((args[traits.value_arguments], kwargs))
            if not any(map(self.has_sample, leaves)):
                key = self._key(func, traits, args, kwargs)
                return self._as_real(key, func(*args, **kwargs), args[0] if writes else None)
            if writes and id(args[0]) in self._without_sample:
                self._without_sample -= {
                    id(x) for x in self._real.values() if shares_memory(x, args[0])
                }
        key = self._key(func, traits, args, kwargs)
        out = self._remembered(key, self._run, func, traits, args, kwargs)
        return out if not writes else None if traits.name == "setitem" else args[0]

    def _run(self, func: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        if traits.name == "getitem" and any(
            x.dtype == torch.bool and self.has_sample(x) for x in tensors_in(args[1])
        ):
            raise UntraceableError("selects by a mask that depends on the sample")
        # Unlike a real tensor, its twin in the memo has had the samples written into it.
        args, kwargs = map_tensors(self._twin, (args, kwargs))
        writes = traits.writes or kwargs.get("inplace")
        layout = writes and (args[0].shape, args[0].stride())
        with torch.no_grad():
            out = func(*args, **kwargs)
        if writes and layout != (args[0].shape, args[0].stride()):
            raise StopTracing(f"changes the shape of a tensor in place, by `{traits.name}_`")
        return args[0] if writes else _checked(out, traits)

    def _twin(self, x: Tensor) -> Tensor:
        return self._tensors[self._traced[id(x)].number] if id(x) in self._real else x

    def _record_real(self, func: Any, traits: Traits, args: Any, kwargs: Any, out: Tensor) -> Any:
        try:
            return self._as_real(self._key(func, traits, args, kwargs), out)
        except UntraceableError as error:
            self.reason = str(error)
            return out

    def _as_real(self, key: tuple[Any, ...], out: Any, target: Tensor | None = None) -> Any:
        """Record a call with no sample in it, and hand back its real result.

        The result may not be for the batch after all, and the function may keep it.
        """
        results = _checked(out if target is None else target, traits_of(key[0]))
        results = [results] if isinstance(results, Tensor) else list(results)

        twins = self._remembered(key, lambda: list(map(self._twin, results)))
        for real, twin in zip(results, twins, strict=True):
            self._traced[id(real)], self._real[id(real)] = self._traced[id(twin)], real
            self._without_sample.add(id(real))
        return out

    def _key(self, func: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """A `Call` without its results."""
        traced, numbers = self._traced, traits.input_numbers
        # Integer tensors are indices or sizes, unless they are what the function works on.
        as_indices = int not in numbers
        encoded: list[Hashable] = []
        for x in args:
            may_index = bool(encoded) or (traits.repeats and getattr(x, "dtype", 0) == torch.int64)
            encoded.append(traced.get(id(x)) or self._encode(x, numbers, as_indices and may_index))
        named = []
        for name, x in kwargs.items():
            named.append((name, self._encode(x, numbers, as_indices)))
        return func, tuple(encoded), tuple(named), not torch.is_grad_enabled()

    def _remembered(self, key: tuple[Any, ...], run: Callable[..., Any], *arguments: Any) -> Any:
        """The result of a call, from the memo if it has come at this place before."""
        following = self.path[-1].next
        if (memo := following.get(key)) is None:
            memo = following[key] = self._remember(key, run(*arguments))
        self.path.append(memo)
        tensors, results = self._tensors, memo.call.results  # type: ignore[union-attr]
        tensors += memo.new
        if memo.container is None:
            return tensors[results[0][0]]
        return memo.container([tensors[result[0]] for result in results])

    def _remember(self, key: tuple[Any, ...], out: Any) -> Memo:
        is_one = isinstance(out, Tensor)
        # Detached, no tensor refers to another, which `finish` relies on.
        tensors = tuple(x if id(x) in self._traced else x.detach() for x in tensors_in(out))
        for x in tensors:
            check_type(x.dtype, self._dtype)
        memo = Memo()
        memo.container = None if is_one else type(out)
        if not is_one and len(tensors) < len(out):
            memo.container = partial(_with_nones, type(out), [x is None for x in out])
        memo.new = [x for x in tensors if id(x) not in self._traced]
        for index, x in enumerate(memo.new, len(self._tensors)):
            self._traced[id(x)] = Reference("traced", index)
        results = tuple((self._traced[id(x)].number, x.shape, x.dtype) for x in tensors)
        memo.call = Call._make((*key, results))
        return memo

    def _encode(
        self, value: Any, numbers: tuple[type, ...] = (), as_indices: bool = False
    ) -> Hashable:
        """An argument in a form that can be compared and hashed, and that holds no tensor.

        Args:
            numbers: The types of Python number that may become inputs.
            as_indices: Whether the values of a shared tensor of integers are part of the record.
        """
        kind = type(value)
        if value is None or value is ... or (kind is int and int not in numbers):
            return value
        if kind is slice:
            ends = value.start, value.stop, value.step
            if not _PLAIN_ENDS.issuperset(map(type, ends)):
                return Container(slice, self._encode_each(ends, True))
            return _WHOLE_SLICE if ends == _WHOLE_SLICE.items else Container(slice, ends)
        if kind is bool:
            return _TRUTHS[value]
        if isinstance(value, Tensor):
            if (reference := self._traced.get(id(value))) is not None:
                return reference
            if value.is_complex():
                return self._share_complex(value)
            if as_indices and not value.is_floating_point():
                return Indices(value.dtype, value.shape, value.cpu().clone().numpy().tobytes())
            return self._shared.get(id(value)) or self._share(value)
        if isinstance(value, _ITERABLES):
            items = self._encode_each(value, as_indices)
            return Container(tuple if isinstance(value, tuple) else list, items)
        if isinstance(value, (float, int, Real)):
            return self._encode_number(value, numbers)
        if isinstance(value, complex):
            return Container(complex, (repr(complex(value)),))
        if isinstance(value, _LITERALS):
            return value
        raise UntraceableError(f"passes torch a {type(value).__name__}")

    def _encode_each(self, values: Iterable[Any], as_indices: bool) -> tuple[Hashable, ...]:
        items = []
        for x in values:
            items.append(self._traced.get(id(x)) or self._encode(x, (), as_indices))
        return tuple(items)

    def _encode_number(self, value: Any, numbers: tuple[type, ...]) -> Hashable:
        """A round number, such as an exponent, is built into the program.

        Any other is an input if it can be, so that one that changes builds nothing anew.
        """
        is_whole = type(value) is not float and isinstance(value, (int, Integral))
        number = float(value)
        is_round = (abs(number) <= 20 and number % 0.5 == 0) or not abs(number) < torch.inf
        if is_round or (int if is_whole else float) not in numbers:
            # As text, −0 is not 0, and NaN is itself.
            return int(value) if is_whole else Container(float, (repr(number),))
        self.numbers.append(number)
        return Reference("number", len(self.numbers) - 1, is_whole)

    def _share_complex(self, tensor: Tensor) -> Reference:
        """Its real and imaginary parts are shared, and a recorded call joins them."""
        with _torch.autograd_on():
            parts = self._share(torch.stack([tensor.real, tensor.imag], -1))
        key = torch.view_as_complex, (parts,), (), False
        return self._traced[id(self._remembered(key, tensor.detach().clone))]

    def _share(self, tensor: Tensor) -> Reference:
        dtype = tensor.dtype
        if type(tensor) not in _PLAIN or tensor.layout is not torch.strided:
            raise UntraceableError("uses a tensor that is not a plain, dense one")
        # NumPy may have this memory too, and may write to it unseen. Each use then gets a copy.
        is_lent = not tensor.untyped_storage().resizable()
        if is_lent:
            with _torch.autograd_on():
                tensor = tensor.clone()
        shape_and_type = tensor.shape, tensor.stride(), dtype, tensor.requires_grad
        reference = self._shared[id(tensor)] = Reference("shared", len(self.shared), shape_and_type)
        self.shared.append(tensor)
        return reference

    def _outside_the_graph(self, func: Any, traits: Traits, args: Any, kwargs: Any) -> Any:
        """Traced tensors claim a graph that they lack, and the replay does the differentiating."""
        if traits.name == "requires_grad":
            if id(args[0]) in self._without_sample:
                return func(*args, **kwargs)
            return args[0] if traits.writes else True
        if func is torch.autograd.grad:
            key = self._key(func, traits, args, kwargs)
            return self._remembered(key, lambda: tuple(map(torch.zeros_like, args[1])))
        verb = "draws random numbers, by" if traits.is_random else "uses the operation"
        raise UntraceableError(f"{verb} `{traits.name}`")

    def _interpolate(self, signal: Interpolant, t: Tensor, derivative: bool) -> Tensor:
        times, values = signal.times, signal.values
        if times.ndim == 1 and not self._any_traced((times, values)):
            tables: Any = self._encode(times), self._encode(values)
        elif id(signal) in self.row_tables and t.shape == (ROWS,):
            tables = self.row_tables[id(signal)], self.row_tables[id(signal)] + 1
        else:
            raise UntraceableError("calls an interpolant of each sample that is not in `args`")
        args = signal.kind, *tables, self._encode(t), derivative
        key = Interpolant._sample, args, (), not torch.is_grad_enabled()
        return self._remembered(key, signal._sample, t, derivative)


def _with_nones(container: type, is_none: list[bool], tensors: list[Tensor]) -> Any:
    """Attention gives None in the place of its weights, unless they are asked for."""
    remaining = iter(tensors)
    return container([None if missing else next(remaining) for missing in is_none])


def _checked(out: Any, traits: Traits) -> Any:
    is_several = isinstance(out, _SEQUENCES) and all(isinstance(x, Tensor | None) for x in out)
    if not (is_several or isinstance(out, Tensor)):
        raise UntraceableError(f"reads a value into Python, by `{traits.name}`")
    return out


def _check_options(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Refuse, before it can change anything, a call that updates statistics or fills a buffer."""
    refuse_varying_layer(func, args, kwargs)
    name = traits_of(func).name
    if name == "batch_norm" and kwargs.get("training"):
        raise StopTracing("uses `batch_norm` in training mode")
    if name == "instance_norm" and kwargs.get("running_mean") is not None:
        raise StopTracing("uses `instance_norm` with running statistics")
    if kwargs.get("out") is not None or kwargs.get("max_norm") is not None:
        raise StopTracing(f"has `{name}` write into a tensor that it is given")
