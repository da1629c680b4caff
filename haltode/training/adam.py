"""Adam, by torch's fused kernel.

`torch.optim.Adam` computes the same, but making one loads the compiler, which takes about as long
as loading torch.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adam import adam


class Adam:
    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        self._lr = lr
        # Each parameter, the running means of its gradient and of the square, and its step count.
        self._state = [
            (p, torch.zeros_like(p), torch.zeros_like(p), p.new_zeros((), dtype=torch.float32))
            for p in parameters
        ]

    @torch.no_grad()
    def step(self) -> None:
        """Update the parameters that have a gradient, and clear it."""
        rows = [(p, p.grad, *rest) for p, *rest in self._state if p.grad is not None]
        parameters, gradients, means, squares, counts = map(list, zip(*rows, strict=True))
        adam(
            *(parameters, gradients, means, squares, [], counts),
            fused=True,
            lr=self._lr,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )
        for parameter in parameters:
            parameter.grad = None
