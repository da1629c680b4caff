"""Data-parallel training: starting the other ranks from rank 0, and their main function."""

import json
import os
import signal
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path

import torch

from haltode import children
from haltode.errors import HaltodeError, TrainingError
from haltode.training.config.limits import Limits
from haltode.training.config.schema import Config
from haltode.training.run.checkpoints import read_last
from haltode.training.run.context import RunContext
from haltode.training.run.group import LostProcess, ProcessGroup
from haltode.training.run.loop import Run
from haltode.training.scratch import scratch_folder


@contextmanager
def run_on_all_ranks(
    config: Config,
    context: RunContext,
    resume_from: Path | None,
    make_run: Callable[[ProcessGroup], Run],
) -> Iterator[Run]:
    """Start the other ranks, and yield the run of rank 0. The ranks divide the threads.

    Args:
        resume_from: The folder in which making the run leaves the checkpoint that it resumed from.
    """
    group = ProcessGroup(0, config.train.processes)
    if group.size == 1:
        yield make_run(group)
        return
    with ExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        others = []
        for rank in range(1, group.size):  # They load torch while rank 0 loads the data.
            others.append(children.spawn(__name__, str(rank), stdout=subprocess.PIPE))
            stack.callback(children.end, others[-1])
        stack.callback(torch.set_num_threads, threads := torch.get_num_threads())
        torch.set_num_threads(max(1, threads // group.size))
        run = make_run(group)
        (folder / "config.json").write_text(config.model_dump_json())
        places = folder, resume_from, context.uploads, context.starts
        paths = [path and str(path) for path in places]
        limits = context.limits and asdict(context.limits)
        message = [paths, context.device, limits, context.trial, torch.get_num_threads()]
        for process in others:
            children.send(process, message)
        for process in others:
            _wait_until_ready(process)
        stack.enter_context(run.connected(folder / "rendezvous"))
        yield run


def _wait_until_ready(process: children.Child) -> None:
    assert process.stdout is not None
    if not (line := process.stdout.readline()):
        raise LostProcess(f"One of train.processes {children.describe_exit(process.wait())}")
    if problem := json.loads(line):
        raise TrainingError(problem)


def main(rank: str) -> None:
    """The process of a rank other than 0."""
    for number in (signal.SIGINT, signal.SIGTERM):  # Rank 0 decides when they stop.
        signal.signal(number, signal.SIG_IGN)
    messages = children.when_parent_leaves(lambda: os._exit(1))
    pipe = children.pipe_to_parent()
    paths, device, limits, trial, threads = messages.get()
    limits = limits and Limits(**limits)
    folder, earlier, uploads, starts = (path and Path(path) for path in paths)
    torch.set_num_threads(threads)
    try:
        config = Config.check(json.loads((folder / "config.json").read_bytes()), here=False)
        context = RunContext(
            device=device, uploads=uploads, starts=starts, trial=trial, limits=limits
        )
        group = ProcessGroup(int(rank), config.train.processes)
        run = Run(config, None, read_last(earlier, config) if earlier else None, context, group)
        print("null", file=pipe)
        with run.connected(folder / "rendezvous"):
            for _ in run.records():
                pass
            messages.get()  # Wait to be ended by rank 0, which may still be receiving.
    except HaltodeError as error:  # After the rendezvous, rank 0 has this error too.
        print(json.dumps(str(error)), file=pipe)
