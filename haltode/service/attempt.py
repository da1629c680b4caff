"""The process that trains: reads `config.json` in a folder, and prints records, one a line."""

import json
import os
import sys
from pathlib import Path

from haltode.service.children import when_parent_leaves
from haltode.training.config import Config
from haltode.training.records import encode


def main(folder: Path) -> None:
    when_parent_leaves(lambda: os._exit(1))
    # Records get the pipe to themselves. Anything that a library prints goes to the log.
    with os.fdopen(os.dup(1), "w") as pipe:
        os.dup2(2, 1)
        from haltode.training.outcome import run_to_the_end

        config = Config.check(json.loads((folder / "config.json").read_bytes()))
        for record in run_to_the_end(config, folder):
            print(encode(record), file=pipe, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
