"""The inequalities that change the field along a path, each held as a state that is 0 or 1.

The field is then smooth between events, and an event gives the gradient in the time of a switch. A
switch flips only a little past its surface, and flips back only as far on the other side. So it
does not matter how a state lies that starts on the surface, or comes to rest there.
"""

from collections.abc import Iterable, Mapping

import torch
from jaxtyping import Float
from torch import Tensor

from haltode.models.equations.expressions import INEQUALITIES, Node
from haltode.models.equations.formulas import Formulas, NetFunction
from haltode.models.equations.specification import TIME, Specification

PerSwitch = Float[Tensor, "batch switches"]
Given = Mapping[str, Tensor]

# How far past: of the gap's change along a path, and of the sides' own size, for their rounding.
_OF_THE_CHANGE, _OF_THE_SIDES = 1e-9, 1e-13


class Switches:
    def __init__(self, specification: Specification, inputs: Iterable[str]) -> None:
        derivatives = specification.derivatives.values()
        moving = {TIME, *specification.states, *inputs}
        for name, node in specification.steps_to(derivatives).items():
            if moving.intersection(node.names):
                moving.add(name)
        tests = (x for x in specification.nodes_of(derivatives) if x.operation in INEQUALITIES)
        self._nodes = list(dict.fromkeys(x for x in tests if moving.intersection(x.names)))
        self._truths = Formulas(specification, self._nodes)
        ordered = [x.operands[:: 1 if x.operation in ("gt", "ge") else -1] for x in self._nodes]
        self._greater, self._less = (
            Formulas(specification, [x[i] for x in ordered]) for i in (0, 1)
        )
        # One whose sides have a switch can be set only after that.
        depths: dict[Node, int] = {}
        for node in self._nodes:
            inner = (depths.get(x, 0) for x in specification.nodes_of(node.operands))
            depths[node] = 1 + max(inner)
        self._depth = max(depths.values(), default=0)

    def __len__(self) -> int:
        return len(self._nodes)

    def by_node(self, modes: PerSwitch) -> dict[Node, Tensor]:
        return dict(zip(self._nodes, modes.unbind(1), strict=True))

    def at_start(self, given: Given, net: NetFunction) -> PerSwitch:
        return self._truths(given, net).detach()

    def widths(self, start: Given, later: Given, net: NetFunction) -> PerSwitch:
        """How far past its surface each flips. `later` has values that are typical of the path."""
        ends = [(self._greater(given, net), self._less(given, net)) for given in (start, later)]
        (greater, less), (later_greater, later_less) = ends
        change = (later_greater - later_less - greater + less).abs()
        change = change.where(change.isfinite() & (change > 0), 1.0)
        size = (greater.abs() + less.abs()).nan_to_num(0, 0)
        return (_OF_THE_CHANGE * change + _OF_THE_SIDES * size).detach()

    def margins(
        self, given: Given, net: NetFunction, modes: PerSwitch, widths: PerSwitch
    ) -> PerSwitch:
        """Each is positive until its switch has to flip."""
        held = self.by_node(modes)
        gaps = self._greater(given, net, held) - self._less(given, net, held)
        return (2 * modes - 1) * gaps + widths

    def flipped(
        self, given: Given, net: NetFunction, modes: PerSwitch, widths: PerSwitch
    ) -> PerSwitch:
        for _ in range(self._depth):
            is_due = self.margins(given, net, modes, widths) < widths / 2
            modes = torch.where(is_due, 1 - modes, modes)
        return modes
