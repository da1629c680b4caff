"""A model whose equations the user wrote, solved in the data's own units and in float64."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.nn.functional import pad

from haltode.core.solution import Solution, Status
from haltode.errors import SolveError
from haltode.frontend.events import Event, Impulse
from haltode.frontend.solve import solve
from haltode.models.equations.formulas import Formulas, NetFunction
from haltode.models.equations.parameters import Coordinates, NamedParameters
from haltode.models.equations.paths import ELAPSED, PathLayout, Paths
from haltode.models.equations.specification import TIME, Specification
from haltode.models.equations.switches import Switches
from haltode.models.nets import mlp
from haltode.models.network import Result, SolverOptions, keep, solved_rows

Observed = Float[Tensor, "batch rows targets"]
States = Float[Tensor, "batch rows states"]
Offsets = Float[Tensor, "batch offsets"]  # added to the weights of the nets' last layers

EXPLICIT, IMPLICIT = "tsit5", "radau5"
_LINEAR_BELOW = 1e-6  # of the measurement
_CAUSES = {
    Status.NONFINITE: "a value is not finite at t = {}. Look for a division by zero, or the "
    "logarithm of a number that is not positive.",
    Status.STEP_TOO_SMALL: "the solution blows up at t = {}. Check the signs of its terms.",
    Status.MAX_STEPS: "the steps run out at t = {}. If the solution is meant to change so fast, "
    "raise solver.max_steps.",
    Status.MAX_EVENTS: "a comparison goes on flipping at t = {}, as when the flow on both sides "
    "leads to it. Make it smooth, as x / (K + x) is for x > 0; or raise solver.max_steps.",
    Status.GRAZING: "a comparison only touches its threshold at t = {}. Make it smooth.",
}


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
        self._switches = Switches(specification, layout.inputs)
        self._entries = [*specification.states, *layout.held]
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

    def why_unsolved(self, paths: Paths, coordinates: Coordinates) -> tuple[int, str] | None:
        """The first of these series whose solve fails, and the cause."""
        sol = self.solve(paths, coordinates, throw=False)
        if not len(failed := (sol.status > Status.EVENT).nonzero()[:, 0]):
            return None
        row = int(failed[0])
        time = float(sol.t[row] + self.layout.time_at_start(paths)[row])
        cause = _CAUSES.get(Status(int(sol.status[row])), _CAUSES[Status.NONFINITE])
        return row, cause.format(f"{time:.6g}")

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
        if layout.inputs and not layout.held:
            args["inputs"] = layout.signal(paths)
        if offsets is not None:
            args["offsets"] = offsets
        held = layout.columns(paths)[:, 0, : len(layout.held)]
        y0 = torch.cat([self.initial_states(paths, values), held], 1)
        events: list[Event | Impulse] = []
        if layout.dosed or layout.held:
            at, doses, inputs = layout.impulses(paths)
            events.append(
                Impulse(at, torch.cat([self._as_states(doses), inputs], 2), self._impulse)
            )
        if switches := self._switches:
            start, net = self._given(0 * times[:, 0], y0, args)
            later, _ = self._given(times[:, -1], y0 + pad(self.sizes, (0, len(layout.held))), args)
            args["widths"] = switches.widths(start, later, net)
            y0 = torch.cat([y0, switches.at_start(start, net)], 1)
            events.append(Event(self._margins, direction=-1, reset=self._flip))
        sizes = pad(self.sizes, (0, y0.shape[1] - len(self.sizes)), value=1)
        options = {**self.options, **changes, "params": list(self.nets.parameters())}
        options |= {"t1": times[:, -1], "t_eval": times, "event": events, "args": args}
        options |= {"atol": options["atol"] * sizes, "max_events": options["max_steps"] // 10}
        sol = self._by_a_method_that_suits(y0, options)
        states = sol.ys[..., : len(self.sizes)]
        if layout.dosed:
            states = states - self._as_states(layout.doses_to_come(paths))
        return replace(sol, ys=states)

    def _by_a_method_that_suits(self, y0: Tensor, options: Mapping[str, Any]) -> Solution:
        by = partial(solve, self._field, y0, **options)
        if options["method"] != "auto":
            return by()
        if not self.is_stiff:  # It may be with other parameters than those that were tried.
            try:
                if not ((sol := by(method=EXPLICIT)).status == Status.MAX_STEPS).any():
                    return sol
            except SolveError:
                pass
        return by(method=IMPLICIT)

    # The solver's `t` is the time since t0, which keeps the clock's digits for the steps. Its `y`
    # has the states, the held inputs, and the switches. So an input changes by an impulse, which
    # sets the switches too: an event that jumped across zero would have no derivative.

    def _field(self, t: Tensor, y: Tensor, args: Mapping[str, Any]) -> Tensor:
        modes = self._switches.by_node(y[:, len(self._entries) :])
        slopes = self.derivatives(*self._given(t, y, args), modes)
        return pad(slopes, (0, y.shape[1] - slopes.shape[1]))

    def _margins(self, t: Tensor, y: Tensor, args: Mapping[str, Any]) -> Tensor:
        modes = y[:, len(self._entries) :]
        return self._switches.margins(*self._given(t, y, args), modes, args["widths"])

    def _flip(self, t: Tensor, y: Tensor, args: Mapping[str, Any]) -> Tensor:
        others, modes = y[:, : len(self._entries)], y[:, len(self._entries) :]
        modes = self._switches.flipped(*self._given(t, y, args), modes, args["widths"])
        return torch.cat([others, modes], 1)

    def _impulse(self, t: Tensor, y: Tensor, value: Tensor, args: Mapping[str, Any]) -> Tensor:
        count = len(self.sizes)
        parts = y[:, :count] + value[:, :count], value[:, count:], y[:, len(self._entries) :]
        y = torch.cat(parts, 1)
        return self._flip(t, y, args) if self._switches else y

    def _given(
        self, t: Tensor, y: Tensor, args: Mapping[str, Any]
    ) -> tuple[dict[str, Tensor], NetFunction]:
        given = {TIME: t + args["t0"]} | _by_name(self.named.names, args["values"])
        given |= _by_name(self._entries, y[:, : len(self._entries)])
        if "constants" in args:
            given |= _by_name(self.layout.constants, args["constants"])
        if "inputs" in args:
            given |= _by_name(self.layout.inputs, args["inputs"](t))
        return given, self.net_function(args.get("offsets"))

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


def _by_name(names: Sequence[str], side_by_side: Tensor) -> dict[str, Tensor]:
    return dict(zip(names, side_by_side.unbind(1), strict=True))
