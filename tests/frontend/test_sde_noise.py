"""An SDE's noise: the generator, what a seed fixes, and the statistics of the solutions."""

import math

import pytest
import torch
from scipy import stats
from support.numerics import close, grads, rising
from torch import nn

import haltode
from haltode.core.noise import philox

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
each_engine = pytest.mark.parametrize("engine", ["fused", "batched", "torchsde"])
CALCULUS = {"euler": "ito", "milstein": "ito"} | dict.fromkeys(
    ("heun", "midpoint", "rk4"), "stratonovich"
)


def still(t, y):
    return 0 * y


def on_engines(**marks):
    """The batched engine is held to the fused one path by path, so its statistics can wait."""
    cases = [pytest.param(engine, marks=mark) for engine, mark in marks.items()]
    return pytest.mark.parametrize("engine", cases)


def options_of(method, engine):
    if (method, engine) == ("rk4", "torchsde"):
        pytest.skip("torchsde has no rk4")
    return {"method": method, "calculus": CALCULUS[method], "engine": engine}


def assert_mean(samples, want):
    """Within four standard errors."""
    samples = samples.detach().double().flatten()
    error = samples.std() / math.sqrt(len(samples))
    print(f"{samples.mean():.5f} ± {error:.5f}, exact {want:.5f}")
    assert abs(samples.mean() - want) < 4 * error < 0.1 * abs(want) + 0.02


def words(text):
    return [int(word, 16) for word in text.split()]


