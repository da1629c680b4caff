"""`model.settle_time`: recall, training from random times, and the unit that knows when to stop."""

import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from support.runs import configure, flowers, run, weights, write_csv
from torch import nn
from torch.testing import assert_close

import haltode
from haltode.errors import ConfigError
from haltode.models.recall import Recall
from haltode.training.building import build
from haltode.training.config.documents import parse
from haltode.training.config.schema import Config
from haltode.training.data.datasets import load_dataset
from haltode.training.run.group import ProcessGroup
from haltode.training.run.objective import Objective
from haltode.training.run.outcome import run_to_the_end
from haltode.training.run.settling import Settling

BRIEF = ("addition", "train.max_steps=4", "data.train_samples=200", "data.test_samples=50")


def parts(*overrides):
    config = configure(*BRIEF, *overrides)
    data = load_dataset(config)
    return config, data, build(config, data.signature)


def test_with_recall_the_input_stays_and_the_memory_relaxes_to_the_normalised_net():
    net = nn.Linear(5, 3)
    net.weight.data[:, 2:] = 0  # Then the goal depends on the input alone.
    x = F.pad(torch.randn(4, 2), (0, 3))
    goal = net(x).detach().numpy()
    goal = (goal - goal.mean(1, keepdims=True)) / np.sqrt(goal.var(1, keepdims=True) + 1e-5)
    end = haltode.solve(haltode.as_field(Recall(net, 3)), x, t1=1.5, rtol=1e-6).y.detach()
    assert torch.equal(end[:, :2], x[:, :2])
    np.testing.assert_allclose(end[:, 2:], goal * (1 - math.exp(-1.5)), atol=1e-4)


