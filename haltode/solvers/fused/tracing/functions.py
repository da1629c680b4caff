"""The user's functions on real rows, grouped and numbered as a program has them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from haltode.core.system import Rows, States, System, Times


class Function(NamedTuple):
    number: int
    name: str
    call: Callable[[Times, States], Tensor]
    items: Rows  # for an impulse, which of its values each row is given


def each_function(system: System) -> list[Function]:
    events, none = system.events, torch.zeros_like(system.rows)
    functions = [Function(0, "field", system, none)]
    others: list[tuple[str, Callable[[Times, States], Tensor], Rows]] = []
    if events is not None and events.threshold is None:
        functions.append(Function(1, "event", system.event_values, none))
        others += [("reset", partial(system.like_state, f), none) for f in events.resets if f]
    for table in system.impulses:
        items = torch.arange(len(none), device=none.device) % table.length
        others.append(("apply", partial(system.after_impulse, table, items), items))
    functions += [Function(number, *other) for number, other in enumerate(others, 2)]
    if system.diffusion is not None:
        number = functions[-1].number + 1
        functions.append(
            Function(number, "diffusion", lambda t, y: system.noise(t, y).flatten(1), none)
        )
    return functions
