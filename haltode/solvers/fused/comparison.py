"""Checking a program against the user's own functions, so that a fault in tracing costs only speed.

Both are run on real rows, at the start and at the stop, in value and in one pullback.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from haltode import _torch
from haltode.core.problem import Problem
from haltode.core.solution import Status
from haltode.core.substitution import Substituting
from haltode.core.system import Rows
from haltode.errors import TracingError
from haltode.solvers.engine import EngineResult
from haltode.solvers.fused.native import NativeLibrary
from haltode.solvers.fused.tracing.functions import Function, each_function
from haltode.solvers.fused.tracing.record import ROWS
from haltode.solvers.fused.tracing.recorder import Recorder
from haltode.solvers.fused.tracing.rows import RowLayout
from haltode.solvers.fused.tracing.session import history_of
from haltode.solvers.fused.tracing.trace import Trace, tensors_of

# A weight of zero can hide a fault, so a program is checked again after so many solves.
_SOLVES_BEFORE_A_CHECK = {0, *(8**n for n in range(1, 10))}
# In roundings: how far the inputs are moved to see what rounding alone can do, and the error that a
# result near zero may have. The relative error that any result may have is √ε.
_PERTURBATION, _ABSOLUTE_ERROR = 64, 32
_PERTURBED_PAIRS = 4


def check_when_due(
    library: NativeLibrary, problem: Problem, trace: Trace, result: EngineResult
) -> None:
    """Raises `TracingError` if the program that gave the `result` is not the user's model."""
    batch, findings = len(problem.y0), trace.findings
    # A batch of fewer rows than the recording's is a case of its own, if the functions know of it.
    case = trace.model, min(batch, ROWS + 1) if trace.recorded.recorder.asked_size else batch > 0
    if batch and findings.solves[case] in _SOLVES_BEFORE_A_CHECK:
        try:
            with _torch.run_eagerly(), torch.enable_grad(), _torch.showing_functions():
                _compare(library, problem, trace, result)
        except TracingError as reason:
            findings.refusal = str(reason)
            raise
        # What a function stores at each call, such as a weight, is then as a solve leaves it.
        history_of(problem).record(problem)
    findings.solves[case] += 1


class _Leaves:
    """A leaf in the place of each tensor that the functions are differentiated in.

    Gradients then stop short of the user's graph, and set off none of its hooks.
    """

    def __init__(self) -> None:
        self._of: dict[int, tuple[Tensor, Tensor]] = {}  # A tensor is kept so that its id is.
        self.all: list[Tensor] = []

    def of(self, x: Tensor, has_rows: bool = False) -> Tensor:
        with _torch.without_function_modes():
            if id(x) not in self._of and x.requires_grad and not _torch.is_wrapped(x):
                with _torch.outside_transforms():
                    self.all.append(leaf := x.detach().requires_grad_())
                self._of |= {id(x): (x, leaf), id(leaf): (leaf, leaf)}
        return self._of[id(x)][1] if id(x) in self._of else x

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            own: dict[int, Tensor] = {}
            first_node = _torch.next_node_number()

            def substitute(x: Tensor) -> Tensor:
                """TorchScript and `torch.func` make tensors that `own` does not get."""
                with _torch.without_function_modes():
                    node = x.grad_fn
                is_new = (
                    node is not None
                    and first_node <= _torch.node_number(node) < _torch.next_node_number()
                )
                return x if id(x) in own or is_new else self.of(x)

            try:
                return Substituting(substitute, function, own)(*args)
            finally:
                own.clear()

        call.__wrapped__ = function  # type: ignore[attr-defined]
        return call


