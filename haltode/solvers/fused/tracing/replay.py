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
from haltode.solvers.fused.program.derivatives import Pullback
from haltode.solvers.fused.program.graph import ZERO, Graph, LookupTable, UntraceableError
from haltode.solvers.fused.program.model import EventColumn, TensorShape, TracedModel
from haltode.solvers.fused.tracing.batch_size import BatchAxes
from haltode.solvers.fused.tracing.expansion import Expansion, NoRuleError
from haltode.solvers.fused.tracing.memory import Memory
from haltode.solvers.fused.tracing.number_types import NumberTypes
from haltode.solvers.fused.tracing.rearranging import call_interpolant
from haltode.solvers.fused.tracing.record import ROWS, Call, Container, Indices, Reference
from haltode.solvers.fused.tracing.symbolic import (
    ANY_ROW,
    SUM_OF_ROWS,
    WORK_OF_A_WEIGHT,
    MixesRowsError,
    Symbolic,
    own_marks,
    pack,
)
from haltode.solvers.fused.tracing.traits import traits_of


class Recording(NamedTuple):
    """All that a program depends on. It holds no values of weights, and nothing of the user's."""

    calls: tuple[Call, ...]
    batch_axes: BatchAxes
    shared: tuple[TensorShape, ...]
    row_data: tuple[TensorShape, ...]
    numbers: int
    state_sizes: tuple[int, ...]
    quadrature_sizes: tuple[int, ...]
    directions: tuple[int, ...]  # of the events
    dtype: torch.dtype
    forward_mode: bool
    most_work: float  # as in `Graph`


def replay(recording: Recording) -> TracedModel:
    """Raises `UntraceableError`, whose message then begins with the name of the function."""
    state = _Replay(recording)
    # The stand-ins are on the CPU whatever the default, and the recording has given any warning.
    with _dispatch.without_modes(), warnings.catch_warnings(action="ignore"):
        for i, call in enumerate(recording.calls):
            try:
                state.apply(call)
            except UntraceableError as error:
                outputs = (later for later in recording.calls[i:] if later.function == "output")
                raise UntraceableError(f"`{next(outputs).args[1]}` {error}") from None
    return state.model()


def _offsets(tensors: Sequence[TensorShape], first: int) -> list[int]:
    return list(accumulate((math.prod(x.shape) for x in tensors), initial=first))


