"""Showing records and jobs to a person. Text from configs and servers is never read as markup."""

import sys
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from haltode.training.records import Record, encode

_LOG_LINES, _BAR_WIDTH = 20, 20


def say(text: str, aside: bool = False) -> None:
    """Print a line: to standard error if it is an `aside` to machine-readable output."""
    print(text, file=sys.stderr if aside else sys.stdout, flush=True)


def follow(records: Iterable[Record], as_json: bool) -> bool:
    """Show a run as it goes, and return whether it succeeded."""
    console = Console()
    live = console.is_terminal and not console.is_dumb_terminal and not as_json
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(None),
        TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        console=console,
        refresh_per_second=5,
        disable=not live,
    )
    task = bar.add_task("waiting for the first step", total=None)
    total, kind, evaluation, record = 1, "halting", None, {}
    if live:
        bar.start()
    try:
        for record in records:
            if run := record.get("run"):
                total, kind = run["total_steps"], run.get("kind", kind)
                _introduce(run, record["engine"], as_json)
            if as_json:
                say(encode(record))
            elif record["type"] == "step":
                step, text = record["step"], _describe_step(record, total, kind)
                bar.update(task, description=text, completed=step, total=total)
                if not live and (step in (1, total) or step % max(1, total // _LOG_LINES) == 0):
                    say(f"[{'#' * (_BAR_WIDTH * step // total):-<{_BAR_WIDTH}}] {text}")
            elif record["type"] == "eval":
                evaluation = record if record.get("best", True) else evaluation
                say(_describe_evaluation(record, kind))
            if "warning" in record:
                say(f"Warning at step {record['step']}: {record['warning']}", aside=True)
    finally:
        if live:
            bar.stop()

    if record.get("state") != "succeeded":
        outcome = f"failed. {record['error']}" if "error" in record else "was cancelled."
        say(f"The run {outcome}", aside=True)
        return False
    if evaluation:
        _conclude(evaluation, kind)
    return True


def _introduce(run: dict[str, Any], engine: str, aside: bool) -> None:
    data = run["data"]
    if data["notice"]:
        say(f"Notice: {data['notice']}", aside)
    held_out = f"{data['test_samples']:,} test"
    if validation := data.get("validation_samples"):
        held_out += f" and {validation:,} validation"
    joint = "," if validation else " and"
    counts = f"{data['train_samples']:,} training{joint} {held_out} samples"
    if run.get("kind") == "trajectory":
        counts = f"{data['train_samples']:,} training segments{joint} {held_out} series"
    say(f"Data: {data['name']}, {counts} ({data['source']})", aside)
    say(f"Engine: {engine} on {run['device']}, {run['parameters']:,} parameters", aside)


def _describe_step(record: Record, total: int, kind: str) -> str:
    parts = [f"{record['step']:>{len(str(total))}}/{total}", f"loss {record['loss']:.4f}"]
    terms = ["task", *["ponder"] * (kind == "halting"), "kinetic", "continuity"]
    parts += [f"{name} {record[key]:.4f}" for name in terms if (key := f"{name}_loss") in record]
    if kind == "halting":
        parts.append(f"T* {record['halt_time_mean']:.2f}")
    if evaluations := record.get("evaluations_mean"):
        parts.append(f"evals {evaluations:.0f}")
    if failed := record.get("failed_rows"):
        parts.append(f"failed {failed}")
    return "  ".join(parts)


def _score(record: Record) -> tuple[str, str]:
    if "accuracy" in record:
        return "accuracy", f"{record['accuracy']:.2%}"
    return "RMSE", _number(record.get("rmse"), ".4g")


def _number(value: float | None, form: str) -> str:
    return "not finite" if value is None else format(value, form)


def _describe_evaluation(record: Record, kind: str) -> str:
    loss = f"{record.get('split', 'test')} loss {_number(record['loss'], '.4f')}"
    parts = [loss, " ".join(_score(record))]
    if kind == "halting":
        parts.append(f"mean halting time {record['halt_time_mean']:.3f}")
    if evaluations := record.get("evaluations_mean"):
        parts.append(f"{evaluations:.1f} field evaluations")
    if failed := record.get("failed_rows"):
        parts.append(f"{failed} failed")
    text = f"Epoch {record['epoch']}: {', '.join(parts)}"
    if validation := record.get("validation"):
        loss, score = _number(validation["loss"], ".4f"), " ".join(_score(validation))
        text += f"; validation loss {loss}, {score}{' (best)' if record['best'] else ''}"
    return text + ("\nStopped early: validation has not improved." * ("stopped_early" in record))


def _conclude(evaluation: Record, kind: str) -> None:
    """`evaluation` is that of the weights which were saved."""
    if "best" in evaluation:
        say(f"The model is that of epoch {evaluation['epoch']}, the best in validation.")
    for name, value in evaluation.get("field_parameters", {}).items():
        say(
            f"Fitted {name!r}: {value:.6g}"
            if isinstance(value, float)
            else f"Fitted {name!r}: {value}"
        )
    name, score = _score(evaluation)
    split, things = evaluation.get("split", "test"), "series" if kind == "trajectory" else "samples"
    say(f"{split.capitalize()} {name}: {score} on {evaluation['samples']:,} {things}")


def list_jobs(jobs: list[dict[str, Any]], as_json: bool) -> None:
    if not as_json:
        say(f"{'ID':16}  {'STATE':9}  {'SUBMITTED (UTC)':19}  NAME")
    for job in jobs:
        submitted = job["created_at"][:19].replace("T", " ")
        row = f"{job['id']}  {job['state']:9}  {submitted}  {job['config']['name'] or ''}"
        say(encode(job) if as_json else row)