def _compare(library: NativeLibrary, problem: Problem, trace: Trace, result: EngineResult) -> None:
    leaves = _Leaves()
    problem = problem.map_tensors(leaves.of)
    problem = replace(problem, system=problem.system.wrapped_in(leaves.around))
    history = history_of(problem)
    history.habits.hide_calls = True
    recorded = history.record(problem)
    history.habits.hide_calls, recorder = trace.findings.hides_calls, recorded.recorder
    is_same = recorder.path[-1].known is trace.findings
    if not is_same or (problem.system.field.one_system and _has_changed(trace, recorder)):
        raise TracingError("its functions change between calls")
    with _torch.set_forward_mode_enabled(False):
        if trace.rows.count > 1 and problem.system.field.one_system:
            rows, t, y, functions = _whole_system(problem, trace.rows, result)
        else:
            rows, t, y = _points(problem, result)
            functions = each_function(problem.system.take(rows))
        shared, row_data = tensors_of(recorded, trace.rows)
        shared = [*shared, *trace.shared[len(shared) :]]
        row_data = [*row_data, *trace.row_data[len(row_data) :]]
        numbers = y.new_tensor([*recorder.numbers, *trace.model.literals])
        program = _Program(
            partial(library.apply, trace.model),
            shared=_joined([y.new_zeros(1), *shared, numbers], y, 0),
            row_data=_joined([y[:, :0], *(x[rows.repeat(2)] for x in row_data)], y, 1),
            resolution=trace.model.resolution,
            is_narrowed=trace.model.is_narrowed,
        )
        for number, name, function, items in functions:
            inputs = torch.cat([y, items.repeat(2)[:, None].to(y), t[:, None]], 1)
            in_time = trace.model.is_checked_in_time(number)
            if difference := program.difference(number, function, inputs, leaves.all, in_time):
                raise TracingError(f"`{name}` {difference}")


def _has_changed(trace: Trace, now: Recorder) -> bool:
    """Whether any number is another than before, as with a little noise from NumPy."""
    before = trace.recorded.recorder
    pairs = zip(before.shared, now.shared, strict=True)
    is_equal = partial(torch.allclose, rtol=0, atol=0, equal_nan=True)
    return before.numbers != now.numbers or not all(is_equal(a, b) for a, b in pairs)


def _points(problem: Problem, result: EngineResult) -> tuple[Rows, Tensor, Tensor]:
    """Some rows from all over the batch, and their t and y at the start and then at the stop."""
    batch, dtype = len(problem.y0), problem.y0.dtype
    count = batch if batch <= ROWS else 8
    rows = torch.arange(count, device=problem.y0.device) * (batch - 1) // max(count - 1, 1)
    t0, y0 = problem.span.t0[rows].to(dtype), problem.whole_y0()[rows]
    stop = torch.cat([x[rows] for x in (result.y, *result.quadratures)], 1)
    succeeded = result.status[rows] <= Status.EVENT
    t1, y1 = result.t[rows].to(dtype).where(succeeded, t0), stop.where(succeeded[:, None], y0)
    return rows, torch.cat([t0, t1]).detach(), torch.cat([y0, y1]).detach()


def _whole_system(
    problem: Problem, layout: RowLayout, result: EngineResult
) -> tuple[Rows, Tensor, Tensor, list[Function]]:
    """The same for one system, with its field as a function of all its rows at one time."""
    system, sizes = problem.system, problem.system.field.layout.sizes
    rows = torch.arange(layout.count, device=problem.y0.device)

    def field(t: Tensor, y: Tensor) -> Tensor:
        return layout.split_state(
            system(t[:1], layout.join_state(y[:, None], sizes).flatten(1)), sizes
        )

    t = torch.cat([problem.span.t0.to(result.t).expand(len(rows)), result.t]).detach()
    y = torch.cat([layout.split_state(problem.y0, sizes), result.y]).detach()
    return rows, t, y, [Function(0, "field", field, 0 * rows)]


def _joined(tensors: Sequence[Tensor], like: Tensor, axis: int) -> Tensor:
    flat = [
        x.to("cpu", like.dtype).reshape(*x.shape[:axis], x.shape[axis:].numel()) for x in tensors
    ]
    return torch.cat(flat, axis)


