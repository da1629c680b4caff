"""A row is left out only if it cannot be data. Any other doubt is an error with a way out."""

import csv
import re

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet
from support.runs import dataset

from haltode.errors import DataError
from haltode.training.data.readers import read_file
from haltode.training.data.table import Reading

ROWS = "a,1,10\nb,2,30\na,4,20\nb,5,60\n"
SHEET = "kind,x,y\n" + ROWS


@pytest.fixture
def read(tmp_path):
    def read(content, wanted=("y",), **options):
        path = tmp_path / "data.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_file(path, wanted, Reading(**options), "it")[0]

    return read


def cells(table):
    return {name: list(table.cells(name)) for name in table.columns}


CELLS = {"kind": [*"abab"], "x": [*"1245"], "y": ["10", "30", "20", "60"]}


@pytest.mark.parametrize("wanted", [(), ("kind",), ("y",)])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (SHEET + "Total,12,120\n", "Row 6 of it ('Total') is taken for the sum"),
        (SHEET + "Yhteensä,12,120\n", "is taken for the sum"),
        (SHEET + "TOTAL:,,120\n", "Row 6 of it ('TOTAL:')"),
        (SHEET + ",Total,120\n", "Row 6 of it ('Total')"),
        (SHEET.replace("y\n", "y\n,kg,1/s\n"), "Row 2 of it ('kg') is taken for units"),
        (SHEET.replace("y\n", "y\n[-],[°C],%\n"), "taken for units"),
        (SHEET.replace("y\n", "y\n,(mg/dL),[m2]\n"), "taken for units"),
        (SHEET.replace("y\n", "y\n,,m s^-2\n"), "taken for units"),
        (SHEET.replace("y\n", "y\n,-,-\n"), "taken for units"),
        ("My data\n" + SHEET, "Row 1 of it ('My data') is taken for a title"),
        ("2024\n\nBy us,,\n" + SHEET, "a title, and left out, with 1 more, up to row 3"),
        (SHEET.replace("30\n", "30\nkind,x,y\n"), "Row 4 of it ('kind') is taken for the header"),
        (",kind,x,y\n0,a,1,10\n1,b,2,30\n0,a,4,20\n1,b,5,60\n", "taken for an index"),
        ("Unnamed: 0,kind,x,y\n0,a,1,10\n1,b,2,30\n0,a,4,20\n1,b,5,60\n", "taken for an index"),
        ("kind,Unnamed: 0,x,y\na,0,1,10\nb,1,2,30\na,2,4,20\nb,3,5,60\n", "Column 2 of it"),
        ('"kind" "x" "y"\n"1" "a" 1 10\n"2" "b" 2 30\n"3" "a" 4 20\n"9" "b" 5 60\n', "an index"),
        ('"kind";"x";"y"\n"p";"a";1;10\n"q";"b";2;30\n"r";"a";4;20\n"s";"b";5;60', "an index"),
    ],
)
def test_what_cannot_be_data_is_left_out_with_a_notice(read, content, words, wanted):
    table = read(content, wanted)
    assert cells(table) == CELLS
    assert words in " ".join(table.notices)


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        (SHEET + "Total,12,120\nAverage,3,30\n", [6, 7]),
        (SHEET + "Mean,3,30\n", [6]),
        (SHEET + "Total,12,30\n", [6]),
        (SHEET + "Total,12.01,120.1\n", [6]),
        (SHEET.replace("y\n", "y\nTotal,12,120\n"), [2]),
        (SHEET.replace("30\n", "30\nSubtotal,3,40\n") + "Subtotal,9,80\n", [4, 7]),
        (SHEET.replace("30\n", "30\nMay Total,3,40\n") + "Grand Total,12,120\n", [4, 7]),
        (SHEET + "Source: the lab\n", [6]),
        (SHEET.replace("30\n", "30\n# checked\n") + "# twice\n", [4, 7]),
        (SHEET + "Made by us, today, with care, and pride\n", [6]),
        (SHEET.replace("y\n", "y\n,furlongs,firkins\n"), [2]),
        ("c,7,70\nd,8,80\n" + SHEET, [1, 2]),
    ],
)
def test_a_doubtful_row_is_an_error_whose_way_out_works(tmp_path, content, rows):
    (path := tmp_path / "data.csv").write_text(content)
    with pytest.raises(
        DataError, match=rf"row {rows[0]}\b.*`data.skip_rows: {re.escape(str(rows))}`"
    ):
        dataset(path, targets="y")
    data = dataset(path, targets="y", skip_rows=rows, test_fraction=0)
    assert data.signature.labels == [10, 20, 30, 60]
    assert f"leaves out {len(rows)} of the rows" in data.describe()["notice"]


def test_the_way_out_keeps_the_rows_that_are_skipped_already(read):
    with pytest.raises(DataError, match=r"`data.skip_rows: \[2, 6\]`"):
        read(SHEET + "c,7,oops\n", skip_rows=[2]).numbers("y")
    with pytest.raises(DataError, match="names row 9, and it has the rows 1 to 5"):
        read(SHEET, skip_rows=[9])


