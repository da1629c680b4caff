"""A run's records for other tools: CSV, TensorBoard and MLflow."""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

from haltode.errors import HaltodeError
from haltode.training.artifacts.tables import csv_lines
from haltode.training.records import Record

_NOT_METRICS = ("seq", "step", "epoch")
_NOT_COLUMNS = (
    *("run", "halt_histogram", "by_difficulty"),
    *("intervals", "other_fits", "correlations", "series_parameters", "series_standard_errors"),
)
_MLFLOW_BATCH, _MLFLOW_PARAMETERS, _MLFLOW_TEXT = 1000, 100, 6000


def flatten(mapping: Record, prefix: str = "") -> Record:
    """Flatten a nested mapping into one with dotted keys."""
    flat: Record = {}
    for key, value in mapping.items():
        flat |= (
            flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


def _rows(records: Iterable[Record]) -> Iterator[Record]:
    for record in records:
        if record["type"] != "state":
            yield flatten({k: x for k, x in record.items() if k not in _NOT_COLUMNS})


def as_csv(records: Callable[[], Iterable[Record]]) -> Iterator[str]:
    """Yield a line for each step and evaluation. It reads `records` twice, to save memory."""
    names = dict.fromkeys(["seq", "type", "step", "epoch"])
    for row in _rows(records()):
        names |= dict.fromkeys(row)
    yield from csv_lines([names])
    yield from csv_lines(map(row.get, names) for row in _rows(records()))


def _metrics(records: Iterable[Record]) -> Iterator[tuple[int, dict[str, float]]]:
    """Yield each step's metrics, under names such as train/loss and validation/loss."""
    for row in _rows(records):
        group, values_by_name = "train" if row["type"] == "step" else "eval", {}
        for name, value in row.items():
            if type(value) in (int, float) and name not in _NOT_METRICS:
                own = name.removeprefix("validation.")
                values_by_name[f"{group if own == name else 'validation'}/{own}"] = value
        yield row["step"], values_by_name


def _optional(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        text = f"This needs {extra}. Run `pip install {extra}`, or install haltode[{extra}]."
        raise HaltodeError(text) from None


def to_tensorboard(records: Iterable[Record], config: Record, folder: Path) -> None:
    files = _optional("tensorboard.summary.writer.event_file_writer", "tensorboard")
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.text.summary_v2 import text_pb

    if any(folder.glob("events.out.tfevents.*")):
        raise HaltodeError(f"{folder} holds a TensorBoard run already. Choose another --out.")
    writer = files.EventFileWriter(str(folder), max_queue_size=1000)
    try:
        text = "".join(f"    {line}\n" for line in json.dumps(config, indent=2).splitlines())
        writer.add_event(Event(wall_time=time.time(), summary=text_pb("config", text)))
        for step, values_by_name in _metrics(records):
            values = [Summary.Value(tag=name, simple_value=x) for name, x in values_by_name.items()]
            writer.add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))
    finally:
        writer.close()


def to_mlflow(records: list[Record], config: Record, name: str, uri: str | None) -> str:
    """Log a run to the experiment `MLFLOW_EXPERIMENT_NAME`, or else haltode. Returns its id."""
    mlflow = _optional("mlflow", "mlflow")
    from mlflow.entities import Metric, Param
    from mlflow.environment_variables import MLFLOW_EXPERIMENT_NAME

    now, title = int(1000 * time.time()), MLFLOW_EXPERIMENT_NAME.get() or "haltode"
    settings = (Param(_plain(k), str(x)[:_MLFLOW_TEXT]) for k, x in flatten(config).items())
    metrics = (
        Metric(_plain(key), value, now, step)
        for step, values_by_name in _metrics(records)
        for key, value in values_by_name.items()
    )
    ending = {"succeeded": "FINISHED", "failed": "FAILED"}.get(
        records[-1].get("state", ""), "KILLED"
    )
    try:
        client = mlflow.MlflowClient(uri)
        experiment = client.get_experiment_by_name(title)
        home = experiment.experiment_id if experiment else client.create_experiment(title)
        run_id = client.create_run(home, run_name=name).info.run_id
        while some := list(islice(settings, _MLFLOW_PARAMETERS)):
            client.log_batch(run_id, params=some)
        while batch := list(islice(metrics, _MLFLOW_BATCH)):
            client.log_batch(run_id, metrics=batch)
        client.set_terminated(run_id, ending)
    except mlflow.MlflowException as error:
        raise HaltodeError(f"MLflow refused: {error.message}") from None
    return run_id


def _plain(name: str) -> str:
    """Replace the characters that MLflow does not allow in a name."""
    return re.sub(r"[^\w./ -]|(?<=[./])[./]|[./]$", "_", name)[:250]
