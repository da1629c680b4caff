"""Users' files: CSV as it is really saved, Parquet and NPZ."""

import gzip
import io
import re
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.runs import dataset, flowers, write_csv
from torch.testing import assert_close

from haltode.errors import DataError
from haltode.training.data import delimited
from haltode.training.data.readers import read_file
from haltode.training.data.table import Reading
from haltode.training.data.times import read_times

CLEAN = """mass,depth,kind
1200.5,-0.25,café
3400,0.5,tea
560.75,0.125,café
7800.25,1.75,tea
"""
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def read(tmp_path, content, decimal=None, wanted=("kind",)):
    path = tmp_path / "data.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_file(path, wanted, Reading(decimal))[0]


def numbers(table, name):
    return table.numbers(table.find(name, "It"))[:, 0].tolist()


def workbook(frame, title=None):
    with pd.ExcelWriter(content := io.BytesIO()) as writer:
        frame.to_excel(writer, sheet_name="Data", index=False, startrow=2 if title else 0)
        pd.DataFrame({"other": [1]}).to_excel(writer, sheet_name="Notes")
        if title:
            writer.sheets["Data"]["A1"] = title
    return content.getvalue()


SAVED = {
    "clean": CLEAN,
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16 without a BOM": CLEAN.encode("utf-16-le"),
    "DOS": (CLEAN + "\x1a").encode("cp1252"),
    "units": CLEAN.replace("kind\n", "kind\nkg,m,-\n"),
    "ANSI": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "padded with NUL": CLEAN.replace("tea", "tea\0", 1),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "bars": CLEAN.replace(",", " | "),
    "aligned": CLEAN.replace(",", "   "),
    "decimal commas": EUROPEAN,
    "sep line": "sep=;\n" + EUROPEAN,
    "grouped": CLEAN.replace("1200.5", '"1,200.5"').replace("3400", '"3,400"'),
    "grouped by points": EUROPEAN.replace("1200", "1.200").replace("3400", "3.400"),
    "grouped by spaces": EUROPEAN.replace("1200", "1\xa0200").replace("3400", "3 400"),
    "dressed": CLEAN.replace("3400", "$3400").replace("-", "−"),
    "percent": re.sub(r"[-.\d]+(?=,[ct])", lambda x: f"{float(x[0]):.1%}", CLEAN),
    "spaces before quotes": re.sub(r",([^,\n]+)", r', "\1"', CLEAN),
    "quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "header case": CLEAN.replace("mass,depth,kind", " Mass ,DEPTH,Kind"),
    "empty rows": "\n,,\n" + CLEAN.replace("\n", "\n\n,,\n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "titles": "Drinks of each kind, by mass\nkind,,\n\n" + CLEAN,
    "comments": "# made today\n# " + CLEAN,
    "NumPy's header": "# " + CLEAN.replace(",", " "),
    "total": CLEAN + "12961.5,2.125,Total\n",
    "workbook": workbook(pd.read_csv(io.StringIO(CLEAN))),
    "workbook with a title": workbook(pd.read_csv(io.StringIO(CLEAN)), "Drinks"),
    "header again": CLEAN.replace("560", "mass,depth,kind\n560"),
    "index": pd.read_csv(io.StringIO(CLEAN)).to_csv(),
}


@pytest.mark.parametrize("wanted", [(), ("kind",), ("mass", "depth")])
@pytest.mark.parametrize("how", SAVED)
def test_a_csv_as_people_save_it_reads_like_a_clean_one(tmp_path, how, wanted):
    table = read(tmp_path, SAVED[how], wanted=wanted)
    assert len(table.columns) == 3
    assert numbers(table, "mass") == [1200.5, 3400, 560.75, 7800.25]
    assert numbers(table, "depth") == [-0.25, 0.5, 0.125, 1.75]
    values, codes = table.text(table.find("kind", "It"))
    assert (values, codes.tolist()) == (["café", "tea"], [0, 1, 0, 1])


@pytest.mark.parametrize("content", ['x,kind\n"1,250",a\n7,b\n', "x;kind\n1.250;a\n7;b\n"])
def test_a_number_that_reads_both_ways_is_never_guessed(tmp_path, content):
    with pytest.raises(DataError, match=r"row 2, column 'x'.*1250 with.*data\.decimal"):
        numbers(read(tmp_path, content), "x")
    both = {numbers(read(tmp_path, content, mark), "x")[0] for mark in ("point", "comma")}
    assert both == {1.25, 1250}


def test_another_column_can_settle_the_decimal_mark(tmp_path):
    assert numbers(read(tmp_path, "x\ty\tkind\n1.250\t0,5\ta\n"), "x") == [1250]
    assert numbers(read(tmp_path, "x;y;kind\n1.250;0.5;a\n"), "x") == [1.25]


@pytest.mark.parametrize("rows", [0, 300_000])
def test_the_only_accent_may_be_the_last_byte(tmp_path, rows):
    content = ("x,kind\n" + "1,a\n" * rows + "2,café").encode("cp1252")
    assert read(tmp_path, content).text("kind").values[-1] == "café"


@pytest.mark.parametrize("separator", ",;")
def test_a_file_reads_the_same_wherever_its_sample_and_blocks_end(tmp_path, monkeypatch, separator):
    odd = ["", "x,kind", "7", '8, "q"', '9,"a\n1,b\nc"', '"1",""""', ",", "2,é\r3,b", "4,,,,"]
    lines = [line for i, one in enumerate(odd) for line in (*[f"{i},plain"] * 7, one)]
    content = "\n".join(["x,kind", *lines]).replace(",", separator)
    whole = read(tmp_path, content)
    assert len(whole) == 9 * 7 + 7
    monkeypatch.setattr(delimited, "_BLOCK", 64)
    for size in (20, 130, 333):
        monkeypatch.setattr(delimited, "_SAMPLE", size)
        table = read(tmp_path, content)
        assert (table.rows.tolist(), table.notices) == (whole.rows.tolist(), whole.notices)
        assert all(list(table.cells(x)) == list(whole.cells(x)) for x in ("x", "kind"))
        with pytest.raises(DataError, match="row 75, column 2: a quote opens"):
            read(tmp_path, content + f'\n1{separator}"open\n')


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        ("$100\n¥100\n€100\n$5", r"row 3.*'¥100' is not in \$.*skip_rows: \[3, 4\]"),
        ("5%\n7\n6%", "row 3.*'7' is not in %"),
        ("5\n7%\n6", "row 2.*'5' is not in %"),
        ("5 €\n7 £\n6 €", "row 3.*'7 £' is not in €"),
        ("5\n$7€\n6", "row 3.*is not a finite number"),
    ],
)
def test_two_units_are_not_one_quantity(tmp_path, cells, words):
    with pytest.raises(DataError, match=words):
        numbers(read(tmp_path, f"x\n{cells}\n", wanted=["x"]), "x")


