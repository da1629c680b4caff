"""From a table's columns to features, targets and splits."""

import numpy as np
import pytest
import torch
from support.runs import dataset, flowers, run, write_csv

from haltode.errors import DataError


@pytest.fixture
def table(tmp_path):
    return lambda **changes: write_csv(tmp_path / "table.csv", flowers() | changes)


def test_the_splits_are_apart_and_fair_and_only_training_sets_the_scale(table):
    data = dataset(table(length=np.arange(150) + 0.5), targets="species", validation_fraction=0.25)
    scale, splits = data.signature.scale, (data.train, data.validation, data.test)
    lengths = [scale.undo(split.inputs.double().numpy())[:, 0].round(1) for split in splits]
    assert sorted(np.concatenate(lengths)) == list(np.arange(150) + 0.5)
    assert [split.targets.bincount().tolist() for split in splits] == [[30] * 3, [10] * 3, [10] * 3]
    assert (scale.mean[0], scale.std[0]) == pytest.approx((lengths[0].mean(), lengths[0].std()))
    assert scale.mean[0] != pytest.approx(75)
    assert (data.train.targets == torch.tensor(lengths[0] - 0.5) % 3).all()


def test_the_data_has_a_seed_of_its_own_and_may_have_a_test_file(table, tmp_path):
    path = table()
    one, again, other = (dataset(path, targets="species", seed=seed).test for seed in (1, 1, 2))
    assert torch.equal(one.inputs, again.inputs)
    assert not torch.equal(one.inputs, other.inputs)
    reordered = {name.upper(): cells for name, cells in reversed(flowers(9).items())}
    test_path = str(write_csv(tmp_path / "test.csv", reordered))
    data = dataset(path, targets="species", test_path=test_path)
    assert (len(data.train), data.test.targets.tolist()) == (150, [0, 1, 2] * 3)


def test_text_becomes_categories_unless_it_names_every_row(table):
    path = table(id=[f"plant-{i}" for i in range(150)], constant=[0.1] * 150)
    with pytest.raises(DataError, match=r"'id'.*150 different.*data\.ignore"):
        dataset(path, targets="species")
    data = dataset(path, targets="species", ignore="ID")
    assert data.signature.features[2].categories == ["north", "south"]
    assert (data.train.inputs[:, 2:4].sum(1) == 1).all()
    assert data.train.inputs[:, 4].abs().max() < 1e-6
    assert dataset(path, targets="species", features=["width"]).signature.shape == [1]


def test_numbers_may_be_declared_categories_and_a_stray_mark_is_pointed_out(table):
    path = table(site=["1", "2", "3+"] * 50, species=["a", "b", "b."] * 50)
    data = dataset(path, targets="species", categorical="site")
    assert data.signature.features[2].categories == ["1", "2", "3+"]
    assert "'b' and 'b.' are taken as different" in data.describe()["notice"]


def test_labels_that_differ_in_case_are_one_unless_the_config_says(table):
    path = table(species=["aa", "Aa", "Aa", "b", " b "] * 30)
    data = dataset(path, targets="species")
    assert data.signature.labels == ["Aa", "b"]
    assert "'aa' and 'Aa' are taken as the same" in data.describe()["notice"]
    assert dataset(path, targets="species", case_sensitive=True).signature.classes == 3


