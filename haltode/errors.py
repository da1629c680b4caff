"""The exceptions whose message is written for the user, and needs no traceback."""

from collections.abc import Mapping, Sequence
from typing import Any


class HaltodeError(Exception):
    """The base of haltode's own exceptions.

    `summary` is the message without the advice that suits only the direct caller.
    """

    def __init__(self, message: str, summary: str | None = None) -> None:
        super().__init__(message)
        self.summary = summary or message


class SolveError(HaltodeError, RuntimeError):
    """Some samples could not be solved. `rows` holds their indices in the batch."""

    def __init__(self, message: str, rows: Sequence[int] = (), summary: str | None = None) -> None:
        super().__init__(message, summary)
        self.rows = list(rows)


class LostGradientWarning(UserWarning):
    """The backward pass of `rows` failed, in a solve with `throw=False`."""

    def __init__(self, message: str, rows: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.rows = list(rows)


class EngineError(HaltodeError, ValueError):
    """The engine that was asked for cannot do this work."""


class TracingError(EngineError):
    """The fused engine cannot take what a user's function does, at this `line` if known."""

    def __init__(self, message: str, line: tuple[str, int] | None = None) -> None:
        super().__init__(message)
        self.line = line


class SlowEngineWarning(UserWarning):
    """`engine="auto"` passed over `fused` for something in the user's functions."""


class UnsuitableLayerError(HaltodeError, ValueError):
    """A field has batch statistics or random layers, so it is not one function of each row."""


class VaryingLayerError(UnsuitableLayerError):
    """A layer changes at every call, but can be held fixed for the length of a solve."""


class ConfigError(HaltodeError, ValueError):
    """An invalid config. `problems` pairs each dotted field name with what is wrong with it."""

    def __init__(self, problems: Sequence[tuple[str, str]]) -> None:
        self.problems = list(problems)
        self.lines: dict[str, int] = {}  # where each field is in the text, if that is known
        super().__init__("\n".join(f"{name}: {text}" if name else text for name, text in problems))


class DataError(HaltodeError):
    """A dataset is missing or damaged."""


class PluginError(HaltodeError):
    """Something that a user registered cannot be found or loaded, or gave the wrong thing."""


class ModelError(HaltodeError):
    """A file cannot be read as a model."""


class TrainingError(HaltodeError):
    """A run cannot start or go on."""


class ServiceError(HaltodeError):
    """The server cannot start, cannot be reached, or refused a request."""


class UnreachableError(ServiceError):
    """The server, or its database, does not answer. Trying again may help."""


class AccessError(ServiceError):
    """The token is missing or wrong."""


class NotFoundError(ServiceError):
    """The server has no such job, sweep, upload or checkpoint."""


class ConflictError(ServiceError):
    """The job is not in a state that allows this."""


class JobError(HaltodeError):
    """A job or a sweep ended without success. `status` is the server's description of it."""

    def __init__(self, message: str, status: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        self.status = dict(status or {})
