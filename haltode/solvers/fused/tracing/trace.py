"""A problem's functions as a `TracedModel`, with the tensors and numbers to give it this time."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from haltode import _torch
from haltode.core.noise import check_noise_suits
from haltode.core.problem import Problem
from haltode.errors import EngineError, TracingError
from haltode.solvers.fused.program.graph import TooLargeError
from haltode.solvers.fused.program.model import TensorShape, TracedModel
from haltode.solvers.fused.tracing.batch_size import BatchAxes, find_batch_axes
from haltode.solvers.fused.tracing.budget import Budget, NotYetError, check_gain, too_large
from haltode.solvers.fused.tracing.kept import check_kept_tensors
from haltode.solvers.fused.tracing.record import ROWS
from haltode.solvers.fused.tracing.replay import Recording, Refusal, replay
from haltode.solvers.fused.tracing.rows import RowLayout, SharedRows, layouts_of_state
from haltode.solvers.fused.tracing.session import (
    Recorded,
    RecordingHistory,
    history_of,
    identity_of,
)
from haltode.solvers.fused.tracing.side_effects import SideEffects
from haltode.solvers.fused.tracing.symbolic import MixesRowsError

# A function's first call may fill a cache. The second is then another recording, to be checked too.
_MOST_RECORDINGS = 4
_MOST_USED_ONCE = 8
_LARGEST_EXPONENT = 125  # of two, in a normal float32 of either extreme

# How many programs have served only one solve, by the functions of torch that they call.
_used_once: Counter[object] = Counter()
_replay = lru_cache(maxsize=256)(replay)


class Built(NamedTuple):
    model: TracedModel
    rows: RowLayout


@dataclass
class Findings:
    """What is known about one recording."""

    budget: Budget
    hides_calls: bool  # as in `Habits`
    batch_axes: BatchAxes = frozenset()
    # For each size of batch: the Python numbers that it was checked with, and any refusal.
    batch_sizes: dict[int, tuple[object, str]] = field(default_factory=dict)
    # The program, or why there is none with so much work allowed.
    models: dict[object, Built | tuple[Refusal, float]] = field(default_factory=dict)
    sightings: int = 0
    solves: Counter[object] = field(default_factory=Counter)  # as `comparison.py` counts them
    refusal: str = ""  # if its program has been seen to differ from the functions
    keeps_only_for_logging: bool = False


class Trace(NamedTuple):
    model: TracedModel
    rows: RowLayout
    # These two have their gradients. In forward mode, each list ends with the tangents of its own.
    shared: list[Tensor]
    row_data: list[Tensor]
    numbers: list[float]
    findings: Findings
    recorded: Recorded
    effects: SideEffects


def trace(problem: Problem) -> Trace:
    """Raises `EngineError`, with the reason, if the functions cannot be traced."""
    history = history_of(problem)
    effects, history.watch = SideEffects(problem.system, history.watch), None
    try:
        traced = _trace(problem, history, effects)
    except BaseException:
        effects.undo()
        raise
    history.watch = effects.next_watch(traced.findings.sightings == 1)
    return traced


def _trace(problem: Problem, history: RecordingHistory, effects: SideEffects) -> Trace:
    recorded, findings = _checked_recording(problem, history, effects)
    recorder = recorded.recorder
    if problem.settings.engine == "auto":
        effects.check_all_can_be_kept()
    if recorder.keeps_tensors and not findings.keeps_only_for_logging:
        check_kept_tensors(problem, history, recorder)
        findings.keeps_only_for_logging = True
    try:
        model, rows = _built(problem, recorded, findings)
        if problem.only_fused:
            check_gain(problem, model)
    except EngineError as reason:
        if not isinstance(reason, NotYetError):
            history.branches.stop_forking(history.branches.forks.intersection(recorded.sites))
            history.forget_if_large()
        raise
    check_noise_suits(problem.settings.method, model.has_diagonal_noise)
    shared, row_data = tensors_of(recorded, rows)
    if model.is_narrowed:
        _check_range([*shared, *row_data])
    if model.forward_mode:
        shared, row_data = shared + _tangents(shared), row_data + _tangents(row_data)
    return Trace(model, rows, shared, row_data, recorder.numbers, findings, recorded, effects)


def tensors_of(recorded: Recorded, rows: RowLayout) -> tuple[list[Tensor], list[Tensor]]:
    """Those that all the rows share, and those that have a row each."""
    if not any(rows.shared):
        return recorded.recorder.shared, recorded.row_data
    return rows.split_shared(recorded.recorder.shared)


def _checked_recording(
    problem: Problem, history: RecordingHistory, effects: SideEffects
) -> tuple[Recorded, Findings]:
    """One that is known to hold for this size of batch."""
    batch, habits = problem.y0.shape[0], history.habits
    for _ in range(_MOST_RECORDINGS):
        recorded = history.record(problem, effects)
        recorder = recorded.recorder
        if (findings := recorder.path[-1].known) is None:
            if not habits.hide_calls:
                habits.hide_calls = True
                continue
            budget = Budget(recorder.calls(), recorder.shared, problem.system.field.one_system)
            findings = recorder.path[-1].known = Findings(budget, recorder.saw_hidden_calls)
        habits.hide_calls = findings.hides_calls
        if findings.refusal:
            raise TracingError(findings.refusal)
        if problem.system.field.one_system:
            return recorded, findings
        numbers = (recorder.numbers, recorder.other_numbers) if recorder.asked_size else None
        checked_with, refusal = findings.batch_sizes.get(batch, (False, ""))
        if checked_with == numbers:
            if refusal:
                raise TracingError(refusal)
            return recorded, findings
        try:
            findings.batch_axes = find_batch_axes(problem, recorder.calls(), findings.hides_calls)
        except TracingError as reason:
            findings.batch_sizes[batch] = numbers, str(reason)
            raise
        findings.batch_sizes[batch] = numbers, ""
    raise TracingError("its functions change between calls")


def _built(problem: Problem, recorded: Recorded, findings: Findings) -> Built:
    recorder, is_auto, has_tangents = recorded.recorder, problem.settings.engine == "auto", None
    if _torch.in_forward_mode():
        tensors = *recorder.shared, *recorded.row_data
        has_tangents = tuple(_torch.tangent_of(x) is not None for x in tensors)
    found = findings.models.get(key := (has_tangents, is_auto))
    findings.sightings += 1
    if problem.system.field.one_system and findings.sightings <= 2:
        # A system's recording has all its sizes and indices, which may be others at every solve.
        kind = identity_of(problem), *(call.function for call in recorder.calls())
        _used_once[kind] += 1 if findings.sightings == 1 else -1
        if findings.sightings == 1 and _used_once[kind] > _MOST_USED_ONCE:
            raise EngineError("its sizes or indices are others at each solve")
    if isinstance(found, Built):
        return found
    most_work = findings.budget.after_a_solve(problem) if is_auto else math.inf
    if found is None or (found[0].kind is TooLargeError and most_work > found[1]):
        outcome = _build(problem, recorded, findings, most_work)
        found = findings.models[key] = (
            outcome if isinstance(outcome, Built) else (outcome, most_work)
        )
    if isinstance(found, Built):
        return found
    if (refusal := found[0]).kind is TooLargeError:
        raise too_large(refusal.work, most_work)
    raise TracingError(refusal.reason, recorder.path[1 + refusal.call].line)


def _build(
    problem: Problem, recorded: Recorded, findings: Findings, most_work: float
) -> Built | Refusal:
    recorder, layout, events = recorded.recorder, problem.system.field.layout, problem.system.events
    calls, one_system = recorder.calls(), problem.system.field.one_system

    def attempt(rows: RowLayout) -> TracedModel | Refusal:
        shared, row_data = tensors_of(recorded, rows)
        if (work := findings.budget.least_work(rows.count, shared)) > most_work:
            return Refusal("", TooLargeError, 0, work)
        recording = Recording(
            calls,
            rows,
            findings.batch_axes,
            shared=_shapes(shared, 0),
            row_data=_shapes(row_data, 1),
            numbers=len(recorder.numbers),
            state_sizes=tuple(size // (rows.count if one_system else 1) for size in layout.sizes),
            quadrature_sizes=problem.quadrature_sizes,
            directions=tuple(events.directions) if events else (),
            dtype=problem.y0.dtype,
            forward_mode=_torch.in_forward_mode(),
            most_work=most_work,
        )
        return _replay(recording)

    if not one_system:
        rows = RowLayout(ROWS, (1,) * len(layout.shapes), (0,) * len(recorder.shared))
        found = attempt(rows)
        return found if isinstance(found, Refusal) else Built(found, rows)
    layouts = list(layouts_of_state(layout.shapes))
    # The first event of any row stops the whole system.
    for count, state in layouts if events is None else layouts[-1:]:
        guess = SharedRows(calls, [x.shape for x in recorder.shared], count)
        while True:
            found = attempt(rows := RowLayout(count, state, guess.outer_sizes))
            if not isinstance(found, Refusal):
                return Built(found, rows)
            if found.kind is not MixesRowsError:
                return found
            most_work -= found.work
            if not guess.blame(found.call):
                break
    assert isinstance(found, Refusal)
    return found


def _check_range(tensors: Sequence[Tensor]) -> None:
    for x in (x for x in tensors if x.dtype is torch.float64):
        _, exponents = np.frexp(x.abs().numpy(force=True))  # NumPy is lent only a copy.
        if np.abs(exponents).max(initial=0) > _LARGEST_EXPONENT:
            raise TracingError("its functions use a float64 that the state's float32 cannot hold")


def _tangents(tensors: Sequence[Tensor]) -> list[Tensor]:
    """They are cloned, because a tangent of zeros may have no memory."""
    return [x.detach().clone() for x in map(_torch.tangent_of, tensors) if x is not None]


def _shapes(tensors: Sequence[Tensor], first_axis: int) -> tuple[TensorShape, ...]:
    """Of the tensors, and then of their tangents."""
    shapes = [TensorShape(x.shape[first_axis:], x.requires_grad) for x in tensors]
    for i, x in enumerate(tensors):
        if _torch.tangent_of(x) is not None:
            shapes[i] = shapes[i]._replace(tangent=len(shapes))
            shapes.append(TensorShape(shapes[i].shape, False))
    return tuple(shapes)
