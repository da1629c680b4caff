"""The models that configs describe, and the kinetic penalty."""

import math
from itertools import product

import numpy as np
import pytest
import scipy.integrate
import torch
from support.runs import SMALL, configure, failure, run, write_cifar
from torch import nn
from torch.testing import assert_close

import haltode
from haltode.models.nets import conv_stem
from haltode.models.network import FixedTimeODE, Network
from haltode.training.building import build
from haltode.training.config.documents import shipped
from haltode.training.data.signature import Signature

DIGITS = Signature(shape=[1, 28, 28], classes=10)


def layers(net):
    return [(type(m).__name__, *(m.weight.shape if hasattr(m, "weight") else ())) for m in net]


def test_the_main_experiment_is_the_published_model():
    config = configure("ait_mnist")
    model = build(config, DIGITS)
    assert layers(model.stem) == [
        *(("Conv2d", 16, 1, 3, 3), ("ReLU",), ("Conv2d", 32, 16, 3, 3), ("ReLU",)),
        *(("Flatten",), ("Linear", 64, 1568), ("SiLU",)),
    ]
    block = model.block
    assert layers(block.field) == [("Linear", 64, 64), ("SiLU",), ("Linear", 64, 64)]
    assert layers(block.halting) == [
        ("Linear", 16, 64),
        ("SiLU",),
        ("Linear", 1, 16),
        ("Softplus",),
    ]
    assert sum(p.numel() for p in block.parameters()) == 9377
    assert (block.eps, block.t_max, block.method, block.dt) == (1e-4, 2.5, "rk4", 0.01)
    assert (config.train.batch_size, config.train.seed, config.train.epochs) == (128, 42, 1)
    assert (config.optimizer.lr, config.loss.ponder_weight) == (1e-3, 0.01)


def test_the_convolutional_field_is_the_published_one():
    assert layers(build(configure("conv_mnist"), DIGITS).block.field.net) == [
        *(("Conv2d", 64, 2, 1, 1), ("Softplus",), ("Conv2d", 64, 64, 3, 3), ("Softplus",)),
        ("Conv2d", 1, 64, 1, 1),
    ]


def test_the_baseline_is_a_plain_mlp_that_learns(tmp_path):
    model = build(configure("mlp_mnist"), DIGITS)
    assert layers(model.head) == [("Linear", 32, 784), ("ReLU",), ("Linear", 10, 32)]
    steps, (evaluation,) = run(tmp_path, "mlp_mnist", *SMALL, "train.eval_every=20")
    assert steps[0]["run"]["parameters"] == 785 * 32 + 33 * 10
    assert (steps[0]["engine"], evaluation["evaluations_mean"]) == ("none", 0)
    assert evaluation["accuracy"] > 0.85


@pytest.mark.parametrize("channels", [[], [3], [3, 5]])
def test_the_stem_computes_what_its_layers_do_in_order(channels):
    stem, images = conv_stem((1, 9, 6), channels, 4).double(), torch.randn(7, 1, 9, 6).double()
    got, want = (
        (y := net(images), torch.autograd.grad(y.square().sum(), stem.parameters()))
        for net in (stem, nn.Sequential(*stem))
    )
    assert_close(got, want)


@pytest.mark.parametrize("name", shipped())
def test_every_shipped_config_runs_and_its_model_loads(tmp_path, name, device):
    data, changes = configure(name).data, ["train.max_steps=3", "data.download=false"]
    changes.append(f"train.device={device}")
    if data.name == "cifar10":
        write_cifar(tmp_path / "cifar")
        changes.append(f"data.path={tmp_path / 'cifar'}")
    elif data.name == "fashion_mnist":  # The test of its accuracy has the real one.
        changes.append("data.name=mnist_5k")
    if "mnist" in name or name == "cifar10":
        changes += ["train.batch_size=4", "data.train_samples=40", "data.test_samples=4"]
    steps, evaluations = run(tmp_path, name, *changes)
    assert [step["step"] for step in steps] == [1, 2, 3]
    if configure(name).optimizer.name == "least_squares":
        assert steps[-1]["loss"] < steps[0]["loss"]
    else:
        assert all(step["gradient_norm"] > 0 for step in steps)
    assert math.isfinite(evaluations[-1]["loss"])
    assert haltode.load(tmp_path).config["name"] == name


@pytest.mark.parametrize(
    ("kind", "field", "halting", "stem", "noise", "timed"),
    [
        *(
            ("halting", field, halting, stem, 0, stem == "none")
            for field, halting, stem in product(("mlp", "conv"), ("mlp", "conv"), ("conv", "none"))
        ),
        ("halting", "mlp", "auto", "linear", 0.1, False),
        ("halting", "conv", "auto", "conv", 0.1, True),
        ("fixed_time", "conv", "auto", "none", 0, False),
        ("fixed_time", "mlp", "auto", "linear", 0.1, True),
        ("fixed_time", "mlp", "auto", "conv", 0.1, False),
    ],
)
def test_the_parts_combine_and_every_weight_gets_a_gradient(
    device, kind, field, halting, stem, noise, timed
):
    keys = {"kind": kind, "field": field, "halting": halting, "stem": stem, "noise": noise}
    keys |= {"time_dependent": timed, "diffusion_hidden": [3] if noise else None, "augment": 2}
    keys |= {"stem_channels": [4], "dim": 5, "field_hidden": [3], "halting_hidden": [3], "h_min": 1}
    solver = {"method": "euler", "dt": 0.25}
    config = configure({"data": {"name": "cifar10"}, "model": keys, "solver": solver})
    model = build(config, Signature(shape=[3, 6, 5], classes=4)).to(device)
    images = torch.randn(7, 3, 6, 5, device=device)
    assert (model.encode(images)[:, -2:] == 0).all()
    result = model(images, seed=0)
    assert result.outputs.shape == (7, 4)
    assert result.halted.tolist() == [kind == "halting"] * 7
    result.outputs.square().sum().backward()
    assert [name for name, p in model.named_parameters() if not p.grad.abs().sum() > 0] == []


