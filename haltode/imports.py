"""Loading large libraries quickly, in processes that are haltode's own."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Exempt all that is loaded by the end of the block from garbage collection.

    torch, or the server's libraries, make hundreds of thousands of objects that last as long as the
    process. The collector would go through them again and again: as they load, later, and at exit.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
