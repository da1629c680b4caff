"""Written equations as a problem for `solve`.

The solver's `t` is the time since t0, which keeps the clock's digits for the steps. Its `y` has the
states, the held inputs, and the switches. So a held input changes by an impulse, which sets the
switches too: an event that jumped across zero would have no derivative.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.functional import pad

from haltode import _torch
from haltode.core.solution import Solution, Status
from haltode.errors import SolveError
from haltode.frontend.events import Event, Impulse
from haltode.frontend.solve import solve
from haltode.models.equations.formulas import Formulas, NetFunction, by_name
from haltode.models.equations.learned import LearnedTerm, Offsets, net_function
from haltode.models.equations.paths import ELAPSED, PathLayout, Paths
from haltode.models.equations.specification import TIME, Specification
from haltode.models.equations.switches import Switches

States = Float[Tensor, "batch rows states"]
Args = Mapping[str, Any]


class Direction(NamedTuple):
    """For each series, the tangents of a derivative in forward mode."""

    initial: Float[Tensor, "batch states"]
    values: Float[Tensor, "batch parameters"]
    offsets: Offsets


class Dynamics:
    def __init__(
        self, specification: Specification, layout: PathLayout, terms: Mapping[str, LearnedTerm]
    ) -> None:
        self.derivatives = Formulas(specification, specification.derivatives.values())
        self._layout, self._terms = layout, terms
        self._switches = Switches(specification, layout.inputs)
        self._parameters = [parameter.name for parameter in specification.parameters]
        self._entries, self._states = [*specification.states, *layout.held], specification.states
        self._dosed = [specification.states.index(name) for name in layout.dosed]

    def solve(
        self,
        paths: Paths,
        initial: Tensor,
        values: Tensor,
        sizes: Tensor,
        methods: Sequence[str],
        options: Mapping[str, Any],
        direction: Direction | None = None,
    ) -> tuple[Solution, States | None]:
        """The solution, whose `ys` are the states at the rows; and their tangents in a `direction`.

        Args:
            sizes: For each state, what `atol` is a fraction of.
            methods: Each is tried if the one before it runs out of steps.
        """
        layout, times = self._layout, paths[..., ELAPSED]
        y0, args, events = self._problem(paths, initial, values, sizes)
        more = {"t1": times[:, -1], "t_eval": times, "event": events, "args": args}
        more["atol"] = options["atol"] * pad(sizes, (0, y0.shape[1] - len(sizes)), value=1)
        more["max_events"] = options["max_steps"] // 10
        more["params"] = [x for term in self._terms.values() for x in term.parameters()]
        tangents = None
        if direction is None:
            ys = (sol := self._by_the_first_that_can(methods, y0, {**options, **more})).ys
        else:
            with forward_ad.dual_level():
                y0 = _torch.make_dual(y0, pad(direction.initial, (0, y0.shape[1] - len(sizes))))
                args["values"] = _torch.make_dual(values, direction.values)
                if (offsets := direction.offsets).shape[1]:
                    args["offsets"] = _torch.make_dual(torch.zeros_like(offsets), offsets)
                sol = self._by_the_first_that_can(methods, y0, {**options, **more})
                ys, tangents = forward_ad.unpack_dual(sol.ys)
            tangents = (torch.zeros_like(ys) if tangents is None else tangents)[..., : len(sizes)]
        states = ys[..., : len(sizes)]
        if layout.dosed:
            states = states - self._as_states(layout.doses_to_come(paths))
        return replace(sol, ys=states), tangents

    def _problem(
        self, paths: Paths, initial: Tensor, values: Tensor, sizes: Tensor
    ) -> tuple[Tensor, dict[str, Any], list[Event | Impulse]]:
        layout, end = self._layout, paths[:, -1, ELAPSED]
        args: dict[str, Any] = {"values": values, "t0": layout.time_at_start(paths)}
        if layout.constants:
            args["constants"] = layout.columns(paths)[:, 0, len(layout.inputs) :]
        if layout.inputs and not layout.held:
            args["inputs"] = layout.signal(paths)
        y0 = torch.cat([initial, layout.columns(paths)[:, 0, : len(layout.held)]], 1)
        events: list[Event | Impulse] = []
        if layout.dosed or layout.held:
            at, doses, held = layout.impulses(paths)
            events.append(Impulse(at, torch.cat([self._as_states(doses), held], 2), self._impulse))
        if switches := self._switches:
            start, net = self._given(0 * end, y0, args)
            later, _ = self._given(end, y0 + pad(sizes, (0, len(layout.held))), args)
            args["widths"] = switches.widths(start, later, net)
            y0 = torch.cat([y0, switches.at_start(start, net)], 1)
            events.append(Event(self._margins, direction=-1, reset=self._flip))
        return y0, args, events

    def _by_the_first_that_can(
        self, methods: Sequence[str], y0: Tensor, options: dict[str, Any]
    ) -> Solution:
        by = partial(solve, self._field, y0, **options)
        for method in methods[:-1]:
            try:
                sol = by(method=method)
            except SolveError:
                continue
            if not (sol.status == Status.MAX_STEPS).any():
                return sol
        return by(method=methods[-1])

    def _field(self, t: Tensor, y: Tensor, args: Args) -> Tensor:
        modes = self._switches.by_node(y[:, len(self._entries) :])
        slopes = self.derivatives(*self._given(t, y, args), modes)
        return pad(slopes, (0, y.shape[1] - slopes.shape[1]))

    def _margins(self, t: Tensor, y: Tensor, args: Args) -> Tensor:
        modes = y[:, len(self._entries) :]
        return self._switches.margins(*self._given(t, y, args), modes, args["widths"])

    def _flip(self, t: Tensor, y: Tensor, args: Args) -> Tensor:
        others, modes = y[:, : len(self._entries)], y[:, len(self._entries) :]
        modes = self._switches.flipped(*self._given(t, y, args), modes, args["widths"])
        return torch.cat([others, modes], 1)

    def _impulse(self, t: Tensor, y: Tensor, value: Tensor, args: Args) -> Tensor:
        count = len(self._states)
        parts = y[:, :count] + value[:, :count], value[:, count:], y[:, len(self._entries) :]
        y = torch.cat(parts, 1)
        return self._flip(t, y, args) if self._switches else y

    def _given(self, t: Tensor, y: Tensor, args: Args) -> tuple[dict[str, Tensor], NetFunction]:
        given = {TIME: t + args["t0"]} | by_name(self._parameters, args["values"])
        given |= by_name(self._entries, y[:, : len(self._entries)])
        if "constants" in args:
            given |= by_name(self._layout.constants, args["constants"])
        if "inputs" in args:
            given |= by_name(self._layout.inputs, args["inputs"](t))
        return given, net_function(self._terms, args.get("offsets"))

    def _as_states(self, doses: Tensor) -> Tensor:
        states = doses.new_zeros(*doses.shape[:2], len(self._states))
        states[..., self._dosed] = doses
        return states
