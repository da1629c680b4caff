"""The process that trains. It loads torch ahead of time, and waits to be sent a folder.

It then runs the `config.json` in there, from an earlier attempt's checkpoint if it is sent one too,
and prints records, one a line. Any further message makes it save a checkpoint and exit.
"""

import json
import os
import threading
from pathlib import Path

from haltode.service.children import when_parent_leaves
from haltode.training.config import Config
from haltode.training.records import encode
from haltode.training.startup import load_trainer


def main() -> None:
    messages = when_parent_leaves(lambda: os._exit(1))
    # Records get the pipe to themselves. Anything that a library prints goes to the log.
    with os.fdopen(os.dup(1), "w") as pipe:
        os.dup2(2, 1)
        run_to_the_end = load_trainer()
        folder, earlier = (path and Path(path) for path in messages.get())
        pause = threading.Event()

        def wait_for_pause() -> None:
            messages.get()
            pause.set()

        threading.Thread(target=wait_for_pause, daemon=True).start()
        config = Config.check(json.loads((folder / "config.json").read_bytes()), here=False)
        for record in run_to_the_end(config, folder, earlier, pause):
            pipe.write(encode(record) + "\n")
            pipe.flush()


if __name__ == "__main__":
    main()
