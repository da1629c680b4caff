"""Whether a fused kernel can run a solve, and which; and the `Solution` that one then gives."""

import warnings
from collections.abc import Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from haltode.errors import EngineError
from haltode.sensitivity.fused import solve_fused
from haltode.solvers.eager import never_traced
from haltode.solvers.fused import native
from haltode.solvers.fused.nets import Layer, is_plain
from haltode.solvers.fused.recognise import recognise
from haltode.solvers.fused.task import Halting, Kernel, Stops, Task
from haltode.solvers.results import Resets, Solution, Stats, Status
from haltode.solvers.settings import Settings
from haltode.solving.arguments import Span
from haltode.solving.driver import Problem
from haltode.solving.path import solver_mode

_NOT_BUILT = (
    "haltode's native kernel was not built. Install a C++ compiler (g++ or clang++), then "
    "reinstall haltode with `pip install --no-cache-dir --force-reinstall --no-deps`"
)


def pick_kernel(task: Task, x0: Tensor) -> Kernel:
    """Raises `EngineError`, with the reason, if there is none."""
    if not x0.is_cpu:
        raise EngineError(f"it runs on the CPU, and the state is on {x0.device}")
    if native.kernel() is None:
        if task.settings.engine == "auto":
            _warn_once_that_the_kernel_is_missing()
        raise EngineError(_NOT_BUILT)
    return native.forward


@cache
def _warn_once_that_the_kernel_is_missing() -> None:
    warnings.warn(f"{_NOT_BUILT}. Until then the slower batched engine runs.", stacklevel=2)


class Plan(NamedTuple):
    kernel: Kernel
    task: Task
    parameters: list[Tensor]  # all that must get a gradient, if only one of zero

    def run(self, x0: Tensor) -> tuple[Stops, Tensor, Stats]:
        """Each row's stop and status, and the work done."""
        stops, counts = solve_fused(self.kernel, self.task, x0, self.parameters)
        status, steps, rejected, evaluations = counts.unbind()
        return stops, status, Stats(steps, rejected, evaluations, "fused")

    def copy(self) -> "Plan":
        """With copies of the field's weights, which pass on gradients if autograd is on now."""
        field, tracking = self.task.field, torch.is_grad_enabled()
        layers = [Layer(w.clone(), b if b is None else b.clone(), f) for w, b, f in field.layers]
        task = self.task._replace(field=field._replace(layers=tuple(layers)))
        return Plan(self.kernel, task, [p for p in self.parameters if tracking and p.requires_grad])


def plan(
    settings: Settings,
    field: object,
    x0: Tensor,
    t0: float | Tensor,
    t1: float | Tensor,
    time_dependent: bool = True,
    stop: tuple[object, float, float, bool] | None = None,
    obstacle: str | None = None,
) -> Plan | None:
    """How a kernel is to run this solve, or None if another engine is to.

    Args:
        stop: A halting block's unit, and then the other fields of `Halting`.
        obstacle: What the caller knows that no kernel can do.
    """
    if settings.engine not in ("auto", "fused") or settings.noisy or settings.implicit:
        return None
    try:
        if obstacle := obstacle or _obstacle(settings, x0):
            raise EngineError(obstacle)
        net, parameters = recognise("field", field, x0, x0.shape[1], time_dependent)
        halting = None
        if stop is not None:
            unit, more = recognise("halting", stop[0], x0, 1, time_dependent)
            halting, parameters = Halting(unit, *stop[1:]), parameters + more
        task = Task(net, halting, t0, t1, None, settings)
        return Plan(pick_kernel(task, x0), task, parameters)
    except EngineError as reason:
        if settings.engine == "auto":
            return None
        raise EngineError(
            f"The fused engine cannot run this {'solve' if stop is None else 'block'}: {reason}. "
            "Pass engine='auto' or 'batched', which take any module."
        ) from None


def _obstacle(settings: Settings, x0: Tensor) -> str | None:
    if x0.ndim != 2 or not is_plain(x0, x0.device):
        return (
            "it takes float32 of shape (batch, features) in a plain tensor, and the state is a "
            f"{type(x0).__name__} of {x0.dtype} and shape {tuple(x0.shape)}"
        )
    if settings.adjoint.name not in ("gauss", "quadrature"):
        return f"it has the gauss and quadrature adjoints, not {settings.adjoint.name}"
    if settings.adjoint.checkpoint_every is not None:
        return "it has no checkpoints"
    return "it takes one number as `atol`" if isinstance(settings.atol, Tensor) else None


def solve(
    field: object, y0: object, problem: Problem, extras: Mapping[str, object], settings: Settings
) -> Solution | None:
    """`haltode.solve`, or None if another engine is to run. No kernel takes any of the `extras`."""
    span, x0 = problem.span, problem.y0
    obstacles = [f"it takes no `{name}`" for name, given in extras.items() if given is not None]
    if not isinstance(y0, Tensor) or y0.ndim != 2:
        obstacles.append("it takes one tensor of shape (batch, features) as `y0`")
    if span.t0.requires_grad or span.t1.requires_grad:
        obstacles.append("it has no gradient in `t0` or `t1`")
    found = plan(settings, field, x0, span.t0, span.t1, obstacle=next(iter(obstacles), None))
    if found is None:
        return None

    found.parameters.extend(problem.params)
    with solver_mode(x0.device):
        # `evaluate` takes the steps again, by when the user may have changed the originals.
        evaluate = partial(_evaluate, found.copy(), x0.clone(), span)
        if problem.t_eval is None:
            stops, status, stats = found.run(x0)
        else:
            stops, status, stats = _run_and_save(found, x0, span, problem.t_eval)
        batch, event = len(x0), torch.full_like(status, -1)
        resets = Resets(x0.new_empty(batch, 0), event.new_empty(batch, 0), torch.zeros_like(event))
        return Solution(stops.x, stops.time, event, status, stats, stops.saved, resets, evaluate)


def _run_and_save(found: Plan, x0: Tensor, span: Span, t: Tensor) -> tuple[Stops, Tensor, Stats]:
    """`Plan.run`, with the states at times `t`, which may be in any order and outside the span."""
    direction = span.direction[:, None]
    keys = (t * direction).clamp(span.t0[:, None] * direction, span.t1[:, None] * direction)
    in_order, order = keys.detach(), None
    if (in_order[:, 1:] < in_order[:, :-1]).any():
        in_order, order = in_order.sort()
    task = found.task._replace(saved_times=(in_order * direction).contiguous())
    stops, status, stats = found._replace(task=task).run(x0)
    saved = stops.saved
    assert saved is not None
    if order is not None:
        saved = saved.take_along_dim(order.argsort()[..., None], 1)
    if keys.requires_grad:  # A saved state moves with its time at the field's velocity.
        t = (keys * direction).to(x0.dtype)
        with torch.no_grad():
            velocity = task.field(t, saved).masked_fill_((status > Status.EVENT)[:, None, None], 0)
        saved = saved + velocity * (t - t.detach())[..., None]
    return stops._replace(saved=saved), status, stats


@never_traced
def _evaluate(found: Plan, x0: Tensor, span: Span, t: Any) -> Tensor:
    with solver_mode(x0.device):
        states = _run_and_save(found, x0, span, span.read_saved_times("t", t))[0].saved
    assert states is not None
    single = not isinstance(t, list | tuple) and getattr(t, "ndim", 0) == 0
    return states[:, 0] if single else states