def test_a_fixed_time_model_is_fused_and_has_no_ponder_term(tmp_path):
    (step,), _ = run(tmp_path, "ait_mnist", *SMALL, "model.kind=fixed_time", "train.max_steps=1")
    assert (step["engine"], step["loss"], step["ponder_loss"]) == ("fused", step["task_loss"], 0)
    assert (step["halt_time_mean"], step["solver_steps_mean"]) == (2.5, 25)
    assert 100 <= step["evaluations_mean"] <= 101
    assert "warnings" not in step


def test_a_convolution_on_a_table_is_refused(tmp_path):
    np.savez(tmp_path / "x.npz", x=np.ones((9, 3)), y=np.arange(9) % 2)
    config = {"data": {"path": str(tmp_path / "x.npz")}, "model": {"field": "conv"}}
    assert "model.field is conv, which takes images" in failure(tmp_path, config)


def linear(weight, bias):
    layer = nn.Linear(1, 1)
    layer.weight.data, layer.bias.data = torch.tensor([[weight]]), torch.tensor([bias])
    return layer


def around(block, **options):
    return Network(nn.Identity(), block, nn.Identity(), {"throw": True, **options})


@pytest.mark.parametrize("engine", ["fused", "batched", "torchdiffeq"])
def test_the_kinetic_energy_and_its_gradient_match_exponential_growth(engine):
    # With f = ax and h = c, T = (1 − eps)/c and ∫ f² dt = a x₀² (e^{2aT} − 1) / 2.
    options = {"engine": engine, "rtol": 1e-6, "atol": 1e-7}
    field, halting, x0 = linear(0.7, 0.0), linear(0.0, 0.8), torch.tensor([[0.5], [-2.0]])
    model = around(haltode.HaltingODE(field, halting, **options), **options)
    energy = model(x0, penalties=["kinetic"]).penalties["kinetic"]
    a, c = (torch.tensor(x, requires_grad=True) for x in (0.7, 0.8))
    exact = a * x0[:, 0] ** 2 * torch.expm1(2 * a * (1 - 1e-4) / c) / 2
    assert_close(energy, exact, rtol=1e-4, atol=0)
    (energy.sum() + exact.sum()).backward()
    assert_close(
        (field.weight.grad[0, 0], halting.bias.grad[0]), (a.grad, c.grad), rtol=1e-4, atol=0
    )


def test_the_kinetic_energy_of_a_network_matches_scipy():
    net = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 2)).double()
    for weight in net.parameters():
        weight.data *= 2
    field, x0 = haltode.as_field(net, time=True), torch.randn(3, 2).double()
    options = {"rtol": 1e-8, "atol": 1e-8, "throw": True}
    block = FixedTimeODE(field, t_max=2.5, time_dependent=True, diffusion=None, **options)

    @torch.no_grad()
    def slope(t, z):
        velocity = net(torch.tensor([*z[:2], t])).numpy()
        return [*velocity, np.square(velocity).mean()]

    exact = [scipy.integrate.solve_ivp(slope, (0, 2.5), [*x, 0], rtol=1e-9).y[2, -1] for x in x0]
    energy = around(block, **options)(x0, penalties=["kinetic"]).penalties["kinetic"]
    np.testing.assert_allclose(energy.detach(), exact, rtol=1e-4)


def test_scaling_both_rates_shortens_the_time_saves_no_work_and_costs_energy():
    def solve(scale):
        options = {"rtol": 1e-6, "atol": 1e-7, "dt": 0.01 / scale}
        block = haltode.HaltingODE(linear(2.0 * scale, 0.0), linear(0.0, 0.5 * scale), **options)
        return around(block, **options)(torch.ones(1, 1), penalties=["kinetic"])

    slow, fast = solve(1), solve(8)
    assert_close(fast.time, slow.time / 8)
    assert fast.stats.evaluations == slow.stats.evaluations
    assert_close(fast.penalties["kinetic"], 8 * slow.penalties["kinetic"], rtol=1e-4, atol=0)


@pytest.mark.slow
def test_the_kinetic_penalty_trains_a_slower_field_and_stays_fused(tmp_path):
    def energy(weight):
        changes = "train.max_steps=40", "optimizer.lr=0.01", "data.test_samples=100"
        steps, evaluations = run(tmp_path, "annuli_2d", *changes, f"loss.kinetic_weight={weight}")
        last = steps[-1]
        assert last["engine"] == "fused"
        assert last["loss"] == pytest.approx(
            last["task_loss"] + last["ponder_loss"] + last["kinetic_loss"]
        )
        return evaluations[-1]["kinetic_loss"] / weight

    assert energy(1) < energy(1e-6) / 10
