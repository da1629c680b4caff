"""Neural ODEs that decide, per sample, how long to integrate.

The names load on first use, so that the command line and the server start without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from haltode.errors import SolveError
    from haltode.models.halting import HaltingODE
    from haltode.solvers.results import Status
    from haltode.solving import solve

__version__ = "0.1.0"
__all__ = ["HaltingODE", "SolveError", "Status", "solve"]

_HOMES = {
    "HaltingODE": "haltode.models.halting",
    "SolveError": "haltode.errors",
    "Status": "haltode.solvers.results",
    "solve": "haltode.solving",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'haltode' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
