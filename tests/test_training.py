"""The training loop, and the model that it saves."""

import copy
import functools
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
from conftest import needs_cuda
from torch import nn
from torch.testing import assert_close

from haltode.errors import HaltodeError
from haltode.models.classifier import conv_stem
from haltode.training import model_file
from haltode.training.adam import Adam
from haltode.training.config_files import load
from haltode.training.data.datasets import load_dataset
from haltode.training.outcome import run_to_the_end

SMALL = ("data.name=mnist_5k", "data.fallback=null", "data.test_samples=200", "solver.dt=0.1")


def run(tmp_path, name, *overrides):
    *records, outcome = run_to_the_end(load(name, overrides), tmp_path)
    assert outcome == {"type": "state", "state": "succeeded"}
    return [r for r in records if r["type"] == "step"], [r for r in records if r["type"] == "eval"]


def test_the_main_experiment_is_the_published_model():
    config = load("ait_mnist")
    model = model_file.build(config, (1, 28, 28), 10)

    def layers(net):
        return [(type(m).__name__, *(m.weight.shape if hasattr(m, "weight") else ())) for m in net]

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


@pytest.mark.parametrize("channels", [[], [3], [3, 5]])
def test_the_stem_computes_what_its_layers_do_in_order(channels):
    stem, images = conv_stem((1, 9, 6), channels, 4).double(), torch.randn(7, 1, 9, 6).double()
    got, want = (
        (y := net(images), torch.autograd.grad(y.square().sum(), stem.parameters()))
        for net in (stem, nn.Sequential(*stem))
    )
    assert_close(got, want)


def test_the_optimiser_is_torchs_adam_bit_for_bit(device):
    ours = nn.ModuleList([nn.Linear(5, 3), nn.Linear(5, 3)]).to(device)
    theirs = copy.deepcopy(ours)
    adam, reference = (
        Adam(ours.parameters(), 0.1),
        torch.optim.Adam(theirs.parameters(), 0.1, fused=True),
    )
    for step, x in enumerate(torch.randn(6, 4, 5, device=device)):
        reference.zero_grad()
        for layers, optimizer in ((ours, adam), (theirs, reference)):
            # On every other step, the second layer gets no gradient.
            sum(layer(x).square().sum() for layer in layers[: 1 + step % 2]).backward()
            optimizer.step()
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.skipif(
    not (os.environ.get("CI") or Path("/usr/share/datasets/fashion-mnist").is_dir()),
    reason="needs Debian's dataset-fashion-mnist",
)
def test_one_epoch_of_fashion_mnist_reaches_80_percent(tmp_path):
    steps, (evaluation,) = run(tmp_path, "ait_fashion_mnist", "data.download=false")
    data = steps[0]["run"]["data"]
    assert (data["train_samples"], evaluation["samples"], data["notice"]) == (60_000, 10_000, None)
    assert len(steps) == 469
    assert {step["engine"] for step in steps} == {"fused"}
    assert evaluation["accuracy"] >= 0.80


def test_a_heavier_ponder_weight_halts_sooner_unless_the_time_is_detached(tmp_path):
    def halt_time(weight, *more):
        _, (evaluation,) = run(tmp_path, "ait_mnist", *SMALL, f"loss.ponder_weight={weight}", *more)
        return evaluation["halt_time_mean"]

    assert halt_time(0) > halt_time(0.1) > halt_time(1)
    detached = ("model.detach_time=true", "train.max_steps=4")
    assert halt_time(0, *detached) == halt_time(1, *detached)


@pytest.mark.parametrize("name", ["annuli_1d", "annuli_2d"])
def test_the_small_configs_learn(tmp_path, name):
    brief = ("train.max_steps=250", "train.batch_size=128", "optimizer.lr=3e-3")
    steps, evaluations = run(tmp_path, name, *brief, "data.test_samples=300")
    assert [(e["epoch"], e["step"]) for e in evaluations[-2:]] == [(10, 240), (11, 250)]
    assert [step["step"] for step in steps] == list(range(1, 251))
    assert evaluations[-1]["loss"] < 0.8 * evaluations[0]["loss"]


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_the_engines_train_alike(tmp_path, where):
    short = (*SMALL, "train.max_steps=3", "train.batch_size=32", "solver.dt=0.05")
    fused, _ = run(tmp_path, "ait_mnist", *short)
    for engine in ("batched", "torchdiffeq"):
        changes = (f"solver.engine={engine}", f"train.device={where}")
        steps, _ = run(tmp_path, "ait_mnist_torchdiffeq", *short, *changes)
        assert {step["engine"] for step in steps} == {engine}
        for key in ("loss", "ponder_loss"):
            assert [s[key] for s in steps] == pytest.approx([s[key] for s in fused], rel=1e-3)