class _Replay:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.shared_at = _offsets(recording.shared, 1)
        self.columns_at = _offsets(recording.row_data, 0)
        first_literal = self.shared_at[-1] + recording.numbers
        self.graph = Graph(first_literal, recording.most_work, ROWS)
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
        self.outputs: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        # A tensor that autograd differentiates in needs scalars of its own. As a view, it would
        # also collect the gradient of every other use of the same numbers.
        self.variables = {
            item.number
            for call in recording.calls
            if call.function is torch.autograd.grad
            for item in call.args[1].items
            if item.source == "traced"
        }

    def apply(self, call: Call) -> None:
        if call.function == "output":
            self._add_output(self._as_symbolic(call.args[0]), *call.args[1:3])
            return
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
                stand_in = self._copy_of(stand_in, self._as_variable(self.memory.read(stand_in)))
            self.traced[number] = stand_in

    def _results(self, call: Call) -> list[Tensor]:
        if call.function == "input":
            values = [self._input(call.results[0][1], *call.args[:2])]
        elif call.function is Interpolant._sample:
            kind, times, table, t, derivative = call.args
            tables = self._tables(times, table)
            value = call_interpolant(kind, *tables, self._as_symbolic(t), derivative)
            value = self.types.as_result(value, call.results[0][2])
            values = [value.detach() if call.detached else value]
        elif call.function is torch.autograd.grad:
            args, kwargs = self._as_symbolic(Container(list, call.args)), dict(call.kwargs)
            values = self._differentiate(
                *args, **{k: self._as_symbolic(x) for k, x in kwargs.items()}
            )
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
            self.graph.spend(shape.numel() * WORK_OF_A_WEIGHT)
            first, end = self.shared_at[number : number + 2]
            step = int(pack(-1, ANY_ROW))  # from the element of one shared number to the next
            elements = np.arange(first * step, end * step, step).reshape(shape)
            # Its axes are in the same order in memory, but no two of its entries share a place.
            stand_in = torch.empty_like(torch.empty_strided(shape, strides, dtype=dtype))
            self.shared[number] = self.memory.fill(stand_in, self.zero.like(elements))
            self.memory.forbid_writes(stand_in)
        return self.shared[number]

    def _input(self, shape: torch.Size, source: str, place: int) -> Symbolic:
        """The time, a part of the state from an entry on, a tensor of `args`, or an impulse's."""
        if source == "item":  # The frame has the item's index in one more entry after the state.
            index = self.graph.add_node("y", (), sum(self.recording.state_sizes))
            length = self.recording.row_data[place].shape[0]
            table = LookupTable(True, self.columns_at[place], shape[1:].numel(), length)
            return self.zero.like(pack(index, own_marks(ROWS, 1))).look_up(table).reshape(shape)
        first = self.columns_at[place] if source == "row" else place
        scalars = [self.graph.add_node(source, (), first + i) for i in range(shape[1:].numel())]
        return self.zero.like(pack(np.reshape(scalars, shape[1:]), own_marks(ROWS, len(shape))))

    def _tables(self, times: Any, values: Any) -> tuple[LookupTable, LookupTable, tuple[int, ...]]:
        """An interpolant's two tables, and the shape of one value."""
        per_row = isinstance(times, int)
        places = (times, values) if per_row else (times.number, values.number)
        tensors = self.recording.row_data if per_row else self.recording.shared
        offsets = self.columns_at if per_row else self.shared_at
        length, *item = tensors[places[1]].shape
        of_times = LookupTable(per_row, offsets[places[0]], 1, length)
        return (
            of_times,
            LookupTable(per_row, offsets[places[1]], math.prod(item), length),
            tuple(item),
        )

    def _as_variable(self, value: Symbolic) -> Symbolic:
        if not value.marks.all():
            raise UntraceableError("differentiates in a tensor that does not depend on the sample")
        # The detail makes each a node of its own, even where two hold the same number.
        nodes = self.graph.nodes
        own = [self.graph.add_node("alias", (s,), len(nodes)) for s in value.in_each_row()]
        elements = value.elements.copy()
        for mark in range(1, ROWS + 1):
            elements[value.marks == mark] = pack(own, mark)
        return value.like(elements)

    def _differentiate(
        self,
        outputs: Sequence[Symbolic],
        inputs: Sequence[Symbolic],
        grad_outputs: Any = None,
        create_graph: bool = False,
        allow_unused: bool = False,
        materialize_grads: bool = False,
        is_grads_batched: bool = False,
        **_: Any,
    ) -> list[Symbolic]:
        """`torch.autograd.grad`. Each row's gradient must come from that row alone."""
        graph, seeds = self.graph, []
        wanted = {s for x in inputs for s in x.scalars.ravel().tolist()}
        if is_grads_batched or any(graph.node(s).operation != "alias" for s in wanted):
            raise UntraceableError("uses `autograd.grad` in a form that has no rule")
        given = (
            grad_outputs
            if isinstance(grad_outputs, list | tuple)
            else [grad_outputs] * len(outputs)
        )
        for output, cotangent in zip(outputs, given, strict=True):
            cotangent = output.lift(1 if cotangent is None else cotangent)
            marks = (output * cotangent).marks  # The product checks that their rows agree.
            pairs = np.stack(np.broadcast_arrays(output.scalars, cotangent.scalars), -1)
            if ((marks == SUM_OF_ROWS) & (output.marks != SUM_OF_ROWS)).any():
                raise MixesRowsError
            in_one_row = marks != SUM_OF_ROWS
            flat = output.like(pack(pairs[in_one_row], marks[in_one_row][:, None])).in_each_row()
            seeds += [
                *zip(flat[::2], flat[1::2], strict=True),
                *map(tuple, pairs[~in_one_row].tolist()),
            ]
        gradients = Pullback(graph, seeds, wanted.__contains__).gradients
        used, results = graph.ancestors(output for output, _ in seeds), []
        for x in inputs:
            scalars = x.scalars.ravel().tolist()
            if used.isdisjoint(scalars) and not materialize_grads:
                raise UntraceableError("differentiates in a tensor that the result does not use")
            found = np.reshape([gradients.get(s, ZERO) for s in scalars], x.shape)
            result = x.like(pack(found, x.marks))
            results.append(result if create_graph else result.detach())
        return results

    def _add_output(self, value: Symbolic, name: str, number: int) -> None:
        value = value.reshape(ROWS, -1)
        marks, scalars = value.marks, value.scalars
        if ((marks != ANY_ROW) & (marks != own_marks(ROWS, 2))).any() or (
            scalars != scalars[0]
        ).any():
            raise MixesRowsError
        first, *others = scalars[0].tolist()
        if conditions := sorted(self.graph.requirements):
            graph, self.has_requirements = self.graph, True
            met = graph.apply("eq", graph.total(conditions), graph.literal(len(conditions)))
            first = graph.apply("where", met, first, graph.literal(math.nan))
            graph.requirements.clear()
        function = name if name in ("event", "reset", "apply") else "field"
        self.outputs[function][number] += [first, *others]

    def model(self) -> TracedModel:
        recording, events, resets = self.recording, self.outputs["event"], self.outputs["reset"]
        functions = [self.outputs["field"][0]]
        impulses = list(self.outputs["apply"].values())
        if events or impulses:
            functions += [[s for scalars in events.values() for s in scalars], *resets.values()]
        places = {owner: place for place, owner in enumerate(resets, 2)}
        columns = [
            EventColumn(owner, recording.directions[owner], places.get(owner, -1))
            for owner, scalars in events.items()
            for _ in scalars
        ]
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
            has_requirements=self.has_requirements,
            resolution=self.types.resolution,
        )
