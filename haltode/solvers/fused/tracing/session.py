"""Running all of a problem's functions under the recorder."""

import inspect
import threading
from contextlib import nullcontext
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from haltode import _torch
from haltode.core.functions import StateLayout, UserFunction, as_event_values
from haltode.core.noise import flatten_diffusion
from haltode.core.problem import Problem
from haltode.core.system import ImpulseTable
from haltode.errors import TracingError, VaryingLayerError
from haltode.solvers.fused.program.graph import UntraceableError
from haltode.solvers.fused.tracing.branches import Branches, Path, Site
from haltode.solvers.fused.tracing.record import ROWS, Memo, Reference
from haltode.solvers.fused.tracing.recorder import Habits, RecordAgain, Recorder, StopTracing
from haltode.solvers.fused.tracing.side_effects import SideEffects, Steps, Watch
from haltode.source import line_that_raised

_MOST_HISTORIES, _MOST_TENSORS_IN_A_HISTORY, _MOST_NUMBERS_IN_A_HISTORY = 64, 4096, 2**24
_MANY_NUMBERS = 2**21
_MOST_PATHS = 8  # through one function


class Recorded(NamedTuple):
    recorder: Recorder
    row_data: list[Tensor]  # the tensors of `args` and of the impulses that have a row each
    sites: list[Site]  # of its branches


class RecordingHistory:
    """The earlier recordings of one kind of problem."""

    def __init__(self) -> None:
        self.watch: Watch | None = None
        self.habits, self.branches = Habits(), Branches()
        self.forget()

    def forget(self) -> None:
        self._memo, self._numbers = Memo(), 0
        self._traced: dict[int, Reference] = {}

    def forget_if_large(self) -> None:
        """A system's recording holds all the results of one evaluation, for the whole batch."""
        if self._numbers > _MANY_NUMBERS:
            self.forget()

    def record(self, problem: Problem, effects: SideEffects | None = None) -> Recorded:
        """Raises `TracingError`, with the reason, if the functions cannot be recorded."""
        try:
            recorded = self._record(problem, effects)
            if recorded.recorder.has_drawn:
                recorded = self._record(problem, effects)
        except RecordAgain:
            if effects is not None:
                effects.undo()
            return self.record(problem, effects)
        if recorded.recorder.has_drawn:
            raise TracingError("its functions draw random numbers at every call")
        return recorded

    def _record(self, problem: Problem, effects: SideEffects | None) -> Recorded:
        # The memo is taken out while in use. After a refusal its tensors may be changed or kept.
        memo, traced, numbers, count = self._memo, self._traced, self._numbers, len(self._traced)
        self.forget()
        one_system = problem.system.field.one_system
        recorder = Recorder(memo, traced, problem.y0.dtype, self.habits, one_system)
        if one_system and effects is not None:
            recorder.before_a_draw = effects.before_a_draw
        # Python compares in float64, which matters where a fixed step lands on a threshold.
        recorder.keeps_items = one_system and problem.settings.adaptive
        session = _Session(problem, recorder, self, effects)
        try:
            with _torch.run_eagerly(), _torch.autograd_on():
                session.call_each()
            recorder.finish()
        except UntraceableError as error:
            raise TracingError(f"its functions {error}") from None
        if len(traced) > count:
            numbers += sum(x.numel() for step in recorder.path for x in step.new)
        is_small = len(traced) < _MOST_TENSORS_IN_A_HISTORY and numbers < _MOST_NUMBERS_IN_A_HISTORY
        if is_small or len(traced) == sum(len(x.new) for x in recorder.path):
            self._memo, self._traced, self._numbers = memo, traced, numbers
        return Recorded(recorder, session.row_data, session.sites)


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
        (y0.dtype, y0.device, torch.get_default_dtype(), identity_of(problem)),
        (system.field.layout.shapes, problem.quadrature_sizes, system.field.one_system),
        tuple(system.events.directions) if system.events else (),
        *[(x.shape[1:], x.ndim, x.dtype, x.requires_grad) for x in system.data],
        *[(x.shape[1:], x.dtype, x.requires_grad) for i in system.impulses for x in i.values],
    )
    histories[kind] = history = histories.pop(kind, None) or RecordingHistory()
    if len(histories) > _MOST_HISTORIES:
        del histories[next(iter(histories))]
    return history


def identity_of(problem: Problem) -> object:
    """The same for every closure of one piece of code, and for a module however it is wrapped."""
    function = inspect.unwrap(problem.system.field.function)
    is_module = isinstance(function, torch.nn.Module)
    return id(function) if is_module else getattr(function, "__code__", None)


