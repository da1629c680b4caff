"""The training loop and its parts. Importing this package does not yet load torch."""

from collections.abc import Callable, Iterator

from haltode.imports import lasting_imports
from haltode.training.records import Record


def load_trainer() -> Callable[..., Iterator[Record]]:
    """Import `run_to_the_end`, and with it torch."""
    with lasting_imports():
        from haltode.training.run.outcome import run_to_the_end
    return run_to_the_end