# From the file kat_vectors of Random123.
@pytest.mark.parametrize(
    ("counter", "key", "answer"),
    [
        ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            "243f6a88 85a308d3 13198a2e 03707344",
            "a4093822 299f31d0",
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_philox_gives_the_published_answers(device, counter, key, answer):
    found = philox(list(torch.tensor(words(counter), device=device)), words(key))
    assert list(map(int, found)) == words(answer)


def normal(seed, row, step, noise):
    """By the documented rule, in Python's own numbers."""
    out = philox([noise // 4, step, row, 0], [seed % 2**32, seed // 2**32 % 2**32])
    a, b = out[2:] if noise % 4 >= 2 else out[:2]
    radius = math.sqrt(-2 * math.log((a // 256 + 1) / 2**24))
    return radius * (math.sin if noise % 2 else math.cos)(math.tau * (b // 256) / 2**24)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("seed", [0, 2**64 - 2**40 + 5, 2**70 + 3])
@pytest.mark.parametrize("engine", ["fused", "batched"])
def test_the_noise_is_a_function_of_seed_row_step_and_entry(device, engine, seed, dtype):
    # The steps are counted through the jump, and ΔW has the same sign going backwards.
    times = torch.tensor([0, 0.25, 0.375, 0.625, 0.875, 1], dtype=dtype, device=device)
    for sign in (1, -1):
        y0 = torch.zeros(3, 7, dtype=dtype, device=device)
        options = {"t1": sign, "jump_t": [sign * 0.375], "t_eval": sign * times, "dt": 0.25}
        sol = haltode.solve(still, y0, diffusion=rising, seed=seed, engine=engine, **options)
        want = [[[normal(seed, i, n, j) for j in range(7)] for n in range(5)] for i in range(3)]
        found = sol.ys.diff(dim=1) / times.diff().sqrt()[:, None]
        close(found, want, rtol=0, atol=64 * torch.finfo(dtype).eps)


def test_the_increments_are_normal_and_uncorrelated(device):
    options = {"t1": 4.0, "dt": 1.0, "t_eval": range(5), "seed": 1, "engine": "fused"}
    sol = haltode.solve(still, torch.zeros(10_000, 5, device=device), diffusion=rising, **options)
    z = sol.ys.diff(dim=1).flatten(1).cpu().double()
    assert stats.kstest(z.flatten(), "norm").pvalue > 1e-3
    # Each row stands beside the next. Of 780 correlations, none is five standard errors out.
    pairs = z.view(5000, 40)
    close(pairs.T.corrcoef(), torch.eye(40), rtol=0, atol=5 / math.sqrt(5000))


@each_engine
def test_a_seed_fixes_the_noise_whatever_the_other_rows_do(device, engine):
    def run(seed, t1=(1.0, 1.0, 1.0), **options):
        y0 = torch.zeros(len(t1), 2, device=device)
        options |= {"t1": t1, "dt": 0.05, "seed": seed, "engine": engine}
        return haltode.solve(lambda t, y: -y, y0, diffusion=rising, **options)

    state = torch.get_rng_state()
    first = run(7, t_eval=[0.5])
    assert first.stats.engine == engine
    assert torch.equal(torch.get_rng_state(), state)
    assert len(first.y.unique()) == 6
    assert torch.equal(run(7).y, first.y)
    assert torch.equal(run(7, (0.1, 1.0, 3.0)).y[1], first.y[1])
    assert torch.equal(run(7).evaluate([0.5]), first.ys)
    assert not torch.isin(run(8).y, first.y).any()

    unseeded = [run(None).y, run(None).y]
    torch.set_rng_state(state)
    assert torch.equal(run(None).y, unseeded[0])
    assert not torch.equal(*unseeded)


@pytest.mark.parametrize("engine", ["fused", "batched"])
def test_a_rows_noise_depends_on_neither_the_batchs_size_nor_its_mates_resets(device, engine):
    def run(y0):
        event = haltode.Event(lambda t, y: y - 1, 1, lambda t, y: y - 1)
        options = {"t1": 1.0, "dt": 0.125, "seed": 3, "event": event, "engine": engine}
        return haltode.solve(rising, y0, diffusion=lambda t, y: 0 * y + 0.5, **options)

    y0 = torch.rand(300, dtype=torch.float64, device=device)
    many = run(y0)
    assert many.resets.count[200] > 0
    close(run(y0[:201]).y, many.y[:201], rtol=1e-12)
    close(run(y0[:1]).y, many.y[:1], rtol=1e-12)
    others = torch.full_like(y0, -50).index_put((torch.tensor(200),), y0[200])
    close(run(others).y[200], many.y[200], rtol=1e-12)


@pytest.mark.parametrize("engine", ["fused", "batched"])
def test_all_the_solves_of_a_vmap_have_the_same_noise(device, engine):
    def run(y0):
        return haltode.solve(still, y0, t1=1.0, diffusion=rising, dt=0.5, engine=engine).y - y0

    moves = torch.func.vmap(run, randomness="same")(torch.randn(2, 3, device=device))
    close(moves[0], moves[1], atol=1e-6)
    assert len(moves[0].unique()) == 3


@on_engines(fused=(), batched=exhaustive, torchsde=exhaustive)
@pytest.mark.parametrize(
    ("method", "strong", "weak"),
    # rk4 has order 2 only where drift and diffusion commute, as these do. Otherwise it has 1.
    [("euler", 0.5, 1), ("milstein", 1, 1), ("heun", 1, 1), ("midpoint", 1, 1), ("rk4", 2, 2)],
)
def test_a_method_has_its_orders_on_geometric_brownian_motion(device, engine, method, strong, weak):
    def errors(dt):
        # The same seed gives the same increments, so the first solve shows W(1).
        ones = torch.ones(20_000, dtype=torch.float64, device=device)
        options = {"t1": 1.0, "dt": dt, "seed": 4, **options_of(method, engine)}
        w = haltode.solve(still, 0 * ones, diffusion=rising, **options).y
        y = haltode.solve(lambda t, y: y / 2, ones, diffusion=lambda t, y: y / 2, **options).y
        error = y - (w / 2 + (3 / 8 if CALCULUS[method] == "ito" else 1 / 2)).exp()
        return torch.stack([error.abs().mean(), error.mean().abs()])

    measured = ((errors(1 / 16) / errors(1 / 128)).log() / math.log(8)).tolist()
    print(f"{method} on {engine}: strong order {measured[0]:.2f}, weak order {measured[1]:.2f}")
    assert measured == pytest.approx([strong, weak], abs=0.1)


@on_engines(fused=(), batched=exhaustive, torchsde=slow)
@pytest.mark.parametrize("method", CALCULUS)
def test_each_calculus_has_its_moments_over_each_rows_own_span(device, engine, method):
    # Stratonovich's reading adds σ²/2 to the rate, which makes the mean 13% higher at t = 1.
    rate = 0.2 if CALCULUS[method] == "ito" else 0.325
    t0 = torch.tensor([0.0, 3.03], device=device).repeat(10_000)
    t1 = t0 + torch.tensor([1.0, 0.255], device=device).repeat(10_000)
    options = {"t0": t0, "t1": t1, "dt": 0.02, "seed": 2, **options_of(method, engine)}
    y = haltode.solve(lambda t, y: 0.2 * y, 0 * t0 + 1, diffusion=lambda t, y: y / 2, **options).y
    for rows, span in ((y[0::2], 1.0), (y[1::2], 0.255)):
        assert_mean(rows, math.exp(rate * span))
        assert_mean(rows**2, math.exp((2 * rate + 0.25) * span))


@each_engine
def test_short_steps_at_jumps_and_at_the_end_have_their_variance(device, engine):
    options = {"t1": 0.25, "jump_t": [0.03, 0.06], "dt": 0.1, "seed": 3, "engine": engine}
    sol = haltode.solve(still, torch.zeros(40_000, device=device), diffusion=rising, **options)
    assert_mean(sol.y**2, 0.25)


@each_engine
@pytest.mark.parametrize("noises", [1, 2, 5])
def test_shared_noises_give_the_covariance_of_their_matrix(device, engine, noises):
    # y(1) = ∫ t G dW has the covariance G Gᵀ/3, which the midpoint rule misses by 0.4%.
    matrix = torch.randn(3, noises, device=device) / 2
    y0 = torch.zeros(20_000, 3, device=device)
    options = {"t1": 1.0, "dt": 0.125, "seed": 5, **options_of("midpoint", engine)}
    y = haltode.solve(still, y0, diffusion=lambda t, y: t[:, None, None] * matrix, **options).y
    for i, j in torch.triu_indices(3, 3).T:
        assert_mean(y[:, i] * y[:, j], (matrix[i] @ matrix[j]).item() / 3)


class Constant(nn.Module):
    def __init__(self, value, rate=False):
        super().__init__()
        self.value, self.rate = nn.Parameter(torch.tensor(value)), rate

    def forward(self, x):
        return self.value.expand(len(x)) if self.rate else self.value.expand_as(x)


@slow
@pytest.mark.parametrize(
    ("engine", "dtype"),
    [
        ("fused", torch.float32),
        ("fused", torch.float64),
        pytest.param("batched", torch.float32, marks=exhaustive),
        pytest.param("torchsde", torch.float32, marks=exhaustive),
    ],
)
def test_a_halting_brownian_motion_has_its_statistics(device, engine, dtype):
    sigma, c, eps = 0.7, 1.6, 0.1
    options = {"diffusion": Constant(sigma), "eps": eps, "dt": 0.002, "engine": engine}
    block = haltode.HaltingODE(Constant(0.0), Constant(c, rate=True), **options).to(device, dtype)
    out = block(torch.zeros(5000, 4, dtype=dtype, device=device), seed=1)

    time = (1 - eps) / c
    assert out.halted.all()
    close(out.time, time)
    assert_mean(out.state, 0)
    assert_mean(out.state**2, sigma**2 * time)
    assert_mean(out.readout**2, sigma**2 * (1 - eps**3) / (3 * c))
    assert_mean(out.state[:, 0] * out.state[:, 1], 0)
    close(grads(out.time.mean(), block.halting.value)[0], -time / c)
