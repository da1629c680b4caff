"""Child processes that end with their parent, even if that is killed outright.

The parent holds the child's standard input open. The system closes it when the parent dies.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from queue import SimpleQueue
from typing import Any, TextIO

from haltode.errors import HaltodeError
from haltode.imports import lasting_imports

Child = subprocess.Popen[bytes]

SECRETS = ("HALTODE_TOKEN", "HALTODE_DATABASE_URL", "PGPASSWORD")


def spawn(module: str, *arguments: str, **options: Any) -> Child:
    """Run `main(*arguments)` of one of our modules. The `options` are those of `Popen`."""
    # -P keeps the working directory, which may hold anything, off the import path.
    command = [sys.executable, "-P", "-m", __name__, module, *arguments]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, **options)
    assert child.stdin is not None
    os.set_blocking(child.stdin.fileno(), False)
    return child


def without_secrets() -> dict[str, str]:
    """The environment for a child that runs users' models, and whose output is logged."""
    return {name: value for name, value in os.environ.items() if name not in SECRETS}


def send(child: Child, message: object) -> None:
    """Send a short message without blocking. It is dropped if the pipe is closed or full."""
    assert child.stdin is not None
    with suppress(BrokenPipeError, BlockingIOError):
        os.write(child.stdin.fileno(), json.dumps(message).encode() + b"\n")


def end(child: Child) -> None:
    with child:
        child.kill()


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}."
    hint = " It may have run out of memory: lower train.batch_size." if code == -9 else ""
    return f"ended on signal {-code} ({signal.strsignal(-code)}).{hint}"


def when_parent_leaves(action: Callable[[], object]) -> SimpleQueue[Any]:
    """Call `action` when the parent exits. Returns a queue of the parent's messages."""
    messages: SimpleQueue[Any] = SimpleQueue()

    def wait() -> None:
        # Unbuffered, since Python cannot exit cleanly while a thread holds a buffer's lock.
        with open(0, "rb", buffering=0, closefd=False) as pipe:
            for line in pipe:
                messages.put(json.loads(line))
        action()

    threading.Thread(target=wait, daemon=True).start()
    return messages


def pipe_to_parent() -> TextIO:
    """Reserve standard output for the caller, and send all other printing to standard error."""
    pipe = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    return pipe


def be_killed_first() -> None:
    """When Linux kills to free memory, have it take this process before the server or database."""
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")


def _run(module: str, *arguments: str) -> None:
    with lasting_imports():
        main = import_module(module).main
    try:
        sys.exit(main(*arguments))
    except HaltodeError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _run(*sys.argv[1:])
