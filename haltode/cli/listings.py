"""Jobs and sweeps as tables for a person, or as one JSON object a line."""

import json
from collections.abc import Sequence

from haltode.client.connection import Json
from haltode.training.records import encode

_SHOWN = {
    "accuracy": "ACCURACY",
    "exact_match": "EXACT MATCH",
    "rmse": "RMSE",
    "baseline_accuracy": "BASELINE",
    "baseline_rmse": "BASELINE",
    "failed_rows": "FAILED ROWS",
    "loss": "LOSS",
    "halt_time_mean": "HALTING TIME",
    "evaluations_mean": "EVALUATIONS",
}
# A search chooses on the validation split, so its table shows that.
_SEARCHED = {
    "validation_accuracy": "VAL. ACCURACY",
    "validation_rmse": "VAL. RMSE",
    "validation_task_loss": "VAL. TASK LOSS",
    "validation_evaluations_mean": "VAL. EVALUATIONS",
    "validation_failed_rows": "VAL. FAILED ROWS",
    "accuracy": "TEST ACCURACY",
    "rmse": "TEST RMSE",
    "baseline_accuracy": "BASELINE",
    "baseline_rmse": "BASELINE",
}


def jobs(found: list[Json], as_json: bool) -> None:
    def row(job: Json) -> list[str]:
        submitted = job["created_at"][:19].replace("T", " ")
        progress = f"{job['step']}/{job['run']['total_steps']}" if job["run"] else ""
        return [job["id"], job["state"], submitted, progress, _score(job), job["name"]]

    head = ["ID", "STATE", "SUBMITTED (UTC)", "STEP", "RESULT", "NAME"]
    _print(found, as_json, [head, *map(row, found)])
    needs = (job["waiting_for"] for job in found if is_stranded(job))
    for need in () if as_json else dict.fromkeys(needs):
        print(f"A job is waiting for {need}.")


def is_stranded(job: Json) -> bool:
    """Whether the job waits for a kind of worker that the server does not have."""
    return "none is connected" in (job["waiting_for"] or "")


def _score(job: Json) -> str:
    result = job["result"] or {}
    base = result.get("baseline", {})
    if result.get("accuracy") is not None:
        beside = f" (baseline {base['accuracy']:.2%})" if base else ""
        return f"{result['accuracy']:.2%}{beside}"
    beside = "" if base.get("rmse") is None else f" (baseline {base['rmse']:.4g})"
    failed = f", {result['failed_rows']:,} failed" if result.get("failed_rows") else ""
    return "" if result.get("rmse") is None else f"RMSE {result['rmse']:.4g}{beside}{failed}"


def sweep_table(points: list[Json], as_json: bool) -> None:
    searched = any(point["best"] is not None for point in points)
    shown = _SEARCHED if searched else _SHOWN
    names = [name for name in shown if any(name in point["metrics"] for point in points)]

    def row(point: Json) -> list[str]:
        values = [_value(x, searched) for x in point["values"].values()]
        done = f"{point['jobs']['succeeded']}/{sum(point['jobs'].values())}"
        note = "best" if point["best"] else "stopped early" * bool(point["stopped_early"])
        figures = (_spread(point["metrics"].get(name)) for name in names)
        return [*values, done, *figures, *[note] * searched]

    head = [*(points[0]["values"] if points else ()), "SEEDS", *(shown[name] for name in names)]
    _print(points, as_json, [head + [""] * searched, *map(row, points)])


def _value(x: object, rounded: bool) -> str:
    if rounded and isinstance(x, float):
        return f"{x:.4g}"
    return x if isinstance(x, str) else json.dumps(x)


def _spread(figure: Json | None) -> str:
    if figure is None:
        return ""
    return f"{figure['mean']:.4g}" + ("" if figure["std"] is None else f" ± {figure['std']:.2g}")


def _print(things: list[Json], as_json: bool, rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    for line in map(encode, things) if as_json else lines:
        print(line)
