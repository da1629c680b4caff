"""What the stand-ins for torchdiffeq ask of the kernel: its rk4, a grid, and counts of calls."""

from dataclasses import replace

import pytest
import torch
from support.numerics import close, grads

import haltode
from haltode.frontend import solve as front_end
from haltode.solvers.fused.passes import KernelPasses


@pytest.fixture
def solve_on_grid(setup, monkeypatch):
    build = front_end.build_problem

    def solve(field, y0, grid, **options):
        def with_grid(*args, **keywords):
            problem = build(*args, **keywords)
            settings = replace(problem.settings, three_eighths=options["method"] == "rk4")
            return replace(problem, settings=settings, grid=grid[1:].double())

        monkeypatch.setattr(front_end, "build_problem", with_grid)
        return setup.solve(field, y0, t0=grid[0], t1=grid[-1], dt=9.0, t_eval=grid, **options)

    return solve


@pytest.mark.only(engine=["fused"], adjoint=["gauss", "backprop"])
@pytest.mark.parametrize("direction", [1, -1])
def test_the_three_eighths_rule_steps_on_a_grid(setup, solve_on_grid, tensor, direction):
    k, y0 = tensor(0.7, grad=True), tensor([1.0, -2.0], grad=True)
    grid = direction * tensor([0.1, 0.15, 0.3, 0.32, 0.5])

    def field(t, y):
        return k * (y + t).sin()

    states = [y0]
    for t, h in zip(grid, grid.diff(), strict=False):
        y = states[-1]
        k1 = field(t, y)
        k2 = field(t + h / 3, y + h * k1 / 3)
        k3 = field(t + 2 * h / 3, y + h * (k2 - k1 / 3))
        k4 = field(t + h, y + h * (k1 - k2 + k3))
        states.append(y + h * (k1 + 3 * k2 + 3 * k3 + k4) / 8)
    exact, rounding = torch.stack(states, 1), 1e-13 if setup.double else 1e-5

    sol = solve_on_grid(field, y0, grid, method="rk4")

    close(sol.ys, exact, rtol=rounding, atol=0)
    assert sol.stats.evaluations.tolist() == [17, 17]
    for ours, theirs in zip(grads(sol.ys, k, y0), grads(exact, k, y0), strict=True):
        # The continuous gradient differs from that of the steps by the method's error.
        close(ours, theirs, rtol=0, atol=rounding if setup.adjoint == "backprop" else 2e-5)


@pytest.mark.only(engine=["fused"], adjoint=["gauss"])
def test_a_repeated_time_of_the_grid_is_no_step(solve_on_grid, tensor):
    y0 = tensor([1.0], grad=True)
    sol = solve_on_grid(lambda t, y: y, y0, tensor([0, 0, 0.5, 0.5, 1, 1]), method="euler")
    assert sol.stats.steps.tolist() == [2]
    close(grads(sol.y, y0)[0], [2.25])


@pytest.mark.only(engine=["fused"], adjoint=["gauss"])
def test_a_backward_pass_reports_each_rows_evaluations(setup, tensor, monkeypatch):
    seen = []
    monkeypatch.setattr(KernelPasses, "after_backward", staticmethod(seen.append))
    y0 = tensor([1.0, 2.0], grad=True)
    sol = haltode.solve(
        lambda t, y: -y, y0, t1=tensor([1.0, 2.0]), method="rk4", dt=0.25, **setup.loose
    )
    sol.y.sum().backward()
    assert [x.tolist() for x in seen] == [[1 + 4 * 4, 1 + 4 * 8]]