def test_a_steps_gradient_is_that_of_the_manuals_loss_written_out(device):
    config, data, model = parts("model.settle_time=8", "optimizer.clip_norm=null")
    batch, block = data.train.take(slice(16)).to(device), model.to(device).block
    objective = Objective(model, config, data.signature, ProcessGroup())
    starts, settling = [], objective._settling
    solve_path = settling._path
    settling._path = lambda x, start: starts.append(start) or solve_path(x, start)
    record = objective.differentiate(batch, 1, {}, with_histogram=False)
    found = [p.grad.clone() for p in model.parameters()]
    (start,) = starts
    assert 0 < (start == 0).sum() < 16
    assert 4 < start.max() < 8

    path = [model.encode(batch.inputs)]
    for step in range(8):
        length = (start - step).clamp(0, 1)[:, None, None]
        path[0] = (path[0] + length * block.field(path[0])).detach()
    for _ in range(8):
        path.append(path[-1] + block.field(path[-1]))
    scores = torch.stack([model.head(x.mT) for x in path])
    errors = F.binary_cross_entropy_with_logits(
        scores, batch.targets.expand_as(scores), reduction="none"
    )
    same = ((scores > 0) == (scores[-1] > 0)).all((2, 3))
    settled = torch.stack([same[i:].all(0) for i in range(9)])
    rates = torch.stack([block.halting(x.detach())[:, 0] for x in path])
    terms = {
        "task_loss": errors[5:].mean(),
        "delay_loss": 0.1 * (1 - torch.exp(-errors.sum((2, 3)))).mean(),
        "haste_loss": (rates * ~settled).mean(),
        "ponder_loss": -0.01 * (torch.log(1 - torch.exp(-rates)) * settled).mean(),
    }
    assert 0 < settled.float().mean() < 1
    for name, term in terms.items():
        assert record[name] == pytest.approx(term.item(), rel=1e-4)
    expected = torch.autograd.grad(sum(terms.values()), list(model.parameters()))
    assert_close(found, list(expected), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("settled_rows", [10, 99])
def test_the_best_rate_follows_the_odds_of_having_settled(settled_rows):
    config, data, model = parts()
    settling = Settling(model, config, data.signature)
    model.block.halting = nn.Identity()
    settled = (torch.arange(100) < settled_rows)[:, None]

    def loss(rate):
        costs = settling._halting_costs(torch.full((100, 1), rate, dtype=torch.float64), settled)
        return (0.01 * costs["ponder"] + costs["haste"]).sum().item()

    best = minimize_scalar(loss, bounds=(0, 5), options={"xatol": 1e-9}).x
    assert best == pytest.approx(math.log1p(0.01 * settled_rows / (100 - settled_rows)), rel=1e-3)


def test_a_quantity_has_settled_once_it_stays_within_its_error():
    config, data, model = parts()
    settling = Settling(model, config, data.signature.model_copy(update={"task": "regression"}))
    outputs = torch.tensor([[1.0, 0.5, 0.8, 1.15, 1.0]])[..., None]
    assert settling._settled(outputs, torch.tensor([[0.7]])).tolist() == [[0, 0, 1, 1, 1]]
    assert settling._settled(outputs, torch.tensor([[0.9]])).tolist() == [[0, 0, 0, 0, 1]]


@pytest.mark.parametrize("target", ["species", "length"])
def test_one_key_applies_it_to_a_plain_table(tmp_path, target):
    data = {"path": str(write_csv(tmp_path / "flowers.csv", flowers())), "targets": target}
    train = {"epochs": 60, "eval_every": 60, "batch_size": 40, "device": "cpu"}
    config = {"data": data, "model": {"settle_time": 4, "dim": 8}, "train": train}
    (evaluation,) = run(tmp_path / "out", config).evaluations
    assert evaluation.get("accuracy", 1) == 1
    assert evaluation.get("rmse", 0) < 200  # The noise is 150, and the mean is off by 830.
    assert evaluation["halted_fraction"] == 1
    assert "warnings" not in evaluation


def test_a_run_resumes_bit_for_bit(tmp_path):
    job = (*BRIEF, "train.save_every=1")
    run(tmp_path / "whole", *job)
    records = run_to_the_end(configure(*job), tmp_path / "cut")
    assert [next(records)["step"] for _ in range(3)] == [1, 2, 3]
    records.close()
    *_, outcome = run_to_the_end(configure(*job), tmp_path / "cut", tmp_path / "cut")
    assert outcome["state"] == "succeeded"
    assert_close(weights(tmp_path / "cut"), weights(tmp_path / "whole"), rtol=0, atol=0)


def test_a_row_that_fails_is_left_out_of_the_step():
    config, data, model = parts("train.skip_failed=true")
    batch = data.train.take(torch.arange(8))
    batch.inputs[2, 4, 0] = torch.nan
    objective = Objective(model, config, data.signature, ProcessGroup())
    record = objective.differentiate(batch, 1, {}, with_histogram=True)
    assert record["failed_rows"] == 1
    assert record["gradient_norm"] > 0


def test_samples_that_never_settle_end_the_run_with_a_warning(tmp_path):
    steps, (evaluation,) = run(tmp_path, *BRIEF, "model.t_max=2")
    assert "100% of the evaluated samples ran to t_max = 2" in evaluation["warnings"]["t_max"]
    assert not any("warnings" in step for step in steps)


def test_the_snapshot_has_the_answers_that_the_model_gives_at_those_times(tmp_path):
    run(tmp_path, *BRIEF)
    model, snapshot = haltode.load(tmp_path), json.loads((tmp_path / "halting.json").read_text())
    assert snapshot["working"]["median"]["stop"] < snapshot["working"]["last"]["stop"]
    sample = snapshot["working"]["median"]
    given = {x["name"]: x["values"] for x in sample["inputs"]}
    a, b, total = (
        int("".join(f"{digit:.0f}" for digit in x["values"][0]), 2)
        for x in (*sample["inputs"], sample["truth"])
    )
    assert (a + b) % 2**32 == total
    assert model.predict(given).halt_time.item() == pytest.approx(sample["stop"], rel=1e-3)
    for answer in sample["answers"][:2]:
        digits = (model.predict(given, t_max=answer["time"]).outputs[..., 0] > 0).numpy()
        assert (digits == answer["values"]).all()
        assert ((digits != sample["truth"]["values"]) == answer["wrong"]).all()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ([], {"model.t_max": 48, "model.augment": 16, "solver.dt": 1, "optimizer.name": "adamw"}),
        (["solver.method=tsit5"], {"solver.dt": None, "solver.adjoint": "gauss"}),
        (["optimizer.name=adam"], {"optimizer.name": "adam", "optimizer.weight_decay": None}),
        (["model.kind=residual", "model.t_max=20"], {"model.depth": 20}),
        (["model.t_max=2.5"], {"model.t_max": 2.5}),
        (["data.name=annuli", "model.field=mlp", "model.recall=false"], {"model.augment": 0}),
    ],
)
def test_its_defaults_yield_to_given_keys_and_are_written_back(keys, expected):
    config = configure("addition", *keys)
    for key, value in expected.items():
        section, name = key.split(".")
        assert getattr(getattr(config, section), name) == value
    assert Config.check(parse(config.as_yaml().encode())).model_dump() == config.model_dump()


@pytest.mark.parametrize(
    ("source", "change", "key"),
    [
        ("addition", "model.field=mlp", "model.field"),
        ("addition", "model.augment=1", "model.augment"),
        ("addition", "model.noise=0.1", "model.noise"),
        ("addition", "model.time_dependent=true", "model.time_dependent"),
        ("addition", "loss.work_weight=0.1", "loss.work_weight"),
        ("addition", "loss.ponder_weight=0", "loss.ponder_weight"),
        ("pendulum", "model.settle_time=3", "model.settle_time"),
    ],
)
def test_keys_that_do_not_go_with_it_are_refused(source, change, key):
    with pytest.raises(ConfigError) as caught:
        configure(source, change)
    assert [name for name, _ in caught.value.problems] == [key]
