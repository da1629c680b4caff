"""From scalars to instructions that each work on a run of them.

Scalars that are equally far from the inputs, and apply the same operation to the same blocks of
operands, become one block. So a layer's activation is one instruction, and so are the three
differences of a hand-written equation.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from haltode.solvers.fused.program.graph import TRANSPARENT, ZERO, Graph, Matrix, Node
from haltode.solvers.fused.program.instructions import (
    SPACE,
    Instruction,
    Run,
    find_runs,
    order_with_fewest_runs,
    runs_of_copy,
)

# The spaces of a schedule. No three are evenly apart, so only a run of two can cross between them.
WORK, RESULT = 1, 2
INPUTS = {"y": 4, "t": 8, "cotangent": 16, "noise": 32}


class Section(IntEnum):
    """A function's value is all in PRIMAL. A derivative is cut up so that one linearisation serves
    many cotangents, and so that only what is wanted is computed."""

    SETUP = 0  # what depends on no sample
    PRIMAL = 1  # what depends on t and y
    COMMON = 2  # what the next two share
    STATE = 3  # the product with ∂f/∂y
    TERMS = 4  # the factors of the product with ∂f/∂p, for the parameters and the row's data


class Schedule:
    """The instructions that compute `results`, into their own space, and `terms`.

    Args:
        last: The section that writes the results.
    """

    def __init__(
        self, graph: Graph, results: Sequence[int], terms: Sequence[int], last: Section
    ) -> None:
        self._graph = graph
        # A slope of the user's own may read the time, though no value does.
        self.reads_time = any(graph.node(s).operation == "t" for s in graph.ancestors(results))
        results, terms = [[self._resolve(s) for s in part] for part in (results, terms)]
        for_results = graph.ancestors(results, of_value=True)
        for_terms = graph.ancestors(terms, of_value=True)
        self._nodes = self._without_transparent(for_results | for_terms | {ZERO})
        self.sections: list[list[Instruction]] = [[] for _ in Section]
        self.results, self.size = len(results), 0  # The second is that of its working space.

        self._entry: dict[int, int] = {}
        self._block: dict[int, object] = {}
        self._place_inputs()
        self._sort_into_sections(for_results, for_terms)
        places = list(enumerate(results, RESULT * SPACE))
        self._result_entry = {s: entry for entry, s in places[::-1] if self._section[s] == last}
        self._kept = {*results, *terms}  # These outlive the section that computes them.
        self._rows_used: dict[int, list[int]] = defaultdict(list)  # of each "linear" node
        for scalar, node in self._nodes.items():
            self._kept.update(s for s in node.operands if self._section[s] != self._section[scalar])
            if node.operation == "output":
                self._rows_used[node.operands[0]].append(scalar)
        self._uses = Counter(s for node in self._nodes.values() for s in node.operands)
        self._uses_of_block: Counter[object] = Counter()
        self._free: dict[int, list[int]] = defaultdict(list)  # the first entries, by size

        for (section, _), scalars in sorted(self._by_level().items()):
            self._code = self.sections[section]
            self._emit_level(scalars)
        self._code = self.sections[last]
        self._copy([(entry, self._entry[s]) for entry, s in places if entry != self._entry[s]])
        self.terms = [self._entry[s] for s in terms]

    def _resolve(self, scalar: int) -> int:
        while (node := self._graph.node(scalar)).operation in TRANSPARENT:
            scalar = node.operands[0]
        return scalar

    def _without_transparent(self, scalars: set[int]) -> dict[int, Node]:
        nodes = {scalar: self._graph.node(scalar) for scalar in sorted(scalars)}
        transparent = {scalar for scalar, node in nodes.items() if node.operation in TRANSPARENT}
        return {
            scalar: node
            if transparent.isdisjoint(node.operands)
            else Node(node.operation, tuple(map(self._resolve, node.operands)), node.detail)
            for scalar, node in nodes.items()
            if scalar not in transparent
        }

    def _place_inputs(self) -> None:
        """Set `reads`; and `shared` and `row_data`, which list (entry, index)."""
        by_kind: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for scalar, node in self._nodes.items():
            if not node.operands:
                by_kind[node.operation].append((node.detail if scalar > 0 else -scalar, scalar))
        for kind, space in INPUTS.items():
            for index, scalar in by_kind[kind]:
                self._entry[scalar], self._block[scalar] = space * SPACE + index, kind
        for kind in ("zero", "row"):
            for _, scalar in sorted(by_kind[kind]):
                self._entry[scalar], self._block[scalar] = self._take(1), kind
        self.shared = [(self._entry[s], index) for index, s in by_kind["zero"]]
        self.row_data = [(self._entry[s], index) for index, s in by_kind["row"]]
        read = [index for index, _ in by_kind["y"]]
        self.reads = (min(read), max(read) + 1) if read else (0, 0)

    def _sort_into_sections(self, for_results: set[int], for_terms: set[int]) -> None:
        varying: set[int] = set()  # those that depend on the sample
        linear: set[int] = set()  # and on the cotangent
        self._section: dict[int, Section] = {}
        for scalar, (operation, operands, detail) in self._nodes.items():
            reads_row = operation in ("lookup", "knot") and detail[0].per_row
            if operation in (*INPUTS, "row") or reads_row or not varying.isdisjoint(operands):
                varying.add(scalar)
            if operation == "cotangent" or not linear.isdisjoint(operands):
                linear.add(scalar)
            if operation == "output":
                section = self._section[operands[0]]
            elif scalar not in varying:
                section = Section.SETUP
            elif scalar not in for_results:
                section = Section.TERMS
            elif scalar not in linear:
                section = Section.PRIMAL
            else:
                section = Section.COMMON if scalar in for_terms else Section.STATE
            self._section[scalar] = section

    def _by_level(self) -> dict[tuple[Section, int], list[int]]:
        level: dict[int, int] = {}
        scalars = defaultdict(list)
        for scalar, (operation, operands, _) in self._nodes.items():
            section = self._section[scalar]
            before = [level[s] for s in operands if self._section[s] == section]
            level[scalar] = 1 + max(before, default=0) if operands else 0
            if operands and operation != "output":
                scalars[section, level[scalar]].append(scalar)
        return scalars

    def _emit_level(self, scalars: list[int]) -> None:
        blocks: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        for scalar in scalars:
            operation, operands, detail = self._nodes[scalar]
            if operation == "linear":
                self._emit_linear(scalar)
                self._release(operands)
            elif operation == "dot":
                blocks[operation,].append(scalar)
            else:
                table = detail and detail[0]
                blocks[operation, table, *(self._block[s] for s in operands)].append(scalar)
        for (operation, *_), members in blocks.items():
            (self._emit_dots if operation == "dot" else self._emit_block)(members)
            self._release([s for scalar in members for s in self._nodes[scalar].operands])

    def _emit_block(self, members: list[int]) -> None:
        operation = self._nodes[members[0]].operation
        operands = {}
        for scalar in members:
            _, inputs, detail = self._nodes[scalar]
            entries = tuple(self._entry[s] for s in inputs)
            operands[scalar] = (*entries, detail[1]) if detail else entries

        best = order_with_fewest_runs([operands[s] for s in members])
        order = self._as_results(members) or [members[i] for i in best]
        out = self._allocate(order)
        for first, runs in find_runs([operands[s] for s in order]):
            results = Run(out + first, runs[0].length)
            if detail:
                self._code.append(Instruction(operation, results, runs[:1], (detail[0], runs[1])))
            else:
                self._code.append(Instruction(operation, results, runs))

    def _emit_dots(self, members: list[int]) -> None:
        order = self._as_results(members) or members
        for out, scalar in enumerate(order, self._allocate(order)):
            entries = [self._entry[s] for s in self._nodes[scalar].operands]
            half = len(entries) // 2
            pairs = sorted(zip(entries[:half], entries[half:], strict=True))
            so_far = self._entry[ZERO]
            for _, runs in find_runs(pairs):
                self._code.append(Instruction("dot", Run(out), (*runs, Run(so_far))))
                so_far = out

    def _emit_linear(self, product: int) -> None:
        _, operands, matrix = self._nodes[product]
        entries, outputs = [self._entry[s] for s in operands], self._rows_used[product]
        rows = [self._nodes[s].detail for s in outputs]
        weights, biases = self._graph.matrices[matrix]
        first, gathered = entries[0], entries != list(range(entries[0], entries[0] + len(entries)))
        if gathered:
            first = self._reserve(len(entries))
            self._copy(list(enumerate(entries, first)))
        used = (
            Matrix(weights, biases)
            if len(rows) == len(biases)
            else Matrix(weights[rows], biases[rows])
        )
        out = Run(self._allocate(outputs), len(outputs))
        self._code.append(Instruction("linear", out, (Run(first, len(entries)),), used))
        if gathered:
            self._free[len(entries)].append(first)

    def _copy(self, places: list[tuple[int, int]]) -> None:
        """Each pair is the entry to write, and the one to read."""
        for out, source in runs_of_copy(places):
            self._code.append(Instruction("copy", out, (source,)))

    def _as_results(self, members: list[int]) -> list[int] | None:
        """The members in the order of the results, if they are a run of those."""
        if not all(s in self._result_entry for s in members):
            return None
        order = sorted(members, key=self._result_entry.__getitem__)
        span = self._result_entry[order[-1]] - self._result_entry[order[0]]
        return order if span == len(order) - 1 else None

    def _allocate(self, scalars: list[int]) -> int:
        """Give these scalars consecutive entries, and return the first."""
        block: object
        if self._as_results(scalars) == scalars:
            first = block = self._result_entry[scalars[0]]
        elif not self._kept.isdisjoint(scalars):
            # A section may run again, so what outlives one never shares memory with what does not.
            first = block = self._take(len(scalars))
        else:
            block = (first := self._reserve(len(scalars))), len(scalars)
            self._uses_of_block[block] = sum(self._uses[s] for s in scalars)
        for entry, scalar in enumerate(scalars, first):
            self._entry[scalar], self._block[scalar] = entry, block
        return first

    def _reserve(self, size: int) -> int:
        return self._free[size].pop() if self._free[size] else self._take(size)

    def _take(self, size: int) -> int:
        self.size += size
        return WORK * SPACE + self.size - size

    def _release(self, operands: Sequence[int]) -> None:
        for block, uses in Counter(self._block[s] for s in operands).items():
            if isinstance(block, tuple):
                self._uses_of_block[block] -= uses
                if self._uses_of_block[block] == 0:
                    self._free[block[1]].append(block[0])
