"""Writing calls of torch down, and handing back the results of those that have come before."""

import sys
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from itertools import chain
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn

from haltode import _torch
from haltode.core.nested import tensors_in
from haltode.solvers.fused.program.graph import UntraceableError
from haltode.solvers.fused.tracing.number_types import check_type
from haltode.solvers.fused.tracing.record import (
    Call,
    Container,
    Indices,
    Memo,
    Reference,
    references_in,
)
from haltode.solvers.fused.tracing.traits import Traits
from haltode.source import current_line

_PLAIN, SEQUENCES = (Tensor, nn.Parameter), (list, tuple)
_ITERABLES = (*SEQUENCES, range)
_LITERALS = str, torch.dtype, torch.device, torch.memory_format, torch.layout
_PLAIN_ENDS, _WHOLE_SLICE = {int, type(None)}, Container(slice, (None, None, None))
_LARGEST_SPARSE = 250_000  # So small a matrix, such as a graph's, is shared as a dense one.
_TRUTHS = Container(bool, (False,)), Container(bool, (True,))


def _most_references(lists: Iterable[list[Any]]) -> int:
    return max(map(sys.getrefcount, chain.from_iterable(lists)))


_HELD_BY_ONE_LIST = _most_references([[object()]])


def _with_nones(container: type, is_none: list[bool], tensors: list[Tensor]) -> Any:
    """Attention gives None in the place of its weights, unless they are asked for."""
    remaining = iter(tensors)
    return container([None if missing else next(remaining) for missing in is_none])


class CallLog:
    """One recording.

    Args:
        memo, traced: The earlier recordings, and each of their tensors by its id.
    """

    def __init__(self, memo: Memo, traced: dict[int, Reference], dtype: torch.dtype) -> None:
        self.path = [memo]
        self.shared: list[Tensor] = []
        self.numbers: list[float] = []
        self._traced, self._dtype = traced, dtype
        self._tensors: list[Tensor] = []
        self._shared: dict[int, Reference] = {}

    def calls(self) -> tuple[Call, ...]:
        return tuple(memo.call for memo in self.path if memo.call)

    def add_input(
        self, source: tuple[object, ...], make: Callable[..., Tensor], *arguments: Any
    ) -> Tensor:
        """`source` says what `make(*arguments)` is, and must settle its shape and type."""
        return self._remembered(("input", source, (), False), make, *arguments)

    def add_output(self, tensor: Tensor, name: str, number: int) -> None:
        reference = self._traced.get(id(tensor)) or self._encode(tensor)
        self._remembered(("output", (reference, name, number), (), False), tuple)

    def is_any_tensor_kept(self) -> bool:
        """By the functions, once they have returned. Its values may be an earlier solve's."""
        self._tensors.clear()
        return _most_references([memo.new for memo in self.path]) > _HELD_BY_ONE_LIST

    def show_lost_gradients(self) -> None:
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
        tensors = [x for memo in self.path for x in memo.new]
        with torch.enable_grad():
            for tensor in (tensors[number] for number in tracked):
                tensor.data = tensor.detach().clone()  # Its entries may have shared memory.
                tensor.add_(tensor.new_zeros((), requires_grad=True))

    def _any_traced(self, values: Iterable[Any]) -> bool:
        for value in values:
            if id(value) in self._traced:
                return True
            if type(value) is slice:
                value = (value.start, value.stop, value.step)
            if isinstance(value, SEQUENCES) and self._any_traced(value):
                return True
        return False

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
        memo.line = current_line()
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
        is_sparse = tensor.layout is not torch.strided
        if is_sparse and tensor.numel() <= _LARGEST_SPARSE and not tensor.requires_grad:
            tensor = tensor.to_dense()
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
