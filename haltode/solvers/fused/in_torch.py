"""A traced model as operations of torch, solved on `batched` to be differentiated twice.

The user's functions are not called: by the time of a backward pass they may compute something else.

Nodes with the same operation, whose operands are in the same blocks, make one block: a tensor with
a column for each. So a layer is one call of torch. A block of shared numbers has a single row.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from haltode import _torch
from haltode.core.functions import UserFunction
from haltode.core.noise import unflatten_diffusion
from haltode.core.problem import Problem
from haltode.core.solution import raise_for_failures
from haltode.core.system import ArgsLayout, Events, ImpulseTable, Rows, System
from haltode.solvers.batched.engine import BatchedEngine
from haltode.solvers.fused.one_system import with_system_of_rows
from haltode.solvers.fused.program.graph import Graph, LookupTable, Scalars
from haltode.solvers.fused.program.model import TracedModel
from haltode.solvers.fused.program.operations import OPERATIONS
from haltode.solvers.fused.tracing.trace import Trace
from haltode.solvers.sde import SdeEngine


class _WithSlope(torch.autograd.Function):
    """The value `a`, with the slope `c` in `b` beside its own derivative."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        return a.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(inputs[2])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, gradient * ctx.saved_tensors[0], None


# Any other operation is torch's function of the same name.
_IN_TORCH: dict[str, Callable[..., Tensor]] = {
    "add_product": lambda a, b, c: c + a * b,
    "sub_product": lambda a, b, c: c - a * b,
    "lt": lambda a, b: (a < b).to(a.dtype),
    "le": lambda a, b: (a <= b).to(a.dtype),
    "eq": lambda a, b: (a == b).to(a.dtype),
    "ne": lambda a, b: (a != b).to(a.dtype),
    "where": lambda a, b, c: torch.where(a != 0, b, c),
    "to_float32": lambda a: a.float().to(a.dtype),
    "sqrt_cubed": lambda a: a**1.5,
    "through_tanh": lambda a, b: a * (1 - b * b),
    "elu": F.elu,
    "softplus": partial(F.softplus, threshold=40),  # Beyond that it is x even in float64.
    "silu": lambda a, b: F.silu(a),
    "silu_slope": lambda a, b: b * (1 + a * (1 - b)),
    "gelu": F.gelu,
    "gelu_slope": lambda a: torch.special.ndtr(a) + a * (-a * a / 2).exp() / math.sqrt(math.tau),
    "alias": lambda a: a,
    "with_slope": lambda *operands: _WithSlope.apply(*torch.broadcast_tensors(*operands)),
    "dot": lambda a, b: (a * b).sum(-1),
    "linear": lambda x, weights, biases: F.linear(x, weights[0], biases[0]).flatten(1),
}
# The first blocks. The model's shared tensors follow, then the numbers, then the rows' tensors.
_Y, _T, _ROWS, _ZERO = range(4)


