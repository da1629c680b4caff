"""`train.compile`: standardisation and the stem as one compiled graph.

The head and the loss are left out. They are so small that calling a graph costs more than they do.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from haltode.errors import TrainingError
from haltode.models.classifier import Classifier


def compile_encoder(model: Classifier, batch: Tensor) -> Callable[[Tensor], Tensor]:
    """`model.encode`, compiled once, for inputs like `batch`. Other sizes run as they are."""
    try:
        compiled = torch.compile(model.encode, fullgraph=True, dynamic=False)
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
    shape = batch.shape
    return lambda inputs: compiled(inputs) if inputs.shape == shape else model.encode(inputs)
