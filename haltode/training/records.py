"""The records that a run reports, as they are printed, stored and streamed."""

import json
from typing import Any

Record = dict[str, Any]

MODEL_FILE = "model.safetensors"


def state_record(state: str, error: str | None = None) -> Record:
    return {"type": "state", "state": state} | ({} if error is None else {"error": error})


def encode(record: Record) -> str:
    """One line of strict JSON. A run fails before it would report a NaN."""
    return json.dumps(record, allow_nan=False)
