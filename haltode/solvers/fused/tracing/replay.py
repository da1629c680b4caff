"""Replaying a recording on symbolic tensors, which builds the graph of one sample."""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import resolve_name

from haltode import _dispatch
from haltode.core.interpolant import Interpolant
from haltode.core.nested import map_tensors
from haltode.solvers.fused.program.graph import (
    ZERO,
    Graph,
    LookupTable,
    TooLargeError,
    UntraceableError,
    without_garbage_collection,
)
from haltode.solvers.fused.program.model import EventColumn, TensorShape, TracedModel
from haltode.solvers.fused.tracing.batch_size import BatchAxes
from haltode.solvers.fused.tracing.expansion import Expansion, NoRuleError
from haltode.solvers.fused.tracing.gradients import (
    as_variable,
    differentiate,
    outputs_of_function,
    with_own_nodes,
)
from haltode.solvers.fused.tracing.memory import Memory
from haltode.solvers.fused.tracing.number_types import NumberTypes
from haltode.solvers.fused.tracing.rearranging import call_interpolant
from haltode.solvers.fused.tracing.record import (
    ROWS,
    Call,
    Container,
    Indices,
    Reference,
    references_in,
)
from haltode.solvers.fused.tracing.rows import RowLayout
from haltode.solvers.fused.tracing.symbolic import (
    ANY_ROW,
    EVERY_ROW,
    WORK_OF_A_WEIGHT,
    MixesRowsError,
    Symbolic,
    own_marks,
    pack,
)
from haltode.solvers.fused.tracing.traits import traits_of

_WORK_OF_AN_INPUT = 0.02  # as in `Graph.spend`


class Recording(NamedTuple):
    """All that a program depends on. It holds no values of weights, and nothing of the user's."""

    calls: tuple[Call, ...]
    rows: RowLayout
    batch_axes: BatchAxes
    shared: tuple[TensorShape, ...]  # without those that have rows, which are then the `row_data`
    row_data: tuple[TensorShape, ...]
    numbers: int
    state_sizes: tuple[int, ...]  # in a row
    quadrature_sizes: tuple[int, ...]
    directions: tuple[int, ...]  # of the events
    dtype: torch.dtype
    forward_mode: bool
    most_work: float  # as in `Graph`


class Refusal(NamedTuple):
    reason: str  # It begins with the name of the function.
    kind: type[UntraceableError]
    call: int  # its place in the recording
    work: float  # that was spent until then


@without_garbage_collection()
def replay(recording: Recording) -> TracedModel | Refusal:
    state, calls = _Replay(recording), recording.calls
    # The stand-ins are on the CPU whatever the default, and the recording has given any warning.
    with _dispatch.without_modes(), warnings.catch_warnings(action="ignore"):
        try:
            for place, call in enumerate(calls):
                state.apply(place, call)
            return state.model()
        except UntraceableError as error:
            name = next(x for x in calls[state.place :] if x.function == "output").args[1]
            return Refusal(f"`{name}` {error}", type(error), state.place, state.graph.work)


class _Way(NamedTuple):
    """One way through a function's forks."""

    results: list[int]
    conditions: set[int]  # as `Graph.requirements`


def _offsets(tensors: Sequence[TensorShape], first: int) -> list[int]:
    return list(accumulate((math.prod(x.shape) for x in tensors), initial=first))


