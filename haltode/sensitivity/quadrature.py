"""The two ways to integrate aᵀ ∂F/∂θ over a backward pass. SciMLSensitivity.jl defines both."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from haltode.sensitivity.integral import ParameterIntegral
from haltode.sensitivity.steps import AdjointSteps
from haltode.sensitivity.vjp import Gradients
from haltode.solvers import rules
from haltode.solvers.legs import Run

_STEPS_IN_A_KRONROD_PANEL = 8

Integrator = Callable[[Run, Sequence[Tensor], Iterator[AdjointSteps], Tensor | None], Gradients]


def integrate_each_step(
    run: Run, leaves: Sequence[Tensor], path: Iterator[AdjointSteps], constants: Tensor | None
) -> Gradients:
    # With a fixed step the user has chosen the accuracy, and the rule has the method's order.
    rule = rules.gauss(run.leg.settings.order, checked=run.leg.settings.adaptive)
    integral = ParameterIntegral(run, leaves, rule, constants)
    for steps in _gather(path, integral.panels_at_once):
        each = torch.arange(len(steps.rows), device=steps.rows.device)
        integral.add(steps, each, each)
    return integral.gradients


def _gather(path: Iterator[AdjointSteps], most: int) -> Iterator[AdjointSteps]:
    """Join consecutive parts of the path into lots of up to `most` steps."""
    parts: list[AdjointSteps] = []
    count = 0
    for part in path:
        if parts and count + len(part.rows) > most:
            yield AdjointSteps.join(parts)
            parts, count = [], 0
        parts.append(part)
        count += len(part.rows)
    if parts:
        yield AdjointSteps.join(parts)


def integrate_afterwards(
    run: Run, leaves: Sequence[Tensor], path: Iterator[AdjointSteps], constants: Tensor | None
) -> Gradients:
    integral = ParameterIntegral(run, leaves, rules.gauss_kronrod(), constants)
    if parts := list(path):
        steps = AdjointSteps.join(parts)
        parts.clear()
        steps = steps.take(steps.rows.argsort(stable=True))
        # Starting from a few steps to a panel shows the rule every feature that the solver met.
        # No panel spans a jump in a, or a stiff adjoint's steps, whose lengths differ by decades.
        index = torch.arange(len(steps.rows), device=steps.rows.device)
        fresh = (steps.rows != steps.rows.roll(1)) | run.leg.settings.implicit
        if steps.kicked is not None:
            fresh |= steps.kicked.roll(1)
        since = index - (index * fresh).cummax(0).values
        first = index[since % _STEPS_IN_A_KRONROD_PANEL == 0]
        integral.add(steps, first, torch.cat([first[1:] - 1, index[-1:]]))
    return integral.gradients
