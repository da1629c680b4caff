"""A trained model as an `nn.Module` that takes and gives values in the data's own units."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from haltode.errors import ModelError
from haltode.models.equations.formulas import by_name
from haltode.models.equations.learned import net_function
from haltode.models.equations.model import Equations
from haltode.models.equations.specification import TIME
from haltode.models.network import Network
from haltode.models.trajectory import InDataUnits, Trajectory
from haltode.training.data.signature import Scale, Signature


class RawNetwork(nn.Module):
    """Gives a prediction's `outputs`, with gradients for the weights and for a tensor of inputs."""

    def __init__(
        self, network: Network, signature: Signature, standardise: Callable[[Any], Tensor]
    ) -> None:
        super().__init__()
        self.network, self._signature, self._standardise = network, signature, standardise

    def forward(self, inputs: Any, seed: int | None = None) -> Float[Tensor, "rows ... outputs"]:
        """`inputs` is anything that `predict` takes. A row whose solve fails is NaN."""
        standardised = self._standardise(inputs).to(self.network.mean.device)
        if isinstance(inputs, Tensor) and inputs.requires_grad:
            standardised = standardised + self._zero_with_slope(inputs, standardised)
        result = self.network(standardised, seed)
        outputs = result.outputs
        if result.solved is not None:
            every = outputs.new_full((len(standardised), *outputs.shape[1:]), torch.nan)
            outputs = every.index_copy(0, result.solved, outputs)
        if (scale := self._signature.target_scale) is None:
            return outputs
        mean, std = _moments(scale, outputs)
        return outputs * std + mean

    def _zero_with_slope(self, inputs: Tensor, standardised: Tensor) -> Tensor:
        """Standardising is linear, so this links its result to `inputs` for autograd."""
        if inputs.ndim == 4 and inputs.shape != standardised.shape:
            raise ModelError("For a gradient, give images as (rows, channels, height, width).")
        zero = (inputs - inputs.detach()).nan_to_num().to(standardised).view_as(standardised)
        if self._signature.scale is None:
            return zero
        return zero / _moments(self._signature.scale, zero)[1].to(zero)


class RawField(nn.Module):
    """A trajectory's dy/dt, for `solve`. The state has the targets, and then any hidden entries."""

    def __init__(self, trajectory: Trajectory, signature: Signature) -> None:
        super().__init__()
        clock, scale, states = signature.clock, signature.scale, signature.target_scale
        assert clock is not None and scale is not None and states is not None
        hidden = trajectory.starts.shape[1] - trajectory.observed
        self.field, self._clock, self._inputs = trajectory.field, clock, scale
        self._states = Scale(mean=states.mean + [0.0] * hidden, std=states.std + [1.0] * hidden)

    def forward(
        self,
        t: Float[Tensor, " batch"],
        y: Float[Tensor, "batch state"],
        inputs: Callable[[Tensor], Tensor] | None = None,
    ) -> Float[Tensor, "batch state"]:
        """`inputs` gives the model's inputs at `t`, if it has any, as an `Interpolant` does."""
        if y.shape[1] != len(self._states.mean) or (inputs is None) == bool(self._inputs.mean):
            raise ModelError(
                f"The field takes a state of {len(self._states.mean)} entries, and a function of "
                f"the time for its {len(self._inputs.mean)} inputs if there are any."
            )
        given = [] if inputs is None else [inputs(t)]
        if isinstance(field := self.field, InDataUnits):
            arguments = [t] * field.timed + [y, *given]
            return field.net(*(x.float() for x in arguments)).to(y.dtype)
        mean, std = _moments(self._states, y)
        input_mean, input_std = _moments(self._inputs, y)
        time = (t - self._clock.origin) / self._clock.unit
        drive = [((x - input_mean) / input_std).float() for x in given]
        slope = field(time.float(), ((y - mean) / std).float(), *drive)
        return (slope * std / self._clock.unit).to(y.dtype)


class RawEquations(nn.Module):
    """The dy/dt of fitted equations, for `solve`. The state's entries are in the config's order."""

    def __init__(self, equations: Equations) -> None:
        super().__init__()
        self.equations = equations

    def forward(
        self,
        t: Float[Tensor, " batch"],
        y: Float[Tensor, "batch state"],
        given: Mapping[str, Any] | None = None,
    ) -> Float[Tensor, "batch state"]:
        """`given` has the columns that the equations name, and any parameter that is not to have
        its typical value: each as a (batch,) tensor, or as a function of the time.
        """
        model, states = self.equations, self.equations.specification.states
        typical = model.named.values(model.named.typical).expand(len(t), -1)
        values = {TIME: t.double()} | by_name(model.named.names, typical)
        values |= {name: (x(t) if callable(x) else x).double() for name, x in (given or {}).items()}
        if y.shape[1:] != (len(states),):
            raise ModelError(f"The field takes a state with the entries {', '.join(states)}.")
        values |= by_name(states, y.double())
        try:
            return model.dynamics.derivatives(values, net_function(model.terms)).to(y.dtype)
        except KeyError as error:
            raise ModelError(f"The field needs {error}. Pass it in a dict, as `args`.") from None


def _moments(scale: Scale, like: Tensor) -> Tensor:
    return torch.tensor([scale.mean, scale.std], dtype=torch.float64, device=like.device)
