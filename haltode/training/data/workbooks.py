"""The first sheet of a workbook, with the cells that its CSV would have."""

import io
from datetime import timedelta

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from haltode.errors import DataError
from haltode.training.data.columns import Cells
from haltode.training.data.sheet import Sheet


def read_workbook(content: bytes, source: str) -> Sheet:
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        shown = (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
        names = [
            sheet.name for sheet in book.sheets_metadata if (sheet.typ, sheet.visible) == shown
        ]
        if not names:
            raise DataError(f"{source} shows no sheet of cells. Unhide one.")
        sheet = book.get_sheet_by_name(names[0], load_merged_cells=False)
        rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    except CalamineError as error:
        raise DataError(
            f"{source} is not a workbook that can be read ({error}). If it is an archive, unpack "
            "it. If it is damaged or has a password, save it again without."
        ) from None
    if len(names) > 1:
        source = f"{source} (its first sheet, {names[0]!r})"
    return Sheet(source, [Cells.of(map(_shown, cells)) for cells in zip(*rows, strict=True)], ",")


def _shown(cell: object) -> object:
    if isinstance(cell, timedelta):
        minutes, seconds = divmod(cell.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}"
    return str(cell).upper() if isinstance(cell, bool) else cell