def solve_in_torch(
    problem: Problem, trace: Trace, inputs: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """The kernel's results from the kernel's inputs, as `KernelPasses` lists them."""
    y0, t0, t1, t_eval, jump_t, *others = inputs
    assert y0 is not None
    tensors, count = [x.to(y0) for x in others if x is not None], len(trace.row_data)
    row_data = [x.reshape(len(x), x.shape[1:].numel()) for x in tensors[:count]]
    shared = [x.reshape(1, x.numel()) for x in tensors[count:]]
    numbers = y0.new_tensor([[*trace.numbers, *trace.model.graph.literals]])
    sources = [y0.new_zeros(1, 1), *shared, numbers, *row_data]
    problem = with_system_of_rows(problem, trace.model)
    first, last = problem.span.ends
    ends = first if t0 is None else t0, last if t1 is None else t1
    problem = replace(
        problem,
        system=_system(problem.system, trace.model, sources),
        y0=y0,
        span=replace(problem.span, ends=ends),
        params=sources,
        jump_t=jump_t,
        t_eval=None if t_eval is None else t_eval.expand(len(y0), -1),
    )
    engine = SdeEngine if problem.settings.noisy else BatchedEngine
    with torch.autocast(y0.device.type, enabled=False):
        result = engine(problem).solve()
    if problem.settings.throw:  # Its steps differ from the kernel's, if only by rounding.
        raise_for_failures(result.status, result.t, problem.settings.max_steps)
    reset_times = result.resets.t if result.resets.t.shape[1] else None
    return result.t, result.ys, reset_times, result.y, *result.quadratures


_plans: weakref.WeakKeyDictionary[TracedModel, dict[object, "Plan"]] = weakref.WeakKeyDictionary()


def _system(original: System, model: TracedModel, sources: list[Tensor]) -> System:
    """The system with the model's functions. Their `args` are the indices of their rows."""
    layout, device = original.field.layout, original.rows.device
    plans = _plans.setdefault(model, {})

    def function(name: str, results: list[int]) -> UserFunction:
        if (key := (device, *results)) not in plans:
            plans[key] = Plan(model, results, device)
        plan = plans[key]

        def call(t: Tensor, state: Any, *args: Tensor) -> Any:
            y = layout.flatten(name, state, len(t), t.dtype)
            if name == "apply":  # An impulse reads the index of its item after the state.
                y = torch.cat([y, args[0][:, None].to(y)], 1)
            out = plan([y, t[:, None], args[-1] if args else original.rows, *sources])
            if name == "diffusion" and not model.has_diagonal_noise:
                return unflatten_diffusion(layout, out.unflatten(1, (layout.size, model.noises)))
            return out if name in ("event", "integrand") else layout.unflatten(out)

        # Tracing has shown that the rows are independent, so there is nothing for a guard to check.
        return UserFunction(name, call, layout, one_system=True)

    field, events = model.functions[0], original.events
    if events is not None and events.threshold is None:
        values: list[list[int]] = [[] for _ in events.functions]
        for scalar, column in zip(model.functions[1], model.events, strict=True):
            values[column.owner].append(scalar)
        places = {column.owner: column.reset for column in model.events}
        resets = [
            function("reset", model.functions[place]) if place >= 0 else None
            for place in places.values()
        ]
        events = Events([function("event", g) for g in values], events.directions, resets)
    impulses = []
    for place, table in enumerate(original.impulses, len(model.functions) - model.impulses):
        items = torch.arange(table.length, device=device).expand(len(original.rows), -1)
        tree = _torch.tree_flatten(items)[1]
        impulses.append(ImpulseTable(function("apply", model.functions[place]), (items,), tree))
    return replace(
        original,
        field=function("field", field[: layout.size]),
        integrand=original.integrand and function("integrand", field[layout.size :]),
        diffusion=original.diffusion and function("diffusion", model.diffusion),
        events=events,
        data=(original.rows,) if model.row_data else (),
        args=ArgsLayout([None] * bool(model.row_data)),
        impulses=tuple(impulses),
    )


class _Gather(NamedTuple):
    """Reads an array of scalars out of the blocks, for each row."""

    parts: list[tuple[int, slice | Tensor]]  # a block, and columns of it
    order: slice | Tensor  # of the parts' columns, when they are side by side
    shape: tuple[int, ...]

    def read(self, blocks: Sequence[Tensor]) -> Tensor:
        x, *others = parts = [_columns(blocks[block], columns) for block, columns in self.parts]
        if others:
            rows = max(map(len, parts)) if all(map(len, parts)) else 0
            x = _columns(torch.cat([part.expand(rows, -1) for part in parts], 1), self.order)
        return x if len(self.shape) == 1 else x.unflatten(1, self.shape)


def _columns(x: Tensor, columns: slice | Tensor) -> Tensor:
    if isinstance(columns, Tensor):
        return x.index_select(1, columns)
    return x if columns == slice(0, x.shape[1]) else x[:, columns]


class Plan:
    """The calls of torch that compute some scalars of a model."""

    def __init__(self, model: TracedModel, results: list[int], device: torch.device) -> None:
        graph, self._device = model.graph, device
        sizes = [1, *(math.prod(x.shape) for x in model.shared)]
        sizes.append(graph.first_literal + len(graph.literals) - sum(sizes))
        # Where each source starts: among the shared numbers, or among the numbers of a row.
        self._starts = (
            np.cumsum([0, *sizes[:-1]]),
            np.cumsum([0, *(math.prod(x.shape) for x in model.row_data)]),
        )
        self._places: dict[int, tuple[int, int]] = {}  # each scalar's block and column
        groups = self._group(graph, results, _ZERO + len(sizes) + len(model.row_data))
        self._steps = [self._step(graph, scalars) for scalars in groups]
        self._results = self._gather(np.array(results))

    def __call__(self, blocks: list[Tensor]) -> Tensor:
        """Given the first blocks, to which it adds."""
        for step in self._steps:
            blocks.append(step(blocks))
        return self._results.read(blocks).expand(len(blocks[_Y]), -1)

    def _source(self, per_row: bool, place: Any) -> tuple[Any, Any]:
        """The block and the column of a number of the shared tensors, or of a row's."""
        starts = self._starts[per_row]
        tensor = starts.searchsorted(place, "right") - 1
        return _ZERO + per_row * len(self._starts[0]) + tensor, place - starts[tensor]

    def _group(self, graph: Graph, results: list[int], first_block: int) -> list[list[int]]:
        places, differentiated = self._places, _differentiated(graph, results)
        groups: dict[object, tuple[int, list[int]]] = {}
        for scalar in sorted(graph.ancestors(results)):
            operation, operands, detail = graph.node(scalar)
            if scalar <= 0:
                places[scalar] = self._source(False, -scalar)
            elif operation in ("y", "t"):
                places[scalar] = _Y if operation == "y" else _T, detail
            elif operation == "output":
                block, column = places[operands[0]]
                outputs = len(graph.matrices[graph.nodes[operands[0]].detail].biases)
                places[scalar] = block, column * outputs + detail
            else:
                if operation == "row":
                    detail = self._source(True, detail)
                reads = detail[0] if operation in ("row", "lookup", "knot") else None
                # In a block with others, a node without a gradient would get one of zero, and that
                # times an infinite slope is NaN.
                key = (
                    (operation, detail if operation == "linear" else reads),
                    tuple(places[operand][0] for operand in operands),
                    scalar in differentiated,
                )
                block, scalars = groups.setdefault(key, (first_block + len(groups), []))
                places[scalar] = block, len(scalars)
                scalars.append(scalar)
        return [scalars for _, scalars in groups.values()]

    def _step(self, graph: Graph, scalars: list[int]) -> Callable[[list[Tensor]], Tensor]:
        nodes = [graph.nodes[scalar] for scalar in scalars]
        operation, _, detail = nodes[0]
        operands = np.array([node.operands for node in nodes], np.int64)
        if operation == "row":
            sources, columns = self._source(True, np.array([node.detail for node in nodes]))
            block, index = int(sources[0]), self._index(columns)
            return lambda blocks: _columns(blocks[block], index)[blocks[_ROWS]]
        if operation in ("lookup", "knot"):
            table, at = detail[0], self._gather(operands[:, 0])
            source = self._table(table)
            elements = torch.tensor([node.detail[1] for node in nodes], device=self._device)
            read = partial(_look_up, elements) if operation == "lookup" else _knot
            return lambda blocks: read(table, source(blocks), blocks[_ROWS], at.read(blocks))
        arrays = list(operands.T)
        if operation == "dot":
            arrays = np.split(operands, 2, 1)
        elif operation == "linear":
            arrays = [operands, *graph.matrices[detail]]
        function = _IN_TORCH.get(operation) or getattr(torch, operation)
        gathers = list(map(self._gather, arrays))
        return lambda blocks: function(*[gather.read(blocks) for gather in gathers])

    def _table(self, table: LookupTable) -> Callable[..., Tensor]:
        if table.per_row:
            block, first = self._source(True, table.offset)
            return lambda blocks: blocks[block][:, first : first + table.length * table.stride]
        return self._gather(-table.offset - np.arange(table.length * table.stride)).read

    def _gather(self, scalars: Scalars) -> _Gather:
        flat = scalars.ravel()
        blocks, columns = self._source(False, -np.minimum(flat, 0))
        for i in np.flatnonzero(flat > 0):
            blocks[i], columns[i] = self._places[flat[i]]
        used = np.flatnonzero(np.bincount(blocks)).tolist()
        parts = [(block, self._index(columns[blocks == block])) for block in used]
        order = blocks.argsort(kind="stable").argsort(kind="stable")
        return _Gather(parts, self._index(order), scalars.shape)

    def _index(self, columns: Scalars) -> slice | Tensor:
        if (np.diff(columns) == 1).all():
            return slice(int(columns[0]), int(columns[-1]) + 1)
        return torch.tensor(columns, device=self._device)


def _differentiated(graph: Graph, results: list[int]) -> set[int]:
    """The scalars that a gradient of the results reaches."""
    found = set(results)
    for scalar in sorted(graph.ancestors(results), reverse=True):
        operation, operands, _ = graph.node(scalar)
        if scalar in found and operation not in ("lookup", "knot"):
            # A second derivative reaches a slope too.
            every = [True] * len(operands)
            derivatives = every if operation == "with_slope" else OPERATIONS.get(operation, every)
            found.update(s for s, has_one in zip(operands, derivatives, strict=True) if has_one)
    return found


def _look_up(
    elements: Tensor, table: LookupTable, source: Tensor, rows: Rows, items: Tensor
) -> Tensor:
    """An element of each item, or NaN if there is no such item."""
    exists = (items >= 0) & (items < table.length)
    columns = items.where(exists, 0).long() * table.stride + elements
    return source[rows[:, None] if table.per_row else 0, columns].where(exists, torch.nan)


def _knot(table: LookupTable, source: Tensor, rows: Rows, t: Tensor) -> Tensor:
    """The index of the last knot that is not after t. Of repeats at the end, the first."""
    knots, t = source.detach()[rows if table.per_row else 0], t.detach()
    t = t.expand(len(rows), -1) if table.per_row else t
    last = torch.searchsorted(knots, knots[..., -1:].contiguous())
    found = torch.searchsorted(knots.contiguous(), t.contiguous(), right=True) - 1
    return found.clamp(min=0).minimum(last).to(t.dtype)
