"""A program's routines as C++, which takes the interpreter's place on a CPU and is all a GPU has.

Consecutive instructions of one length become one loop, in which what they hand to each other stays
in registers. Short instructions are first cut into single numbers, so a small model's whole step is
one stretch of straight code.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

from haltode.solvers.fused.program.encoding import EncodedProgram
from haltode.solvers.fused.program.instructions import REDUCTIONS, Instruction, Run

_LONGEST_UNROLLED = 7
_MOST_IN_A_LOOP = 600  # The compiler's time grows faster than a loop's length.
# These are left to `csrc/instructions.h`, as long reductions are.
_CALLS = ("linear", "lookup", "knot", "factor", "factor_complex", "solve", "solve_complex", "call")


def emit(program: EncodedProgram) -> str:
    """A function `routine_N` for each. The text around it defines `kVectors` and the macros."""
    routines = [list(_group(routine, program.literals)) for routine in program.routines]
    # A result is stored only if the control flow, a call or another loop may read it.
    needed = set(range(program.visible))
    for part in (part for routine in routines for part in routine):
        needed |= part.loaded
    heads = [
        f"HALTODE_ROUTINE void routine_{number}(FrameArgument frame, int, Lanes lanes)"
        for number in range(len(routines))
    ]
    lines = [f"{head};" for head in heads]
    for head, routine in zip(heads, routines, strict=True):
        lines += [f"{head} {{", "  Vec* const e = HALTODE_ENTRIES;"]
        lines += [f"  {line}" for part in routine for line in part.lines(needed)]
        lines += ["  sync_worker();", "}"]
    return "\n".join([*lines, ""])


def _group(
    routine: Sequence[tuple[Instruction, tuple[int, ...]]], literals: Mapping[int, float]
) -> Iterator["_Loop | _Call"]:
    loop = None
    for whole, integers in routine:
        is_short = whole.length <= _LONGEST_UNROLLED
        if whole.operation in _CALLS or (whole.operation in REDUCTIONS and not is_short):
            loop = None
            yield _Call(whole, integers)
            continue
        for instruction in _single_numbers(whole) if is_short else [whole]:
            if loop is None or not loop.join(instruction):
                loop = _Loop(instruction.length, literals)
                loop.join(instruction)
                yield loop


def _single_numbers(whole: Instruction) -> Iterator[Instruction]:
    for k in range(whole.length):
        out, *operands = (Run(run.first + k * run.step) for run in (whole.out, *whole.operands))
        if whole.operation in REDUCTIONS:
            out, operands[2] = (
                Run(whole.out.first),
                Run((whole.out if k else whole.operands[2]).first),
            )
        detail = whole.detail[k] if whole.operation == "project" else whole.detail
        yield Instruction(whole.operation, out, tuple(operands), detail)


def _literal(value: float) -> str:
    if math.isfinite(value):
        return f"splat(Real({float(value).hex()}))"
    return "splat(kNan)" if math.isnan(value) else f"splat({'-' * (value < 0)}kInfinity)"


class _Call:
    def __init__(self, instruction: Instruction, integers: tuple[int, ...]) -> None:
        self._instruction, self._integers = instruction, integers
        self.loaded = {entry for run in instruction.operands for entry in run.entries()}

    def lines(self, needed: set[int]) -> list[str]:
        operation, _, _, detail = self._instruction
        encoded = f"Instruction{{{', '.join(map(str, self._integers))}}}"
        if operation == "call":
            call = f"routine_{detail}(frame, 0, lanes)"
        elif operation in REDUCTIONS:
            kind = f"kVectors, Operation::{operation}, op_{operation}"
            call = f"reduce_long<{kind}>(e, frame.pass->code.constants, {encoded})"
        elif operation.startswith(("factor", "solve")):
            name, _, is_complex = operation.partition("_")
            call = f"{name}<{int(bool(is_complex))}, kVectors>(frame, e, {encoded})"
        else:
            call = f"{operation}(frame, {{e, kVectors}}, {encoded}, lanes)"
        return ["sync_worker();", f"{call};"]


class _Loop:
    """Instructions of one length, of which the k-th results depend only on the k-th before them."""

    def __init__(self, length: int, literals: Mapping[int, float]) -> None:
        self.length, self._literals = length, literals
        self.loaded: set[int] = set()
        self._values: dict[Run, str] = {}  # the variable that holds each run
        self._written: dict[Run, int] = {}  # the line that last does so
        self._runs_at: dict[int, set[Run]] = {}  # those that touch each entry
        self._body: list[str] = []

    def join(self, instruction: Instruction) -> bool:
        """Take the instruction in, unless one turn of the loop would then depend on another."""
        operation, out, operands, detail = instruction
        if instruction.length != self.length or len(self._body) > _MOST_IN_A_LOOP:
            return False
        if self.length > 1 and (
            self._overlapping(out)
            or any(not self._overlapping(run).isdisjoint(self._written) for run in operands)
        ):
            return False
        self._define(out, self._expression(operation, list(map(self._read, operands)), detail))
        self._written[out] = len(self._body) - 1
        return True

    @staticmethod
    def _expression(operation: str, names: list[str], detail: Sequence[float]) -> str:
        if operation == "combine":
            base, scale, *terms = names
            products = (f"{_literal(w)} * {term}" for w, term in zip(detail, terms, strict=True))
            total = f"{scale} * ({' + '.join(products) or 'Vec{}'})"
            return total if base == _literal(0.0) else f"{total} + {base}"
        if operation == "polynomial":
            theta, *coefficients, total = names
            for coefficient in reversed(coefficients):
                total = f"({total}) * {theta} + {coefficient}"
            return total
        if operation == "project":
            names[1] = _literal(detail)  # type: ignore[arg-type]
        return f"op_{operation}({', '.join(names + names[:1] * (3 - len(names)))})"

    def lines(self, needed: set[int]) -> list[str]:
        body = list(self._body)
        for run, line in self._written.items():
            if not needed.isdisjoint(run.entries()):
                body[line] += f" {self._place(run)} = x{line};"
        return [
            "sync_worker();",
            "HALTODE_UNROLL",
            f"for (int k = thread_of_worker(); k < {self.length}; k += kWorkerThreads) {{",
            "  HALTODE_EACH_VECTOR {",
            *(f"    {line}" for line in body),
            "  }",
            "}",
        ]

    def _overlapping(self, run: Run) -> set[Run]:
        """The other runs that share an entry with this one."""
        return {x for entry in run.entries() for x in self._runs_at.get(entry, ())} - {run}

    def _read(self, run: Run) -> str:
        if len(run.entries()) == 1 and run.first in self._literals:
            return _literal(self._literals[run.first])
        if run not in self._values:
            self.loaded.update(run.entries())
            self._define(run, self._place(run))
        return self._values[run]

    def _define(self, run: Run, expression: str) -> None:
        self._values[run] = f"x{len(self._body)}"
        self._body.append(f"const Vec {self._values[run]} = {expression};")
        for entry in run.entries():
            self._runs_at.setdefault(entry, set()).add(run)

    def _place(self, run: Run) -> str:
        entry = run.first if self.length == 1 else f"({run.first} + {run.step} * k)"
        return f"e[{entry} * kVectors + v]"
