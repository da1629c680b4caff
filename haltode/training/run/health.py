"""The warnings of a run that has not failed, but is not doing what its user hopes."""

import math
from dataclasses import dataclass, field

from haltode.training.config.sections import ModelConfig
from haltode.training.records import Record

_WINDOW = 25  # steps, over which a batch's noise is averaged away
_MOST_GROWTH = 1e4  # Beyond this, float32 has three digits left for what the state began with.

Changes = dict[str, str | None]  # the text of each new warning, and None for one that is withdrawn


def unsettled(evaluation: Record, model: ModelConfig) -> str | None:
    """The warning for a model that is to halt once its answer has settled, and often does not."""
    if not model.settles or model.kind != "halting" or evaluation["halted_fraction"] >= 0.9:
        return None
    return (
        f"{1 - evaluation['halted_fraction']:.0%} of the evaluated samples ran to t_max = "
        f"{model.t_max:g} without settling. If they are harder than those of training, raise "
        "model.t_max. Otherwise raise train.epochs, model.settle_time or loss.ponder_weight."
    )


@dataclass
class Health:
    """Watches the steps' records. It is saved in checkpoints, so a resumed run warns alike.

    Each warning takes more to withdraw than to avoid, or one on its threshold would come and go.
    """

    standing: list[str] = field(default_factory=list)
    blown_up_at: int = 0  # the latest step at which a state was too large
    # The pairs are (task loss, mean halting time).
    first: list[float] | None = None
    window: list[list[float]] = field(default_factory=list)
    # The mean task loss of the last window; or while a collapse stands, of the one that showed it.
    earlier_loss: float | None = None

    def review(self, step: Record, model: ModelConfig, halts: bool) -> Record:
        """The fields to add to this step's record."""
        changes = self._blow_up(step, model)
        if halts and not model.settles:  # There, when a sample stops has no part in its task loss.
            changes |= self._t_max(step, model) | self._collapse(step)
        given = [name for name, text in changes.items() if text]
        self.standing = [*(name for name in self.standing if name not in changes), *given]
        return {"warnings": changes} if changes else {}

    def _t_max(self, step: Record, model: ModelConfig) -> Changes:
        halted = step["halted_fraction"]
        if "t_max" in self.standing:
            return {"t_max": None} if halted >= 0.9 else {}
        if halted >= 0.5:
            return {}
        start = f"{1 - halted:.0%} of the samples ran to"
        if model.kind == "pondernet":
            advice = "Raise model.depth, loss.ponder_prior or loss.ponder_weight."
            return {"t_max": f"{start} the last step without halting. {advice}"}
        limit, keys = f"t_max = {model.t_max:g}", "model.t_max or model.h_min"
        if model.is_registered:
            limit, keys = "t_max", "the block's t_max or h_min"
        return {
            "t_max": f"{start} {limit} without halting, so the ponder term has no gradient for "
            f"them. Raise {keys}."
        }

    def _blow_up(self, step: Record, model: ModelConfig) -> Changes:
        """The loss need not show this: a row that is far out on its own side costs nothing."""
        growth = step.get("state_growth", 1.0)
        growth = math.inf if growth is None else growth
        if growth <= _MOST_GROWTH:
            calm = step["step"] - self.blown_up_at >= 2 * _WINDOW
            return {"blow_up": None} if calm and "blow_up" in self.standing else {}
        self.blown_up_at = step["step"]
        if "blow_up" in self.standing:
            return {}
        advice = {
            "halting": "raise model.h_min so that every row halts, or set loss.kinetic_weight",
            "fixed_time": "or set loss.kinetic_weight",
        }.get(model.kind, "or set optimizer.weight_decay")
        return {
            "blow_up": f"A state grew {growth:.0e} times as large in the block, and may overflow. "
            f"Lower model.t_max, set model.activation to tanh, {advice}."
        }

    def _collapse(self, step: Record) -> Changes:
        now = [step["task_loss"], step["halt_time_mean"]]
        first_loss, first_time = self.first = self.first or now
        self.window.append(now)
        if len(self.window) < _WINDOW:
            return {}
        loss, time = (sum(column) / _WINDOW for column in zip(*self.window, strict=True))
        self.window, earlier = [], self.earlier_loss
        if "collapse" in self.standing and earlier is not None:
            if loss > 0.8 * earlier and time < 0.2 * first_time:
                return {}
            self.earlier_loss = loss
            return {"collapse": None}
        self.earlier_loss = loss
        # A loss that has halved is flat because the task is learned, and then a short T* is a gain.
        flat = earlier is not None and loss > 0.97 * earlier and loss > 0.5 * first_loss
        if not flat or time >= 0.1 * first_time:
            return {}
        return {
            "collapse": f"The mean halting time fell from {first_time:.3g} to {time:.2g} while the "
            f"task loss stays near {loss:.3g}, so the block may be stopping before it can learn. "
            "Lower loss.ponder_weight, or bring it in later with "
            "loss.ponder_schedule.warmup_steps."
        }
