"""How many threads the fused engine may use, which after a `fork` may be only one.

A child waits for ever for the OpenMP threads that its parent had started. Once the kernel is
loaded, it ends those before each fork. That leaves a child that loads it only afterwards.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path

import torch

_STATUS, _FORKED_WITHOUT_EXEC = Path("/proc/self/stat"), 0x40  # See proc(5).


@cache
def _was_loaded_after_a_fork() -> bool:
    """A child inherits the answer, and with it what the kernel does before a fork."""
    if not _STATUS.exists():  # Only on Linux does the kernel use OpenMP.
        return False
    flags = _STATUS.read_bytes().rpartition(b")")[2].split()[6]
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


def thread_count() -> int:
    return 1 if _was_loaded_after_a_fork() else torch.get_num_threads()


def safe_threads() -> AbstractContextManager[None]:
    """Within this torch uses no more than that, as it helps to trace and to check a program."""
    return _one_thread() if _was_loaded_after_a_fork() else nullcontext()


@contextmanager
def _one_thread() -> Iterator[None]:
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(count)
