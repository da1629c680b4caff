"""A model whose equations the user wrote, solved in the data's own units and in float64."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from haltode.core.solution import Solution, Status
from haltode.models.equations.dynamics import Direction, Dynamics, States
from haltode.models.equations.formulas import Formulas, by_name
from haltode.models.equations.learned import LearnedTerm, Offsets, net_function
from haltode.models.equations.parameters import Coordinates, NamedParameters
from haltode.models.equations.paths import ELAPSED, PathLayout, Paths
from haltode.models.equations.specification import TIME, Specification
from haltode.models.network import Result, SolverOptions, keep, solved_rows

Observed = Float[Tensor, "batch rows targets"]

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
        calls = specification.nets.items()
        self.terms = {name: LearnedTerm(len(x.arguments), hidden, activation) for name, x in calls}
        self.nets = nn.ModuleList(self.terms.values())
        self.dynamics = Dynamics(specification, layout, self.terms)
        self.observed = [Formulas(specification, [node]) for node in specification.observed]
        self._initial = Formulas(specification, specification.initial_values.values(), True)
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

    @property
    def error_units(self) -> Tensor:
        """What takes each target's errors from `error_scale` to the data's units or logarithms."""
        return self.target_scales.where(~self.is_proportional, 1.0)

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
        observed = self.observe(paths, self.named.values(coordinates), sol.ys, wanted)
        rows = solved_rows(sol.status, throw)
        span, outputs = keep(rows, paths[:, -1, ELAPSED]), torch.cat([observed, sol.ys], 2)
        never = torch.zeros_like(span, dtype=torch.bool)
        return Result(keep(rows, outputs), rows, span, never, sol.status, sol.stats, {})

    def solve(self, paths: Paths, coordinates: Coordinates, **changes: Any) -> Solution:
        """Its `ys` are the states at the rows. The `changes` are to the solver's options."""
        values = self.named.values(coordinates)
        return self.solve_from(paths, self.initial_states(paths, values), values, **changes)[0]

    def solve_from(
        self,
        paths: Paths,
        initial: Tensor,
        values: Tensor,
        direction: Direction | None = None,
        **changes: Any,
    ) -> tuple[Solution, States | None]:
        """With a `direction`, it gives the states' tangents too."""
        options = {**self.options, **changes}
        methods = [options["method"]]
        if methods == ["auto"]:  # It may be stiff with other parameters than were tried.
            methods = [IMPLICIT] if self.is_stiff else [EXPLICIT, IMPLICIT]
        return self.dynamics.solve(paths, initial, values, self.sizes, methods, options, direction)

    def initial_states(self, paths: Paths, values: Tensor) -> Float[Tensor, "batch states"]:
        layout = self.layout
        given = {TIME: layout.time_at_start(paths)} | by_name(self.named.names, values)
        given |= by_name([*layout.inputs, *layout.constants], layout.columns(paths)[:, 0])
        return self._initial(given, net_function(self.terms))

    def at_rows(
        self, paths: Paths, values: Tensor, states: States, chosen: Bool[Tensor, "batch rows"]
    ) -> dict[str, Tensor]:
        """The value of every name at the chosen rows."""
        layout, series = self.layout, chosen.nonzero()[:, 0]
        given = {TIME: paths[..., ELAPSED][chosen] + layout.time_at_start(paths)[series]}
        given |= by_name([*layout.inputs, *layout.constants], layout.columns(paths)[chosen])
        given |= by_name(self.named.names, values[series])
        return given | by_name(self.specification.states, states[chosen])

    def observe(
        self,
        paths: Paths,
        values: Tensor,
        states: States,
        wanted: Bool[Tensor, "batch rows targets"] | None = None,
        offsets: Offsets | None = None,
    ) -> Observed:
        """Only what is wanted is computed, since a log(0) elsewhere would spoil the gradient."""
        blank, columns = paths[..., ELAPSED] * 0, []
        for target, formula in enumerate(self.observed):
            chosen = torch.ones_like(blank).bool() if wanted is None else wanted[..., target]
            own = None if offsets is None else offsets[chosen.nonzero()[:, 0]]
            net = net_function(self.terms, own)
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
