"""Whether emitted code may run a problem on a GPU, which includes its first-use check.

The check solves the first rows of the user's problem on the GPU and in the CPU's kernel. Both run
the same programs, so it is a check of the compiler, the driver and the launch.
"""

import warnings
from dataclasses import replace

import torch
from torch import Tensor

from haltode.core.problem import Problem
from haltode.errors import EngineError, SolveError
from haltode.solvers.fused.gpu.device import DeviceProblem, TooLargeError
from haltode.solvers.fused.native import NativeLibrary, NativeProblem
from haltode.solvers.fused.passes import KernelProblem, recipe_for
from haltode.solvers.fused.tracing.trace import Trace

_ROWS = 19


def device_problem(interpreter: NativeLibrary, problem: Problem, trace: Trace) -> DeviceProblem:
    """Raises `EngineError`, with the reason, if emitted code is not to run the problem."""
    if problem.settings.engine == "auto":
        if not len(problem.y0):
            raise EngineError("the batch is empty")
        key = device_problem, recipe_for(problem), problem.y0.device
        with trace.model.lock:
            if key not in trace.model.built:
                trace.model.built[key] = _check(interpreter, problem, trace)
        if refusal := trace.model.built[key]:
            raise EngineError(refusal)
    return DeviceProblem(problem, trace)


def _check(interpreter: NativeLibrary, problem: Problem, trace: Trace) -> str:
    """Why the kernels are not to be used, if they are not."""
    device = problem.y0.device
    try:
        few, on_cpu = (_first_rows(problem, trace, x) for x in (device, torch.device("cpu")))
        got = _results(DeviceProblem(*few), *few)
        want = _results(NativeProblem(interpreter, *on_cpu), *on_cpu)
        fault = _difference(got, want, problem.settings.rtol)
    except TooLargeError as reason:
        return str(reason)
    except torch.OutOfMemoryError:  # That says nothing about the kernels.
        raise
    except Exception as error:  # Compilers and drivers raise all kinds.
        fault = f"it raised {type(error).__name__}: {str(error).strip().rstrip('.')}"
    if fault is None:
        return ""
    warnings.warn(
        f"Emitted code failed its first-use check on {device}: {fault}. The slower batched engine "
        "runs instead. Pass engine='batched' to skip the check.",
        stacklevel=2,
    )
    return "its emitted code failed the first-use check"


def _first_rows(problem: Problem, trace: Trace, device: torch.device) -> tuple[Problem, Trace]:
    def few(x: Tensor, has_rows: bool = True) -> Tensor:
        return (x.detach()[:_ROWS] if has_rows else x.detach()).to(device)

    small, atol = problem.map_tensors(few), problem.settings.atol
    atol = few(atol, False) if isinstance(atol, Tensor) else atol
    settings = replace(problem.settings, throw=False, compile=False, atol=atol)
    grid = None if problem.grid is None else few(problem.grid, False)
    small = replace(small, settings=settings, span=replace(small.span, device=device), grid=grid)
    return small, trace._replace(
        row_data=list(map(few, trace.row_data)), shared=[few(x, False) for x in trace.shared]
    )


def _results(copy: KernelProblem, problem: Problem, trace: Trace) -> list[Tensor]:
    """Each row's status, the results, a gradient of them in every input, and any tangents."""
    tangents = [torch.ones_like(problem.y0), *[None] * 4] if trace.model.forward_mode else None
    passes = copy.passes(problem.t_eval, tangents)
    tensors = *trace.model.row_data, *trace.model.shared
    needed = (
        [True] * 3
        + [x is not None for x in (problem.t_eval, problem.jump_t)]
        + [x.requires_grad for x in tensors]
    )
    results = passes.forward(needed)
    upstream = [
        x if x is None else torch.arange(x.numel(), device=x.device).to(x).cos().view_as(x)
        for x in results
    ]
    try:
        derivatives = passes.backward(needed, *upstream)
    except SolveError:  # The user need not want the gradient of these rows. Then both must say so.
        derivatives = []
    with warnings.catch_warnings(action="ignore"):
        derivatives += passes.push_forward(results) if tangents else []
    return [
        x.cpu().double().nan_to_num(0.0, 0.0, 0.0)
        for x in (passes.status, *results, *derivatives)
        if x is not None
    ]


def _difference(got: list[Tensor], want: list[Tensor], rtol: float) -> str | None:
    """They round differently, so they may take other steps and differ as the tolerance allows."""
    if [x.shape for x in got] != [x.shape for x in want] or not torch.equal(got[0], want[0]):
        return "its rows end otherwise than on the CPU"
    # A tensor that is small by cancellation is measured against a hundredth of the typical one.
    typical = torch.stack([x.norm() for x in want[1:]]).median()
    miss = max(
        float((a - b).norm() / (b.norm() + typical / 100 + 1e-30))
        for a, b in zip(got, want, strict=True)
    )
    return None if miss <= max(1e-3, 30 * rtol) else f"it differs from the CPU by {miss:.1e}"