def test_nothing_is_the_same_in_every_unit(tmp_path):
    assert numbers(read(tmp_path, "x\n5%\n0\nNA\n"), "x")[:2] == [0.05, 0]


@pytest.mark.parametrize("floors", ["1,2", "0,5"])
def test_a_point_between_commas_stays_a_decimal_point(tmp_path, floors):
    assert numbers(read(tmp_path, f'floors,x\n"{floors}",1.250\n3,2.500\n'), "x") == [1.25, 2.5]


def test_a_list_does_not_settle_the_decimal_mark(tmp_path):
    with pytest.raises(DataError, match=r"`data\.decimal: point`"):
        numbers(read(tmp_path, "floors\tx\n1,2\t1.250\n3\t2.500\n"), "x")


def test_a_workbook_has_the_cells_of_its_csv(tmp_path):
    frame = pd.DataFrame(
        {
            "day": pd.date_range("2025-03-01 06:00", periods=3, freq="18h"),
            "x": [1.125, None, 2.375],
            "code": ["007", "012", "7"],
            "ok": [True, False, True],
        }
    )
    table = read(tmp_path, workbook(frame, "Log"), decimal="comma")
    assert "first sheet, 'Data'" in table.source
    assert table.rows.tolist() == [4, 5, 6]
    assert numbers(table, "x")[::2] == [1.125, 2.375]
    assert np.diff(read_times(table, "day").values).tolist() == [18 * 3600] * 2
    assert list(table.cells("code")) == ["007", "012", "7"]
    assert list(table.cells("ok")) == ["TRUE", "FALSE", "TRUE"]


