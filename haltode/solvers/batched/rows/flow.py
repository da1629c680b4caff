"""Following the rows through a call's operations, to prove that none reaches another's result.

The call has a prime number of rows that divides no other size, so the shape of a tensor shows which
axis holds them. The proof rests on the operations alone, and so holds for any weights, times and
states. An operation that is not known here spoils the proof, which costs time and nothing else.
"""

import math
import re
from enum import Enum, auto
from itertools import count
from typing import Any

import torch
from torch import Tensor

from haltode._dispatch import operation_name, view_key, writes_in_place
from haltode.core.nested import tensors_in
from haltode.solvers.batched.rows.call import FunctionCall
from haltode.solvers.batched.rows.watch import REARRANGEMENTS, Watch


class Content(Enum):
    """What a tensor holds, if not a part for each row."""

    SHARED = auto()  # nothing from any row
    MIXED = auto()  # something that depends on the other rows, their order or their number
    PLACES = auto()  # `arange(rows)`, which is harmless as an index of the rows
    ANY = auto()  # `any()` of all the rows. If it is false, it is so for each row alone.
    ALL = auto()  # `all()`, likewise if it is true


# A number says that the row axis runs through the rows so many times. It is 1 unless a reshape has
# merged earlier axes into that one.
State = Content | int

