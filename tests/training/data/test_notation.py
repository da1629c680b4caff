"""A model reads later files as it read the one that it was trained on."""

import json

import numpy as np
import pytest
import safetensors.torch
from support.runs import run
from torch.testing import assert_close

import haltode
from haltode.errors import DataError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # These tiny files have many.


@pytest.fixture
def file(tmp_path):
    def file(text, name="new.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return file


@pytest.fixture
def train(tmp_path, file):
    def train(text, **keys):
        data = {"path": str(file(text, "train.csv")), "test_fraction": 0} | keys
        model = {"kind": "trajectory"} if "time" in keys else {"dim": 4}
        run(tmp_path, {"data": data, "model": model, "train": {"max_steps": 1, "device": "cpu"}})
        return haltode.load(tmp_path)

    return train


def assert_same(model, one, other):
    assert_close(model.predict(one).outputs, model.predict(other).outputs, rtol=0, atol=0)


@pytest.mark.parametrize(("y", "keys"), [("1", {"decimal": "comma"}), ("0,5", {})])
def test_the_decimal_mark_is_kept_whether_it_was_set_or_seen(train, file, y, keys):
    model = train(f"income\tkids\ty\n9.500\t2\t{y}\n12.250\t1\t2\n", **keys)
    path = file("income\tkids\n9.500\t2\n")
    assert_same(model, path, [[9500, 2]])
    assert_close(model.predict(path, decimal="point").outputs, model.predict([[9.5, 2]]).outputs)
    assert_same(model, file("income\tkids\n9.5\t2\n"), [[9.5, 2]])


@pytest.mark.parametrize("names", [(400, 500, 600), (1, 2, 3), (0, 1, 2), (0.5, 1.5, 2.5)])
def test_columns_that_are_named_by_numbers_are_matched_by_name(train, file, names):
    a, b, c = names
    model = train(f"{a},{b},{c},y\n0.1,0.2,0.3,0.5\n0.4,0.6,0.9,1.5\n")
    assert_same(model, file(f"{c},{b},{a}\n0.1,0.5,0.9\n"), [[0.9, 0.5, 0.1]])
    assert_same(model, file(f"0.1,{a},0.9\n"), [[0.1, a, 0.9]])
    with pytest.raises(DataError, match=f"the column '{a}', which"):
        model.predict(file(f"{c},{b},77\n0.1,0.5,0.9\n"))


def test_a_model_that_had_no_header_takes_no_row_for_one(train, file):
    model = train("0.1,0.2,0.5\n0.4,0.6,1.5\n", targets="3")
    assert_same(model, file("2,1\n3,4\n"), [[2, 1], [3, 4]])


def test_the_marks_of_a_missing_value_are_kept(train, file):
    text = "region,x,y\nNA,1,0.5\nEU,-999,1.5\nNA,3,2.5\nEU,void,0.5\n"
    model = train(text, na_values=[-999, "void"], missing="mean")
    expected = {"region": ["NA", "EU", "NA"], "x": [2, 2, 2]}
    assert_same(model, file("region,x\nNA,void\nEU,-999.0\nNA,\n"), expected)
    assert_same(model, expected | {"x": [-999, 2, np.nan]}, expected)
    with pytest.raises(DataError, match=r"'NA' is not a finite number.*data\.na_values"):
        model.predict(file("region,x\nEU,NA\n"))


def test_dates_keep_their_order_and_are_never_mixed_with_numbers(train, file):
    model = train("t,y\n30.01.2025,1\n31.01.2025,2\n01.02.2025,4\n", time="t")
    expected = {"t": ["2025-03-01", "2025-03-02"], "y": [10, None]}
    for first, second in (("01.03.2025", "02.03.2025"), (20250301, 20250302)):
        assert_same(model, file(f"t,y\n{first},10\n{second},\n"), expected)
    assert_same(model, expected | {"t": [1740787200, 1740873600]}, expected)
    with pytest.raises(DataError, match=r"plain numbers.*Write them as dates"):
        model.predict(file("t,y\n45717,10\n45727,\n"))


def test_a_model_saved_without_its_notation_reads_times_as_it_did(train, file, tmp_path):
    text = "t,y\n20250130,1\n20250131,2\n20250201,4\n"
    model, old = train(text, time="t", time_format="number"), tmp_path / "old.safetensors"
    with safetensors.safe_open(tmp_path / "model.safetensors", "pt") as saved:
        metadata = saved.metadata()
    signature, config = json.loads(metadata["signature"]), json.loads(metadata["config"])
    del signature["notation"], config["data"]["time_format"], config["data"]["na_values"]
    metadata |= {"signature": json.dumps(signature), "config": json.dumps(config)}
    safetensors.torch.save_file(model.module.state_dict(), old, metadata)
    predicted = haltode.load(old).predict(file(text))
    assert predicted.halt_time.tolist() == pytest.approx([71] * 3)
    assert_close(predicted.outputs, model.predict(file(text)).outputs)
    with pytest.raises(DataError, match="Write them as plain numbers"):
        model.predict(file("t,y\n2025-01-30,1\n2025-01-31,\n"))
