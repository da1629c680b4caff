"""Find gravity and a ball's restitution from nothing but the times of its bounces.

Each ball is a row of one batch, and bounces on its own clock. The loss reaches the two parameters
only through the times of the events.
"""

import torch
from torch import Tensor

import haltode

GRAVITY, RESTITUTION, BOUNCES = 9.81, 0.8, 3

heights = torch.linspace(1, 5, 8, dtype=torch.float64)
# A ball falls for √(2h/g), and its k-th flight takes 2eᵏ times as long. The clock is 1 ms off.
flights = torch.tensor([1, *(2 * RESTITUTION**k for k in range(1, BOUNCES))])
measured = (2 * heights[:, None] / GRAVITY).sqrt() * flights.cumsum(0)
measured += 1e-3 * torch.randn(measured.shape, generator=torch.Generator().manual_seed(0))

# As a logarithm and a logit, so that the optimiser cannot make either impossible.
guess = torch.tensor([1.5, 0.0], dtype=torch.float64, requires_grad=True)


def bounce_times(gravity: Tensor, restitution: Tensor) -> Tensor:
    def fall(t: Tensor, y: Tensor) -> Tensor:
        """The state is the height, the speed, and how many bounces there have been."""
        return torch.stack([y[:, 1], -gravity.expand_as(t), torch.zeros_like(t)], 1)

    def rebound(t: Tensor, y: Tensor) -> Tensor:
        return torch.stack([y[:, 0], -restitution * y[:, 1], y[:, 2] + 1], 1)

    bounce = haltode.Event(lambda t, y: y[:, 0], direction=-1, reset=rebound)
    # Each ball stops at the top of its flight, once it has bounced often enough.
    enough = haltode.Event(lambda t, y: torch.where(y[:, 2] < BOUNCES, 1, y[:, 1]), direction=-1)
    start = torch.stack([heights, 0 * heights, 0 * heights], 1)
    params = (gravity, restitution)  # They are computed outside the solve, so it must be told.
    return haltode.solve(fall, start, t1=1000.0, event=[bounce, enough], params=params).resets.t


def closure() -> Tensor:
    optimizer.zero_grad()
    loss = (bounce_times(guess[0].exp(), guess[1].sigmoid()) - measured).square().mean()
    loss.backward()
    return loss


optimizer = torch.optim.LBFGS([guess], max_iter=30, line_search_fn="strong_wolfe")
optimizer.step(closure)
print(f"gravity {guess[0].exp():.3f} (truly {GRAVITY})")
print(f"restitution {guess[1].sigmoid():.3f} (truly {RESTITUTION})")
