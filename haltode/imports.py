"""Loading haltode's parts: quickly, and with a clear error if their packages are not installed."""

import gc
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from haltode.errors import HaltodeError

_MOST_NAMED = 5


class MissingPackagesError(HaltodeError, ImportError):
    """A part of haltode needs packages that an install of the solver alone leaves out."""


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


@contextmanager
def explaining_missing_packages(part: str) -> Iterator[None]:
    """Reword a failed import of haltode's own, if it was installed without its dependencies."""
    try:
        yield
    except ModuleNotFoundError as error:
        if not _imported_by_haltode(error) or not (missing := missing_packages()):
            raise
        listed = ", ".join(missing[:_MOST_NAMED])
        if len(missing) > _MOST_NAMED:
            listed += f" and {len(missing) - _MOST_NAMED} more"
        raise MissingPackagesError(
            f"{part} needs `{error.name}`, which is not installed. An install of the solver alone "
            f"leaves out training, the client and the service: this one lacks {listed}. To add "
            "them, install haltode again without `--no-deps`, as by `pip install .` in its clone."
        ) from error


def missing_packages() -> list[str]:
    """Those of haltode's dependencies that are not installed. Its extras do not count."""
    from importlib import metadata  # It is slow to load, and seldom needed.

    own = next(iter(metadata.distributions(name="haltode")), None)
    required = (own and own.requires) or []
    names = [re.split(r"[^\w.-]", line)[0] for line in required if ";" not in line]
    return [name for name in names if not any(metadata.distributions(name=name))]


def _imported_by_haltode(error: ModuleNotFoundError) -> bool:
    """False if the import was in a user's plugin, for example."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals.get("__name__", "").partition(".")[0] == "haltode"