@pytest.mark.slow
def test_a_wide_file_is_read_within_a_small_address_space(tmp_path):
    values = np.random.default_rng(0).normal(size=(200, 3000))
    np.savetxt(path := tmp_path / "wide.csv", values, "%.6f", ",")
    code = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))\n"
        "from haltode.training.data.readers import Reading, read_file\n"
        "(table,) = read_file(sys.argv[1], [], Reading())\n"
        "assert 'torch' not in sys.modules\n"
        "print(sum(table.numbers(name).sum() for name in table.columns))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, path])
    assert float(printed) == pytest.approx(values.round(6).sum())


def test_one_very_wide_row_is_refused_before_it_pads_the_others(tmp_path):
    with pytest.raises(DataError, match="has 20,001 cells"):
        read(tmp_path, "x,kind\n" + "1,a\n" * 20_000 + "," * 20_000)


def test_without_a_header_the_columns_are_numbered(tmp_path):
    table = read(tmp_path, CLEAN.partition("\n")[2], wanted=["3"])
    assert (table.named, numbers(table, "2")) == (False, [-0.25, 0.5, 0.125, 1.75])
    with pytest.raises(DataError, match="no header row, so its columns are called 1 to 3"):
        table.find("kind", "It")


def archive():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as packed:
        packed.writestr("data.csv", CLEAN)
    return content.getvalue()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("Title\n\n" + CLEAN.replace("3400", "34oo"), "row 5, column 'mass': '34oo' is not a"),
        (CLEAN.replace("3400", "inf"), "row 3, column 'mass': 'inf' is not a finite"),
        (CLEAN.replace("3400", "34_00"), "row 3, column 'mass'"),
        (CLEAN.replace("3400", "1e999"), "row 3, column 'mass'"),
        (CLEAN.replace("0.125", "NA"), "row 4, column 'depth': the value is missing"),
        (CLEAN.replace("0.125", '"0,125"'), "row 4, column 'depth'.*decimal point, like"),
        (CLEAN.replace("0.125", "0,125"), "row 4, column 4: 'café' is beyond the 3 columns"),
        (CLEAN.replace(",1.75,tea", ""), "row 5, column 'kind': the value is missing"),
        (CLEAN.replace("3400", '"3400'), "row 3, column 1: a quote opens"),
        (CLEAN.replace("0.5,tea", '0.5, "tea'), "row 3, column 3: a quote opens"),
        (CLEAN.replace("tea", '"tea'), "row 3, column 3: a quote opens"),
        (SAVED["quoted"].replace('tea"', "tea", 1), "row 3, column 3: a quote opens"),
        (SAVED["quoted"][:-3], "row 5, column 3: a quote opens"),
        (CLEAN.replace("tea", '"tea', 1) + "1,2,tea\n" * 20_000, "row 3, column 3: a quote opens"),
        (CLEAN.replace("depth", "mass"), "two columns called 'mass'"),
        (CLEAN.replace("kind", "kinds"), "data.targets names the column 'kind'.*mean 'kinds'"),
        (CLEAN.replace("tea", "café"), "fewer than two classes"),
        ("mass,depth,kind\n", "no rows below it"),
        ("\n\n", "has no rows"),
        (b"\x89PNG\r\n\x1a\n\0\0\0", "not CSV, a workbook, Parquet or NPZ"),
        (b"PAR1 cut short", "damaged Parquet"),
        (b"PK\3\4 cut short", "is damaged"),
        (archive(), "If it is an archive, unpack it"),
        (b"\xd0\xcf\x11\xe0 cut short", "not a workbook that can be read"),
    ],
    ids=lambda x: x[:30] if isinstance(x, str) and "\n" not in x else "",
)
def test_a_bad_cell_or_file_is_named(tmp_path, content, words):
    path = tmp_path / "data.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(DataError, match=words) as caught:
        dataset(path, targets="kind")
    assert str(path) in str(caught.value)


