"""The warnings of a run, and their withdrawal."""

import json
from dataclasses import asdict

import torch
from support.runs import configure, run
from torch import nn

import haltode
from haltode.cli import display
from haltode.training.run.checkpoints import Progress

PARITY = {
    "data": {"name": "ten_bits"},
    "model": {"dim": 8, "field_hidden": [8]},
    "solver": {"rtol": 1e-2, "atol": 1e-2},
    "optimizer": {"lr": 0.02},
    "train": {"epochs": 4},
}


@haltode.register("dataset", "ten_bits")
def ten_bits():
    x = torch.randint(2, (5000, 10))
    return x.float(), x.sum(1) % 2


@haltode.register("field", "exponential")
class Exponential(nn.Module):
    def forward(self, x):
        return 20 * x


def changes(steps):
    return [
        (step["step"], name, text is not None)
        for step in steps
        for name, text in step.get("warnings", {}).items()
    ]


def reviewed(*stretches):
    """The records of (how many steps, their figures), through a checkpoint at every step."""
    progress, model, records = Progress(), configure("annuli_2d").model, []
    usual = {"task_loss": 0.7, "halt_time_mean": 1.0, "halted_fraction": 1.0, "state_growth": 2.0}
    for count, figures in stretches:
        for _ in range(count):
            step = usual | figures | {"step": len(records) + 1}
            records.append(step | progress.health.review(step, model, halts=True))
            progress = Progress.from_json(json.dumps(asdict(progress)))
    return records


def test_a_collapse_on_a_hard_task_is_warned_of_and_not_without_the_ponder_term(tmp_path):
    steps = run(tmp_path, PARITY).steps
    (warned,) = (step for step in steps if "warnings" in step)
    assert "Lower loss.ponder_weight" in warned["warnings"]["collapse"]
    assert warned["halt_time_mean"] < 0.1 * steps[0]["halt_time_mean"]
    assert changes(run(tmp_path, PARITY | {"loss": {"ponder_weight": 0}}).steps) == []


def test_a_state_that_blows_up_is_warned_of_though_the_loss_is_finite(tmp_path):
    job = ("annuli_2d_fixed", "model.field=exponential", "model.time_dependent=false")
    first, second = run(tmp_path, *job, "train.max_steps=2").steps
    assert 4e8 < first["state_growth"] < 6e8  # e²⁰
    assert "Lower model.t_max" in first["warnings"]["blow_up"]
    assert "warnings" not in second


def test_each_warning_is_withdrawn_once_it_is_well_past():
    late = reviewed(*((1, {"halted_fraction": share}) for share in (0.4, 0.6, 0.3, 0.95, 0.1)))
    assert changes(late) == [(1, "t_max", True), (4, "t_max", False), (5, "t_max", True)]
    huge = (1, {"state_growth": 7e34})
    large = reviewed(huge, (30, {}), huge, (60, {}))
    assert changes(large) == [(1, "blow_up", True), (82, "blow_up", False)]
    short = {"halt_time_mean": 0.02}
    for way_out in ({}, short | {"task_loss": 0.3}):
        records = reviewed((25, {}), (50, short), (50, way_out))
        assert changes(records) == [(50, "collapse", True), (100, "collapse", False)]


def test_a_short_time_is_no_collapse_once_the_task_is_learned():
    assert changes(reviewed((1, {}), (200, {"halt_time_mean": 0.02, "task_loss": 0.2}))) == []


def test_the_terminal_withdraws_a_warning_and_repeats_one_that_stands(capsys):
    steps = reviewed((1, {"halted_fraction": 0}), (1, {"state_growth": 1e9}))
    records = [step | {"type": "step", "loss": 1} for step in steps]
    assert display.follow([*records, {"type": "state", "state": "succeeded"}], as_json=True)
    lines = capsys.readouterr().err.splitlines()
    assert "A warning is withdrawn at step 2: the samples halt in time." in lines
    assert [line for line in lines if "standing" in line] == lines[-1:]
    assert "A state grew 1e+09 times" in lines[-1]
