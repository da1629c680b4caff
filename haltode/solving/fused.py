"""Whether a fused kernel can run a solve, and which."""

import warnings
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from haltode.errors import EngineError
from haltode.sensitivity.fused import solve_fused
from haltode.solvers.fused import gpu, native
from haltode.solvers.fused.nets import Layer, is_plain
from haltode.solvers.fused.recognise import recognise
from haltode.solvers.fused.task import Halting, Kernel, Stops, Task
from haltode.solvers.results import Stats
from haltode.solvers.settings import Settings
from haltode.solving import trial

_MOST_STIFF_STATE = 128  # Its factorisations are not blocked, so their matrices must fit in cache.
_NOT_BUILT = (
    "haltode's native kernel was not built. Install a C++ compiler (g++ or clang++), then "
    "reinstall haltode with `pip install --no-cache-dir --force-reinstall --no-deps`"
)


def _is_native(x0: Tensor) -> bool:
    return x0.is_cpu


def pick_kernel(task: Task, x0: Tensor) -> Kernel:
    """Raises `EngineError`, with the reason, if there is none."""
    if not _is_native(x0):
        if reason := gpu.why_not(task, x0):
            raise EngineError(reason)
        return gpu.forward
    if task.settings.implicit and x0.shape[1] > _MOST_STIFF_STATE:
        raise EngineError(f"it has radau5 for states of up to {_MOST_STIFF_STATE} numbers")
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

    def is_trusted(self, x0: Tensor, saved_times: Tensor | None) -> bool:
        """The GPU's kernel has yet to pass its tests on a GPU, so `auto` tries it out first."""
        if _is_native(x0) or self.task.settings.engine != "auto":
            return True
        return trial.passes(self.kernel, self.task._replace(saved_times=saved_times), x0)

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
    t_eval: Tensor | None = None,
) -> Plan | None:
    """How a kernel is to run this solve, or None if another engine is to.

    Args:
        stop: A halting block's unit, and then the other fields of `Halting`.
        obstacle: What the caller knows that no kernel can do.
        t_eval: The times that the caller is going to save.
    """
    if settings.engine not in ("auto", "fused") or settings.noisy:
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
        found = Plan(pick_kernel(task, x0), task, parameters)
        return found if found.is_trusted(x0, t_eval) else None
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
