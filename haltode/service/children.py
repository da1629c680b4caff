"""Child processes that end with their parent, even if that is killed outright.

The parent holds the child's standard input open. The system closes it when the parent dies.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping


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


def when_parent_leaves(action: Callable[[], object]) -> None:
    def wait() -> None:
        os.read(0, 1)
        action()

    threading.Thread(target=wait, daemon=True).start()
