"""A checked config, from a file or a shipped name."""

from collections.abc import Sequence

from haltode.training.config import Config
from haltode.training.documents import read


def load(source: str, overrides: Sequence[str] = ()) -> Config:
    """The config at a path or with a shipped name, after `section.key=value` overrides."""
    return Config.check(read(source, overrides))
