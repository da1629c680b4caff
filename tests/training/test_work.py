"""The penalty on the solver's work."""

import pytest
import torch
from support.runs import configure, run
from torch import nn
from torch.testing import assert_close

import haltode
from haltode.errors import ConfigError
from haltode.models.network import FixedTimeODE, Network


def linear(weight, bias):
    layer = nn.Linear(1, 1).double()
    layer.weight.data.fill_(weight)
    layer.bias.data.fill_(bias)
    return layer


def work_of(block, x):
    model = Network(nn.Identity(), block, nn.Identity(), {"throw": True}).double()
    return model(x, penalties=["work"]).penalties["work"]


def by_hand(*derivatives):
    """From dz/ds at seven even values of s, for each entry of z."""
    z = torch.stack(torch.broadcast_tensors(*derivatives))
    third = 36 * (z[..., 2:] - 2 * z[..., 1:-1] + z[..., :-2])
    return (1 + third.square().mean((0, 2))) ** 0.25 - 1


@pytest.mark.parametrize("engine", ["fused", "batched"])
@pytest.mark.parametrize("halts", [True, False])
def test_the_penalty_and_its_gradient_match_exponential_growth(engine, halts):
    # With f = ax and h = c, the path is x₀ e^{at}, and it stops at T = (1 − eps)/c.
    field, halting = linear(0.9, 0.0), linear(0.0, 0.4)
    options = {"engine": engine, "rtol": 1e-9, "atol": 1e-10, "t_max": 3.0}
    x0 = torch.tensor([[0.5], [-2.0]], dtype=torch.float64)
    a, c = (torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (0.9, 0.4))
    stop = (1 - 1e-4) / c if halts else 3.0
    x = x0 * torch.exp(a * stop * torch.linspace(0, 1, 7).double())
    if halts:
        block = haltode.HaltingODE(field, halting, **options)
        exact = by_hand(stop * a * x, stop * c, stop * c * x)
    else:
        block = FixedTimeODE(field, time_dependent=False, diffusion=None, **options)
        exact = by_hand(stop * a * x)
    found = work_of(block, x0)
    (found.sum() + exact.sum()).backward()
    assert_close(found, exact, rtol=1e-5, atol=0)
    assert_close(field.weight.grad[0, 0], a.grad, rtol=1e-5, atol=0)
    if halts:
        assert_close(halting.bias.grad[0], c.grad, rtol=1e-5, atol=0)


def test_rescaling_time_changes_neither_the_penalty_nor_has_a_gradient():
    class Scaled(nn.Module):
        def __init__(self, net, scale):
            super().__init__()
            self.net, self.scale = net, scale

        def forward(self, x):
            return self.scale * self.net(x)

    field = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2)).double()
    halting = nn.Sequential(nn.Linear(2, 1), nn.Softplus()).double()
    field[2].weight.data *= 8
    x, found = torch.randn(5, 2).double(), []
    for value in (1.0, 30.0):
        scale = nn.Parameter(torch.tensor(value).double())
        nets = Scaled(field, scale), Scaled(halting, scale)
        found.append(work_of(haltode.HaltingODE(*nets, t_max=99, rtol=1e-9, atol=1e-10), x))
        found[-1].sum().backward()
        assert abs(value * scale.grad) < 1e-5 * found[-1].sum()
    assert found[0].min() > 0.01
    assert_close(found[1], found[0], rtol=1e-5, atol=0)


@pytest.mark.slow
def test_training_with_it_stays_fused_and_takes_fewer_evaluations(tmp_path):
    job = ("spirals_work", "train.epochs=8", "train.seed=0", "loss.work_schedule.warmup_steps=20")
    steps, evaluations = run(tmp_path / "on", *job)
    _, without = run(tmp_path / "off", *job, "loss.work_weight=0")
    assert {step["engine"] for step in steps} == {"fused"}
    assert evaluations[-1]["evaluations_mean"] < 0.7 * without[-1]["evaluations_mean"]
    for record in (*steps, *evaluations):
        parts = (record[f"{name}_loss"] for name in ("task", "ponder", "work"))
        assert record["loss"] == pytest.approx(sum(parts))


@pytest.mark.parametrize("change", ["model.kind=mlp", "model.kind=residual"])
def test_it_is_refused_where_no_solver_works(change):
    with pytest.raises(ConfigError, match=r"loss\.work_weight: This is for halting and fixed_time"):
        configure("spirals_work", change)
