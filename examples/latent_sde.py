"""A latent SDE (Li, Wong, Chen and Duvenaud, 2020), which learns a double well from noisy series.

The prior is the model of the dynamics. The posterior has the same diffusion, and a drift that also
sees the observations that come next. By Girsanov's theorem the KL divergence between
the two is the mean of ∫ ½ ((posterior − prior) / diffusion)² dt, which is one more entry of the
state. The right answer is the drift x − x³, with a diffusion of 0.6.
"""

import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn

import haltode
from haltode import Interpolant

State = tuple[Tensor, Tensor]  # x, and the divergence so far

DIFFUSION, NOISE = 0.6, 0.2
END, TIMES, DT = 2.0, torch.linspace(0, 2, 11), 0.02


def double_well(t: Tensor, x: Tensor) -> Tensor:
    return x - x**3


def series(count: int) -> Tensor:
    """Observations, (count, times), of paths that start anywhere near the wells."""
    x0 = torch.randn(count)
    paths = haltode.solve(
        double_well, x0, t1=END, diffusion=lambda t, x: 0 * x + DIFFUSION, dt=0.005, t_eval=TIMES
    ).ys
    return paths + NOISE * torch.randn_like(paths)


def mlp(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 32), nn.SiLU(), nn.Linear(32, 1))


class LatentSDE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.prior, self.posterior = mlp(1), mlp(4)
        self.start = nn.Linear(2, 2)
        self.log_diffusion = nn.Parameter(torch.tensor(0.0))

    def drift(self, t: Tensor, state: State, context: Interpolant) -> State:
        """The posterior's drift, and the rate of its divergence from the prior."""
        x, ahead = state[0], context(t)
        time_left = (ahead[:, :1] - t[:, None]) / TIMES[1]
        drift = self.posterior(torch.cat([x, time_left, (ahead[:, 1:] - x) / NOISE], 1))
        excess = (drift - self.prior(x)) / self.log_diffusion.exp()
        return drift, excess[:, 0] ** 2 / 2

    def diffusion(self, t: Tensor, state: State, context: Interpolant) -> State:
        x, divergence = state
        return self.log_diffusion.exp().expand_as(x), torch.zeros_like(divergence)

    def loss(self, observed: Tensor) -> Tensor:
        """The evidence lower bound, negated, for each observation."""
        shift, log_std = self.start(observed[:, :2]).chunk(2, 1)
        mean, std = observed[:, :1] + NOISE * shift, NOISE * log_std.exp()
        start = mean + std * torch.randn_like(std), torch.zeros(len(observed))
        # From each observation on, the posterior sees the next one's time, and the next two values.
        times, last = TIMES.expand_as(observed), len(TIMES) - 1
        first, second = ((torch.arange(len(TIMES)) + n).clamp(max=last) for n in (1, 2))
        ahead = torch.stack([times[:, first], observed[:, first], observed[:, second]], 2)
        context = Interpolant(times, ahead, "hold")
        sol = haltode.solve(
            self.drift, start, t1=END, diffusion=self.diffusion, dt=DT, args=context, t_eval=TIMES
        )
        misfit = ((sol.ys[0][..., 0] - observed) ** 2 / (2 * NOISE**2)).sum(1)
        at_the_start = ((mean**2 + std**2 - 1) / 2 - std.log())[:, 0]
        return (misfit + at_the_start + sol.y[1]).mean() / len(TIMES)


def main(steps: int = 400) -> None:
    torch.manual_seed(0)
    model, data = LatentSDE(), series(2000)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.03, total_steps=steps)
    for _ in range(steps):
        optimizer.zero_grad()
        model.loss(data[torch.randint(len(data), (64,))]).backward()
        optimizer.step()
        schedule.step()

    x = torch.linspace(-1.5, 1.5, 100)[:, None]
    with torch.no_grad():
        learned, truth = model.prior(x), double_well(TIMES[0], x)
    error = (learned - truth).square().mean().sqrt()
    print(f"drift error {error:.3f} (its size is {truth.square().mean().sqrt():.3f})")
    print(f"diffusion {model.log_diffusion.exp():.3f} (truly {DIFFUSION})")
    plt.plot(x, truth, ":", x, learned)
    plt.title("The true drift (dotted) and the prior's")
    plt.xlabel("x")
    plt.savefig("latent_sde.png")


if __name__ == "__main__":
    main()
