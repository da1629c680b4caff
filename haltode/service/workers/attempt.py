"""The process that trains. It loads torch ahead of time, says so, and waits to be sent a folder.

It then runs the `config.json` in there and prints records, one a line. Each further message is the
end of its lease: the time until which no other worker can be given the job. On SIGTERM it saves a
checkpoint, and exits with EX_TEMPFAIL.
"""

import json
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from queue import Empty

from haltode import children
from haltode.training.config.limits import Limits
from haltode.training.config.schema import Config
from haltode.training.records import encode
from haltode.training.run import load_trainer
from haltode.training.run.context import RunContext


def main() -> int:
    messages = children.when_parent_leaves(lambda: os._exit(1))
    pipe = children.pipe_to_parent()
    children.be_killed_first()
    os.nice(10)  # Threads that exist keep their priority, so this comes before torch starts any.
    run_to_the_end = load_trainer()
    print("ready", file=pipe)
    paths, names, device, limits, trial, lease = messages.get()
    folder, earlier, uploads, starts = (path and Path(path) for path in paths)
    limits = limits and Limits(**limits)
    context = RunContext(
        device=device,
        uploads=uploads,
        upload_names=names,
        starts=starts,
        trial=trial,
        limits=limits,
        supervised=True,
    )
    signal.signal(signal.SIGTERM, lambda *_: context.pause.set())
    config = Config.check(json.loads((folder / "config.json").read_bytes()), here=False)
    for record in run_to_the_end(config, folder, earlier, context):
        print(encode(record), file=pipe)
        if record["type"] == "state":
            return 0
        # Without a lease the job may have been given to another worker, so wait for a renewal.
        while not messages.empty() or (time.monotonic() > lease and not context.pause.is_set()):
            with suppress(Empty):
                lease = messages.get(timeout=0.1)
    return os.EX_TEMPFAIL
