"""A whole run as records, however it ends."""

import traceback
from collections.abc import Iterator
from pathlib import Path

from haltode.errors import HaltodeError
from haltode.training.config import Config
from haltode.training.loop import train
from haltode.training.records import Record, state_record


def run_to_the_end(config: Config, out: Path) -> Iterator[Record]:
    """The training records, and then one that says whether the run succeeded or why it failed."""
    try:
        yield from train(config, out)
    except (HaltodeError, OSError) as error:
        yield state_record("failed", str(error))
    except Exception as error:
        traceback.print_exc()
        yield state_record("failed", f"{type(error).__name__}: {error}")
    else:
        yield state_record("succeeded")
