"""How much of a solve's work is in matrix products, counted from the programs that it runs."""

from collections.abc import Callable
from typing import Any
from unittest import mock

from haltode.core.solution import Stats
from haltode.solvers.fused import interface, native
from haltode.solvers.fused.program.encoding import EncodedProgram


def with_programs(first_call: Callable[[], Any]) -> tuple[Any, dict[str, EncodedProgram]]:
    """The result of a model's first call, and the programs that were built for it."""
    programs, build = {}, native.program_for

    def kept(model: Any, recipe: Any, kind: str) -> EncodedProgram:
        programs[kind] = build(model, recipe, kind)
        return programs[kind]

    with mock.patch.object(native, "program_for", kept):
        return first_call(), programs


def flops(programs: dict[str, EncodedProgram], stats: Stats) -> int:
    """If each backward step were a forward step, and no panel were split."""
    forward, backward = programs["forward"], programs["backward"]
    terms, products = backward.terms[0]
    in_a_step = _products(backward, "attempt") + _products(backward, "integrate_step")
    in_a_step += terms.points * sum(x.rows * x.columns for x in products)
    return 2 * int(
        (stats.evaluations * _products(forward, "evaluate") + stats.steps * in_a_step).sum()
    )


def _products(program: EncodedProgram, routine: str | int) -> int:
    number = interface.constant(routine) if isinstance(routine, str) else routine
    instructions = [instruction for instruction, _ in program.routines[number]]
    own = sum(x.detail.weights.size for x in instructions if x.operation == "linear")
    return own + sum(_products(program, x.detail) for x in instructions if x.operation == "call")
