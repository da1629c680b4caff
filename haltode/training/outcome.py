"""A whole run as records, however it ends."""

import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from haltode.errors import HaltodeError
from haltode.training.checkpoints import read_last
from haltode.training.config import Config
from haltode.training.journal import Journal
from haltode.training.loop import Paused, Run
from haltode.training.records import Record, state_record


def run_to_the_end(
    config: Config, out: Path, earlier: Path | None = None, pause: threading.Event | None = None
) -> Iterator[Record]:
    """The training records, and then one that says whether the run succeeded or why it failed.

    Args:
        earlier: The folder of a run to go on with. Its records are repeated first.
        pause: Once set, the run saves a checkpoint and ends, without that last record.
    """
    journal = None
    with ExitStack() as stack:
        try:
            resumption = None if earlier is None else read_last(earlier, config)
            past = [] if resumption is None else resumption.records
            journal = stack.enter_context(closing(Journal(out, past)))
            run = Run(config, out, journal, resumption, pause or threading.Event())
            yield from past
            yield from run.records()
        except Paused:
            return
        except (HaltodeError, OSError) as error:
            outcome = state_record("failed", str(error))
        except Exception as error:
            traceback.print_exc()
            outcome = state_record("failed", f"{type(error).__name__}: {error}")
        else:
            outcome = state_record("succeeded")
        if journal is not None:
            with suppress(OSError):  # A full disk may be the very thing to report.
                journal.add(outcome)
    yield outcome
