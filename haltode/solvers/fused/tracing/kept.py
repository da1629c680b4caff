"""Functions that keep a tensor for logging, as with `self.last = y.detach()`.

The kernel does not call them, so after a solve they are called once more, at the stop. That is
right if each call replaces what they have kept, and none reads it.
"""

import torch
from torch import Tensor

from haltode import _torch
from haltode.core.problem import Problem
from haltode.core.substitution import Substituting
from haltode.errors import TracingError
from haltode.solvers.fused.tracing.recorder import Recorder
from haltode.solvers.fused.tracing.session import RecordingHistory


def call_at(problem: Problem, t: Tensor, y: Tensor) -> None:
    """With autograd on if it would be at every stage."""
    tracking = torch.is_grad_enabled() and problem.settings.adjoint.name == "backprop"
    problem.system.field.trust()
    with _torch.run_eagerly(), torch.set_grad_enabled(tracking):
        problem.system.call_each(t, y.clone() if tracking else y.detach().clone())


def check_kept_tensors(problem: Problem, history: RecordingHistory, recorder: Recorder) -> None:
    """Raises `TracingError` unless they are only for logging."""
    made: dict[int, Tensor] = {}  # by the call in hand
    used: dict[int, Tensor] = {}  # by it, without having been made by it

    def note(x: Tensor) -> Tensor:
        if id(x) not in made:
            used[id(x)] = x
        return x

    watched = problem.system.wrapped_in(lambda function: Substituting(note, function, made))
    t, y = problem.span.t0.detach(), problem.whole_y0().detach()
    try:
        with _torch.run_eagerly(), torch.no_grad():
            watched.call_each(t.clone(), y.clone())
            earlier = {key: x for key, x in made.items() if key not in used}
            made.clear()
            used.clear()
            watched.call_each(t.clone(), y.clone())
        is_read = not earlier.keys().isdisjoint(used)
    except Exception:  # If they fail in a solve too, that will show the error.
        is_read = True
    used.clear()
    if is_read or recorder.is_any_tensor_kept():
        history.forget()
        recorder.show_lost_gradients()
        raise TracingError("its functions keep a tensor for later, and not only the last for a log")
