"""A problem's functions as a `TracedModel`, with the tensors and numbers to give it this time."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from haltode import _torch
from haltode.core.problem import Problem
from haltode.errors import EngineError
from haltode.solvers.fused.program.graph import UntraceableError
from haltode.solvers.fused.program.model import TensorShape, TracedModel
from haltode.solvers.fused.tracing.batch_size import BatchAxes, find_batch_axes
from haltode.solvers.fused.tracing.budget import Budget
from haltode.solvers.fused.tracing.counters import Counters
from haltode.solvers.fused.tracing.replay import Recording, replay
from haltode.solvers.fused.tracing.session import Recorded, RecordingHistory, history_of

# A function's first call may fill a cache. The second is then another recording, to be checked too.
_MOST_RECORDINGS = 3


@dataclass
class Findings:
    """What is known about one recording."""

    budget: Budget
    batch_axes: BatchAxes = frozenset()
    # For each size of batch: the Python numbers that it was checked with, and any refusal.
    batch_sizes: dict[int, tuple[object, str]] = field(default_factory=dict)
    models: dict[object, TracedModel] = field(default_factory=dict)
    solves: Counter[object] = field(default_factory=Counter)  # as `comparison.py` counts them
    refusal: str = ""  # if its program has been seen to differ from the functions


class Trace(NamedTuple):
    model: TracedModel
    # These two have their gradients. In forward mode, each list ends with the tangents of its own.
    shared: list[Tensor]
    row_data: list[Tensor]
    numbers: list[float]
    findings: Findings
    asked_size: bool  # as in `Recorder`
    counters: Counters | None


def trace(problem: Problem) -> Trace:
    """Raises `EngineError`, with the reason, if the functions cannot be traced."""
    history = history_of(problem)
    counters = Counters(problem.system) if history.may_count_calls else None
    (recorder, row_data), findings = _checked_recording(problem, history, counters)
    is_auto = problem.settings.engine == "auto"
    if counters is not None:
        history.may_count_calls = counters.any_found()
        if is_auto:
            counters.check_all_can_be_kept()
    shared, has_tangents = recorder.shared, None
    if _torch.in_forward_mode():
        has_tangents = tuple(_torch.tangent_of(x) is not None for x in (*shared, *row_data))
    if (model := findings.models.get(key := (has_tangents, is_auto))) is None:
        most_work = findings.budget.after_a_solve_of(len(problem.y0)) if is_auto else math.inf
        if findings.budget.least_work > most_work:
            raise EngineError("its functions would take too long to build")
        events = problem.system.events
        model, reason = _build(
            Recording(
                recorder.calls(),
                findings.batch_axes,
                shared=_shapes(shared, 0),
                row_data=_shapes(row_data, 1),
                numbers=len(recorder.numbers),
                state_sizes=tuple(problem.system.field.layout.sizes),
                quadrature_sizes=problem.quadrature_sizes,
                directions=tuple(events.directions) if events else (),
                dtype=problem.y0.dtype,
                forward_mode=has_tangents is not None,
                most_work=most_work,
            )
        )
        if model is None:
            raise EngineError(reason)
        findings.models[key] = model
    if has_tangents is not None:
        shared, row_data = shared + _tangents(shared), row_data + _tangents(row_data)
    return Trace(model, shared, row_data, recorder.numbers, findings, recorder.asked_size, counters)


def _checked_recording(
    problem: Problem, history: RecordingHistory, counters: Counters | None
) -> tuple[Recorded, Findings]:
    """One that is known to hold for this size of batch."""
    batch = problem.y0.shape[0]
    for _ in range(_MOST_RECORDINGS):
        recorded = history.record(problem, counters)
        recorder = recorded.recorder
        if (findings := recorder.path[-1].known) is None:
            findings = recorder.path[-1].known = Findings(Budget(recorder.calls(), recorder.shared))
        if findings.refusal:
            raise EngineError(findings.refusal)
        numbers = (recorder.numbers, recorder.other_numbers) if recorder.asked_size else None
        checked_with, refusal = findings.batch_sizes.get(batch, (False, ""))
        if checked_with == numbers:
            if refusal:
                raise EngineError(refusal)
            return recorded, findings
        try:
            findings.batch_axes = find_batch_axes(problem, recorder.calls())
        except EngineError as reason:
            findings.batch_sizes[batch] = numbers, str(reason)
            raise
        findings.batch_sizes[batch] = numbers, ""
    raise EngineError("its functions change between calls")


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


@lru_cache(maxsize=256)
def _build(recording: Recording) -> tuple[TracedModel | None, str]:
    """The model, or the reason why there is none."""
    try:
        return replay(recording), ""
    except UntraceableError as error:
        return None, str(error)
