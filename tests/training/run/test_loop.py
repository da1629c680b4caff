"""What the loop does around a step: accumulating, clipping, validating, saving and failing."""

import numpy as np
import pytest
import safetensors
import torch
import torch.nn.functional as F
from support.runs import failure, run, weights
from torch import nn
from torch.testing import assert_close

import haltode
from haltode.cli import main

SGD = ("optimizer.name=sgd", "optimizer.lr=0.1", "data.test_samples=20", "train.drop_last=false")


def saved_step(path):
    with safetensors.safe_open(path, "pt") as file:
        return int(file.metadata()["step"])


def test_accumulating_equals_the_large_batch_even_with_uneven_parts(tmp_path):
    def train(*more):
        uneven = ("data.train_samples=100", "train.epochs=2", "loss.kinetic_weight=0.1")
        steps, _ = run(tmp_path, "annuli_2d", *SGD, *uneven, "optimizer.clip_norm=0.5", *more)
        keys = ("loss", "kinetic_loss", "halt_time_mean", "evaluations_mean", "gradient_norm")
        return [[step[key] for key in keys] for step in steps], weights(tmp_path)

    large = train("train.batch_size=72")
    assert len(large[0]) == 4
    assert_close(train("train.batch_size=24", "train.accumulate=3"), large, rtol=1e-5, atol=1e-6)


def test_a_step_is_the_scheduled_rate_times_the_clipped_gradient(tmp_path):
    changes = ("train.max_steps=1", "optimizer.clip_norm=0.01", "optimizer.schedule.warmup_steps=4")
    run(tmp_path, "annuli_2d", *SGD, "train.max_steps=1", "optimizer.lr=1e-30")
    before = weights(tmp_path)
    (step,), _ = run(tmp_path, "annuli_2d", *SGD, *changes)
    moved = torch.cat([(x - before[name]).flatten() for name, x in weights(tmp_path).items()])
    assert (step["lr"], step["gradient_norm"] > 0.1) == (0.025, True)
    assert moved.norm() == pytest.approx(0.025 * 0.01, rel=1e-3)


def test_the_ponder_weight_follows_its_schedule(tmp_path):
    changes = ("loss.ponder_weight=1", "loss.ponder_schedule.warmup_steps=4", "train.max_steps=2")
    steps, (evaluation,) = run(tmp_path, "annuli_2d", *SGD, *changes)
    assert [s["ponder_loss"] / s["halt_time_mean"] for s in steps] == pytest.approx([0.25, 0.5])
    assert evaluation["ponder_loss"] == evaluation["halt_time_mean"]
    warmed = weights(tmp_path)
    run(tmp_path, "annuli_2d", *SGD, "loss.ponder_weight=1", "train.max_steps=2")
    assert not torch.equal(
        warmed["block.halting.net.2.bias"], weights(tmp_path)["block.halting.net.2.bias"]
    )


@pytest.fixture
def noise(tmp_path):
    """Labels that can only be learned by heart, so that validation soon gets worse."""
    random = np.random.default_rng(0)
    np.savez(tmp_path / "noise.npz", x=random.normal(size=(80, 20)), y=np.arange(80) % 2)
    return {
        "data": {"path": str(tmp_path / "noise.npz"), "validation_fraction": 0.3},
        "model": {"kind": "mlp"},
        "optimizer": {"lr": 0.01},
    }


def test_training_stops_early_and_keeps_the_best_and_the_last(tmp_path, noise):
    _, evaluations = run(tmp_path, noise | {"train": {"epochs": 100, "patience": 3}})
    losses = [e["validation"]["loss"] for e in evaluations]
    best = int(np.argmin(losses))
    assert len(evaluations) == best + 1 + 3
    assert [e["best"] for e in evaluations] == list(losses == np.minimum.accumulate(losses))
    assert ["stopped_early" in e for e in evaluations[-2:]] == [False, True]
    files = ("model", "checkpoints/best", "checkpoints/last")
    steps = [saved_step(tmp_path / f"{file}.safetensors") for file in files]
    assert steps == [best + 1, best + 1, best + 4]
    model = weights(tmp_path)
    run(tmp_path, noise | {"train": {"epochs": best + 1}})
    last = haltode.load(tmp_path / "checkpoints/last.safetensors").module.state_dict()
    assert_close(last, model, rtol=0, atol=0)


def test_a_gain_below_min_delta_does_not_renew_patience(tmp_path):
    changes = ("data.validation_fraction=0.1", "train.patience=2", "train.min_delta=10")
    _, evaluations = run(tmp_path, "annuli_2d", *changes)
    assert [e["best"] for e in evaluations] == [True] * 3


def test_accuracy_can_choose_the_best(tmp_path, noise):
    _, evaluations = run(tmp_path, noise | {"train": {"epochs": 30, "monitor": "accuracy"}})
    scores = [e["validation"]["accuracy"] for e in evaluations]
    assert saved_step(tmp_path / "model.safetensors") == np.argmax(scores) + 1


