"""What every backward pass does about second derivatives, NaN gradients and failed rows."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from haltode.errors import SolveError
from haltode.sensitivity.vjp import Gradients
from haltode.solvers.results import Status


def guarded(
    run: Callable[..., Gradients], upstream: Sequence[Tensor], status: Tensor, throw: bool
) -> Gradients:
    """Call `run` on the upstream gradients, with zeros in the rows that must take no part."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "haltode's adjoints give first derivatives only. Differentiate through the solve "
            "without `create_graph=True`."
        )
    skipped = None if throw else status > Status.EVENT  # With `throw`, no failed row gets here.
    while True:
        given = upstream if skipped is None else [_zero_rows(g, skipped) for g in upstream]
        try:
            return run(*given)
        except SolveError as error:
            broken = torch.stack([~g.reshape(len(g), -1).isfinite().all(1) for g in given]).any(0)
            if broken.any():
                # Not the solver's failure. Pass it on as any operation would, because loss
                # scaling relies on finding it in the gradients.
                finite = guarded(run, [_zero_rows(g, broken) for g in given], status, throw)
                return [None if g is None else torch.full_like(g, torch.nan) for g in finite]
            if skipped is None or skipped[error.rows].all():
                raise
            warnings.warn(f"These rows get no gradient. {error}", stacklevel=2)
            skipped[error.rows] = True


def _zero_rows(gradient: Tensor, rows: Tensor) -> Tensor:
    return gradient.masked_fill(rows.view(-1, *[1] * (gradient.ndim - 1)), 0)
