"""Child processes that end with their parent, even if that is killed outright.

The parent holds the child's standard input open. The system closes it when the parent dies.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from queue import SimpleQueue
from typing import Any


def spawn(
    module: str, *arguments: str, capture: bool = False, env: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """Run one of our modules. It is in its own session, so that Ctrl-C reaches only the server."""
    # -P keeps the working directory, which may hold anything, off the import path.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE if capture else None,
        env=env,
        start_new_session=True,
    )


def send(child: subprocess.Popen[bytes], message: object) -> None:
    """A child that has died gets nothing, and its exit status tells why."""
    assert child.stdin is not None
    with suppress(BrokenPipeError):
        os.write(child.stdin.fileno(), json.dumps(message).encode() + b"\n")


def when_parent_leaves(action: Callable[[], object]) -> SimpleQueue[Any]:
    """Returns the queue in which whatever the parent sends until then arrives."""
    messages: SimpleQueue[Any] = SimpleQueue()

    def wait() -> None:
        # Unbuffered, since Python cannot exit cleanly while a thread holds a buffer's lock.
        with open(0, "rb", buffering=0, closefd=False) as pipe:
            for line in pipe:
                messages.put(json.loads(line))
        action()

    threading.Thread(target=wait, daemon=True).start()
    return messages
