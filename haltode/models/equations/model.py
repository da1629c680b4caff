"""A model whose equations the user wrote, solved in the data's own units and in float64."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from haltode.core.solution import Solution, Status
from haltode.errors import SolveError
from haltode.frontend.events import Event, Impulse
from haltode.frontend.solve import solve
from haltode.models.equations.formulas import Formulas, NetFunction
from haltode.models.equations.parameters import Coordinates, NamedParameters
from haltode.models.equations.paths import ELAPSED, PathLayout, Paths
from haltode.models.equations.specification import TIME, Specification
from haltode.models.nets import mlp
from haltode.models.network import Result, SolverOptions, keep, solved_rows

Observed = Float[Tensor, "batch rows targets"]
States = Float[Tensor, "batch rows states"]
Offsets = Float[Tensor, "batch offsets"]  # added to the weights of the nets' last layers

EXPLICIT, IMPLICIT = "tsit5", "radau5"
_LINEAR_BELOW = 1e-6  # of the measurement


class LearnedTerm(nn.Module):
    """A `net(…)`: an MLP of standardised arguments, whose output is zero at first."""

    mean: Tensor
    std: Tensor
    scale: Tensor

    def __init__(self, arguments: int, hidden: Sequence[int], activation: str) -> None:
        super().__init__()
        *layers, self.last = mlp([arguments, *hidden, 1], activation).double()
        self.layers = nn.Sequential(*layers)
        for weights in self.last.parameters():
            nn.init.zeros_(weights)
        self.register_buffer("mean", torch.zeros(arguments, dtype=torch.float64))
        self.register_buffer("std", torch.ones(arguments, dtype=torch.float64))
        self.register_buffer("scale", torch.ones((), dtype=torch.float64))

    def forward(self, arguments: Tensor, offsets: Offsets | None = None) -> Tensor:
        features = self.layers((arguments - self.mean) / self.std)
        output = self.last(features)[:, 0]
        if offsets is not None:
            output = output + (features * offsets[:, :-1]).sum(1) + offsets[:, -1]
        return self.scale * output


class Equations(nn.Module):
    """What it observes is divided by `target_scales`, as the measurements are.

    Attributes:
        deviations: The standard deviation of each target's errors, on `error_scale`.
        sizes: For each state, what `atol` is a fraction of.
        is_stiff: Whether the method "auto" goes straight to the implicit one.
    """

    target_scales: Tensor
    is_proportional: Tensor
    deviations: Tensor
    sizes: Tensor
    is_stiff: Tensor

    def __init__(
        self,
        specification: Specification,
        layout: PathLayout,
        series: int,
        target_scales: Sequence[float],
        hidden: Sequence[int],
        activation: str,
        options: SolverOptions,
    ) -> None:
        super().__init__()
        self.specification, self.layout, self.options = specification, layout, options
        self.named = NamedParameters(specification.parameters, series)
        calls = specification.nets.values()
        self.nets = nn.ModuleList(LearnedTerm(len(x.arguments), hidden, activation) for x in calls)
        self.terms: dict[str, Any] = dict(zip(specification.nets, self.nets, strict=True))
        self.derivatives = Formulas(specification, specification.derivatives.values())
        self.observed = [Formulas(specification, [node]) for node in specification.observed]
        self._initial = Formulas(specification, specification.initial_values.values(), True)
        self._switches = Formulas(specification, specification.switches(layout.inputs))
        self._dosed = [specification.states.index(name) for name in layout.dosed]
        scales = torch.tensor(target_scales, dtype=torch.float64)
        self.register_buffer("target_scales", scales, persistent=False)
        proportional = torch.tensor(specification.is_proportional)
        self.register_buffer("is_proportional", proportional, persistent=False)
        self.register_buffer("deviations", torch.ones_like(scales))
        self.register_buffer("sizes", scales.new_ones(len(specification.states)))
        self.register_buffer("is_stiff", torch.tensor(False))

    @property
    def last_layers(self) -> list[Tensor]:
        """The weights of the nets that `Offsets` are added to, in order."""
        return [x for term in self.terms.values() for x in (term.last.weight, term.last.bias)]

    def forward(
        self,
        paths: Paths,
        coordinates: Coordinates,
        wanted: Bool[Tensor, "batch rows targets"] | None = None,
        throw: bool = False,
    ) -> Result:
        """What is observed at each row, and then the states. Entries not `wanted` are zero."""
        sol = self.solve(paths, coordinates, throw=throw)
        observed = self.observe(paths, coordinates, sol.ys, wanted)
        rows = solved_rows(sol.status, throw)
        span, outputs = keep(rows, paths[:, -1, ELAPSED]), torch.cat([observed, sol.ys], 2)
        never = torch.zeros_like(span, dtype=torch.bool)
        return Result(keep(rows, outputs), rows, span, never, sol.status, sol.stats, {})

    def solve(
        self,
        paths: Paths,
        coordinates: Coordinates,
        offsets: Offsets | None = None,
        **changes: Any,
    ) -> Solution:
        """Its `ys` are the states at the rows. The `changes` are to the solver's options."""
        layout, values, times = self.layout, self.named.values(coordinates), paths[..., ELAPSED]
        args: dict[str, Any] = {"values": values, "t0": layout.time_at_start(paths)}
        if layout.constants:
            args["constants"] = layout.columns(paths)[:, 0, len(layout.inputs) :]
        if layout.inputs:
            args["inputs"] = layout.signal(paths)
        if offsets is not None:
            args["offsets"] = offsets
        events: list[Event | Impulse] = []
        if len(self._switches):  # Only an event gives the gradient in the time of a switch.
            events.append(Event(partial(self._compute, self._switches), reset=_unchanged))
        if self._dosed:
            dose_times, amounts = layout.doses(paths)
            events.append(Impulse(dose_times, self._as_states(amounts)))
        options = {**self.options, "max_events": self.options["max_steps"], **changes}
        options["atol"] = options["atol"] * self.sizes
        options |= {"t1": times[:, -1], "t_eval": times, "event": events, "args": args}
        options["params"] = list(self.nets.parameters())
        sol = self._by_a_method_that_suits(self.initial_states(paths, values), options)
        if self._dosed:
            sol = replace(sol, ys=sol.ys - self._as_states(layout.doses_to_come(paths)))
        return sol

    def _by_a_method_that_suits(self, y0: Tensor, options: Mapping[str, Any]) -> Solution:
        by = partial(solve, self.field, y0, **options)
        if options["method"] != "auto":
            return by()
        if not self.is_stiff:  # It may be with other parameters than those that were tried.
            try:
                if not ((sol := by(method=EXPLICIT)).status == Status.MAX_STEPS).any():
                    return sol
            except SolveError:
                pass
        return by(method=IMPLICIT)

    def field(self, t: Tensor, y: Tensor, args: Mapping[str, Any]) -> Tensor:
        """`t` is the time since t0, which keeps the clock's digits for the steps."""
        return self._compute(self.derivatives, t, y, args)

    def _compute(self, formulas: Formulas, t: Tensor, y: Tensor, args: Mapping[str, Any]) -> Tensor:
        given = {TIME: t + args["t0"]} | _by_name(self.specification.states, y)
        given |= _by_name(self.named.names, args["values"])
        if "constants" in args:
            given |= _by_name(self.layout.constants, args["constants"])
        if "inputs" in args:
            given |= _by_name(self.layout.inputs, args["inputs"](t))
        return formulas(given, self.net_function(args.get("offsets")))

    def net_function(self, offsets: Offsets | None = None) -> NetFunction:
        own: dict[str, Tensor] = {}
        if offsets is not None:
            parts = offsets.split([term.last.in_features + 1 for term in self.terms.values()], 1)
            own = dict(zip(self.terms, parts, strict=True))
        return lambda name, arguments: self.terms[name](arguments, own.get(name))

    def initial_states(self, paths: Paths, values: Tensor) -> Float[Tensor, "batch states"]:
        layout = self.layout
        given = {TIME: layout.time_at_start(paths)} | _by_name(self.named.names, values)
        given |= _by_name([*layout.inputs, *layout.constants], layout.columns(paths)[:, 0])
        return self._initial(given, self.net_function())

    def at_rows(
        self, paths: Paths, values: Tensor, states: States, chosen: Bool[Tensor, "batch rows"]
    ) -> dict[str, Tensor]:
        """The value of every name at the chosen rows."""
        layout, series = self.layout, chosen.nonzero()[:, 0]
        given = {TIME: paths[..., ELAPSED][chosen] + layout.time_at_start(paths)[series]}
        given |= _by_name([*layout.inputs, *layout.constants], layout.columns(paths)[chosen])
        given |= _by_name(self.named.names, values[series])
        return given | _by_name(self.specification.states, states[chosen])

    def observe(
        self,
        paths: Paths,
        coordinates: Coordinates,
        states: States,
        wanted: Bool[Tensor, "batch rows targets"] | None = None,
        offsets: Offsets | None = None,
    ) -> Observed:
        """Only what is wanted is computed, since a log(0) elsewhere would spoil the gradient."""
        values, blank, columns = self.named.values(coordinates), paths[..., ELAPSED] * 0, []
        for target, formula in enumerate(self.observed):
            chosen = torch.ones_like(blank).bool() if wanted is None else wanted[..., target]
            net = self.net_function(None if offsets is None else offsets[chosen.nonzero()[:, 0]])
            found = formula(self.at_rows(paths, values, states, chosen), net)
            columns.append(blank.index_put((chosen,), found[:, 0]))
        return torch.stack(columns, 2) / self.target_scales

    def error_scale(self, observed: Observed, measured: Observed) -> Observed:
        """Where errors are proportional, the logarithm.

        Far under the measurement that becomes a line, so a start that predicts zero can improve.
        """
        if not any(self.specification.is_proportional):
            return observed
        knee = _LINEAR_BELOW * measured.where(measured > 0, 1.0)
        return torch.where(
            self.is_proportional, (observed / (2 * knee)).asinh() + knee.log(), observed
        )

    def _as_states(self, doses: Tensor) -> Tensor:
        states = doses.new_zeros(*doses.shape[:2], len(self.sizes))
        states[..., self._dosed] = doses
        return states


def _unchanged(t: Tensor, y: Tensor, args: object) -> Tensor:
    return y


def _by_name(names: Sequence[str], side_by_side: Tensor) -> dict[str, Tensor]:
    return dict(zip(names, side_by_side.unbind(1), strict=True))
