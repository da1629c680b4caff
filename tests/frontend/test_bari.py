"""The quick problems of the Bari test set, against its published answers."""

import runpy

import pytest
from support import ROOT

PROBLEMS = runpy.run_path(str(ROOT / "benchmarks" / "bari_problems.py"))["PROBLEMS"]
correct_digits = runpy.run_path(str(ROOT / "benchmarks" / "bari_answers.py"))["correct_digits"]


@pytest.mark.parametrize("name", ["hires", "pollu", "vdpol", "orego", "rober", "e5"])
def test_a_stiff_problem_has_the_published_answer_within_ten_tolerances(name: str) -> None:
    problem = PROBLEMS[name]
    sol = problem.solve(rtol=1e-8)
    assert sol.stats.engine == "fused"
    assert correct_digits(name, sol.y[0].tolist(), problem.atol_share) > 7