def test_each_file_and_format_has_its_own_rows_to_skip(tmp_path):
    pd.DataFrame({"x": [1.0, 2, 3], "y": [0.5, 9.5, 1.5]}).to_parquet(
        path := tmp_path / "a.parquet"
    )
    (test := tmp_path / "test.csv").write_text("x,y\n4,2.5\nSource: us\n")
    keys = {"test_path": str(test), "skip_rows": 1, "normalize": False}
    with pytest.raises(DataError, match=r"`data.test_skip_rows: \[3\]`"):
        dataset(path, **keys)
    data = dataset(path, test_skip_rows=[3], **keys)
    assert (sorted(data.train.inputs.tolist()), data.test.inputs.tolist()) == ([[1], [3]], [[4]])


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    "content",
    [
        'date,level\n"Feb 1, 2025",0.1\n"Feb 2, 2025",0.2\n"Feb 3, 2025",\n"Feb 4, 2025",\n',
        "name,height\nAnna,160\nBen,180\nMax,170\n",
        "name,height\nAnna,160\nBen,180\nMax,180\n",
        "title,budget\n300,65\n1917,95\nTotal Recall,65\n2012,200\n",
        "dose,response\n10mg,1\n20mg,2\n40mg,3\nmax,4\n",
        "firm,sales,staff\nShell,380,90\nBP,240,67\nTotal,260,101\n",
        "firm,sales,staff\nShell,380,90\nTotal,,101\nBP,240,67\n",
        "word,length\nminimum,7\ncat,3\ntotal,5\nmean,4\n",
        "word\ncat\nword\ntotal\n",
        "patient,height\n# 101,160\n# 102,181\n103,179\n",
        "age,married,approved\n34,N,N\n29,Y,N\n51,N,N\n",
        "state,2021,2022\nS1,1.5,2.5\n",
        "2021,2022,2023\n1.5,2.5,7\n3.5,4.5,2\n",
        "country,1990,1995,2003\nA,1.5,2.5,3\nB,2,3,4\n",
        "sample,400,410,420\na,0.5,0.2,0.1\nb,0.3,0.2,0.4\n",
        "0,1,2\n0,1,2\n3,4,4\n7,1,3\n",
        "full name\nJohn Smith\nAnn Lee\n",
        "item,price\nTea,2\nCake,3\nAll day breakfast,5\n",
        "# of rooms,price\n3,100\n4,150\n",
        "step,value\n1,1\n2,2\n3,3\n",
        "grade,score\nlow,4\naverage,5\nhigh,6\n",
        "sex,mass\nm,\nf,60\nm,70\n",
    ],
)
def test_every_row_and_heading_of_an_ordinary_table_is_kept(read, content, named):
    header, *rows = csv.reader(content.splitlines())
    table = read(content, header[-1:] if named else ())
    assert cells(table) == dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))


@pytest.mark.parametrize("content", ["Sales, Q1\nx,y\n1,2\n3,4\n", "Lab data\nx y\n1 2\n3 4\n"])
def test_a_title_as_wide_as_the_header_is_settled_by_a_name_or_a_question(read, content):
    with pytest.raises(DataError, match=r"row 2.*header.*skip_rows: \[1\].*skip_rows: \[2\]"):
        read(content, ())
    expected = {"x": ["1", "3"], "y": ["2", "4"]}
    assert cells(read(content, ["y"])) == cells(read(content, (), skip_rows=[1])) == expected


def test_numbers_in_order_are_data_if_the_other_rows_are_like_them(read):
    assert len(read("A,1990,1991\nB,1950,1960\nC,1970,1999\n", ())) == 3
    assert len(read("A,1,2,3\nB,5,1,7\n", ())) == 2


def test_a_value_that_spells_a_wanted_name_is_no_header(read):
    assert len(read("age,married,approved\n34,N,N\n29,Y,N\n51,N,N\n", ["y"])) == 3
    assert len(read("colour,ok\nred,N\nblue,Y\ngreen,N\n", ["y"])) == 3


@pytest.mark.parametrize(
    "first", ["Blank,<0.1", "S0,unknown", ",unknown", ",(500)", "S0,kg", ",3.o"]
)
def test_a_first_row_that_could_be_data_is_no_row_of_units(read, first):
    with pytest.raises(
        DataError, match=f"row 2, column 'lead': '{re.escape(first.split(',')[1])}'"
    ):
        read(f"sample,lead\n{first}\nS1,0.4\nS2,0.6\n").numbers("lead")


def test_a_missing_value_in_a_single_column_is_a_row(read):
    assert cells(read('temp\n1\n""\n\n3\n')) == {"temp": ["1", "", "3"]}


@pytest.mark.parametrize("first", ["5.1,3.5,", "5.1,3.5", "5.1", ",3.5,"])
def test_a_short_first_row_of_numbers_is_no_title(read, first):
    table = read(f"{first}\n4.9,3.0,1\n4.7,3.2,0\n", ["3"])
    assert (table.named, cells(table)["3"]) == (False, ["", "1", "0"])


