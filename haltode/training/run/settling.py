"""Training an answer to settle, and a halting unit to know when it has.

The task's loss never reaches the halting unit, so it cannot teach a hard sample to give up.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from haltode.frontend.solve import solve
from haltode.models.halting import HaltingODE
from haltode.models.network import (
    FixedTimeODE,
    Network,
    Result,
    growth_of,
    keep,
    solved_rows,
    timed,
)
from haltode.training.config.schema import Config
from haltode.training.data.signature import Signature
from haltode.training.data.splits import Split
from haltode.training.losses import answers_of, gives_logits, repeated, threshold_of, true_answers

SETTLING_WEIGHTS = {"haste": 1.0, "delay": 0.1}  # of the penalties that have no key

_FEWEST_INTERVALS, _MOST_INTERVALS = 8, 64
_LEAST_RATE = 1e-30


class Settling:
    """Solves a training batch for `duration`, where half of its rows have a head start.

    The task's loss is taken in the second half of that time. So an answer must hold from wherever
    the path has got to, and the field cannot learn to count its steps (Bansal et al. 2022).
    """

    def __init__(self, model: Network, config: Config, signature: Signature) -> None:
        duration = config.model.settle_time
        assert duration is not None
        assert isinstance(model.block, HaltingODE | FixedTimeODE)
        self._model, self._block, self._duration = model, model.block, duration
        self._signature, self._threshold = signature, threshold_of(config.loss, signature)
        self._has_logits = signature.task != "regression" and gives_logits(config.loss, signature)
        self._intervals = min(max(round(duration), _FEWEST_INTERVALS), _MOST_INTERVALS)

    def __call__(self, batch: Split, seed: int) -> Result:
        """The times and the work in the result are those of the block as it now predicts."""
        model, random = self._model, torch.Generator().manual_seed(seed)
        x = model.encode(batch.inputs)
        with torch.no_grad():
            stopped = self._block(x)
        head_start = self._duration * (2 * torch.rand(len(x), generator=random) - 1).clamp(min=0)
        path, status = self._path(x, head_start.to(x))
        status = status.maximum(stopped.status)
        rows = solved_rows(status, model.options["throw"])
        path = keep(rows, path)
        outputs = model.read_path(path)
        targets, penalties = keep(rows, batch.targets), {}
        if len(path) and self._has_logits:
            penalties["delay"] = self._delay(outputs, targets)
        if len(path) and model.halts:
            settled = self._settled(outputs.detach(), targets)
            penalties |= self._halting_costs(path.detach(), settled)
        return Result(
            model.read(keep(rows, stopped.readout)).detach(),
            rows,
            keep(rows, stopped.time),
            keep(rows, stopped.halted),
            status,
            stopped.stats,
            penalties,
            growth=growth_of(keep(rows, x), path) if len(path) else None,
            late_outputs=outputs[:, self._intervals // 2 + 1 :],
        )

    def _path(self, x: Tensor, head_start: Tensor) -> tuple[Tensor, Tensor]:
        """The states at even times, and each row's status. The head start has no gradient."""
        field, options = timed(self._block, self._block.field), self._model.options
        with torch.no_grad():
            ahead = solve(field, x, t1=head_start, **options)
        times = torch.linspace(0, self._duration, self._intervals + 1).to(x)
        # The stem learns from the entries that have not moved, such as a recalled input.
        start = x.where(ahead.y == x, ahead.y)
        sol = solve(field, start, t1=times[-1], t_eval=times, **options)
        return sol.ys, sol.status.maximum(ahead.status)

    def _delay(
        self, outputs: Float[Tensor, "batch times ..."], targets: Tensor
    ) -> Float[Tensor, " batch"]:
        """The share of the time in which an answer drawn from the outputs would have a mistake.

        A loss for each place is content with even odds wherever news has yet to arrive. This one
        prefers a guess that is consistent across places, which is often right long before.
        """
        truth = repeated(true_answers(targets, self._signature), outputs)
        if self._signature.task == "multilabel" or outputs.shape[-1] == 1:
            log_right = F.logsigmoid(outputs.where(truth.view(outputs.shape).bool(), -outputs))
        else:
            log_right = outputs.log_softmax(-1).gather(-1, truth[..., None])
        return 1 - log_right.flatten(2).sum(2).exp().mean(1)

    def _settled(
        self, outputs: Float[Tensor, "batch times ..."], targets: Tensor
    ) -> Bool[Tensor, "batch times"]:
        """Whether the answer is already the last one, and stays so. It need not be right.

        A quantity counts as the same if it is within the RMSE of the batch's last answers.
        """
        if self._signature.task == "regression":
            to_come = (outputs - outputs[:, -1:]).square().flatten(2).mean(2)
            same = to_come <= (outputs[:, -1] - targets).square().mean()
        else:
            answers = answers_of(outputs, self._signature, self._threshold)
            same = (answers == answers[:, -1:]).view(*outputs.shape[:2], -1).all(2)
        return same.flip(1).cummin(1).values.flip(1)

    def _halting_costs(self, path: Tensor, settled: Tensor) -> dict[str, Tensor]:
        """Each row's cost of going on once it has settled, and of stopping before.

        At the rate r, a sample stops within a unit of time with probability p = 1 − exp(−r). The
        two are the halves of p's cross-entropy. With the weight λ on the first, their sum is least
        at r = log(1 + λ · odds), for the odds that the answer has settled.
        """
        assert isinstance(self._block, HaltingODE)
        rate = self._block.halting(path.flatten(0, 1).clone()).view_as(settled)
        waiting = -(-torch.expm1(-rate - _LEAST_RATE)).log()
        return {"ponder": (waiting * settled).mean(1), "haste": (rate * ~settled).mean(1)}
