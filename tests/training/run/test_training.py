"""Whole runs: that they learn, on every engine, and that the seed decides them."""

import functools
import os
from itertools import product
from pathlib import Path

import pytest
import torch
from support import cards
from support.numerics import needs_cuda, rising
from support.runs import SMALL, configure, failure, load, run, weights
from torch.testing import assert_close

import haltode
from haltode.service.store.jobs import new_job
from haltode.service.store.workers import kind_for
from haltode.training.config.limits import Limits
from haltode.training.run.group import ProcessGroup
from haltode.training.run.objective import _noise_seed
from haltode.training.run.preparing import device_for


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_heavier_ponder_weight_halts_sooner_unless_the_time_is_detached(tmp_path):
    def halt_time(weight, *more):
        _, (evaluation,) = run(tmp_path, "ait_mnist", *SMALL, f"loss.ponder_weight={weight}", *more)
        return evaluation["halt_time_mean"]

    assert halt_time(0) > halt_time(0.1) > halt_time(1)
    detached = ("model.detach_time=true", "train.max_steps=4")
    assert halt_time(0, *detached) == halt_time(1, *detached)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["annuli_1d", "annuli_2d"])
def test_the_small_configs_learn(tmp_path, name):
    brief = ("train.max_steps=250", "train.batch_size=128", "optimizer.lr=3e-3")
    steps, evaluations = run(tmp_path, name, *brief, "data.test_samples=300")
    assert [(e["epoch"], e["step"]) for e in evaluations[-2:]] == [(10, 230), (11, 250)]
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
    def train(*more):
        steps, _ = run(tmp_path, "annuli_2d", "train.max_steps=3", "data.test_samples=9", *more)
        return {key: [step[key] for step in steps] for key in ("loss", "gradient_norm")}

    assert train(*changes)["loss"] == pytest.approx(train()["loss"], rel=2e-3)
    # Those losses hardly depend on the stop time's gradient. With λ = 1 it is most of the whole.
    heavy = "loss.ponder_weight=1"
    found, expected = train(heavy, *changes), train(heavy)
    for key in expected:
        assert found[key] == pytest.approx(expected[key], rel=2e-3)
    detached = train(heavy, "model.detach_time=true")
    assert found["gradient_norm"][0] > 1.5 * detached["gradient_norm"][0]


def test_an_sde_trains_from_a_config_and_its_seed_decides_the_noise(tmp_path):
    brief = ("optimizer.lr=0.01", "solver.dt=0.1", "data.test_samples=300")

    def train(*more):
        steps, evaluations = run(tmp_path, "annuli_sde", *brief, *more)
        assert {step["engine"] for step in steps} == {"fused"}
        return [step["loss"] for step in steps], evaluations[-1]["accuracy"]

    losses, accuracy = train("train.max_steps=200")
    assert accuracy > 0.95
    assert haltode.load(tmp_path).module.block.diffusion.net is not None
    assert train("train.max_steps=2")[0] == losses[:2]
    assert train("train.max_steps=2", "model.noise=0.5")[0] != losses[:2]
    assert train("train.max_steps=2", "solver={calculus: stratonovich, dt: 0.1}")[0] != losses[:2]


def test_each_seed_step_and_part_of_a_batch_has_noise_of_its_own():
    def noise(seed, step, part):
        seed = _noise_seed(load("annuli_sde", [f"train.seed={seed}"]), step, part)
        options = {"t1": 1.0, "dt": 1.0, "seed": seed}
        return haltode.solve(rising, torch.zeros(1), diffusion=rising, **options).y.item()

    assert len({noise(*key) for key in product(range(2), repeat=3)}) == 8


def test_the_seed_decides_the_run(tmp_path):
    def head(seed):
        run(tmp_path, "annuli_2d", "train.max_steps=5", f"train.seed={seed}")
        return weights(tmp_path)["head.weight"]

    assert torch.equal(head(1), head(1))
    assert not torch.equal(head(1), head(2))


@pytest.mark.parametrize("name", ["ait_mnist", "ait_fashion_mnist"])
@pytest.mark.parametrize(("gpus", "expected"), [(0, "cpu"), (1, "cuda")])
def test_the_main_experiment_takes_a_gpu_if_there_is_one(monkeypatch, name, gpus, expected):
    cards.pretend(monkeypatch.setattr, [cards.AMPERE] * gpus)
    config = configure(name)
    assert device_for(config, config.train.device, ProcessGroup()).type == expected
    job = new_job(config, Limits())
    assert kind_for(job["device"], job["processes"], {0, gpus}) == gpus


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
        return [step["loss"] for step in steps], weights(tmp_path)

    compile_with(backend)
    assert_close(train("train.compile=true"), train())
    assert (len(graphs), len(calls)) == (1, 5)  # The trial, and two full batches in each epoch.


def test_a_compiler_that_does_not_work_fails_the_run_with_the_way_out(tmp_path, compile_with):
    def backend(*_):
        raise RuntimeError("No working C++ compiler found")

    compile_with(backend)
    error = failure(tmp_path, "annuli_2d", "train.compile=true")
    assert "No working C++ compiler found" in error
    assert "set train.compile to false" in error


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("optimizer.lr=1e30", "Training failed at step 2."),
        ("solver.max_steps=1", "used all 1 steps"),
        ("train.device=cuda:99", "Set train.device to auto or cpu"),
    ],
)
def test_a_run_that_cannot_go_on_says_why_and_saves_no_model(tmp_path, override, words):
    assert words in failure(tmp_path, "annuli_2d", override)
    assert not (tmp_path / "model.safetensors").exists()