def test_quotes_may_hold_lines_separators_and_quotes(tmp_path):
    content = 'x,kind\n1,"a,\r\n""b"",""\nc" \n2,5" nail\n3,"big" nail\n4,""\n'
    assert read(tmp_path, content).text("kind").values == [
        'a,\r\n"b","\nc',
        '5" nail',
        "big nail",
        "",
    ]


@given(st.text('01,;. \t"#\n\rae-', max_size=60))
def test_any_text_is_a_table_or_a_data_error(tmp_path_factory, text):
    try:
        table = read(tmp_path_factory.getbasetemp(), text, wanted=["a"])
        assert all(len(table.numbers(name)) == len(table) for name in table.columns)
    except DataError:
        return


def test_every_format_gives_the_same_dataset(tmp_path):
    columns = flowers()
    frame = pd.DataFrame(columns, index=np.arange(150) ** 2).astype({"species": "category"})
    frame.to_parquet(tmp_path / "table.parquet")
    np.savez_compressed(tmp_path / "table.npz", **columns)
    csv = dataset(write_csv(tmp_path / "table.csv", columns), targets="species")
    for name in ("table.parquet", "table.npz"):
        other = dataset(tmp_path / name, targets="species")
        assert other.signature == csv.signature
        assert_close(vars(other.train), vars(csv.train), rtol=0, atol=0)


def test_parquet_has_lists_and_nulls(tmp_path):
    frame = pd.DataFrame({"x": [[1.0, 2], [3, 4], [5, 7]], "y": pd.array([1, None, 2], "Int64")})
    frame.to_parquet(path := tmp_path / "table.parquet")
    with pytest.raises(DataError, match="row 1, column 'y': the value is missing"):
        dataset(path)
    data = dataset(path, missing="drop", test_fraction=0, normalize=False)
    assert sorted(data.train.inputs.tolist()) == [[1, 2], [5, 7]]


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_an_npz_may_have_images_and_its_own_test_set(tmp_path, axes):
    images, labels = torch.randint(256, (9, 3, 8, 6), dtype=torch.uint8), np.arange(9) % 3
    x, path = images.permute(axes).numpy(), tmp_path / "images.npz"
    np.savez(path, x_train=x[:6], y_train=labels[:6, None], x_test=x[6:], y_test=labels[6:, None])
    data = dataset(path)
    assert (data.signature.shape, data.signature.labels, len(data.train)) == (
        [3, 8, 6],
        [0, 1, 2],
        6,
    )
    assert_close(data.test.inputs, images[6:])


def test_an_array_that_is_no_column_can_be_ignored(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=np.ones((9, 2)), y=np.arange(9) % 2, names=["a", "b"])
    with pytest.raises(DataError, match=r"'names'.*has 2 for 9.*data\.ignore"):
        dataset(path)
    assert dataset(path, ignore="names").signature.shape == [2]


def test_an_npz_is_never_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    np.savez(path := tmp_path / "objects.npz", x=np.ones(2), y=np.array([Trap(), Trap()]))
    with pytest.raises(DataError, match="Python objects"):
        dataset(path)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("word", "encoding"), [("north", "ascii"), ("côte", "utf-8"), ("côte", "cp1252")]
)
def test_only_a_file_that_is_not_utf_8_is_said_to_be(tmp_path, word, encoding):
    (path := tmp_path / "a.csv").write_text("x;site\n" + f"1,5;{word}\n" * 200, encoding)
    (table,) = read_file(path, [], Reading())
    assert table.text("site").values == [word]
    assert any("Windows-1252" in notice for notice in table.notices) == (encoding == "cp1252")
