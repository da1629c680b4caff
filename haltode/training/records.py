"""The records that a run reports, as they are printed, stored and streamed."""

import json
from collections.abc import Sequence
from typing import Any, Literal

Record = dict[str, Any]
Column = tuple[str, Sequence[object]]  # a name, and a value for each row

MODEL_FILE, METRICS_FILE, CHECKPOINTS = "model.safetensors", "metrics.jsonl", "checkpoints"

Checkpoint = Literal["best", "last"]


def checkpoint_file(name: Checkpoint) -> str:
    """Within a run's folder."""
    return f"{CHECKPOINTS}/{name}.safetensors"


def state_record(state: str, error: str | None = None) -> Record:
    return {"type": "state", "state": state} | ({} if error is None else {"error": error})


def encode(record: Record) -> str:
    """One line of strict JSON. A run fails before it would report a NaN."""
    return json.dumps(record, allow_nan=False)
