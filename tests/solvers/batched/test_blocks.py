"""Fixed steps go in blocks, which may run past a row's stop."""

import torch
from support.numerics import close, grads

import haltode
from haltode import Status


def test_the_steps_after_a_stop_within_a_block_leave_no_trace(device, tensor):
    # x' = x² blows up at 1/x₀, just after the first two rows halt at 0.5 and before the last does.
    class Square(torch.nn.Module):
        def forward(self, x):
            return x.square()

    rate = torch.nn.Linear(1, 1).to(tensor(0.0))
    rate.load_state_dict({"weight": tensor([[0.0]]), "bias": tensor([1.0])})
    options = {"method": "rk4", "dt": 0.003, "eps": 0.5, "throw": False, "engine": "batched"}
    x0 = tensor([[1.0], [1.9], [2.5]], True)
    out = haltode.HaltingODE(Square(), rate, **options)(x0)

    assert out.status.tolist() == [Status.EVENT] * 2 + [Status.NONFINITE]
    assert out.stats.steps.tolist()[:2] == [167] * 2
    assert out.stats.evaluations.tolist()[:2] == [1 + 4 * 167] * 2
    assert out.stats.rejected.tolist() == [0, 0, 1]
    exact = x0[:2] / (1 - x0[:2] / 2)
    close(out.state[:2], exact, rtol=1e-4)
    close(grads(out.state, x0)[0], grads(exact, x0)[0], rtol=1e-3)