@pytest.mark.parametrize("wanted", [(), ("response",)])
@pytest.mark.parametrize("quote", ["", '"'])
def test_an_extra_cell_in_every_row_moves_no_column(read, wanted, quote):
    content = "id;dose;response\n1;40;0.31;2021\n2;55;0.47;2019\n"
    with pytest.raises(DataError, match="row 2, column 4: '2021' is beyond the 3 columns"):
        read(re.sub(r"[^;\n]+", rf"{quote}\g<0>{quote}", content), wanted)


def test_a_clean_file_has_no_notice(read):
    assert read(SHEET).notices == []


@pytest.mark.parametrize("wanted", [(), ("kind",)])
@pytest.mark.parametrize(
    "rows",
    [
        "total,7,5\n",
        "total,7,5\ntotal,8,9\n",
        "total,7,\ntotal,8,9\n",
        "average,3,30\naverage,3,30\n",
        "Max,5,60\n",
        "#,7,5\n",
        "#7,7,5\n",
    ],
)
def test_a_class_that_looks_like_a_summary_or_a_comment_is_kept(read, rows, wanted):
    expected = [line.split(",")[0] for line in (ROWS + rows).splitlines()]
    assert cells(read(SHEET + rows, wanted))["kind"] == expected


def test_a_class_called_average_counts_towards_the_total(read):
    table = read("kind,y\nlow,4\naverage,5\naverage,6\nhigh,9\nlow,-8\nTotal,16\n", ["kind"])
    assert cells(table)["kind"] == ["low", "average", "average", "high", "low"]


def test_a_series_called_total_is_kept_among_numbered_ones(read):
    table = read("run,t,y\n1,0,1\n1,1,2\n1,2,2\n2,0,3\n2,1,4\n2,2,4\ntotal,0,4\ntotal,1,6\n")
    assert len(table) == 8


def test_rows_keep_their_numbers_past_what_is_left_out(read):
    rows = "".join(f"{i},{i}\n" + "x,y\n\n" * (i % 100 == 99) for i in range(1500))
    table = read("x,y\ns,m\n" + rows + "1500,oops\n")
    assert table.numbers("x")[:, 0].tolist() == list(range(1501))
    with pytest.raises(DataError, match="row 1533, column 'y': 'oops'"):
        table.numbers("y")


@pytest.mark.parametrize("name", ["", "Unnamed: 0"])
def test_an_index_that_a_model_was_trained_on_is_still_a_column(read, name):
    table = read(f"{name},y\n0,1\n1,2\n0,3\n", wanted=[name or "1", "y"])
    assert cells(table)[name or "1"] == [*"010"]


@pytest.mark.parametrize(
    ("content", "row"),
    [
        ("t    x     y\n0    1.0   10.0\n1          11.0\n", ["1", "", "11.0"]),
        ("t    x     y\n0    1.0   10.0\n1    2.0\n", ["1", "2.0", ""]),
        ("  t     x     y\n  0   1.0  10.0\n     12.5  11.0\n", ["", "12.5", "11.0"]),
        ("t x y\n0 1.0 10.0\n1  11.0\n", ["1", "", "11.0"]),
        ("t x y\n0 1.0 10.0\n1 2.0\n", ["1", "2.0", ""]),
        ("t  x  y\n0  1  10\n100  2\n", ["100", "2", ""]),
    ],
)
def test_a_blank_among_aligned_columns_stays_in_its_place(read, content, row):
    assert [column[-1] for column in cells(read(content)).values()] == row


def test_a_blank_that_is_under_no_column_is_refused(read):
    with pytest.raises(DataError, match="row 3: a cell is blank"):
        read("t    x     y\n0    1.0   10.0\n1                    11.0\n")


def test_a_number_that_names_a_column_does_not_make_a_row_the_header(read):
    table = read("0.5,1,1\n0.25,2,3\n0.75,4,2\n", wanted=["3"])
    assert (table.named, cells(table)["3"]) == (False, [*"132"])


def test_a_cell_too_many_is_not_always_a_row_name(read):
    assert read("y\n29,2\n31,5\n").numbers("y")[:, 0].tolist() == [29.2, 31.5]
    assert cells(read("y\n2025-03-01 10:00\n2025-03-02 10:00\n"))["y"][0] == "2025-03-01 10:00"
    with pytest.raises(DataError, match="beyond the 2 columns"):
        read("x,y\n29,2,a\n31,5,b\n")


def test_a_stray_byte_in_utf_8_is_pointed_out(read):
    table = read("kind,y\ncafé,1\n".encode() + b"t\xe9,2\n")
    assert "not valid UTF-8" in table.notices[0]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_two_columns_may_share_a_name_if_neither_is_used(tmp_path, suffix):
    path, names = tmp_path / f"data.{suffix}", ["note", "x", "note", "y"]
    frame = pd.DataFrame([[1, i, 2, i / 2] for i in range(5)], columns=names)
    frame.to_csv(path, index=False)
    if suffix == "parquet":
        parquet.write_table(pa.table(list(frame.to_numpy().T), names), path)
    for keys in ({"ignore": "note"}, {"features": "x"}):
        assert [feature.name for feature in dataset(path, **keys).signature.features] == ["x"]
    with pytest.raises(DataError, match="two columns called 'note'"):
        dataset(path)
