"""`train.compile`: standardisation and the stem as one compiled graph.

The head and the loss are left out. They are so small that calling a graph costs more than they do.
"""

import torch
from torch import Tensor

from haltode.errors import TrainingError
from haltode.models.network import Network


def compile_encoder(model: Network, batch: Tensor) -> None:
    """Compile `model.encode` once, for training on inputs like `batch`. Others run as they are."""
    eager, shape = model.encode, batch.shape
    try:
        compiled = torch.compile(eager, fullgraph=True, dynamic=False)
        # Each direction is built when it is first used, so a failure shows here and not in a step.
        if (state := compiled(batch)).requires_grad:
            state.backward(torch.zeros_like(state))
            model.zero_grad()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        reason = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
        raise TrainingError(
            f"train.compile is on, but torch.compile failed: {reason}. It needs a C++ compiler "
            "such as g++, and Triton on CUDA. Install them, or set train.compile to false."
        ) from error

    def encode(inputs: Tensor) -> Tensor:
        return compiled(inputs) if inputs.shape == shape and model.training else eager(inputs)

    model.encode = encode  # type: ignore[method-assign]
