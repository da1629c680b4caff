"""A system of equations that has been read and checked, and what each of its parts depends on."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from graphlib import TopologicalSorter
from typing import Literal, NamedTuple

from haltode.models.equations.expressions import NetCall, Node

TIME, PI = "t", "pi"


class Parameter(NamedTuple):
    name: str
    start: float
    low: float
    high: float
    # The series share it; or each has its own, by itself or from a log-normal population.
    scope: Literal["shared", "independent", "population"]


@dataclass(frozen=True)
class Specification:
    parameters: list[Parameter]
    definitions: dict[str, Node]
    initial_values: dict[str, Node]  # of each state, in the order of the state's entries
    derivatives: dict[str, Node]  # in the same order
    observed: list[Node]  # for each target
    is_proportional: list[bool]  # whether each target's errors are
    nets: dict[str, NetCall]
    columns: dict[str, str]  # each name that stands for a column, and the first key that uses it

    @property
    def states(self) -> list[str]:
        return list(self.initial_values)

    def steps_to(self, results: Iterable[Node], at_start: bool = False) -> dict[str, Node]:
        """The definitions that these need, each after those that it uses.

        At the start a state is a definition too: its initial value. Raises `CycleError`.
        """
        known = self.definitions | (self.initial_values if at_start else {})
        needs: dict[str, list[str]] = {}
        waiting = [name for node in results for name in node.names if name in known]
        while waiting:
            if (name := waiting.pop()) not in needs:
                needs[name] = [other for other in known[name].names if other in known]
                waiting += needs[name]
        return {name: known[name] for name in TopologicalSorter(needs).static_order()}

    def nodes_of(self, results: Iterable[Node]) -> list[Node]:
        """Every node that these are computed from."""
        results = list(results)
        steps = self.steps_to(results).values()
        return [node for root in (*steps, *results) for node in root.walk()]

    @cached_property
    def measured_states(self) -> dict[str, int]:
        """The states that are observed as they are, and the index of each one's target."""
        return {
            node.name: target
            for target, node in enumerate(self.observed)
            if node.operation == "name" and node.name in self.initial_values
        }