@pytest.mark.parametrize(
    "changes",
    [
        ("solver.adjoint=backprop", "solver.method=bosh3"),
        ("solver.adjoint=backsolve", "solver.adjoint_rtol=1e-4", "solver.engine=torchdiffeq"),
        ("solver.checkpoint_every=2", "solver.adjoint_atol=1e-5"),
        ("solver.method=radau5",),
        ("solver.method=heun", "solver.dt=0.02"),
    ],
    ids=lambda changes: changes[0],
)
def test_every_solver_setting_trains_alike(tmp_path, changes):
    def losses(*more):
        steps, _ = run(tmp_path, "annuli_2d", "train.max_steps=3", "data.test_samples=9", *more)
        return [step["loss"] for step in steps]

    assert losses(*changes) == pytest.approx(losses(), rel=2e-3)


def test_an_sde_trains_from_a_config_and_its_seed_decides_the_noise(tmp_path):
    brief = ("optimizer.lr=0.01", "solver.dt=0.1", "data.test_samples=300")

    def train(*more):
        steps, evaluations = run(tmp_path, "annuli_sde", *brief, *more)
        assert {step["engine"] for step in steps} == {"torchsde"}
        return [step["loss"] for step in steps], evaluations[-1]["accuracy"]

    losses, accuracy = train("train.max_steps=72")
    assert accuracy > 0.95
    assert model_file.load(tmp_path / "model.safetensors").block.diffusion.net is not None
    assert train("train.max_steps=2")[0] == losses[:2]
    assert train("train.max_steps=2", "model.noise=0.5")[0] != losses[:2]


def test_the_seed_decides_the_run(tmp_path):
    def weights(seed):
        run(tmp_path, "annuli_2d", "train.max_steps=5", f"train.seed={seed}")
        return model_file.load(tmp_path / "model.safetensors").head.weight

    assert torch.equal(weights(1), weights(1))
    assert not torch.equal(weights(1), weights(2))


def test_auto_keeps_the_fused_engine_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    changes = ("solver.engine=fused", "train.device=auto", "train.max_steps=1")
    (step,), _ = run(tmp_path, "annuli_2d", *changes)
    assert step["run"]["device"] == "cpu"


@pytest.fixture
def compile_with(monkeypatch):
    """Swaps the compiler's backend, since generating code takes many times as long as tracing."""
    torch.compiler.reset()
    return lambda backend: monkeypatch.setattr(
        torch, "compile", functools.partial(torch.compile, backend=backend)
    )


@pytest.mark.parametrize("stem", ["conv", "none"])
def test_a_compiled_run_traces_once_and_saves_the_same_model(tmp_path, compile_with, stem):
    graphs, calls = [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: calls.append(graph) or graph(*inputs)

    def train(*more):
        uneven = ("data.train_samples=40", "train.batch_size=16", "train.epochs=2")
        steps, _ = run(tmp_path, "ait_mnist", *SMALL, *uneven, f"model.stem={stem}", *more)
        weights = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
        return [step["loss"] for step in steps], weights

    compile_with(backend)
    assert_close(train("train.compile=true"), train())
    assert (len(graphs), len(calls)) == (1, 5)  # The trial, and two full batches in each epoch.


def test_a_compiler_that_does_not_work_fails_the_run_with_the_way_out(tmp_path, compile_with):
    def backend(*_):
        raise RuntimeError("No working C++ compiler found")

    compile_with(backend)
    (outcome,) = run_to_the_end(load("annuli_2d", ["train.compile=true"]), tmp_path)
    assert outcome["state"] == "failed"
    assert "No working C++ compiler found" in outcome["error"]
    assert "set train.compile to false" in outcome["error"]


def test_the_saved_model_alone_reproduces_the_reported_accuracy(tmp_path):
    _, (evaluation,) = run(tmp_path, "ait_mnist", *SMALL, "train.max_steps=12")
    test = load_dataset(load("ait_mnist", SMALL).data, seed=0).test
    scores, _ = model_file.load(tmp_path / "model.safetensors")(test.inputs)
    assert (scores.argmax(1) == test.labels).sum() / 200 == pytest.approx(evaluation["accuracy"])
    assert evaluation["accuracy"] > 0.3


@pytest.mark.parametrize(
    ("metadata", "words"),
    [(None, "did not write it"), ({"format": "haltode-model", "format_version": "99"}, "newer")],
)
def test_a_foreign_or_future_model_file_is_refused(tmp_path, metadata, words):
    safetensors.torch.save_file({"x": torch.ones(1)}, tmp_path / "m", metadata)
    with pytest.raises(HaltodeError, match=words):
        model_file.load(tmp_path / "m")


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("optimizer.lr=1e30", "Training failed at step 2."),
        ("solver.max_steps=1", "used all 1 steps"),
        ("train.device=cuda:99", "Set train.device to auto or cpu"),
    ],
)
def test_a_run_that_cannot_go_on_says_why_and_saves_no_model(tmp_path, override, words):
    *_, outcome = run_to_the_end(load("annuli_2d", [override]), tmp_path)
    assert outcome["state"] == "failed"
    assert words in outcome["error"]
    assert not list(tmp_path.iterdir())
