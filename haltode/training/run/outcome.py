"""Running an experiment as a stream of records, the last of which says how it ended."""

import errno
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

import torch

from haltode.errors import HaltodeError
from haltode.training.artifacts.history import Journal
from haltode.training.config.schema import Config
from haltode.training.records import Record, state_record
from haltode.training.run.checkpoints import read_last
from haltode.training.run.context import RunContext
from haltode.training.run.equations import EquationsRun, LeastSquaresRun
from haltode.training.run.group import LostProcess
from haltode.training.run.loop import Paused, Run
from haltode.training.run.ranks import run_on_all_ranks


def run_to_the_end(
    config: Config, out: Path, earlier: Path | None = None, context: RunContext | None = None
) -> Iterator[Record]:
    """The training records, and then, unless it paused, one that says how the run ended.

    Args:
        earlier: The folder of a run to go on with. Its records are repeated first.
    """
    journal, context = None, context or RunContext()
    with ExitStack() as stack:
        try:
            if resume_point := None if earlier is None else read_last(earlier, config):
                config = resume_point.config_for(config)
            past = [] if resume_point is None else resume_point.records
            journal = stack.enter_context(closing(Journal(out, past)))
            make_run = partial(_kind_of_run(config), config, journal, resume_point, context)
            with run_on_all_ranks(config, context, earlier and out, make_run) as run:
                yield from past
                yield from run.records()
        except Paused:
            return
        except Exception as error:
            if isinstance(error, LostProcess) and context.supervised:
                raise
            outcome = state_record("failed", _explain(error))
        else:
            outcome = state_record("succeeded")
        if journal is not None:
            with suppress(OSError):  # A full disk may be the very thing to report.
                journal.add(outcome)
    yield outcome


def _kind_of_run(config: Config) -> type[Run]:
    if config.model.kind != "equations":
        return Run
    return LeastSquaresRun if config.optimizer.name == "least_squares" else EquationsRun


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"The disk is full ({error.strerror}). Make room, and resume the run."
    if isinstance(error, HaltodeError | OSError):
        return str(error)
    # On the CPU, torch reports running out of memory as a plain RuntimeError.
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "t allocate memory" in str(error):
        return (
            "The run is out of memory. Lower train.batch_size and raise train.accumulate, or use "
            f"a smaller model or less data. {error}"
        ).strip()
    traceback.print_exception(error)
    return f"{type(error).__name__}: {error}"