class _Session:
    """Gives the functions their inputs. The first time those are real: some rows of the batch, or
    the whole of one system."""

    def __init__(
        self,
        problem: Problem,
        recorder: Recorder,
        history: RecordingHistory,
        effects: SideEffects | None,
    ) -> None:
        self.problem, self.recorder = problem, recorder
        self.history, self.effects = history, effects
        self.one_system = problem.system.field.one_system
        self.sites: list[Site] = []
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
                    raise TracingError(f"`args` has {whole.dtype}, unlike the state") from None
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

    def call_each(self) -> None:
        system = self.problem.system
        self.call(system.field)
        if system.integrand is not None:
            self.call(system.integrand)
        if system.diffusion is not None:
            self.call(system.diffusion)
        if (events := system.events) is not None and events.threshold is None:
            for number, pair in enumerate(zip(events.functions, events.resets, strict=True)):
                for function in filter(None, pair):
                    self.call(function, number)
        for number, table in enumerate(system.impulses):
            self.call(table.apply, number, table)
        del self.args

    def _padded(self, x: Tensor) -> Tensor:
        """An empty batch has no rows to take, so zeros stand in."""
        return x if x.shape[0] else x.new_zeros(1, *x.shape[1:])

    def _rows_of(self, x: Tensor) -> Tensor:
        return self._padded(x.detach())[_some_rows(len(x), x.device)]

    def _times(self) -> Tensor:
        t0 = self.problem.span.t0
        return (t0.detach()[0].clone() if self.one_system else self._rows_of(t0)).to(
            self.problem.y0.dtype
        )

    def _part(self, first: int, size: int, shape: tuple[int, ...]) -> Tensor:
        part = self.problem.y0.detach()[:, first : first + size]
        return (
            part.reshape(shape).clone()
            if self.one_system
            else self._rows_of(part).reshape(-1, *shape)
        )

    def _state(self, layout: StateLayout) -> Any:
        if layout.tree is None:
            return self.recorder.add_input(("y", 0), self._part, 0, layout.size, layout.shapes[0])
        parts, first = [], 0
        for number, (size, shape) in enumerate(zip(layout.sizes, layout.shapes, strict=True)):
            parts.append(self.recorder.add_input(("y", number), self._part, first, size, shape))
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
        """Once for each way through its forks."""
        recorder, paths, steps = self.recorder, [Path(self.history.branches)], []
        try:
            for path in paths:
                recorder.branching = path
                steps.append(self._call_and_measure(function, number, table))
                self.sites += path.sites
                if recorder.reason is not None:
                    raise TracingError(f"`{function.name}` {recorder.reason}", recorder.line)
                if len(steps) > 1 and (steps[0] is None or steps[-1] != steps[0]):
                    raise TracingError(f"`{function.name}` sets a variable beside a branch")
                paths += path.others()
                if len(paths) > _MOST_PATHS:
                    raise TracingError(
                        f"`{function.name}` has more than {_MOST_PATHS} ways through its branches"
                    )
        except TracingError:
            self.history.branches.stop_forking(self.sites)
            raise

    def _call_and_measure(
        self, function: UserFunction, number: int, table: ImpulseTable | None
    ) -> Steps | None:
        system, effects = self.problem.system, self.effects
        if effects is None:
            self._call_once(function, number, table)
            return {}
        before = effects.before_a_call()
        try:
            self._call_once(function, number, table)
        finally:
            at_each_stage = function in (system.field, system.integrand, system.diffusion)
            steps = effects.measure(before, function.name, at_each_stage)
        return steps

    def _call_once(self, function: UserFunction, number: int, table: ImpulseTable | None) -> None:
        recorder, name, layout = self.recorder, function.name, function.layout
        is_integrand = function is self.problem.system.integrand
        t = recorder.add_input(("t", 0), self._times)
        try:
            state, value = self._state(layout), () if table is None else (self._value(table),)
            hides_calls = self.history.habits.hide_calls
            with recorder.seeing_hidden_calls() if hides_calls else nullcontext(), recorder:
                out = function.function(t, state, *value, *self.args)
            if recorder.reason is None:
                parts = [out] if is_integrand or name == "event" else layout.parts(name, out)
                for part in parts:
                    if not isinstance(part, Tensor):
                        raise UntraceableError(f"returns a {type(part).__name__}, and no tensor")
                    recorder.add_output(part, name, number)
                is_new = not recorder.path[-1].next and recorder.path[-1].known is None
                if is_new and not self.one_system:
                    self._check_result(function, out, is_integrand)
        except (StopTracing, UntraceableError) as refusal:
            recorder.refuse(str(refusal), line_that_raised(refusal))
        except VaryingLayerError:
            raise
        except Exception as error:  # If it fails on the real batch too, that will show the error.
            where = "" if self.one_system else f" on {ROWS} rows"
            recorder.refuse(f"raised {error!r} when traced{where}", line_that_raised(error))

    def _check_result(self, function: UserFunction, out: Any, is_integrand: bool) -> None:
        """As the other engines do. A recording that has been here before has passed already."""
        rows, dtype = ROWS, self.problem.y0.dtype
        if function.name == "event":
            as_event_values(out, rows, dtype)
        elif function.name == "diffusion":
            flatten_diffusion(function.layout, out, rows, dtype)
        elif not is_integrand:
            function.layout.flatten(function.name, out, rows, dtype)


@lru_cache(maxsize=64)
def _some_rows(batch: int, device: torch.device) -> Tensor:
    return torch.arange(ROWS, device=device) % max(batch, 1)