@dataclass(frozen=True)
class _Program:
    apply: Callable[..., list[Tensor]]  # as `NativeLibrary.apply`, for this program
    shared: Tensor
    row_data: Tensor
    resolution: float
    is_narrowed: bool  # as in `TracedModel`

    def difference(
        self,
        number: int,
        function: Callable[..., Tensor],
        inputs: Tensor,
        leaves: list[Tensor],
        in_time: bool,
    ) -> str:
        """In words, or nothing if one of its functions agrees with the user's."""
        inputs = inputs.requires_grad_()
        try:
            times = inputs[:, -1] if in_time else inputs[:, -1].detach()
            halves = zip(times.chunk(2), inputs[:, :-2].chunk(2), strict=True)
            value = torch.cat([function(t.clone(), y.clone()) for t, y in halves])
        except Exception as error:  # If it fails in a solve too, that will show the error.
            return f"raised {error!r} on real rows"
        cotangent = torch.arange(value.numel(), device=value.device).to(value).cos().view_as(value)
        wanted: list[Tensor] = [value.detach()]
        # A row without a value spoils the gradient of all. So does an operation without one.
        with suppress(RuntimeError):
            if value.isfinite().all():
                wanted += _gradients([value], [inputs, *leaves], [cotangent])

        def results(shared: Tensor, row_data: Tensor, inputs: Tensor) -> list[Tensor]:
            out, of_inputs, *others = self.apply(number, shared, row_data, inputs, cotangent.cpu())
            of_leaves = _gradients([self.shared, self.row_data], leaves, others)
            return [x.to(value.device) for x in (out, of_inputs, *of_leaves)]

        given = [x.detach().cpu() for x in (self.shared, self.row_data, inputs)]
        found = results(*given)
        spread = [x.new_zeros(()) for x in found]
        perturbed = self._perturbed(given)
        if found[0].isfinite().gt(value.isfinite()).any():
            return "has no finite value on real rows where its trace has one"
        # What rounding explains is no excuse, where torch would have had the digits.
        if self.is_narrowed and not self._agree(
            found[0], wanted[0], spread[0], _PERTURBATION * self.resolution
        ):
            return "needs its float64 for more than a constant"
        while not all(agree := list(map(self._agree, found, wanted, spread))):
            if (moved := next(perturbed, None)) is None:
                what = "gradient" if agree[0] else "value"
                return f"has another {what} on real rows than its trace has"
            changes = (
                (a - b).abs().nan_to_num(0.0) for a, b in zip(results(*moved), found, strict=True)
            )
            spread = list(map(torch.maximum, spread, changes))
        return ""

    def _perturbed(self, given: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """The program's inputs, moved by some roundings. Opposite moves cross any nearby switch."""
        generator = torch.Generator().manual_seed(0)
        for _ in range(_PERTURBED_PAIRS):
            moves = [
                x * (2 * torch.rand(x.shape, generator=generator, device="cpu") - 1) for x in given
            ]
            # Whole numbers may be indices, and so is an impulse's item.
            moves[:2] = [move * (x % 1 != 0) for move, x in zip(moves[:2], given, strict=False)]
            moves[2][:, -2] = 0
            for sign in (1, -1):
                size = sign * _PERTURBATION * self.resolution
                yield [
                    x + size * move.nan_to_num(0.0, 0.0, 0.0)
                    for x, move in zip(given, moves, strict=True)
                ]

    def _agree(self, found: Tensor, wanted: Tensor, spread: Tensor, relative: float = 0) -> bool:
        if not wanted.numel():
            return True
        size = wanted.nan_to_num(0.0, 0.0, 0.0).abs_()
        # torch has float32 constants in some slopes.
        relative = relative or max(self.resolution**0.5, 1e-7)
        least = relative * size.max() / 10 + _ABSOLUTE_ERROR * self.resolution
        error = (found - wanted).abs_()
        if error.max() <= least:  # This is the usual case, and spares some passes over the weights.
            return True
        return bool(((error <= least + relative * size + 2 * spread) | ~wanted.isfinite()).all())


def _gradients(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], seeds: Sequence[Tensor]
) -> list[Tensor]:
    found = zip(inputs, _torch.vjp(outputs, inputs, seeds), strict=True)
    gradients = (torch.zeros_like(x) if gradient is None else gradient for x, gradient in found)
    return [torch.view_as_real(g.resolve_conj()) if g.is_complex() else g for g in gradients]