_FILLS = {
    *("empty", "zeros", "ones", "full", "rand", "randn", "empty_strided"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "new_empty_strided"),
}
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias"}
_COPIES = {"alias", "detach", "clone", "_to_copy", "lift_fresh"}
# These keep the rows apart whenever their result has one row axis. The first lack torch's tag.
_ROW_WISE = {
    *("copy", "fill", "zero", "masked_fill", "rsub", "floor_divide", "polar", "complex"),
    *("hardswish", "_prelu_kernel", "log_sigmoid_forward", "rrelu_with_noise"),
    *("softplus_backward", "elu_backward", "leaky_relu_backward", "hardtanh_backward"),
    *("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "_cdist_forward", "_euclidean_dist"),
    *("native_layer_norm", "native_layer_norm_backward", "_fused_rms_norm"),
    *("repeat", "stack", "select_backward", "view_as_real", "view_as_complex", "_conj"),
    *("diag_embed", "_prelu_kernel_backward"),
    *_COPIES,
    *REARRANGEMENTS,
}
# These read their first argument at places that the others give.
_LOOKUPS = {"index", "index_select", "gather", "take", "embedding", "searchsorted"}
# These treat the first of three or more axes as a batch.
_BATCHED = re.compile(
    "convolution|pool|upsample|pad[123]d|grid_sampler|group_norm|shuffle|im2col|col2im"
    "|scaled_dot_product|linalg|cholesky|tri[lu]$"
)
_TESTS = {
    **dict.fromkeys(("any", "_is_any_true"), Content.ANY),
    **dict.fromkeys(("all", "_is_all_true"), Content.ALL),
}
_AXIS_ARGUMENTS = ("dim", "dims", "dimension", "dim1", "dim2")
_NO_END = 2**62


def unmistakable_rows(sizes: set[int]) -> int:
    """The least odd prime that divides none of these sizes."""
    primes = (n for n in count(3, 2) if all(n % factor for factor in range(3, n, 2)))
    return next(n for n in primes if all(size % n for size in sizes if size))


class RowFlow(Watch):
    """The call must have `unmistakable_rows`."""

    def __init__(self, call: FunctionCall) -> None:
        super().__init__(call)
        self.mixes = False  # whether mixed values reach the result
        self.reads_rows = False  # whether Python reads what one row alone might not give it
        self.picks_rows = False  # whether it singles out some row, as `t[0]` does
        self.scalars: list[object] = []  # as in `ScalarReads`
        self.tests_all_rows = False  # whether some of those are an `ANY` or an `ALL`
        self._states: dict[object, State] = {}

    def run(self, call: FunctionCall) -> Tensor:
        out = super().run(call)
        self.mixes |= self._state(out) != 1
        return out

    def note_read(self, tensors: list[Tensor], scalar: object = None) -> None:
        super().note_read(tensors, scalar)
        if scalar is not None:
            self.scalars.append(scalar)
        for state in map(self._state, tensors):
            if (state, scalar) in ((Content.ANY, False), (Content.ALL, True)):
                self.tests_all_rows = True
            elif state is not Content.SHARED:
                self.reads_rows = True

    def note_operation(self, operation: Any, arguments: dict[str, Any], out: Any) -> None:
        super().note_operation(operation, arguments, out)
        for result in tensors_in(out):
            state = self._result(operation, arguments, result)
            # Its other views would change too, and they are not followed.
            if writes_in_place(operation) and state is not Content.SHARED:
                self.mixes |= isinstance(state, Content)
            self._states[view_key(result)] = state

    def _row_axes(self, x: Tensor) -> list[int]:
        return [axis for axis, size in enumerate(x.shape) if size and size % self.rows == 0]

    def _state(self, x: Tensor) -> State:
        if (key := view_key(x)) is None:
            return Content.MIXED
        return self._states.get(key) or self._from_shape(x)

    def _from_shape(self, x: Tensor) -> State:
        axes = self._row_axes(x)
        return Content.SHARED if not axes else 1 if len(axes) == 1 else Content.MIXED

    def _result(self, operation: Any, arguments: dict[str, Any], out: Tensor) -> State:
        name = operation_name(operation)
        if name in _FILLS:
            return self._from_shape(out)
        if "batch_norm" in name and not out.numel():  # the statistics, in evaluation mode
            return Content.SHARED
        if name == "arange" and out.shape == (self.rows,):
            return Content.PLACES if out.tolist() == list(range(self.rows)) else Content.MIXED
        operands = [(x, self._state(x)) for x in tensors_in(arguments)]
        states = {state for _, state in operands} - {Content.SHARED}
        if not states:
            spreads = name in ("expand", "repeat") or not self._row_axes(out)
            return self._from_shape(out) if spreads else Content.MIXED
        if name in ("index", "index_put"):
            states.discard(Content.PLACES)
        if len(states) != 1:
            return Content.MIXED
        (state,) = states
        if isinstance(state, Content):
            return state if name in ("unsqueeze", "view", "alias", "detach") else Content.MIXED
        if not (axes := self._row_axes(out)):
            self.picks_rows |= name in ("select", "slice", "unbind", "index", "split")
            return _TESTS.get(name, Content.MIXED)
        with_rows = [(x, self._row_axes(x)[0]) for x, own in operands if own == state]
        if len(axes) > 1:
            return Content.MIXED
        if name in _RESHAPES:
            return self._after_reshape(*with_rows[0], state, out, axes[0])
        same_size = all(x.shape[axis] == out.shape[axes[0]] for x, axis in with_rows)
        apart = same_size and self._keeps_rows_apart(operation, arguments, with_rows, axes[0])
        return state if apart else Content.MIXED

    def _after_reshape(self, x: Tensor, axis: int, runs: int, out: Tensor, new_axis: int) -> State:
        """In memory order the rows come round as often as before."""
        runs, left = divmod(runs * math.prod(x.shape[:axis]), math.prod(out.shape[:new_axis]) or 1)
        whole = runs and not left and out.shape[new_axis] % (runs * self.rows) == 0
        return runs if whole else Content.MIXED

    def _keeps_rows_apart(
        self,
        operation: Any,
        arguments: dict[str, Any],
        with_rows: list[tuple[Tensor, int]],
        out_axis: int,
    ) -> bool:
        """For an operation whose result has a row axis like that of its operands `with_rows`."""
        name = operation_name(operation)
        if operation.namespace != "aten":
            return False
        if name in _ROW_WISE or torch.Tag.pointwise in operation.tags:
            return True
        x, axis = with_rows[0]
        first_has_rows = x is next(iter(arguments.values()))
        if name in ("index", "index_put"):
            return self._indexes_within_rows(arguments, axis if first_has_rows else None)
        if name in _LOOKUPS and not first_has_rows:
            return True
        if name in ("bucketize", "searchsorted"):  # The last axis of the edges is searched.
            edges = arguments.get("boundaries", arguments.get("sorted_sequence"))
            return all(x is not edges or axis < x.ndim - 1 for x, axis in with_rows)
        if name in ("slice", "slice_backward") and arguments["dim"] % x.ndim == axis:
            whole = not arguments["start"] and (arguments["end"] or _NO_END) >= _NO_END
            return whole and arguments["step"] == 1
        if name == "constant_pad_nd":
            return not any(arguments["pad"][2 * (x.ndim - 1 - axis) :][:2])
        if "batch_norm" in name:
            return first_has_rows and (axis == 1 or not arguments.get("training", False))
        if given := [arguments[key] for key in _AXIS_ARGUMENTS if key in arguments]:
            along = [a for each in given for a in (each if isinstance(each, list) else [each])]
            if not along or None in along:
                return False
            return all(a % x.ndim != axis for a in along for x, axis in with_rows)
        leading = out_axis == 0 and all(axis == 0 for _, axis in with_rows)
        return leading and x.ndim >= 3 and bool(_BATCHED.search(name))

    def _indexes_within_rows(self, arguments: dict[str, Any], axis: int | None) -> bool:
        """`axis` is the row axis of the tensor that is indexed, if it has one."""
        indices, values = arguments["indices"], arguments.get("values")
        if values is not None and axis is None:
            return False
        if any(x.dtype in (torch.bool, torch.uint8) for x in tensors_in(indices)):
            one_value = values is not None and values.numel() == 1
            return one_value and len(indices) == 1 and self._row_axes(indices[0]) in ([], [axis])
        own = indices[axis] if axis is not None and axis < len(indices) else None
        if own is not None and self._state(own) is not Content.PLACES:
            return False
        others = [x for x in tensors_in(indices) if x is not own]
        if any(self._state(x) is Content.PLACES for x in others):
            return False
        if values is None:
            return True
        # Each row writes its own values, if they and any indices of its own line up with it.
        lined_up = all(self._row_axes(x) in ([], [0]) for x in (*others, values))
        return lined_up and axis == 0 and (own is not None or not any(map(self._row_axes, others)))