class _Replay:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.shared_at = _offsets(recording.shared, 1)
        self.columns_at = _offsets(recording.row_data, 0)
        first_literal = self.shared_at[-1] + recording.numbers
        self.graph = Graph(first_literal, recording.most_work, recording.rows.count)
        self.rows = recording.rows
        self.graph.tensor_starts = self.shared_at, self.columns_at
        self.zero = Symbolic(self.graph, pack(ZERO, ANY_ROW))
        self.types = NumberTypes(recording.dtype)
        self.memory = Memory(self.graph, self.types)
        self.expansion = Expansion(self.memory, self.types)
        self.batch_axes = {
            (function, shape): axis for function, shape, axis in recording.batch_axes
        }
        self.has_requirements = False
        # The stand-ins of the traced tensors and of the shared ones, by their numbers.
        self.traced: dict[int, Tensor] = {}
        self.shared: dict[int, Tensor] = {}
        self.state_shapes: dict[int, torch.Size] = {}
        self.noise_axes: tuple[int, ...] | None = None  # that the diffusion has after the state's
        self.place = 0  # of the call in hand
        # A call that cannot be traced matters only if its result is used. One for a log is not.
        self.failures: dict[int, tuple[UntraceableError, int]] = {}
        self.ways: dict[tuple[str, int], list[_Way]] = defaultdict(list)  # of each function
        self.outputs: list[list[int]] = []  # of the function in hand, so far
        # A tensor that autograd differentiates in needs scalars of its own. As a view, it would
        # also collect the gradient of every other use of the same numbers.
        self.variables = {
            item.number
            for call in recording.calls
            if call.function is torch.autograd.grad
            for item in call.args[1].items
            if item.source == "traced"
        }

    def apply(self, place: int, call: Call) -> None:
        self.place, is_of_torch = place, not isinstance(call.function, str)
        used = (x.number for x in references_in(call[1:3]) if x.source == "traced")
        failure = next(filter(None, map(self.failures.get, used)), None)
        if failure is None:
            try:
                return self._apply(call)
            except TooLargeError:
                raise
            except UntraceableError as error:
                failure = error, place
        if not is_of_torch or traits_of(call.function).writes or "inplace" in dict(call.kwargs):
            self.place = failure[1]
            raise failure[0]
        self.failures |= {x[0]: failure for x in call.results if x[0] not in self.traced}
        return None

    def _apply(self, call: Call) -> None:
        if call.function == "output":
            return self._add_output(self._as_symbolic(call.args[0]), *call.args[1:3])
        if call.function == "branch":
            return self._require(self._as_symbolic(call.args[0]), call.args[1])
        if call.function == "input" and call.args[0] == "t":  # Another call of a function begins.
            self.graph.requirements, self.outputs = set(), []
        with torch.set_grad_enabled(not call.detached):
            stand_ins = self._results(call)
        shapes_and_types = [(x.shape, x.dtype) for x in stand_ins]
        if shapes_and_types != [result[1:] for result in call.results]:
            raise UntraceableError("makes a tensor whose shape depends on the sample")
        for stand_in, (number, shape, _) in zip(stand_ins, call.results, strict=True):
            if number in self.traced and number in self.variables:
                continue  # The function returned its argument.
            if (axis := self.batch_axes.get((call.function, shape))) is not None:
                stand_in = self._with_rows_marked(stand_in, axis)
            if number in self.variables:
                stand_in = self._copy_of(stand_in, as_variable(self.memory.read(stand_in)))
            self.traced[number] = stand_in
        return None

    def _require(self, value: Symbolic, answer: bool) -> None:
        met = value.ne(0) if answer else value.eq(0)
        if self.rows.count > 1 and met.marks.item() not in (ANY_ROW, EVERY_ROW):
            raise MixesRowsError("branches on a sample's value")
        met.require()

    def _results(self, call: Call) -> list[Tensor]:
        if call.function == "input":
            values = [self._input(call.results[0][1], *call.args[:2])]
        elif call.function == "slopes":
            values = outputs_of_function(*map(self._as_symbolic, call.args))
            values = [value.detach() if call.detached else value for value in values]
        elif call.function is Interpolant._sample:
            kind, times, table, t, derivative = call.args
            tables = self._tables(times, table)
            value = call_interpolant(kind, *tables, self._as_symbolic(t), derivative)
            value = self.types.as_result(value, call.results[0][2])
            values = [value.detach() if call.detached else value]
        elif call.function is torch.autograd.grad:
            args, kwargs = self._as_symbolic(Container(list, call.args)), dict(call.kwargs)
            values = differentiate(*args, **{k: self._as_symbolic(x) for k, x in kwargs.items()})
        else:
            return self._expanded(call)
        pairs = zip(values, call.results, strict=True)
        return [self.memory.new(value, dtype) for value, (*_, dtype) in pairs]

    def _expanded(self, call: Call) -> list[Tensor]:
        traits = traits_of(call.function)
        args = list(map(self._decode, call.args))
        kwargs = {name: self._decode(x) for name, x in call.kwargs}
        try:
            results = self.expansion.call(call.function, args, kwargs, bool(traits.input_numbers))
        except UntraceableError:
            raise
        except NoRuleError:
            name = resolve_name(call.function) or traits.name
            raise UntraceableError(f"uses the operation `{name}`") from None
        except Exception as error:  # It has run on real rows, so the fault is not the user's.
            raise UntraceableError(f"uses `{traits.name}` in a form that has no rule") from error
        return args[:1] if traits.name == "setitem" else results

    def _with_rows_marked(self, stand_in: Tensor, axis: int) -> Tensor:
        """What is in the place of a row belongs to that row, even if it is the same in all.

        Otherwise a sum over the batch would be taken for a sum of eleven.
        """
        elements = self.memory.elements(stand_in)
        if not (unmarked := self.zero.like(elements).marks == ANY_ROW).any():
            return stand_in
        if stand_in.stride(axis) == 0:
            stand_in = self._copy_of(stand_in, self.memory.read(stand_in))
            elements = self.memory.elements(stand_in)
        marks = own_marks(ROWS, stand_in.ndim - axis).repeat(stand_in.shape[axis] // ROWS, 0)
        elements[...] = elements + unmarked * marks
        return stand_in

    def _copy_of(self, stand_in: Tensor, value: Symbolic) -> Tensor:
        """To take its place. A write into one would not reach the other, so there may be none."""
        copy = self.memory.new(value, stand_in.dtype)
        self.memory.forbid_writes(stand_in)
        self.memory.forbid_writes(copy)
        return copy

    def _as_symbolic(self, x: Any) -> Any:
        return map_tensors(self.memory.read, self._decode(x))

    def _decode(self, x: Any) -> Any:
        if isinstance(x, Reference):
            if x.source == "traced":
                return self.traced[x.number]
            if x.source == "shared":
                return self._shared(x)
            number = self.zero.like(pack(-(self.shared_at[-1] + x.number), ANY_ROW))
            return self.expansion.placeholder(number, is_whole=x.shape_and_type)
        if isinstance(x, Indices):
            dtype = torch.empty(0, dtype=x.dtype).numpy().dtype
            return torch.from_numpy(np.frombuffer(x.values, dtype).reshape(x.shape).copy())
        if isinstance(x, Container):
            items = [self._decode(item) for item in x.items]
            return x.kind(*items) if x.kind in (slice, bool, float, complex) else x.kind(items)
        return x

    def _shared(self, reference: Reference) -> Tensor:
        number, (shape, strides, dtype, _) = reference.number, reference.shape_and_type
        if number not in self.shared:
            outer = self.rows.shared[number]
            place = sum(bool(x) == bool(outer) for x in self.rows.shared[:number])
            if outer:
                elements = self._columns("row", self.columns_at[place], shape, outer).elements
            else:
                self.graph.spend(shape.numel() * WORK_OF_A_WEIGHT)
                first, end = self.shared_at[place : place + 2]
                step = int(pack(-1, ANY_ROW))  # from the element of one shared number to the next
                elements = np.arange(first * step, end * step, step).reshape(shape)
            # Its axes are in the same order in memory, but no two of its entries share a place.
            stand_in = torch.empty_like(torch.empty_strided(shape, strides, dtype=dtype))
            self.shared[number] = self.memory.fill(stand_in, self.zero.like(elements))
            self.memory.forbid_writes(stand_in)
        return self.shared[number]

    def _columns(self, operation: str, first: int, shape: torch.Size, outer: int = 1) -> Symbolic:
        """A tensor with rows, each of which reads consecutive entries of its state or its data."""
        count = self.rows.count
        self.graph.spend(shape.numel() / count * _WORK_OF_AN_INPUT)
        entries = range(first, first + shape.numel() // count)
        scalars = np.array([self.graph.add_node(operation, (), i) for i in entries], np.int64)
        return self.zero.like(
            pack(scalars.reshape(outer, 1, -1), own_marks(count, 2)).reshape(shape)
        )

    def _input(self, shape: torch.Size, source: str, place: Any) -> Symbolic:
        """The time, a part of the state, a tensor of `args` or of an impulse, or a cotangent."""
        if source == "t" and shape.numel() < self.rows.count:  # A scalar, for any row.
            return self.zero.like(pack(self.graph.add_node("t", (), 0), ANY_ROW))
        if source == "y":
            self.state_shapes[place] = shape
            first = sum(self.recording.state_sizes[:place])
            return self._columns("y", first, shape, self.rows.state[place])
        if source == "item":  # The frame has the item's index in one more entry after the state.
            index = self.graph.add_node("y", (), sum(self.recording.state_sizes))
            length = self.recording.row_data[place].shape[0]
            table = LookupTable(True, self.columns_at[place], shape[1:].numel(), length)
            return self.zero.like(pack(index, own_marks(ROWS, 1))).look_up(table).reshape(shape)
        if source == "cotangent":
            return with_own_nodes(self._as_symbolic(place))
        return self._columns(source, self.columns_at[place] if source == "row" else 0, shape)

    def _tables(self, times: Any, values: Any) -> tuple[LookupTable, LookupTable, tuple[int, ...]]:
        """An interpolant's two tables, and the shape of one value."""
        per_row = isinstance(times, int)
        places = [x if per_row else self.rows.shared[: x.number].count(0) for x in (times, values)]
        tensors = self.recording.row_data if per_row else self.recording.shared
        offsets = self.columns_at if per_row else self.shared_at
        length, *item = tensors[places[1]].shape
        of_times = LookupTable(per_row, offsets[places[0]], 1, length)
        return (
            of_times,
            LookupTable(per_row, offsets[places[1]], math.prod(item), length),
            tuple(item),
        )

    def _add_output(self, value: Symbolic, name: str, number: int) -> None:
        count, ways = self.rows.count, self.ways[name, number]
        elements, outer = value.elements, 1
        if name == "field":
            shape, outer = self.state_shapes[len(self.outputs)], self.rows.state[len(self.outputs)]
            if elements.size != shape.numel():  # torchdiffeq broadcasts a slope.
                try:
                    elements = np.broadcast_to(elements, shape)
                except ValueError:
                    raise UntraceableError("returns another shape than the state's") from None
        elif name == "diffusion":
            axes = elements.shape[len(self.state_shapes[len(self.outputs)]) :]
            if self.noise_axes not in (None, axes):
                raise UntraceableError("has another number of noises on each side of a branch")
            self.noise_axes = axes
        value = value.like(elements.reshape(outer, count, -1))
        marks, scalars = value.marks, value.scalars
        is_misplaced = (marks != ANY_ROW) & (marks != own_marks(count, 2))
        if is_misplaced.any() or (scalars != scalars[:, :1]).any():
            raise MixesRowsError
        if not self.outputs:
            ways.append(_Way([], self.graph.requirements))
        self.outputs.append(scalars[:, 0].ravel().tolist())
        ways[-1].results.extend(self.outputs[-1])

    def _joined(self, ways: Sequence[_Way]) -> list[int]:
        """The results of whichever way has its conditions met. If none has, the first is NaN."""
        graph, (*others, last) = self.graph, ways
        if others and all(way.results == last.results for way in others):
            raise UntraceableError("branches on a sample's value for a side effect")
        graph.has_forks |= bool(others)

        def is_met(way: _Way) -> int:
            self.has_requirements = True
            count = graph.literal(len(way.conditions))
            return graph.apply("eq", graph.total(sorted(way.conditions)), count)

        results = list(last.results)
        if last.conditions:
            results[0] = graph.apply("where", is_met(last), results[0], graph.literal(math.nan))
        for way in others:
            met, pairs = is_met(way), zip(way.results, results, strict=True)
            results = [a if a == b else graph.apply("where", met, a, b) for a, b in pairs]
        return results

    def model(self) -> TracedModel:
        outputs: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for (name, number), ways in self.ways.items():
            function = name if name in ("diffusion", "event", "reset", "apply") else "field"
            outputs[function][number] += self._joined(ways)
        recording, events, resets = self.recording, outputs["event"], outputs["reset"]
        functions, impulses = [outputs["field"][0]], list(outputs["apply"].values())
        if events or impulses:
            functions += [[s for scalars in events.values() for s in scalars], *resets.values()]
        places = {owner: place for place, owner in enumerate(resets, 2)}
        columns = [
            EventColumn(owner, recording.directions[owner], places.get(owner, -1))
            for owner, scalars in events.items()
            for _ in scalars
        ]
        diffusion = outputs["diffusion"][0]
        return TracedModel(
            self.graph,
            functions + impulses,
            columns,
            impulses=len(impulses),
            state_sizes=recording.state_sizes,
            quadrature_sizes=recording.quadrature_sizes,
            shared=recording.shared,
            row_data=recording.row_data,
            literals=list(self.graph.literals),
            forward_mode=recording.forward_mode,
            has_requirements=self.has_requirements or self.types.is_narrowed,
            is_narrowed=self.types.is_narrowed,
            resolution=self.types.resolution,
            diffusion=diffusion,
            noises=self.noise_axes[0] if self.noise_axes else len(diffusion),
            has_diagonal_noise=self.noise_axes == (),
        )
