"""Showing a run's progress to a person. Text from configs and servers is never read as markup."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import combinations
from typing import Any

from haltode.registry import SERIES_KINDS
from haltode.training.records import Record, counted, encode

_LOG_LINES, _BAR_WIDTH = 20, 20
_HIGH_CORRELATION = 0.9
_WITHDRAWN = {
    "t_max": "the samples halt in time",
    "blow_up": "the states are of a usual size again",
    "collapse": "the task loss has fallen, or the halting time has recovered",
}


def say(text: str, aside: bool = False) -> None:
    """Print a line: to standard error if it is an `aside` to machine-readable output."""
    print(text, file=sys.stderr if aside else sys.stdout, flush=True)


@contextmanager
def _bar(text: str, as_json: bool) -> Iterator[Callable[[str, int, int], bool]]:
    """A bar with the time remaining. Updating it returns False if there is no terminal for it."""
    if as_json or not sys.stdout.isatty() or os.environ.get("TERM") in ("dumb", "unknown"):
        yield lambda *_: False
        return
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(None),
        TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        refresh_per_second=5,
    ) as bar:
        task = bar.add_task(text, total=None)

        def update(text: str, done: int, total: int) -> bool:
            bar.update(task, description=text, completed=done, total=total)
            return True

        yield update


def follow(records: Iterable[Record], as_json: bool) -> bool:
    """Show a run as it goes, and return whether it succeeded."""
    total, kind, evaluation, record = 1, "halting", None, {}
    halts, standing = False, dict[str, str]()
    with _bar("waiting for the first step", as_json) as update:
        for record in records:
            if run := record.get("run"):
                total, kind = run["total_steps"], run.get("kind", kind)
                _introduce(run, record["engine"], as_json)
            if as_json:
                say(encode(record))
            elif record["type"] == "step":
                halts = "ponder_weight" in record or kind == "halting"
                step, text = record["step"], _describe_step(record, total, halts)
                live = update(text, step, total)
                if not live and (step in (1, total) or step % max(1, total // _LOG_LINES) == 0):
                    say(f"[{'#' * (_BAR_WIDTH * step // total):-<{_BAR_WIDTH}}] {text}")
            elif record["type"] == "eval":
                evaluation = record if record.get("best", True) else evaluation
                say(_describe_evaluation(record, halts))
            _warn(record, standing)

    if record.get("state") != "succeeded":
        outcome = f"failed. {record['error']}" if "error" in record else "was cancelled."
        say(f"The run {outcome}", aside=True)
        return False
    if evaluation:
        _conclude(evaluation, kind)
    for text in standing.values():
        say(f"The run ended with this warning standing: {text}", aside=True)
    return True


def _warn(record: Record, standing: dict[str, str]) -> None:
    """Show the warnings that a record gives or withdraws, and note which of them stand."""
    for name, text in record.get("warnings", {}).items():
        if text:
            standing[name] = text
            if record["type"] == "step":  # An evaluation warns only as the run ends.
                say(f"Warning at step {record['step']}: {text}", aside=True)
        else:
            standing.pop(name, None)
            news = _WITHDRAWN.get(name, "it no longer holds")
            say(f"A warning is withdrawn at step {record['step']}: {news}.", aside=True)


def _introduce(run: dict[str, Any], engine: str, aside: bool) -> None:
    data = run["data"]
    if data["notice"]:
        say(f"Notice: {data['notice']}", aside)
    is_series, last = run.get("kind") == "trajectory", data["test_samples"]
    held_out = f"{last:,} test"
    if validation := data.get("validation_samples"):
        held_out, last = f"{held_out} and {validation:,} validation", validation
    joint = "," if validation else " and"
    counts = f"{data['train_samples']:,} training{joint} {held_out} sample" + "s" * (last != 1)
    if is_series:
        counts = f"{counted(data['train_samples'], 'training segment')}{joint} {held_out} series"
    elif run.get("kind") == "equations":
        others = f"{joint} {held_out}" * bool(last)
        counts = f"{data['train_samples']:,} training{others} series"
    say(f"Data: {data['name']}, {counts} ({data['source']})", aside)
    say(f"Engine: {engine} on {run['device']}, {counted(run['parameters'], 'parameter')}", aside)


def _describe_step(record: Record, total: int, halts: bool) -> str:
    parts = [
        f"{record['step']:>{len(str(total))}}/{total}",
        f"loss {_number(record['loss'], '.4f')}",
    ]
    terms = ["task", *["ponder"] * halts, "haste", "delay", "work", "kinetic", "continuity"]
    parts += [
        f"{name} {_number(record[key], '.4f')}"
        for name in terms
        if (key := f"{name}_loss") in record
    ]
    if halts:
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


def _describe_evaluation(record: Record, halts: bool) -> str:
    loss = f"{record.get('split', 'test')} loss {_number(record['loss'], '.4f')}"
    base = f" (baseline {_score(record['baseline'])[1]})" if "baseline" in record else ""
    parts = [loss, " ".join(_score(record)) + base]
    if "exact_match" in record:
        parts.append(f"exact match {record['exact_match']:.2%}")
    if halts:
        parts.append(f"mean halting time {record['halt_time_mean']:.3f}")
    if evaluations := record.get("evaluations_mean"):
        parts.append(f"{evaluations:.1f} field evaluations")
    if failed := record.get("failed_rows"):
        parts.append(f"{failed} failed")
    text = f"Epoch {record['epoch']}: {', '.join(parts)}"
    if validation := record.get("validation"):
        loss, score = _number(validation["loss"], ".4f"), " ".join(_score(validation))
        text += f"; validation loss {loss}, {score}{' (best)' if record['best'] else ''}"
    why = (
        "it is behind the search's median" if "pruned" in record else "validation has not improved"
    )
    return text + f"\nStopped early: {why}." * ("stopped_early" in record)


def _conclude(evaluation: Record, kind: str) -> None:
    """Print the final summary, from the `evaluation` of the weights that were saved."""
    if "best" in evaluation:
        say(f"The model is that of epoch {evaluation['epoch']}, the best in validation.")
    for name, value in evaluation.get("field_parameters", {}).items():
        shown = format(value, ".6g") if isinstance(value, float) else value
        say(f"Fitted {name!r}: {shown}{_uncertainty(evaluation, name)}")
    _describe_equations(evaluation)
    for name, value in evaluation.get("metrics", {}).items():
        say(f"Metric {name}: {_number(value, '.4g')}")
    for key, what in (("halt_time", "halting time"), ("evaluations", "field evaluations")):
        if (correlation := evaluation.get(f"{key}_correlation")) is not None:
            say(f"Rank correlation of the difficulty with the {what}: {correlation:+.2f}")
    if "exact_match" in evaluation:
        say(f"Exact match, with every answer of a sample right: {evaluation['exact_match']:.2%}")
    name, score = _score(evaluation)
    split, things = evaluation.get("split", "test"), "series" if kind in SERIES_KINDS else "sample"
    if base := evaluation.get("baseline"):
        say(f"Baseline {name}: {_score(base)[1]}, for {base['name']}")
    count = counted(evaluation["samples"], things)
    failed = f", of which {n:,} failed" if (n := evaluation.get("failed_rows")) else ""
    say(f"{split.capitalize()} {name}: {score} on {count}{failed}")


def _uncertainty(evaluation: Record, name: str) -> str:
    if "standard_errors" not in evaluation:
        return ""
    text = ", with no standard error"
    if (error := evaluation["standard_errors"][name]) is not None:
        low, high = evaluation["intervals"][name]
        text = f" ± {error:.3g} (95% from {low:.4g} to {high:.4g})"
    if (spread := evaluation.get("spreads", {}).get(name)) is not None:
        text += f" in the typical series, with a spread of {spread:.3g}"
    return text


def _describe_equations(evaluation: Record) -> None:
    correlations = evaluation.get("correlations", {})
    for one, other in combinations(correlations, 2):
        if abs(correlation := correlations[one][other] or 0) > _HIGH_CORRELATION:
            say(f"Correlation of {one!r} and {other!r}: {correlation:+.3f}")
    for values in evaluation.get("other_fits", ()):
        listed = ", ".join(f"{name} = {value:.4g}" for name, value in values.items())
        say(f"The data fit as well with {listed}. A bound can rule that out.")
    if evaluation.get("stiff"):
        say("The equations are stiff, and were solved by radau5.")


def follow_sweep(status: Callable[[], dict[str, Any]], as_json: bool) -> None:
    """Show how many of its jobs have ended, until all have."""
    shown = None
    with _bar("", as_json) as update:
        while True:
            counts = status()["jobs"]
            text = ", ".join(f"{count} {state}" for state, count in counts.items() if count)
            total, left = sum(counts.values()), counts["queued"] + counts["running"]
            if not update(text, total - left, total) and text != shown:
                say(shown := text, as_json)
            if not left:
                return
            time.sleep(0.5)
