"""The symbolic contents of tensors that stand in for a function's own.

A stand-in is a real tensor, whose values mean nothing. Its storage has a twin that holds elements
in the place of numbers. So torch itself decides which tensors are views of which, and a write
through one is seen through all the others.

The elements of a complex tensor have one more axis in front, for the real and the imaginary part.
"""

import numpy as np
import torch
from torch import Tensor

from haltode.solvers.fused.program.graph import Graph, Scalars, UntraceableError
from haltode.solvers.fused.tracing.number_types import NumberTypes, is_integer
from haltode.solvers.fused.tracing.symbolic import ANY_ROW, Symbolic, pack


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _real_numbers(tensor: Tensor) -> Tensor:
    """All that its storage holds."""
    return torch.empty(0, dtype=tensor.dtype.to_real()).set_(tensor.untyped_storage())


class Memory:
    """A tensor that has no twin is a constant, whose values do matter."""

    def __init__(self, graph: Graph, types: NumberTypes) -> None:
        self.graph, self._types = graph, types
        # Constants that stand for numbers which are inputs of the program, during one call.
        self.placeholders: dict[float, Symbolic] = {}
        # These keep their tensors, so that no address and no id is used twice.
        self._twins: dict[int, tuple[Scalars | None, Tensor]] = {}
        self._detached: dict[int, Tensor] = {}
        self._read_only: set[int] = set()

    def is_constant(self, tensor: Tensor) -> bool:
        return tensor.numel() > 0 and _address(tensor) not in self._twins

    def is_detached(self, tensor: Tensor) -> bool:
        return id(tensor) in self._detached

    def detach(self, view: Tensor) -> None:
        """No gradient passes through this view, though it may through others."""
        self._detached[id(view)] = view

    def forbid_writes(self, tensor: Tensor) -> None:
        self._read_only.add(_address(tensor))

    def new(self, value: Symbolic, dtype: torch.dtype) -> Tensor:
        return self.fill(torch.empty(value.shape[dtype.is_complex :], dtype=dtype), value)

    def fill(self, fresh: Tensor, value: Symbolic | None) -> Tensor:
        """Make a tensor that has a storage of its own stand for `value`, or for nothing known."""
        # Should torch ever read a value unseen, a NaN will show it. Zero is always a valid index.
        fresh.fill_(torch.nan if fresh.is_floating_point() else 0)
        size = fresh.untyped_storage().nbytes() // fresh.dtype.to_real().itemsize
        self._twins[_address(fresh)] = None if value is None else np.zeros(size, np.int64), fresh
        if value is not None:
            own = self.elements(fresh)
            fits = value.elements.size == own.size
            own[...] = value.elements.reshape(own.shape if fits else value.shape)
        return fresh

    def read(self, tensor: Tensor) -> Symbolic:
        value = Symbolic(self.graph, self.elements(tensor))
        # torch conjugates by a flag on a view, and so negates the imaginary part of that.
        if tensor.is_conj():
            value = value.like([value.elements[0], (-value[1]).elements])
        if tensor.is_neg():
            value = -value
        return value.detach() if self.is_detached(tensor) else value

    def write(self, tensor: Tensor, value: Symbolic) -> None:
        if not tensor.numel():
            return
        if _address(tensor) in self._read_only:
            raise UntraceableError("writes into a tensor that is not its own")
        if tensor.is_conj() or tensor.is_neg():
            raise UntraceableError("writes into a conjugate")
        if self.is_detached(tensor) or not torch.is_grad_enabled():
            # torch would then differentiate the old operations at the new values.
            raise UntraceableError("changes a tensor in place where autograd does not see it")
        self.elements(tensor)[...] = value.elements.copy()

    def elements(self, tensor: Tensor) -> Scalars:
        """The tensor's view of its twin. A constant gets one, of literals."""
        parts = 2 if tensor.is_complex() else 1
        shape = (parts, *tensor.shape)
        if not tensor.numel():
            return np.zeros(shape if tensor.is_complex() else tensor.shape, np.int64)
        if self.is_constant(tensor):
            self._twins[_address(tensor)] = self._literals(tensor), tensor
        twin, _ = self._twins[_address(tensor)]
        if twin is None:
            raise UntraceableError("uses a result that torch keeps for its backward pass")
        strides = [twin.itemsize, *(twin.itemsize * parts * stride for stride in tensor.stride())]
        offset = twin.itemsize * parts * int(tensor.storage_offset())
        elements = np.ndarray(shape, twin.dtype, twin.data, offset, strides)
        return elements if tensor.is_complex() else elements[0, ...]

    def _literals(self, constant: Tensor) -> Scalars:
        constant = _real_numbers(constant)
        numbers = constant.double().numpy()
        if is_integer(constant.dtype):
            self._types.check_integers(numbers, constant.dtype)
        # Their bits tell −0 from 0.
        bits, places = np.unique(numbers.view(np.int64), return_inverse=True)
        self.graph.spend(len(bits) / 10)
        elements = [self._element(x, constant.dtype) for x in bits.view(np.float64).tolist()]
        return np.array(elements, np.int64)[places]

    def _element(self, number: float, dtype: torch.dtype) -> Scalars:
        if (given := self.placeholders.get(number)) is not None:
            return self._types.convert(given, torch.float64, dtype).elements
        return pack(self.graph.literal(number), ANY_ROW)
