"""The adjoint equation da/dt = −aᵀ ∂F/∂z, as a field for the steppers."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from haltode.sensitivity.vjp import vjp
from haltode.solvers.dense import Steps
from haltode.solvers.system import Rhs, Stage, States, Times


def _linearise(function: Rhs, t: Times, z: States) -> tuple[Tensor, Callable[[Tensor], States]]:
    """The function's value, and the map from u to uᵀ ∂function/∂z."""
    if torch.compiler.is_compiling():
        value, pull_back, *_ = torch.func.vjp(partial(function, t), z)
        return value, lambda u: pull_back(u)[0]
    z = z.detach().requires_grad_()
    with torch.enable_grad():
        value = function(t, z)

    def product(u: Tensor) -> States:
        (result,) = vjp(value, (z,), u)
        return torch.zeros_like(z) if result is None else result

    return value, product


class AlongTape(NamedTuple):
    """The slope of a, within one forward step for each row.

    No slope depends on an integral, so where the system has some (see `System.reads`) their
    adjoints are `constants`, and a is that of the other entries alone. The integrals then add a
    term that does not depend on a, so one product gives it for all the stages.
    """

    system: Any
    steps: Steps
    constants: Tensor | None

    @property
    def linear(self) -> bool:
        return self.constants is None

    def __call__(self, t: Times, a: States) -> States:
        return self.at(t[None])[0](a)

    def at(self, times: Tensor) -> list[Stage]:
        return _AtStates(self.system, *self._look_up(times)).at(times)

    def each(self, times: Float[Tensor, "steps times rows"]) -> list["_AtStates"]:
        """For the steps of a stride, with forward steps of shape (steps, 1, rows)."""
        z, terms = self._look_up(times)
        each_terms = [None] * len(z) if terms is None else terms.unbind()
        return [_AtStates(self.system, *pair) for pair in zip(z.unbind(), each_terms, strict=True)]

    def _look_up(self, times: Tensor) -> tuple[Tensor, Tensor | None]:
        z = self.steps.at(times)
        if self.constants is None:
            return z, None
        _, product = _linearise(
            self.system.integrand, times.flatten().to(z.dtype), z.flatten(0, -2)
        )
        u = self.constants.expand(*times.shape, -1).flatten(0, -2)
        return z, product(-u).reshape(z.shape)

    def plain(self) -> "AlongTape":
        return self._replace(system=self.system.plain())


class _AtStates(NamedTuple):
    """The slope of a at the times of one step, given z and the integrals' term at each."""

    system: Any
    z: Float[Tensor, "times rows state"]
    terms: Float[Tensor, "times rows state"] | None

    def at(self, times: Tensor) -> list[Stage]:
        function = self.system.slope if self.terms is None else self.system.velocity
        terms = [None] * times.shape[0] if self.terms is None else self.terms.unbind()
        points = zip(times.to(self.z.dtype).unbind(), self.z.unbind(), terms, strict=True)
        return [_AtPoint(function, *point).slope for point in points]

    def plain(self) -> "_AtStates":
        terms = None if self.terms is None else self.terms.detach()
        return _AtStates(self.system.plain(), self.z.detach(), terms)


class _AtPoint:
    """Stages at the same time share one evaluation of the field, made when the first needs it."""

    def __init__(self, function: Rhs, t: Times, z: States, term: States | None) -> None:
        self._point, self._term = (function, t, z), term
        self._product: Callable[[Tensor], States] | None = None

    def slope(self, a: States) -> States:
        if self._product is None:
            self._product = _linearise(*self._point)[1]
        return -self._product(a) if self._term is None else self._term - self._product(a)


class Alongside(NamedTuple):
    """The slope of [z, a]."""

    system: Any

    def __call__(self, t: Times, both: States) -> States:
        return _both_slopes(self.system, t, both)

    def at(self, times: Tensor) -> list[Stage]:
        return [partial(_both_slopes, self.system, t) for t in times.unbind()]

    def plain(self) -> "Alongside":
        return Alongside(self.system.plain())


def _both_slopes(system: Any, t: Times, both: States) -> States:
    z, a = both.chunk(2, 1)
    velocity, product = _linearise(system.slope, t, z.contiguous())
    return torch.cat([velocity.detach(), product(-a)], 1)
