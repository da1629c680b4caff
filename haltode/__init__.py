"""Neural ODEs that decide, per sample, how long to integrate.

The names load on first use, so that the command line and the server start without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from haltode.imports import explaining_missing_packages, missing_packages

if TYPE_CHECKING:
    from haltode.client.api import Client
    from haltode.compat import odeint, odeint_adjoint, odeint_event
    from haltode.core.interpolant import Interpolant
    from haltode.core.solution import Status
    from haltode.errors import HaltodeError, SolveError
    from haltode.frontend.events import Event, Impulse
    from haltode.frontend.solve import solve
    from haltode.models.fields import as_field
    from haltode.models.flat import FlatParameters
    from haltode.models.halting import HaltingODE
    from haltode.options import Adjoint
    from haltode.registry import register
    from haltode.training.prediction import load

__version__ = "0.2.0"
__all__ = [
    "Adjoint",
    "Client",
    "Event",
    "FlatParameters",
    "HaltingODE",
    "HaltodeError",
    "Impulse",
    "Interpolant",
    "SolveError",
    "Status",
    "as_field",
    "load",
    "odeint",
    "odeint_adjoint",
    "odeint_event",
    "register",
    "solve",
]

_HOMES = {
    "Adjoint": "haltode.options",
    "Client": "haltode.client.api",
    "Event": "haltode.frontend.events",
    "FlatParameters": "haltode.models.flat",
    "HaltingODE": "haltode.models.halting",
    "HaltodeError": "haltode.errors",
    "Impulse": "haltode.frontend.events",
    "Interpolant": "haltode.core.interpolant",
    "SolveError": "haltode.errors",
    "Status": "haltode.core.solution",
    "as_field": "haltode.models.fields",
    "load": "haltode.training.prediction",
    "odeint": "haltode.compat",
    "odeint_adjoint": "haltode.compat",
    "odeint_event": "haltode.compat",
    "register": "haltode.registry",
    "solve": "haltode.frontend.solve",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'haltode' has no attribute {name!r}")
    with explaining_missing_packages(f"`haltode.{name}`"):
        globals()[name] = value = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    # `help` fetches every name that is listed, and these two would fail beside the solver alone.
    absent = ("Client", "load") if missing_packages() else ()
    return [name for name in (*__all__, "__version__") if name not in absent]
