"""`compile=True`. One test generates code; the others only trace, which takes a tenth as long."""

import functools
import math

import pytest
import torch
from support.numerics import BLOCKS, TIGHT, check_reference_block, close, grads, same_gradients
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor import config as inductor

import haltode
from haltode import Interpolant, Status
from haltode.solvers.batched import compiled

solve = functools.partial(haltode.solve, engine="batched", compile=True)


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    compiled._compile.cache_clear()


@pytest.fixture
def tracer(monkeypatch):
    counter = CompileCounterWithBackend("eager")
    trace = functools.partial(torch.compile, backend=counter, fullgraph=True)
    monkeypatch.setattr(torch, "compile", lambda function, **options: trace(function))
    return counter


# Otherwise torch first makes a trial build for each instruction set, which takes many seconds.
@inductor.patch({"cpp.vec_isa_ok": True})
def test_generated_code_branches_on_time_and_spots_a_failed_row(device, tensor):
    theta, y0 = tensor([0.3, -1.1], True), tensor([0.0, 1.0, 5.0])

    def field(t, y):
        return torch.where(y > 5.2, math.nan, torch.where(t < 1, theta[0], theta[1]))

    sol = solve(field, y0, t1=3.0, method="bosh3", throw=False, **TIGHT)
    assert sol.status.tolist() == [Status.REACHED_END] * 2 + [Status.NONFINITE]
    close(sol.y[:2], y0[:2] - 1.9)
    close(grads(sol.y[0], theta)[0], [1, 2])


@pytest.mark.parametrize("adjoint", ["gauss", "backsolve"])
def test_a_block_is_traced_once_each_way_as_its_batch_shrinks(device, tracer, adjoint):
    options = TIGHT | {"engine": "batched", "adjoint": adjoint, "compile": True}
    check_reference_block(next(iter(BLOCKS)), torch.float64, device, 1e-6, **options)
    assert tracer.frame_count == 2


def test_other_tolerances_are_not_traced_again(device, tensor, tracer):
    def field(t, y):
        return -y

    for tolerance in (1e-7, 1e-8, 1e-9):
        options = {"method": "bosh3", "rtol": tolerance, "atol": tolerance}
        close(solve(field, tensor([1.0, 1.0]), t1=0.1, **options).y, math.exp(-0.1))
    assert tracer.frame_count == 1


def test_structures_inputs_and_jumps_are_traced(device, tensor, tracer):
    values = tensor([[0.0, 1.0], [0.0, 2.0], [0.0, 3.0]], True)
    u, s = Interpolant(tensor([[0.0, 1.0]] * 3), values), tensor([0.3, 0.4, 0.5], True)

    def field(t, y, data):
        return {"x": data[0](t) - y["x"], "clock": (t < data[1]).to(t.dtype)}

    y0 = {"x": tensor([0.0] * 3), "clock": tensor([0.0] * 3)}
    options = {"args": (u, s), "jump_t": s[:, None], "method": "rk4", "dt": 0.02}
    y = solve(field, y0, t1=1.0, **options).y
    same_gradients(
        y["x"] + y["clock"], values @ tensor([1 - 2 / math.e, 1 / math.e]) + s, values, s
    )
    assert tracer.frame_count == 2


def test_a_field_that_cannot_be_traced_runs_as_it_is(device, tensor, tracer):
    def field(t, y):
        return -y if (y > 0).all() else y

    with pytest.warns(UserWarning, match="cannot be compiled"):
        sol = solve(field, tensor([1.0, 2.0]), t1=1.0, **TIGHT)
    close(sol.y, tensor([1.0, 2.0]) / math.e)
