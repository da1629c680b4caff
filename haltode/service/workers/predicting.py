"""The process that predicts. Each message names a model, a file of inputs, and a file to write."""

import os
from functools import lru_cache
from pathlib import Path
from typing import Any

from haltode.errors import ConfigError, HaltodeError, ModelError, PluginError
from haltode.training.artifacts import tables
from haltode.training.data.signature import Mark
from haltode.training.prediction import TrainedModel, load
from haltode.training.records import encode
from haltode.training.tabulating import first_forecast, tabulate


@lru_cache(maxsize=4)
def _model(path: str, modified: int) -> TrainedModel:
    return load(path)


def answer(
    model: str,
    inputs: str,
    out: str,
    csv: bool,
    with_inputs: bool,
    decimal: Mark | None,
    skip_rows: list[int],
    **options: Any,
) -> dict[str, Any]:
    """The reply has the `notices`, or else an `error` and the `field` that it is about."""
    try:
        trained = _model(model, os.stat(model).st_mtime_ns)
    except (ModelError, PluginError, OSError) as error:
        return {"error": str(error), "field": None}
    try:
        table = trained._read(inputs, decimal, skip_rows, "the input")
        prediction = trained._predict(table, **options)
        tabulated = tabulate(trained, prediction, with_inputs)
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
        text = "".join(tabulated.csv_chunks())
    else:
        reply: dict[str, Any] = {"predictions": tables.as_rows(tabulated.columns)}
        reply["notices"] = prediction.notices
        if (first := first_forecast(trained, prediction)) is not None:
            reply["first_forecast"] = first
        text = encode(reply)
    Path(out).write_bytes(text.encode(errors="backslashreplace"))
    return {"notices": prediction.notices}
