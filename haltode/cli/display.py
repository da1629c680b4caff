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
    total, evaluation, record = 1, None, {}
    if live:
        bar.start()
    try:
        for record in records:
            if run := record.get("run"):
                total = run["total_steps"]
                _introduce(run, record["engine"], as_json)
            if as_json:
                say(encode(record))
            elif record["type"] == "step":
                step, text = record["step"], _describe_step(record, total)
                bar.update(task, description=text, completed=step, total=total)
                if not live and (step in (1, total) or step % max(1, total // _LOG_LINES) == 0):
                    say(f"[{'#' * (_BAR_WIDTH * step // total):-<{_BAR_WIDTH}}] {text}")
            elif record["type"] == "eval":
                evaluation = record
                say(
                    f"Epoch {record['epoch']}: test loss {record['loss']:.4f}, accuracy "
                    f"{record['accuracy']:.2%}, mean halting time {record['halt_time_mean']:.3f}"
                )
    finally:
        if live:
            bar.stop()

    if record.get("state") != "succeeded":
        outcome = f"failed. {record['error']}" if "error" in record else "was cancelled."
        say(f"The run {outcome}", aside=True)
        return False
    if evaluation:
        say(f"Test accuracy: {evaluation['accuracy']:.2%} on {evaluation['samples']:,} samples")
    return True


def _introduce(run: dict[str, Any], engine: str, aside: bool) -> None:
    data = run["data"]
    if data["notice"]:
        say(f"Notice: {data['notice']}", aside)
    counts = f"{data['train_samples']:,} training and {data['test_samples']:,} test samples"
    say(f"Data: {data['name']}, {counts} ({data['source']})", aside)
    say(f"Engine: {engine} on {run['device']}, {run['parameters']:,} parameters", aside)


def _describe_step(record: Record, total: int) -> str:
    return (
        f"{record['step']:>{len(str(total))}}/{total}  loss {record['loss']:.4f}  "
        f"task {record['task_loss']:.4f}  ponder {record['ponder_loss']:.4f}  "
        f"T* {record['halt_time_mean']:.2f}"
    )


def list_jobs(jobs: list[dict[str, Any]], as_json: bool) -> None:
    if not as_json:
        say(f"{'ID':16}  {'STATE':9}  {'SUBMITTED (UTC)':19}  NAME")
    for job in jobs:
        submitted = job["created_at"][:19].replace("T", " ")
        row = f"{job['id']}  {job['state']:9}  {submitted}  {job['config']['name'] or ''}"
        say(encode(job) if as_json else row)
