"""A solve under `torch.func`, as a function of plain tensors that `Lifted` can transform.

Its inputs are the problem's own tensors, and those that the user's functions close over. The
functions cannot be given others in their place, so each call of torch that they make is.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from haltode import _torch
from haltode.core.problem import Problem, TimeTable
from haltode.core.solution import Resets, Stats
from haltode.core.substitution import Substituting
from haltode.sensitivity.lifting import Lifted, PlainFunction
from haltode.sensitivity.parameters import ModuleWeights
from haltode.solvers.engine import EngineResult

Solver = Callable[[Problem], EngineResult]


class TransformedEngine:
    """`solver` solves a problem of plain tensors, on whichever engine suits it."""

    def __init__(self, problem: Problem, solver: Solver) -> None:
        self.problem, self.solver = problem, solver
        self.weights = ModuleWeights(problem.system.callables())
        self.closure = _closed_over(problem, self.weights)

    def solve(self) -> EngineResult:
        return self._run(self.problem)

    def evaluate(self, times: TimeTable) -> Tensor:
        states = self._run(replace(self.problem, t_eval=times)).ys
        assert states is not None
        return states

    def _run(self, problem: Problem) -> EngineResult:
        solve = _PlainSolve(problem, self.closure, self.weights, self.solver)
        results = Lifted.apply(solve, *solve.inputs)
        y, t, ys, reset_t, event, status, reset_event, resets, *others = results
        steps, rejected, evaluations, *quadratures = others
        return EngineResult(
            y=y,
            quadratures=quadratures,
            t=t,
            event=event,
            status=status,
            stats=Stats(steps, rejected, evaluations, solve.engine, solve.reason),
            ys=None if problem.t_eval is None else ys,
            resets=Resets(reset_t, reset_event, resets),
            h_at_failure=None,
        )


class _PlainSolve(PlainFunction):
    """(*the problem's tensors, *the closure) → the tensors of an `EngineResult`."""

    def __init__(
        self, problem: Problem, closure: Sequence[Tensor], weights: ModuleWeights, solver: Solver
    ) -> None:
        self.problem, self.closure, self.weights, self.solver = problem, closure, weights, solver
        self.engine, self._most_resets = "", 0
        self.reason: str | None = None
        own: list[tuple[Tensor, bool]] = []
        problem.map_tensors(lambda x, has_rows: own.append((x, has_rows)) or x)  # type: ignore[func-returns-value]
        self.inputs = [*(x for x, _ in own), *closure]
        # An SDE's noise depends on the batch, and the rows of torchdiffeq's engine on each other.
        settings = problem.settings
        if not (
            settings.noisy or settings.engine == "torchdiffeq" or problem.system.field.one_system
        ):
            self.has_rows = [*(has_rows for _, has_rows in own), *[False] * len(closure)]

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        given = iter(tensors)
        problem = self.problem.map_tensors(lambda x, has_rows: _packed(next(given)))
        plain = {id(x): next(given) for x in self.closure}

        def substitute(x: Tensor) -> Tensor:
            if id(x) not in plain and _torch.is_wrapped(x) and not _torch.are_transforms_active():
                raise ValueError(
                    "A function of the solve uses a tensor that `torch.func` transforms, and that "
                    "it did not use at the start. If it is used only later, pass it in `params`. "
                    "If it is a loop variable, bind it, as in `lambda t, y, k=k: ...`."
                )
            return plain.get(id(x), x)

        declared = problem.params if problem.only_params else self.closure
        problem = replace(
            problem,
            system=problem.system.wrapped_in(partial(Substituting, substitute)),
            params=list(map(substitute, declared)),
            grid=None if problem.grid is None else _torch.example_of(problem.grid),
        )
        with self.weights.restored(substitute):
            result = self.solver(problem)
        stats, resets = result.stats, result.resets
        self.engine, self.reason = stats.engine, stats.reason
        self._most_resets = max(self._most_resets, resets.t.shape[1])
        padding = 0, self._most_resets - resets.t.shape[1]
        return (
            result.y,
            result.t,
            result.y.new_zeros(len(result.y), 0) if result.ys is None else result.ys,
            F.pad(resets.t, padding, value=torch.nan),
            result.event,
            result.status,
            F.pad(resets.event, padding, value=-1),
            resets.count,
            stats.steps,
            stats.rejected,
            stats.evaluations,
            *result.quadratures,
        )


def _packed(x: Tensor) -> Tensor:
    """The kernel reads each row's `t0` and `t1` from consecutive memory."""
    return x.contiguous() if x.ndim == 1 else x


def _closed_over(problem: Problem, weights: ModuleWeights) -> list[Tensor]:
    """The tensors that the functions use, and that a transform or autograd follows."""
    found: dict[int, Tensor] = {}
    examples: dict[int, Tensor] = {}
    own: dict[int, Tensor] = {}  # those that the functions were given, or made

    def declare(x: Tensor) -> Tensor:
        if id(x) not in found and (_torch.is_wrapped(x) or _torch.is_tracked(x)):
            found[id(x)], examples[id(x)] = x, _torch.example_of(x)
        return examples.get(id(x), x)

    def discover(x: Tensor) -> Tensor:
        if id(_torch.unwrapped(x)) in own:
            return x
        if (example := declare(x)) is not x and not _torch.is_forward_mode_enabled():
            raise ValueError(
                "Under `torch.func`, an autograd Function in a solve cannot take a tensor that is "
                "closed over. Pass it `1 * tensor`, or make the tensor a parameter of a module."
            )
        return example

    with _torch.outside_transforms(), _torch.set_forward_mode_enabled(True):
        for x in problem.params:
            declare(x)
        plain = problem.map_tensors(lambda x, has_rows: _torch.example_of(x))
        system = plain.system.wrapped_in(partial(Substituting, discover, own=own))
        if len(plain.y0):
            with weights.restored(declare):
                own |= {id(x): x for x in examples.values()}
                system.call_each(plain.span.t0, plain.whole_y0())
    return list(found.values())
