"""The quick problems of the Bari test set, against its published answers."""

import runpy

import pytest
from support import ROOT

PROBLEMS = runpy.run_path(str(ROOT / "benchmarks" / "bari_problems.py"))["PROBLEMS"]
correct_digits = runpy.run_path(str(ROOT / "benchmarks" / "bari_answers.py"))["correct_digits"]


@pytest.mark.parametrize(
    "name", ["hires", "pollu", "medakzo", "vdpol", "orego", "rober", "e5", "chemakzo", "transamp"]
)
def test_a_stiff_problem_has_the_published_answer_within_ten_tolerances(name: str) -> None:
    problem = PROBLEMS[name]
    sol = problem.solve(rtol=1e-8)
    assert sol.stats.engine == "fused"
    assert correct_digits(name, sol.y[0].tolist(), problem.atol_share) > 7


def test_dop853_follows_the_pleiades_through_their_close_encounters() -> None:
    # The encounters magnify a step's error some hundred times.
    sol = PROBLEMS["plei"].solve(rtol=1e-11)
    assert sol.stats.engine == "fused"
    assert correct_digits("plei", sol.y[0].tolist(), atol_share=1) > 8
