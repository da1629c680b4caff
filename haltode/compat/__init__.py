"""torchdiffeq's three functions, with its signatures and its meaning, and haltode's adjoints."""

from haltode.compat.api import odeint, odeint_adjoint, odeint_event

__all__ = ["odeint", "odeint_adjoint", "odeint_event"]
