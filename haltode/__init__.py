"""Neural ODEs that decide, per sample, how long to integrate.

The names load on first use, so that the command line and the server start without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from haltode.compat import odeint, odeint_adjoint, odeint_event
    from haltode.errors import SolveError
    from haltode.models.halting import HaltingODE
    from haltode.solvers.results import Status
    from haltode.solvers.settings import Adjoint
    from haltode.solving.api import solve
    from haltode.solving.arguments import Event
    from haltode.solving.interpolant import Interpolant

__version__ = "0.1.0"
__all__ = [
    "Adjoint",
    "Event",
    "HaltingODE",
    "Interpolant",
    "SolveError",
    "Status",
    "odeint",
    "odeint_adjoint",
    "odeint_event",
    "solve",
]

_HOMES = {
    "Adjoint": "haltode.solvers.settings",
    "Event": "haltode.solving.arguments",
    "HaltingODE": "haltode.models.halting",
    "Interpolant": "haltode.solving.interpolant",
    "SolveError": "haltode.errors",
    "Status": "haltode.solvers.results",
    "odeint": "haltode.compat",
    "odeint_adjoint": "haltode.compat",
    "odeint_event": "haltode.compat",
    "solve": "haltode.solving.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'haltode' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
