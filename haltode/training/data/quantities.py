"""The numbers in a table's column of text. No value is changed to make it fit."""

import reprlib
from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from haltode.training.data import numerals
from haltode.training.data.signature import Mark, Numbers

if TYPE_CHECKING:
    from haltode.training.data.table import Table

NOT_A_NUMBER = "is not a finite number"
_WITNESSES = 20


def read_numbers(table: "Table", name: str) -> tuple[Numbers, Mark]:
    cells, reading = table.cells(name), table.reading
    # Between commas, a point in a plain number is a decimal point, whatever other columns have.
    points = table.separator == "," != reading.trained_commas and reading.decimal != "comma"
    if points and (values := cells.plain_numbers("point", table.blanks)) is not None:
        return values, "point"
    mark = cells.mark or _decimal_mark(table, name)
    if (values := cells.plain_numbers(mark, table.blanks)) is not None:
        return values, mark
    texts, codes = cells.text
    found = [np.nan if table.is_blank(x) else numerals.parse(x, mark) for x in texts]
    problems = {i: _why_not(texts[i], mark) for i, value in enumerate(found) if value is None}
    advice = "Correct it, list it in data.na_values,"
    if not reading.for_training:
        advice = "Correct it, train with it in data.na_values,"
    table.refuse(name, codes, problems, advice)
    numbers = np.array(found, np.float64)
    symbols = {
        i: numerals.symbol(texts[i]) for i in np.flatnonzero(np.nan_to_num(numbers)).tolist()
    }
    _check_symbols(table, name, symbols)
    return numbers[codes], mark


def _why_not(cell: str, mark: Mark) -> str:
    if numerals.is_number(cell):
        return f"{reprlib.repr(cell)} is not written with a decimal {mark}, like the others."
    return f"{reprlib.repr(cell)} {NOT_A_NUMBER}."


def _check_symbols(table: "Table", name: str, symbols: dict[int, str]) -> None:
    """Two currencies, or `5%` beside `7`, are not one quantity. `$5` beside `7` can be."""
    if not (signs := Counter(filter(None, symbols.values()))):
        return
    usual = table.symbols[name] = signs.most_common(1)[0][0]
    where = "other cells"
    for column, trained in table.reading.trained_symbols.items():
        if name in table.matching(column):
            usual, where = trained, "the training data"
    texts, codes = table.text(name)
    problems = {
        i: f"{reprlib.repr(texts[i])} is not in {usual}, unlike {where}."
        for i, symbol in symbols.items()
        if symbol != usual and (symbol or usual == "%")
    }
    table.refuse(name, codes, problems, "Write the whole column in one unit,")


def _decimal_mark(table: "Table", name: str) -> Mark:
    """Take the mark from this column, the user, other columns, or else the training file."""
    marked, reading = table.cells(name).with_marks, table.reading
    if own := numerals.marks_in(marked[:_WITNESSES]) or numerals.marks_in(marked):
        return own.most_common(1)[0][0]
    if (cell := next(filter(numerals.is_number, marked), None)) is None:
        return "point"
    one, other = numerals.parse(cell, "point"), numerals.parse(cell, "comma")
    doubt = f"{cell!r} is {one:g} with a decimal point and {other:g} with a decimal comma."
    hinted, shown = table.marks
    if reading.decimal and hinted <= {reading.decimal}:
        return reading.decimal
    if reading.decimal is None and len(shown) == 1:
        return next(iter(shown))
    if reading.decimal or (reading.trained_commas and table.separator and not hinted):
        as_trained: Mark = "point" if table.separator == "," != reading.trained_commas else "comma"
        mark = reading.decimal or as_trained
        table.note(f"In {name!r} of {table.source}, {doubt} It is read with a {mark}.")
        return mark
    if "." in cell and table.separator != ";" and "comma" not in hinted:
        return "point"
    choices = f"`{reading.key('decimal')}: point` or `{reading.key('decimal')}: comma`"
    raise table.error(name, table.cells(name).equal(cell).argmax(), f"{doubt} Set {choices}.")


def marks_of(table: "Table") -> tuple[set[Mark], set[Mark]]:
    """The decimal marks that a table's numbers hint at, and those that they show beyond doubt."""
    hinted, shown = set[Mark](), set[Mark]()
    for name in filter(table.is_numeric, table.text_columns):
        marked = table.cells(name).with_marks[:_WITNESSES]
        hinted.update(numerals.marks_in(marked))
        if table.separator != ";":
            marked = [cell for cell in marked if not numerals.could_be_a_list(cell)]
        shown.update(numerals.marks_in(marked))
    return hinted, shown