@pytest.mark.parametrize(
    ("poison", "words"),
    [
        (lambda x: x.sum() * torch.nan, "The loss is nan, from poisoned."),
        (lambda x: (0 * x).sum().sqrt(), "but its gradient in head.bias is not finite."),
    ],
    ids=["loss", "gradient"],
)
def test_a_non_finite_step_fails_the_run_and_keeps_the_last_good_weights(tmp_path, poison, words):
    calls = iter(range(1, 100))

    @haltode.register("loss", "poisoned")
    def poisoned(outputs, targets):
        return poison(outputs) if next(calls) == 6 else 0 * outputs.sum()

    losses = "loss.task={cross_entropy: 1, poisoned: 1}"
    error = failure(tmp_path, "annuli_2d", losses, "train.save_every=2")
    assert error.startswith("Training failed at step 6.")
    assert words in error
    assert "after step 4 are kept in checkpoints/last.safetensors" in error
    assert not (tmp_path / "model.safetensors").exists()
    kept = haltode.load(tmp_path / "checkpoints/last.safetensors").module.state_dict()
    run(tmp_path, "annuli_2d", "loss.task=cross_entropy", "train.max_steps=4")
    assert_close(kept, weights(tmp_path))


def test_another_run_in_the_folder_sets_those_checkpoints_aside(tmp_path, capsys):
    arguments = ["train", "annuli_2d", "--out", str(tmp_path), "--set"]
    assert main([*arguments, "optimizer.lr=1e30"]) == 1
    kept = (tmp_path / "checkpoints/last.safetensors").read_bytes()
    assert main([*arguments, "train.max_steps=1", "--set", "model.t_max=0.1"]) == 0
    assert (tmp_path / "unfinished-1/checkpoints/last.safetensors").read_bytes() == kept
    assert "Warning at step 1: 100% of the samples ran to t_max" in capsys.readouterr().err


def test_the_warning_about_t_max_comes_once(tmp_path):
    for t_max, warned in ((0.1, [1]), (1, [])):
        steps, _ = run(tmp_path, "annuli_2d", *SGD, "train.max_steps=3", f"model.t_max={t_max}")
        assert [step["step"] for step in steps if "warnings" in step] == warned


@haltode.register("field", "root")
class Root(nn.Module):
    """It has no value below zero, and at zero no derivative."""

    def __init__(self):
        super().__init__()
        self.rate = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return self.rate * x.sqrt()


def rooted(tmp_path, x, **train):
    np.savez(tmp_path / "rows.npz", x=x, y=1 * (np.array(x) > 2))
    return {
        "data": {"path": str(tmp_path / "rows.npz"), "test_fraction": 0, "normalize": False},
        "model": {"field": "root", "stem": "none"},
        "loss": {"kinetic_weight": train.pop("kinetic", 0)},
        "optimizer": {"name": "sgd", "lr": 0.1},
        "train": train,
    }


def test_rows_that_fail_may_be_skipped_as_if_they_were_not_there(tmp_path):
    good, mixed = [1.0, 1.5, 3, 4], [1.0, -1, 1.5, 3, -2, 4]
    assert "set train.skip_failed" in failure(tmp_path, rooted(tmp_path, mixed))
    (clean,), (on_good,) = run(tmp_path, rooted(tmp_path, good, kinetic=0.1))
    expected = weights(tmp_path)
    for parts in ({}, {"batch_size": 1, "accumulate": 6}):
        config = rooted(tmp_path, mixed, skip_failed=True, kinetic=0.1, **parts)
        (step,), (evaluation,) = run(tmp_path, config)
        assert (step["failed_rows"], evaluation["failed_rows"]) == (2, 2)
        assert step["loss"] == pytest.approx(clean["loss"], rel=1e-5)
        assert evaluation["accuracy"] == pytest.approx(on_good["accuracy"] * 4 / 6)
        assert_close(weights(tmp_path), expected)


def test_a_row_whose_backward_solve_fails_is_counted_too(tmp_path):
    (step,), _ = run(tmp_path, rooted(tmp_path, [0.0, 1, 3], skip_failed=True))
    assert step["failed_rows"] == 1


def test_a_batch_in_which_every_row_fails_ends_the_run(tmp_path):
    changes = ("train.skip_failed=true", "solver.max_steps=1")
    assert "failed for every row" in failure(tmp_path, "annuli_2d", *changes)


def test_the_seed_decides_what_a_plugin_draws_too(tmp_path):
    haltode.register("dataset", "drawn", lambda: (np.random.rand(9, 2), torch.randn(9)))
    haltode.register("loss", "shaken", lambda x, y: F.mse_loss(x + torch.randn_like(x), y))

    def train(seed):
        run(
            tmp_path,
            {"data": {"name": "drawn"}, "loss": {"task": "shaken"}, "train": {"seed": seed}},
        )
        return weights(tmp_path)["head.weight"]

    assert torch.equal(train(1), train(1))
    assert not torch.equal(train(1), train(2))
