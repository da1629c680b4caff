"""The process that predicts. Each message names a model, a file of inputs, and a file to write."""

import json
import os
from functools import lru_cache
from pathlib import Path
from typing import Any

from haltode.errors import ConfigError, DataError, HaltodeError, ModelError, PluginError
from haltode.training.artifacts import tables
from haltode.training.files import decode_text, encoding_of
from haltode.training.prediction import TrainedModel, load
from haltode.training.records import encode

_SHAPES = (
    'Send {"inputs": ...} with a list of rows, each of numbers or an object of named values; or '
    "with an object of named columns."
)


@lru_cache(maxsize=4)
def _model(path: str, modified: int) -> TrainedModel:
    return load(path)


def _from_json(path: Path) -> Any:
    """Parse a JSON body into inputs. Returns None if the file is in some other format."""
    with path.open("rb") as file:
        head = file.read(256)
    if not (start := head.decode(encoding_of(head), "ignore").lstrip()).startswith(("{", "[")):
        return None
    try:
        given = json.loads(decode_text(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        if start.startswith("[") and start[1:2].isalpha():  # It is a CSV header in brackets.
            return None
        raise DataError(f"The body is not valid JSON ({error}). {_SHAPES}") from None
    if isinstance(given, dict) and set(given) == {"inputs"}:
        given = given["inputs"]
    if not given or not isinstance(given, list | dict):
        raise DataError(f"The body has no rows. {_SHAPES}")
    if isinstance(given, list) and all(isinstance(row, dict) for row in given):
        names = dict.fromkeys(name for row in given for name in row)
        return {name: [row.get(name) for row in given] for name in names}
    return given


def answer(model: str, inputs: str, out: str, csv: bool, **options: Any) -> dict[str, Any]:
    try:
        trained = _model(model, os.stat(model).st_mtime_ns)
    except (ModelError, PluginError, OSError) as error:
        return {"error": str(error), "field": None}
    try:
        given = _from_json(Path(inputs)) or trained._read(inputs, options["decimal"], "the input")
        columns, notices = trained._tabulate(trained.predict(given, **options))
    except ConfigError as error:
        ((field, text),) = error.problems
        return {"error": text, "field": field}
    except Exception as error:  # A registered field may refuse its input in any way.
        text = str(error) if isinstance(error, HaltodeError) else f"Cannot predict: {error!r}."
        return {
            "error": text.replace("skip_failed=True, or --skip-failed", "?skip_failed=true"),
            "field": "inputs",
        }
    if csv:
        text = tables.as_csv(columns)
    else:
        text = encode({"predictions": tables.as_rows(columns), "notices": notices})
    Path(out).write_bytes(text.encode(errors="backslashreplace"))
    return {}
