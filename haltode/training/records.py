"""The records that a run reports, as they are printed, stored and streamed."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

Record = dict[str, Any]
OutputColumn = tuple[str, Sequence[object]]  # a name, and a value for each row

MODEL_FILE, METRICS_FILE, CHECKPOINTS = "model.safetensors", "metrics.jsonl", "checkpoints"
HALTING_FILE, HALTING_VERSION = "halting.json", 1
FIT_FILE, FIT_VERSION = "fit.json", 1
ID = re.compile(r"[0-9a-f]{16}")  # of a job, a sweep or an upload

_BINS = 32

Checkpoint = Literal["best", "last"]
State = Literal["queued", "running", "succeeded", "failed", "cancelled"]  # of a job
JobOrder = Literal["time", "name", "state", "result"]


def checkpoint_file(name: Checkpoint) -> str:
    """The checkpoint's path within a run's folder."""
    return f"{CHECKPOINTS}/{name}.safetensors"


def state_record(state: str, error: str | None = None) -> Record:
    return {"type": "state", "state": state} | ({} if error is None else {"error": error})


def result_of(records: Iterable[Record]) -> Record:
    """The evaluation of the weights that a run saves: the last that was the best so far, if any."""
    best = [record for record in records if record["type"] == "eval" and record.get("best", True)]
    return best[-1] if best else {}


def with_named_warnings(stored: Iterable[Record]) -> Iterator[Record]:
    """A run's stored records, in order, with their warnings in `warnings` alone.

    Release 0.1.0 stored the bare text in `warning`. Where `warnings` is not beside it, the warning
    is `t_max`, which ended without a record at the first step in which 90% of the batch halted.
    """
    stands = False
    for original in stored:
        record = dict(original)
        text = record.pop("warning", None)
        if text and "warnings" not in record:
            record["warnings"] = {"t_max": text}
            stands = True
        elif stands and record["type"] == "step" and record.get("halted_fraction", 0) >= 0.9:
            record["warnings"] = record.get("warnings", {}) | {"t_max": None}
            stands = False
        yield record


def counted(count: int, noun: str) -> str:
    """Such as "1 sample", "1,200 samples" or "2 series"."""
    return f"{count:,} {noun}" + "s" * (count != 1 and not noun.endswith("s"))


def histogram(times: Sequence[float], span: tuple[float, float] | None = None) -> Record:
    """Count `times` in equal bins, which cover `span` or else the range of the times."""
    low, high = span or (min(times), max(times))
    high, counts = max(high, low * 1.001 + 1e-9), [0] * _BINS
    for time in times:
        counts[min(int(_BINS * (time - low) / (high - low)), _BINS - 1)] += 1
    return {"low": low, "high": high, "counts": counts}


def with_nulls(array: Any) -> list[float | None]:
    """An array's numbers for JSON, which has no NaN or infinity."""
    return [x if math.isfinite(x) else None for x in array.tolist()]


def encode(record: Record) -> str:
    """One line of strict JSON. A run fails before it would report a NaN."""
    return json.dumps(record, allow_nan=False)
