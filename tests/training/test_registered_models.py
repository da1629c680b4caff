"""Users' own stems, whole models and metrics."""

import json

import numpy as np
import pytest
import torch
from support.runs import configure, failure, flowers, run, write_csv
from torch import nn

import haltode
from haltode.errors import ConfigError
from haltode.training.artifacts import model_file
from haltode.training.data.datasets import load_dataset

BRIEF = ("annuli_2d", "train.max_steps=2", "data.test_samples=1500")

haltode.register("stem", "widen", lambda shape, width: nn.Linear(shape[0], width))
haltode.register("stem", "one_number", lambda: nn.Flatten(0))
haltode.register("model", "plain", lambda shape, outputs: nn.Linear(shape[0], outputs))
haltode.register("model", "own_equations", lambda shape, outputs: nn.Linear(shape[0], outputs))
haltode.register("model", "too_wide", lambda shape: nn.Linear(shape[0], 7))
haltode.register("metric", "slowest", lambda outputs, targets, halt_time: halt_time.max())
haltode.register(
    "metric", "median_error", lambda outputs, targets: np.median(abs(outputs - targets))
)
haltode.register("metric", "wordy", lambda outputs, targets: "good")


@haltode.register("model", "skipping")
class Skipping(nn.Module):
    def __init__(self, shape, outputs, solver, tells=True):
        super().__init__()
        halting = nn.Sequential(nn.Linear(shape[0], 1), nn.Softplus())
        self.block = haltode.HaltingODE(nn.Linear(shape[0], shape[0]), halting, **solver)
        self.head, self.tells = nn.Linear(2 * shape[0], outputs), tells

    def forward(self, x):
        out = self.block(x)
        scores = self.head(torch.cat([x, out.readout], 1))
        return (scores, out) if self.tells else scores


def test_a_stem_sets_the_width_of_the_state(tmp_path):
    run(tmp_path, *BRIEF, "model.stem=widen", "model.stem_options.width=5")
    model = haltode.load(tmp_path)
    assert model.module.head.in_features == 5
    assert len(model.predict([[0.1, 0.2]]).labels) == 1


def test_a_whole_model_has_its_ponder_term_its_work_and_a_metric_of_the_whole_split(tmp_path):
    job = (*BRIEF, "model.kind=skipping", "train.metrics=slowest")
    steps, (evaluation,) = run(tmp_path, *job)
    assert steps[0]["ponder_loss"] == pytest.approx(1e-3 * steps[0]["halt_time_mean"])
    assert steps[0]["engine"] == "fused"
    model, inputs = haltode.load(tmp_path), load_dataset(configure(*job)).test.inputs
    found = model.predict(inputs)
    assert evaluation["metrics"] == {"slowest": pytest.approx(found.halt_time.max())}
    assert evaluation["evaluations_mean"] == pytest.approx(found.evaluations.float().mean())
    assert model.predict(inputs, t_max=0.25).halt_time.max() == 0.25


def test_a_model_without_a_block_trains_and_a_metric_sees_the_datas_units(tmp_path):
    path = write_csv(tmp_path / "flowers.csv", columns := flowers(151))
    data = {"path": str(path), "targets": "length", "test_fraction": 0}
    job = {"data": data, "model": {"kind": "plain"}, "train": {"metrics": ["median_error"]}}
    steps, (evaluation,) = run(tmp_path, job)
    assert not {"ponder_weight", "warnings"} & set(steps[0])
    errors = haltode.load(tmp_path).predict(columns).outputs[:, 0].numpy() - columns["length"]
    assert evaluation["metrics"]["median_error"] == pytest.approx(np.median(abs(errors)), rel=1e-5)


def test_a_stored_model_opens_though_its_name_is_now_built_in(tmp_path):
    run(tmp_path, *BRIEF, "model.kind=own_equations")
    file = model_file.read(tmp_path / "model.safetensors")
    config = json.loads(file.metadata["config"])
    keys = list(config["model"])
    config["model"] = {key: config["model"][key] for key in keys[: keys.index("parameters")]}
    config["model"]["kind"] = "equations"
    metadata = file.metadata | {"config": json.dumps(config)}
    (old := tmp_path / "old.safetensors").write_bytes(model_file.encode(file.weights, metadata, {}))
    before, now = (haltode.load(path).predict([[0.1, 0.2]]).outputs for path in (old, tmp_path))
    assert torch.equal(before, now)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (["model.stem=one_number"], "returned shape (4,) for 2 rows"),
        (["model.stem=widen"], "model.stem_options does not fit"),
        (["model.kind=too_wide"], "must give scores of shape (256, 1)"),
        (["model.kind=skipping", "model.options.tells=false"], "must return `(scores, out)`"),
        (["train.metrics=wordy"], "returned 'good'. It must give one number"),
    ],
)
def test_a_mistake_in_one_is_explained(tmp_path, changes, words):
    assert words in failure(tmp_path, *BRIEF, *changes)


def test_an_unknown_name_is_refused_with_the_nearest():
    with pytest.raises(ConfigError, match=r"model\.kind: Unknown model 'skiping'.*'skipping'"):
        configure(*BRIEF, "model.kind=skiping")
    with pytest.raises(ConfigError, match=r"train\.metrics\.0: Unknown metric 'slow'.*'slowest'"):
        configure(*BRIEF, "train.metrics=slow")
