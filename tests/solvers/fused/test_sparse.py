"""radau5 on sparse Jacobians, against closed forms and the matrix exponential."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.numerics import close, same_gradients
from torch.autograd import forward_ad

import haltode
from haltode.solvers.fused.program.sparsity import colour_rows, eliminate

ON_FUSED = {"engine": ["fused"], "adjoint": ["gauss", "quadrature"]}


def heat(diffusivity):
    def field(t, u):
        p = F.pad(u, (1, 1, 1, 1))
        around = p[:, 2:, 1:-1] + p[:, :-2, 1:-1] + p[:, 1:-1, 2:] + p[:, 1:-1, :-2]
        return diffusivity * (u.shape[1] + 1) ** 2 * (around - 4 * u)

    return field


def mode(n, k, like):
    """An eigenvector of the Laplacian on n × n points, and the rate at which it decays."""
    wave = (k * math.pi * torch.arange(1, n + 1).to(like) / (n + 1)).sin()
    return wave[:, None] * wave, 8 * ((n + 1) * math.sin(k * math.pi / (2 * n + 2))) ** 2


def check_cooling(solve, tensor, n):
    """The fastest mode makes it stiff, and is gone long before the slowest reaches the level."""
    diffusivity, size = tensor(0.7, True), tensor([2.0, 3.0], True)
    (slow, rate), (fast, _) = mode(n, 1, size), mode(n, n, size)
    sol = solve(
        heat(diffusivity),
        size[:, None, None] * slow + fast,
        t1=1.0,
        event=lambda t, u: u[:, 2, 2] - 0.1 * slow[2, 2],
        t_eval=[0.1],
        method="radau5",
    )
    assert sol.stats.engine == "fused"
    saved = size * (-0.1 * diffusivity * rate).exp() * slow[1, 3]
    exact = torch.stack([(10 * size).log() / (diffusivity * rate), saved])
    same_gradients(torch.stack([sol.t, sol.ys[:, 0, 1, 3]]), exact, diffusivity, size)


@pytest.mark.only(**ON_FUSED)
def test_a_plate_cools_to_a_stop(solve, tensor):
    check_cooling(solve, tensor, 6)


def test_auto_takes_hundreds_of_stiff_states_at_once():
    def solve(*arguments, **options):
        return haltode.solve(*arguments, rtol=1e-7, atol=1e-9, **options)

    def tensor(values, grad):
        return torch.tensor(values, dtype=torch.float64, requires_grad=grad)

    check_cooling(solve, tensor, 28)


@pytest.mark.parametrize("seed", range(4))
def test_any_pattern_has_its_matrix_exponential(build, device, tensor, seed):
    torch.manual_seed(seed)
    size = 5 + 7 * seed
    sources, targets = torch.randint(size, (2, 2 * size))
    rates = tensor((10 ** (5 * torch.rand(2 * size) - 1)).tolist(), True)
    y0 = tensor(torch.rand(5, size).tolist(), True)

    def network(rates):
        def field(t, y):
            flows = rates * y[:, sources]
            return torch.zeros_like(y).index_add(1, targets, flows).index_add(1, sources, -flows)

        return field

    def solve(rates):
        options = {"method": "radau5", "engine": "fused", "rtol": 1e-9, "atol": 1e-11}
        return haltode.solve(network(rates), y0, t1=0.5, **options)

    def exact(rates):
        return y0 @ (0.5 * network(rates)(0, torch.eye(size).to(y0))).matrix_exp()

    sol = solve(rates)
    # With exact factors, Newton's second iteration only confirms the first.
    assert (sol.stats.evaluations <= 2 + 8 * (sol.stats.steps + sol.stats.rejected)).all()
    same_gradients(sol.y.square(), exact(rates).square(), y0, rates)
    with torch.no_grad(), forward_ad.dual_level():
        dual = forward_ad.make_dual(rates, rates * torch.randn_like(rates))
        tangents = [forward_ad.unpack_dual(y).tangent for y in (solve(dual).y, exact(dual))]
    close(*tangents, atol=1e-9)


@pytest.mark.parametrize(
    ("pattern", "colours"),
    [
        ([range(max(i - 1, 0), min(i + 2, 50)) for i in range(50)], 3),
        ([range(50)] + [[i] for i in range(1, 50)], 2),
    ],
    ids=["band", "dense row"],
)
def test_few_pullbacks_give_a_sparse_jacobian(pattern, colours):
    assert max(colour_rows(pattern)) + 1 == colours


def test_an_arrow_is_factored_without_fill():
    arrow = [range(50)] + [[0, i] for i in range(1, 50)]
    assert eliminate(arrow, ()).size <= 3 * 50


def test_a_row_without_a_diagonal_is_left_to_be_pivoted():
    elimination = eliminate([[(i + 1) % 50] for i in range(50)], {7})
    assert 7 in elimination.order[-elimination.block :]


def test_many_algebraic_rows_are_pivoted_if_their_diagonal_will_not_do():
    def field(t, y):
        """Three neighbours of z add up to 3x. Eliminating on the diagonal meets a zero."""
        x, z = y[:, :1], F.pad(y[:, 1:], (1, 1))
        ends = F.pad(x, (0, 140)) + F.pad(x, (140, 0))
        return torch.cat([-z[:, 70:71], z[:, 2:] + z[:, 1:-1] + z[:, :-2] + ends - 3 * x], 1)

    y0 = F.pad(torch.ones(1, 1, dtype=torch.float64), (0, 141))
    sol = haltode.solve(field, y0, t1=0.1, mass=y0[0], engine="fused")
    close(sol.y, math.exp(-0.1))
