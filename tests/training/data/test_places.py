"""Sequences and grids with an answer at each place: reading them, and predicting at any size."""

import csv
import json

import numpy as np
import pytest
import torch
from support.runs import configure, failure, run

import haltode
from haltode.cli import main
from haltode.training.config.documents import parse
from haltode.training.data.datasets import load_dataset

LOCAL = {"field": "conv", "field_hidden": [8], "augment": 4, "settle_time": 2}
BRIEF = {"max_steps": 3, "batch_size": 8, "device": "cpu"}


def arrays(rows, *places, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal([5, -100], [1, 30], (rows, *places, 2))
    token = random.integers(3, size=(rows, *places))
    return {"x": x, "token": token, "high": x[..., 0] > 5, "half": x[..., 1] / 2}


def config(tmp_path, train, test=None, model=(), **data):
    np.savez(tmp_path / "train.npz", **train)
    if test is not None:
        np.savez(tmp_path / "test.npz", **test)
        data["test_path"] = str(tmp_path / "test.npz")
    data = {"path": str(tmp_path / "train.npz"), "features": ["x"], "targets": "high"} | data
    return {"data": data, "model": LOCAL | dict(model), "train": BRIEF}


def test_the_sums_are_right_and_their_difficulty_is_the_longest_carry():
    data = load_dataset(configure("addition"))
    assert data.describe()["shape"] == [10, 2]
    for split, bits in ((data.train, 10), (data.test, 32)):
        digits = data.signature.scale.undo(split.inputs.double().numpy()).round().astype(int)
        assert digits.shape[1:] == (bits, 2)
        for own, total, carry in zip(digits[:300], split.targets, split.difficulty, strict=False):
            a, b = (int("".join(map(str, x)), 2) for x in own.T)
            assert f"{(a + b) % 2**bits:0{bits}b}" == "".join(f"{x:.0f}" for x in total[:, 0])
            passed = ((a + b) ^ a ^ b) & (a ^ b)  # the places that get a carry, and hand it on
            assert carry == max(map(len, f"{passed:b}".split("0")))
    is_long = data.test.difficulty >= 8
    assert is_long.float().mean() == pytest.approx(0.2, abs=0.03)
    # As many have a long way that no carry takes, or a model could just assume that one does.
    ways = ["".join(map(str, (own[:, 0] ^ own[:, 1]))) for own in digits]
    has_a_way = np.array(["1" * 8 in way for way in ways])
    assert is_long[has_a_way].float().mean() == pytest.approx(0.5, abs=0.07)
    assert data.test.difficulty.max() >= 30


def test_columns_become_channels_that_are_standardised_over_all_places(tmp_path):
    train, test = arrays(20, 5), arrays(6, 9, seed=1)
    for own in (train, test):
        own |= {"site": np.resize(["north", "south"], len(own["x"]))}
        own |= {"level": np.arange(len(own["x"])) % 3}
    keys = {"features": ["x", "token", "site"], "categorical": "token", "difficulty": "level"}
    data = load_dataset(configure(config(tmp_path, train, test, targets="half", **keys)))
    x, mean, std = data.test.inputs.numpy(), train["x"].mean((0, 1)), train["x"].std((0, 1))
    np.testing.assert_allclose(x[..., :2], (test["x"] - mean) / std, atol=1e-5)
    assert (x[..., 2:5].argmax(2) == test["token"]).all()
    assert (x[..., 5] == (test["site"] == "north")[:, None]).all()
    half = (test["half"] - train["half"].mean()) / train["half"].std()
    np.testing.assert_allclose(data.test.targets[..., 0], half, atol=1e-5)
    assert data.test.difficulty.tolist() == test["level"].tolist()


def test_a_sample_stays_whole_when_it_is_held_out_or_dropped(tmp_path):
    train = arrays(20, 5)
    train["x"][:, :, 0] = np.arange(20)[:, None]
    train["x"][7, 3, 1] = np.nan
    keys = {"missing": "drop", "normalize": False, "validation_fraction": 0.2}
    data = load_dataset(configure(config(tmp_path, train, **keys)))
    names = torch.cat([x.inputs[..., 0] for x in (data.train, data.validation, data.test)])
    assert (names == names[:, :1]).all()
    assert sorted(names[:, 0].tolist()) == [i for i in range(20) if i != 7]
    assert "left out: 1." in data.describe()["notice"]
    assert "row 7, column 'x'" in failure(tmp_path / "out", config(tmp_path, train))


@pytest.mark.parametrize(
    ("target", "task", "sizes", "kind"),
    [
        ("high", "multilabel", [(5,), (9,)], "halting"),
        ("high", "multilabel", [(3, 4), (5, 2)], "pondernet"),
        ("token", "classification", [(3, 2), (2, 4)], "halting"),
        ("token", "classification", [(5,), (9,)], "pondernet"),
        ("token", "classification", [(5,), (9,)], "residual"),
        ("half", "regression", [(5,), (9,)], "halting"),
        ("half", "regression", [(5,), (1,)], "fixed_time"),
    ],
)
def test_a_model_predicts_at_another_size_what_its_evaluation_scored(
    tmp_path, target, task, sizes, kind
):
    train, test = arrays(24, *sizes[0]), arrays(30, *sizes[1], seed=1)
    job = config(tmp_path, train, test, {"kind": kind}, targets=target, task=task)
    (evaluation,) = run(tmp_path / "out", job).evaluations
    model, truth = haltode.load(tmp_path / "out"), test[target]
    found = model.predict(test["x"])
    assert found.outputs.shape[:-1] == truth.shape
    torch.testing.assert_close(model.raw_module(test).detach(), found.outputs)
    if task == "regression":
        errors = found.outputs[..., 0].numpy() - truth
        assert evaluation["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)
        naive = np.sqrt(np.mean((truth - train[target].mean()) ** 2))
        assert evaluation["baseline"]["rmse"] == pytest.approx(naive, rel=1e-4)
        return
    answers = found.probabilities[..., 0].numpy() > 0.5 if task == "multilabel" else found.labels
    right = (np.array(answers) == truth).reshape(30, -1)
    assert evaluation["accuracy"] == pytest.approx(right.mean())
    assert evaluation["exact_match"] == pytest.approx(right.all(1).mean())
    commonest = np.bincount(train[target].ravel()).argmax()
    assert evaluation["baseline"]["accuracy"] == pytest.approx((truth == commonest).mean())


def test_the_command_gives_each_place_its_columns_and_a_bad_sample_its_reason(tmp_path, capsys):
    run(tmp_path / "out", config(tmp_path, arrays(24, 3, 3), targets="token"))
    x = arrays(3, 2, 4, seed=1)["x"]
    x[1, 1, 2, 0], x[2, 0, 1, 0] = np.nan, 500
    (tmp_path / "new.json").write_text(json.dumps({"X": x.tolist()}).replace("NaN", "null"))
    assert main(["predict", str(tmp_path / "out"), str(tmp_path / "new.json")]) == 0
    good, missing, far = csv.DictReader(capsys.readouterr().out.splitlines())
    alone = haltode.load(tmp_path / "out").predict(x[:1])
    for i, j in np.ndindex(2, 4):
        assert int(good[f"label_{i}_{j}"]) == alone.labels[0][i][j]
        expected = alone.probabilities[0, i, j, 2].item()
        assert float(good[f"probability_2_{i}_{j}"]) == pytest.approx(expected, rel=1e-4)
    assert (good["note"], missing["label_0_0"]) == ("", "")
    assert "missing" in missing["note"]
    assert "Far outside" in far["note"]


def test_a_file_given_to_the_command_is_read_for_the_model_that_is_set(tmp_path, capsys):
    data = config(tmp_path, arrays(24, 5), arrays(8, 7))["data"]
    keys = [f"data.test_path={data['test_path']}", "data.targets=high"]
    keys += ["Model.field=conv", "model.settle-time=5"]
    assert main(["config", data["path"], *(f"--set={key}" for key in keys)]) == 0
    proposed = configure(parse(capsys.readouterr().out.encode()))
    assert (proposed.model.is_local, proposed.optimizer.lr) == (True, 0.01)
    keys = ["data.targets=high", "model.noise=0.1", "solver.dt=0.1"]  # These go only together.
    assert main(["config", data["path"], *(f"--set={key}" for key in keys)]) == 0


def test_mistakes_in_shapes_are_explained(tmp_path):
    good, out = arrays(12, 5), tmp_path / "out"
    for train, test, keys, text in [
        (good | {"x": good["x"].swapaxes(1, 2)}, None, {}, "(rows, 5, channels) with the channels"),
        (good, good | {"x": arrays(12, 6)["x"]}, {}, "a sample has 5 places"),
        (good, arrays(12, 5, 5), {}, "all as sequences, or all as grids"),
        (good | {"half": good["half"][:, :4]}, None, {"targets": ["high", "half"]}, "each place"),
        (good, arrays(12, 6), {"model": {"field": "mlp"}}, "another size, set model.recall"),
        (good, None, {"difficulty": "token"}, "not one number for each row"),
        (good, None, {"model": {"stem": "conv"}}, "must be local throughout"),
    ]:
        assert text in failure(out, config(tmp_path, train, test, **keys))
    run(out, config(tmp_path, good))
    with pytest.raises(haltode.HaltodeError, match="takes a sequence in each row"):
        haltode.load(out).predict({"x": [1.0, 2.0]})
    with pytest.raises(haltode.HaltodeError, match=r"has 3 numbers.* takes 2"):
        haltode.load(out).predict(np.zeros((4, 5, 3)))