@pytest.mark.parametrize(
    ("cells", "keys", "task", "labels"),
    [
        (["1", "5.0", "-2"], {}, "classification", [-2, 1, 5]),
        (["007", "7", "12"], {}, "classification", ["007", "12", "7"]),
        (["TRUE", "FALSE", "TRUE"], {}, "classification", ["FALSE", "TRUE"]),
        (["1", "5", "-2"], {"task": "regression"}, "regression", None),
        (["1", "5", "-2"], {"loss": {"task": "mse"}}, "regression", None),
        (["0.5", "1", "0"], {}, "regression", None),
        (["0.5", "1", "0"], {"loss": {"task": "binary_cross_entropy"}}, "multilabel", None),
        (range(50), {}, "regression", None),
        (range(50), {"loss": {"task": "cross_entropy"}}, "classification", list(range(50))),
    ],
)
def test_the_task_follows_from_the_config_or_else_the_targets(table, cells, keys, task, labels):
    signature = dataset(table(y=list(cells) * (150 // len(cells))), **keys).signature
    assert (signature.task, signature.labels) == (task, labels)


@pytest.mark.parametrize(
    ("changes", "keys", "words"),
    [
        ({}, {}, "data.targets. Its columns are 'length', 'width'"),
        ({"y": [0.5] * 149 + ["O.5"]}, {}, "row 151, column 'y': 'O.5'"),
        ({"y": [0, 1, 1.5] * 50}, {"task": "classification"}, "row 4.*1.5 is not a class"),
        ({"y": [f"{i} kg" for i in range(150)]}, {}, "150 different labels"),
        ({"y": [0, 2] * 75}, {"task": "multilabel"}, "row 3.*2 is not a probability"),
        ({"y": [0.5] * 150}, {"targets": ["y", "width"], "task": "distribution"}, "add up to"),
        ({}, {"targets": ["site", "species"]}, "'site'.*is text"),
        ({}, {"targets": "species", "features": "Species"}, "is a target"),
        ({"width": [""] * 150}, {"targets": "species", "missing": "mean"}, "'width' is empty"),
        ({"width": [""] * 150}, {"targets": "species", "missing": "drop"}, "Every row"),
    ],
    ids=lambda x: x[:30] if isinstance(x, str) else "",
)
def test_columns_that_cannot_be_learned_say_why(table, changes, keys, words):
    with pytest.raises(DataError, match=words):
        dataset(table(**changes), **keys)


@pytest.mark.parametrize("keys", [{}, {"task": "multilabel"}])
def test_true_and_false_are_labels_that_stand_alone(table, keys):
    path = table(a=["TRUE", "false", "TRUE"] * 50, b=["no", "no", "Yes"] * 50)
    data = dataset(path, targets=["a", "b"], test_fraction=0, **keys)
    assert (data.signature.task, data.train.targets.sum(0).tolist()) == ("multilabel", [100, 50])


def test_the_marks_of_a_missing_value_may_be_replaced(table):
    path = table(site=["NA", "EU", "\\N"] * 50, width=["<NA>", 1, 1, 2, 2] * 30)
    keys = {"targets": "species", "missing": "drop", "test_fraction": 0}
    usual, own = dataset(path, **keys), dataset(path, na_values=["<NA>", "\\N"], **keys)
    assert (usual.signature.features[2].categories, len(usual.train)) == (["\\N", "EU"], 80)
    assert "\\N is taken as text" in usual.describe()["notice"]
    assert (own.signature.features[2].categories, len(own.train)) == (["EU", "NA"], 80)


def test_missing_values_may_be_dropped_or_given_the_training_mean(table):
    path = table(width=["", 1, 3] * 50, species=["?", *flowers()["species"][1:]])
    keys = {"targets": "species", "test_fraction": 0, "normalize": False}
    dropped, filled = (dataset(path, missing=how, **keys) for how in ("drop", "mean"))
    assert (len(dropped.train), len(filled.train)) == (100, 149)
    assert "left out: 50." in dropped.describe()["notice"]
    assert filled.train.inputs[:, 1].unique().tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("task", "score"),
    [("regression", "rmse"), ("multilabel", "accuracy"), ("distribution", "accuracy")],
)
def test_each_task_is_learned_with_its_default_loss(tmp_path, task, score):
    a, b = np.random.default_rng(0).uniform(-1, 1, (2, 400))
    p = 1 / (1 + np.exp(-4 * a * b))
    first, second = {
        "regression": (1e6 + 100 * a * b, a),
        "multilabel": (1 * (a * b > 0), 1 * (a > 0)),
        "distribution": (p.round(2), (1 - p).round(2)),
    }[task]
    path = write_csv(tmp_path / "table.csv", {"a": a, "b": b, "first": first, "second": second})
    config = {
        "data": {"path": str(path), "targets": ["first", "second"], "task": task},
        "model": {"dim": 16},
        "optimizer": {"lr": 0.02, "schedule": "cosine"},
        "train": {"epochs": 100, "eval_every": 100, "batch_size": 320},
    }
    (evaluation,) = run(tmp_path, config).evaluations
    # The mean alone would be wrong by 24, and a guess right half the time.
    assert evaluation[score] < 3 if task == "regression" else evaluation[score] > 0.9


@pytest.mark.parametrize(
    ("name", "cells", "kept"),
    [
        ("No.", range(1, 151), False),
        ("Lfd. Nummer", range(1001, 1151), False),
        ("specimen", [i + i // 7 for i in range(150)], False),
        ("specimen", np.random.default_rng(0).permutation(150), False),
        ("born", range(1850, 2000), True),
        ("day", range(150), True),
        ("mass", range(0, 1500, 10), True),
        ("id", [*range(149), 0], True),
    ],
)
def test_a_column_that_counts_the_rows_is_no_feature_unless_it_is_listed(table, name, cells, kept):
    path = table(**{name: cells})
    data = dataset(path, targets="species")
    assert (name in [feature.name for feature in data.signature.features]) == kept
    assert (f"{name!r} counts the rows" in data.describe()["notice"]) != kept
    assert dataset(path, targets="species", features=[name, "width"]).signature.shape == [2]
