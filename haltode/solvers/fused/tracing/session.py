"""Running all of a problem's functions under the recorder."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from haltode import _dispatch, _torch
from haltode.core.functions import StateLayout, UserFunction, as_event_values, innermost
from haltode.core.nested import tensors_in
from haltode.core.problem import Problem
from haltode.core.system import ImpulseTable
from haltode.errors import EngineError, VaryingLayerError
from haltode.solvers.fused.program.graph import UntraceableError
from haltode.solvers.fused.tracing.counters import Counters
from haltode.solvers.fused.tracing.record import ROWS, Memo, Reference
from haltode.solvers.fused.tracing.recorder import Recorder, StopTracing

_MOST_HISTORIES, _MOST_TENSORS_IN_A_HISTORY = 64, 4096


class Recorded(NamedTuple):
    recorder: Recorder
    row_data: list[Tensor]  # the tensors of `args` and of the impulses that have a row each


class RecordingHistory:
    """The earlier recordings of one kind of problem."""

    def __init__(self) -> None:
        self.may_count_calls = True
        self._forget()

    def _forget(self) -> None:
        self._memo = Memo()
        self._traced: dict[int, Reference] = {}

    def record(
        self, problem: Problem, counters: Counters | None = None, watch: bool = False
    ) -> Recorded:
        """Raises `EngineError`, with the reason, if the functions cannot be recorded.

        Args:
            watch: Also look out for what they do to a sample behind the recorder's back. That shows
                only if they have been recorded before, since no call then really runs.
        """
        # The memo is taken out while in use. After a refusal its tensors may be changed or kept.
        memo, traced = self._memo, self._traced
        self._forget()
        recorder = Recorder(memo, traced, problem.y0.dtype)
        with _torch.run_eagerly(), _torch.autograd_on():
            row_data = _Session(problem, recorder, counters, watch).call_each()
        try:
            recorder.finish()
        except UntraceableError as error:
            raise EngineError(f"its functions {error}") from None
        if len(traced) < _MOST_TENSORS_IN_A_HISTORY or len(traced) == sum(
            len(x.new) for x in recorder.path
        ):
            self._memo, self._traced = memo, traced
        return Recorded(recorder, row_data)


class _Histories(threading.local):
    """Threads cannot share the tensors of a recording."""

    def __init__(self) -> None:
        self.of: dict[object, RecordingHistory] = {}


_histories = _Histories()


def history_of(problem: Problem) -> RecordingHistory:
    system, y0, histories = problem.system, problem.y0, _histories.of
    # Only what is in the recording itself makes a program. The field's identity is here so that a
    # tensor which it keeps has values from its own past, and not another's.
    kind = (
        (y0.dtype, y0.device, torch.get_default_dtype(), _identity(system.field.function)),
        (system.field.layout.shapes, problem.quadrature_sizes),
        tuple(system.events.directions) if system.events else (),
        *[(x.shape[1:], x.ndim, x.dtype, x.requires_grad) for x in system.data],
        *[(x.shape[1:], x.dtype, x.requires_grad) for i in system.impulses for x in i.values],
    )
    histories[kind] = history = histories.pop(kind, None) or RecordingHistory()
    if len(histories) > _MOST_HISTORIES:
        del histories[next(iter(histories))]
    return history


def _identity(function: Any) -> object:
    """The same for every closure of one piece of code, and for a module however it is wrapped."""
    function = innermost(function)
    is_module = isinstance(function, torch.nn.Module)
    return id(function) if is_module else getattr(function, "__code__", None)


def _note_unseen(recorder: Recorder, operator: Any, args: Any, kwargs: Any, out: Any) -> None:
    """TorchScript and C++ reach the core operators without a call that the recorder could see."""
    takes_only_the_type = operator.__name__.startswith("new_")
    if not takes_only_the_type and any(map(recorder.has_sample, tensors_in((args, kwargs)))):
        recorder.reason = recorder.reason or "runs TorchScript, or changes between calls"


class _Session:
    """Gives the functions their inputs, which the first time are some real rows of the batch."""

    def __init__(
        self, problem: Problem, recorder: Recorder, counters: Counters | None, watch: bool
    ) -> None:
        self.problem, self.recorder, self.counters, self.watch = problem, recorder, counters, watch
        self.row_data: list[Tensor] = []
        leaves: list[Any] = []
        system, data = problem.system, iter(problem.system.data)
        for signal in system.args.signals:
            place = len(self.row_data)
            if signal is None:
                self.row_data.append(whole := next(data))
                try:
                    leaves.append(recorder.add_input(("row", place), self._rows_of, whole))
                except UntraceableError:
                    raise EngineError(f"`args` has {whole.dtype}, unlike the state") from None
                continue
            times, values = next(data), next(data)
            if times.ndim > 1:
                self.row_data += times, values
                times, values = self._padded(times), self._padded(values)
            rows = _some_rows(problem.span.batch, problem.y0.device)
            leaves.append(signal._on_rows(times, values, rows))
            if times.ndim > 1:
                recorder.row_tables[id(leaves[-1])] = place
        self.args = system.args.assemble(leaves)

    def call_each(self) -> list[Tensor]:
        system = self.problem.system
        self.call(system.field)
        if system.integrand is not None:
            self.call(system.integrand)
        if (events := system.events) is not None and events.threshold is None:
            for number, pair in enumerate(zip(events.functions, events.resets, strict=True)):
                for function in filter(None, pair):
                    self.call(function, number)
        for number, table in enumerate(system.impulses):
            self.call(table.apply, number, table)
        del self.args
        return self.row_data

    def _padded(self, x: Tensor) -> Tensor:
        """An empty batch has no rows to take, so zeros stand in."""
        return x if x.shape[0] else x.new_zeros(1, *x.shape[1:])

    def _rows_of(self, x: Tensor) -> Tensor:
        return self._padded(x.detach())[_some_rows(len(x), x.device)]

    def _times(self) -> Tensor:
        return self._rows_of(self.problem.span.t0).to(self.problem.y0.dtype)

    def _part(self, first: int, size: int, shape: tuple[int, ...]) -> Tensor:
        return self._rows_of(self.problem.y0[:, first : first + size]).reshape(-1, *shape)

    def _state(self, layout: StateLayout) -> Any:
        if layout.tree is None:
            return self.recorder.add_input(("y", 0), self._part, 0, layout.size, layout.shapes[0])
        parts, first = [], 0
        for size, shape in zip(layout.sizes, layout.shapes, strict=True):
            parts.append(self.recorder.add_input(("y", first), self._part, first, size, shape))
            first += size
        return _torch.tree_unflatten(parts, layout.tree)

    def _value(self, table: ImpulseTable) -> Any:
        """One item of an impulse's values."""
        leaves = []
        for whole in table.values:
            source = "item", len(self.row_data)
            leaves.append(self.recorder.add_input(source, lambda x: self._rows_of(x[:, 0]), whole))
            self.row_data.append(whole)
        return _torch.tree_unflatten(leaves, table.tree)

    def call(
        self, function: UserFunction, number: int = 0, table: ImpulseTable | None = None
    ) -> None:
        problem, recorder = self.problem, self.recorder
        name, layout = function.name, function.layout
        is_integrand = function is problem.system.integrand
        t = recorder.add_input(("t", 0), self._times)
        try:
            state, value = self._state(layout), () if table is None else (self._value(table),)
            if self.counters is None and not self.watch:
                with recorder:
                    out = function.function(t, state, *value, *self.args)
            else:
                with self._observed(function), recorder:
                    out = function.function(t, state, *value, *self.args)
            if recorder.reason is None:
                parts = [out] if is_integrand or name == "event" else layout.parts(name, out)
                for part in parts:
                    recorder.add_output(part, name, number)
                if not recorder.path[-1].next and recorder.path[-1].known is None:
                    self._check_result(function, out, is_integrand)
        except (StopTracing, UntraceableError) as refusal:
            recorder.reason = recorder.reason or str(refusal)
        except VaryingLayerError:
            raise
        except Exception as error:  # If it fails on the real batch too, that will show the error.
            recorder.reason = recorder.reason or f"raised {error!r} when traced on {ROWS} rows"
        if recorder.reason is not None:
            raise EngineError(f"`{name}` {recorder.reason}")

    @contextmanager
    def _observed(self, function: UserFunction) -> Iterator[None]:
        system = self.problem.system
        with ExitStack() as stack:
            if self.counters is not None:
                at_each_stage = function is system.field or function is system.integrand
                stack.enter_context(self.counters.measuring(function.name, at_each_stage))
            if self.watch:
                stack.enter_context(_dispatch.OperationMode(partial(_note_unseen, self.recorder)))
            yield

    def _check_result(self, function: UserFunction, out: Any, is_integrand: bool) -> None:
        """As the other engines do. A recording that has been here before has passed already."""
        rows, dtype = ROWS, self.problem.y0.dtype
        if function.name == "event":
            as_event_values(out, rows, dtype)
        elif not is_integrand:
            function.layout.flatten(function.name, out, rows, dtype)


@lru_cache(maxsize=64)
def _some_rows(batch: int, device: torch.device) -> Tensor:
    return torch.arange(ROWS, device=device) % max(batch, 1)
