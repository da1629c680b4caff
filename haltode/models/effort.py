"""A trained model at another tolerance or time limit, to trade its accuracy for work."""

import copy

from torch import nn

from haltode.choices import FIXED_STEP_METHODS, MOST_DEPTH
from haltode.errors import ConfigError
from haltode.models.discrete import TiedResidual
from haltode.models.equations.model import Equations
from haltode.models.halting import HaltingODE
from haltode.models.network import FixedTimeODE
from haltode.models.trajectory import Trajectory


def with_effort(model: nn.Module, rtol: float | None, t_max: float | None) -> nn.Module:
    """A copy that shares the weights, so that other threads can go on using the original."""
    if rtol is None and t_max is None:
        return model
    shared = {id(x): x for x in (*model.parameters(), *model.buffers())}
    changed = copy.deepcopy(model, shared)
    parts = list(changed.modules())
    if rtol is not None and not sum(_set_tolerance(part, rtol) for part in parts):
        text = "This model takes no adaptive steps, so it has no tolerance. Leave this out."
        raise ConfigError([("rtol", text)])
    if t_max is not None and not sum(_set_limit(part, t_max) for part in parts):
        text = "This model has no block whose time can be limited. Leave this out."
        raise ConfigError([("t_max", text)])
    return changed


def _set_tolerance(part: nn.Module, rtol: float) -> bool:
    """`atol` changes by the same factor, or else it would decide the steps of small entries."""
    if isinstance(part, HaltingODE):
        settings = vars(part)
    elif isinstance(part, FixedTimeODE | Trajectory | Equations):
        settings = part.options = dict(part.options)
    else:
        return False
    if settings["method"] in FIXED_STEP_METHODS or getattr(part, "diffusion", None) is not None:
        return False
    settings.update(rtol=rtol, atol=settings["atol"] * rtol / settings["rtol"])
    return True


def _set_limit(part: nn.Module, t_max: float) -> bool:
    if isinstance(part, HaltingODE | FixedTimeODE):
        part.t_max = t_max
    elif isinstance(part, TiedResidual):
        part.depth = max(1, int(min(t_max / part.step_size + 1e-9, MOST_DEPTH)))
    else:
        return False
    return True
