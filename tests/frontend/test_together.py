"""Everything at once, on random problems, against SciPy and finite differences."""

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from support.numerics import close, float64_only

from haltode import Event

# A forced oscillator whose stiffness jumps at s. It is kicked as x rises through a level, and stops
# when its speed falls through another. A row is (x₀, v₀, t₀, span, s, stiffness, kick, two times).


def slope(t, x, v, stiffness, sin):
    return v, -stiffness * sin(x) - v / 10 + sin(2 * t) / 3


def with_scipy(row):
    x, v, t, span, s, k, kick, *saves = row
    t1, saves, y = t + span, t + span * np.array(saves), np.array([x, v])
    s, kicked, saved = t + span * s, 0.0, [None] * len(saves)
    events = [lambda t, y: y[0] - 0.2, lambda t, y: y[1] + 2.2]
    for event, direction in zip(events, (1, -1), strict=True):
        event.terminal, event.direction = True, direction

    while t != t1:
        early = (s - t) * span > 0
        factor = 1 if early == (span > 0) else 2
        sol = solve_ivp(
            lambda t, y: slope(t, *y, factor * k, np.sin),  # noqa: B023
            (t, s if early else t1),
            y,
            method="DOP853",
            rtol=1e-13,
            atol=1e-13,
            max_step=0.1,
            events=events,
            dense_output=True,
        )
        for i, time in enumerate(saves):
            saved[i] = sol.sol(time) if (time - t) * (time - sol.t[-1]) <= 0 else saved[i]
        t, y = sol.t[-1], sol.y[:, -1]
        if len(sol.t_events[1]):
            break
        if len(sol.t_events[0]):
            y, kicked = y + kick * np.array([0.1, np.cos(t)]), kicked + t
    return np.array([*y, t, kicked, *np.ravel([y if x is None else x for x in saved])])


def with_haltode(solve, rows):
    x, v, t0, span, s, k, kick = rows.T[:7]
    s, saves = t0 + span * s, t0[:, None] + span[:, None] * rows[:, 7:]

    def reset(t, y, data):
        return y[0] + data["kick"] / 10, y[1] + data["kick"] * t.cos()

    sol = solve(
        lambda t, y, data: slope(t, *y, data["k"] * (1 + (t > data["s"])), torch.sin),
        (x, v),
        t0=t0,
        t1=t0 + span,
        event=[Event(lambda t, y, _: y[0] - 0.2, 1, reset), Event(lambda t, y, _: y[1] + 2.2, -1)],
        jump_t=s[:, None],
        t_eval=saves,
        args={"k": k, "s": s, "kick": kick},
    )
    assert sol.resets.count.max() > 1
    assert set(sol.event.tolist()) == {-1, 1}
    ends = torch.stack([*sol.y, sol.t, sol.resets.t.nansum(1)], 1)
    return torch.cat([ends, torch.stack(sol.ys, 2).flatten(1)], 1)


@pytest.fixture(scope="module")
def problems():
    """Rows, a direction to move each in, and SciPy's results and their slopes along it."""
    rng = np.random.default_rng(0)
    low, high = [-1, -1, -1, 2, 0, 3, 0.2, 0, 0], [1, 1, 1, 4, 1, 6, 0.8, 1, 1]
    rows = rng.uniform(low, high, (12, 9))
    rows[::2, 3] *= -1
    along = rng.normal(size=rows.shape)
    at = [np.array([with_scipy(row) for row in rows + h * along]) for h in (0, 1e-6, -1e-6)]
    return rows, along, at[0], (at[1] - at[2]) / 2e-6


@pytest.mark.slow
@pytest.mark.every_setup
@float64_only
def test_resets_jumps_saves_and_both_directions_agree_with_scipy(solve, tensor, problems):
    rows, along, values, slopes = (tensor(x) for x in problems)
    got = with_haltode(solve, rows.requires_grad_())
    close(got, values, atol=1e-8)
    weights = torch.rand_like(got) + 0.5
    (gradient,) = torch.autograd.grad(got, rows, weights)
    close((gradient * along).sum(1), (slopes * weights).sum(1), atol=1e-6)
