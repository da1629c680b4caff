"""The functions that move, reduce and multiply, each against torch."""

import pytest
import torch
import torch.nn.functional as F
from support.kernel import assert_as_in_torch
from torch import distributions, fft, linalg, nn

from haltode import Interpolant
from haltode._dispatch import DispatchMode
from haltode.solvers.fused.tracing.rules import RULES, RuleKind

_random = torch.Generator().manual_seed(0)
W, SQUARE, V, CUBE, KERNEL = SHARED = [
    torch.randn(shape, generator=_random, dtype=torch.float64).requires_grad_()
    for shape in ((7, 6), (6, 6), (6,), (4, 6, 6), (4, 1, 2, 2))
]
ORDER, KNOTS = torch.tensor([4, 0, 0, 5, 2, 1]), torch.linspace(-2, 2, 7).double()
SENDERS, RECEIVERS = torch.tensor([[0, 1, 2, 2, 1], [1, 0, 1, 1, 1]])
NEAREST = "nearest", "nearest-exact"
EDGES = torch.linspace(-2, 2, 301).double()


def matrix(x):
    return x.view(-1, 2, 3)


def mass(x):
    return x[:, :3, None] * x[:, None, 3:] + torch.eye(3, dtype=x.dtype).roll(1, 0)


def image(x):
    return x.view(-1, 1, 2, 3)


def volume(x):
    return torch.stack([x, x.sin()], 1).view(-1, 1, 2, 2, 3)


def covariance(x):
    return matrix(x).mT @ matrix(x) + torch.eye(3, dtype=x.dtype)


def block_triangular(x):
    """Six blocks of three, in no order. Each reads the one before it."""
    blocks = torch.zeros(len(x), 18, 18, dtype=x.dtype)
    for i in range(0, 18, 3):
        blocks[:, i : i + 3, i : i + 3] = covariance(x).flip(1)
        blocks[:, i + 3 : i + 4, i] = x[:, :1]
    order = torch.arange(18) * 5 % 18
    return blocks[:, order][:, :, order]


def wave(x):
    return torch.complex(x[:, :3], x[:, 3:])


def parts(*results):
    return [part for z in results for part in (z.real, z.imag)]


def tied(x):
    """Whole numbers, each of which has a gradient of its own."""
    return x.round() + (x - x.detach())


def messages(x):
    nodes = x.view(-1, 3, 2)
    sent = tied(nodes[:, SENDERS] * V[:5, None])
    index = RECEIVERS.view(1, -1, 1).expand_as(sent)
    return [
        torch.zeros_like(nodes).scatter_add_(1, index, sent),
        *(nodes.scatter_reduce(1, index, sent, how) for how in ("prod", "mean", "amin")),
        tied(nodes).scatter_reduce(1, index, sent, "amax", include_self=False),
        nodes.index_reduce(1, RECEIVERS, sent, "mean", include_self=False),
        nodes.index_copy(1, SENDERS[1:3], sent[:, :2]),
        x.T.index_put((ORDER,), x.T.sin(), accumulate=True).T,
    ]


def spectral_layer(x):
    modes = torch.zeros(len(x), 2, 2, dtype=torch.complex128)
    weights = torch.complex(CUBE[:2, :2, :1], CUBE[2:, :2, :1])
    modes[..., :1] = torch.einsum("bix,iox->box", fft.rfft(matrix(x))[..., 1:], weights)
    return fft.irfft(modes.mul_(1 + 2j), 3)


def energy(x):
    hidden = F.silu(F.layer_norm(F.linear(x, W), [7])).sigmoid().tanh()
    stencil = F.conv1d(x.view(1, 1, 6), KERNEL[:1, :, 0], stride=3).square()
    return F.logsigmoid(hidden)[1:].sum() + hidden[0] + stencil.sum() + x.view(2, 3).diagonal()[1]


def assigned(x):
    out = torch.zeros_like(x)
    out[:, 0], out[:, 1::2] = x[:, 5].sin(), x[:, :3] * V[:3]
    out[:, 2] += out[:, 0]
    out[..., 4] = 2.5
    view = out.view(-1, 2, 3)
    view[:, 1].mul_(3)
    out[x > 1] = 0.3
    return out


def made_for_the_batch(x):
    out, other = torch.empty(len(x), 2, dtype=x.dtype), x.new_empty(x.shape[0], 2).fill_(1.5)
    out[:, 0].copy_(x[:, 1])
    out[:, 1].zero_()
    others = x.new_zeros(len(x), 1), x.new_ones(len(x), 1), x.new_full((len(x), 1), 0.3)
    others += torch.zeros(len(x), 1), torch.ones(len(x), 1), torch.full((len(x), 1), 0.25)
    others += torch.ones_like(x), torch.full_like(x, 0.7), torch.empty_like(x).fill_(2)
    return torch.cat([out, other, *others, V.expand(len(x), -1), V.repeat(len(x), 1)], 1)


def gradient_of_an_energy(x):
    with torch.enable_grad():
        x = x if x.requires_grad else x.detach().requires_grad_()
        energy = F.softplus(F.linear(x, W)).square().sum() + (x * V).sin().sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0]


def hutchinson(x):
    with torch.enable_grad():
        z = x[:, :3] if x.requires_grad else x[:, :3].detach().requires_grad_()
        out = F.linear(F.silu(F.linear(z, W[:, :3])), W[:, 3:].T)
        return torch.autograd.grad(out, z, x[:, 3:], create_graph=True)[0] * x[:, 3:]


# Each takes (batch, 6), and gives one tensor or several.
CASES = {
    "reshaping": lambda x: (
        *(x.reshape(-1, 3, 2).flatten(1), x.unflatten(1, (2, 3)).mT, x.ravel().view_as(x)),
        *(x.unsqueeze(1).squeeze(1), torch.atleast_2d(x), torch.atleast_1d(x).reshape_as(x)),
        *(x.T.contiguous().t().clone(), matrix(x).permute(2, 0, 1).transpose(0, 1)),
        *(matrix(x).swapaxes(1, 2).swapdims(1, 2).movedim(1, 2).moveaxis(0, 1).movedim(1, 0),),
    ),
    "repeating": lambda x: (
        *(x[:, None].expand(-1, 2, -1), x[:, :1].expand_as(x), x[:, :1].broadcast_to(x.shape)),
        *(*torch.broadcast_tensors(x[:, :1], x), x.repeat(1, 2), x.tile(2)),
        x.repeat_interleave(2, 1),
    ),
    "joining": lambda x: (
        *(torch.cat([x, -x], 1), torch.concat([x], 1), torch.concatenate([x, x], axis=1)),
        *(torch.stack([x, x * x], -1), torch.hstack([x, x]), torch.dstack([x, x])),
        *(torch.vstack([x[:, 0], x[:, 1]]).T, torch.column_stack([x[:, 0], x])),
    ),
    "splitting": lambda x: (
        *(*x.chunk(2, 1), *x.split(4, -1), *x.split_with_sizes([1, 5], 1), *x.tensor_split(4, 1)),
        *(*x.hsplit(2), *x.unbind(1), x.narrow(1, 2, 3), x.select(1, -1), *x.T),
    ),
    "moving": lambda x: (
        *(x.flip(1), x.fliplr(), x.roll(2, 1), matrix(x).rot90(1, (1, 2)), x.unfold(1, 3, 2)),
        *(x.diag_embed().diagonal(0, 1, 2), mass(x).tril(), mass(x).triu(1), x @ V.diag()),
        F.pixel_shuffle(x.repeat(1, 2).view(-1, 4, 1, 3), 2),
        *(F.pixel_unshuffle(image(x)[..., :2], 2), F.channel_shuffle(x[..., None], 2)),
        F.unfold(image(x), 2, padding=1),
    ),
    "padding": lambda x: (
        *(F.pad(x, (1, 2)), F.pad(x, (1, -1), value=0.3)),
        *(F.pad(x[:, None], (2, 1), mode) for mode in ("circular", "reflect", "replicate")),
        *(F.pad(mass(x)[:, None], (1, 0, 2, 1), mode) for mode in ("reflect", "replicate")),
        *(F.pad(volume(x), (1, 0) * 3, mode) for mode in ("reflect", "replicate")),
    ),
    "indexing": lambda x: (
        *(x[..., None, 1:], x[:, [2, 0]], x[:, ORDER], x[:, ORDER > 1], x.index_select(1, ORDER)),
        *(matrix(x)[:, [0, 1], [2, 0]], x.index_add(1, ORDER, x * x, alpha=2)),
        x.T.index_put((ORDER[2:],), x.T[:4] * 2).T,
        *(x.index_fill(1, ORDER[:2], 0.3), x.masked_scatter(ORDER > 1, x[:, :3].sin())),
        *(x.select_scatter(-x[:, 0], 1, 2), x.slice_scatter(-x[:, :2], 1, 2, 4)),
        mass(x).diagonal_scatter(x[:, :3], 0, 1, 2),
    ),
    "computed indices": lambda x: (
        *(W[x.argmax(1)], W[:, 0][x[:, 0].floor().long().clamp(-3, 3)], W[x.argmin(1), 2]),
        *(F.embedding(x.argmin(1), W), F.one_hot(x.argmax(1), 6) * x),
        *(x.gather(1, x.argmax(1, True)), x.take_along_dim(x.argmin(1, True), 1)),
        *(x.scatter(1, x.argmax(1, True), -x[:, :1]), x[torch.arange(len(x)), x.argmin(1)]),
    ),
    "computed indices along any axis": lambda x: (
        *(CUBE[1:, x.argmax(1), 2:5].movedim(1, 0), W.T[:, x.argmin(1)].T, W.take(x.argmax(1))),
        *(CUBE[2, x.argmax(1), -x.argmin(1)], F.embedding(x.argmin(1), W, padding_idx=1)),
        CUBE.flatten()[(x.sigmoid() * 143).long()],
        x.scatter_add(1, (x[:, :3].sigmoid() * 3).long(), x[:, 3:]),
        x.index_put((torch.arange(len(x)), x.argmax(1)), x[:, 0]),
    ),
    "scattering": messages,
    "converting": lambda x: (
        *(x.to(x).type_as(x).double().cpu(), torch.as_tensor(x), x.type(x.dtype)),
        *(x.long() + x, x.int() * x, x.round().bool().float() * x),
    ),
    "assigning": assigned,
    "making": made_for_the_batch,
    "sums": lambda x: (
        *(x.sum(1), matrix(x).sum((1, 2), keepdim=True), x.mean(-1), x.prod(1), x.logsumexp(1)),
        *(
            x.cumsum(1),
            x.cumprod(1),
            x.diff(2, prepend=x[:, :1]),
            (x.repeat(1, 3) * x[:, :1]).sum(1),
        ),
        *(x.var(1), x.var(1, unbiased=False), x.std(dim=1, correction=2, keepdim=True)),
        *(*torch.var_mean(x, 1), *torch.std_mean(x, 1, keepdim=True), x.logcumsumexp(1)),
    ),
    "extremes": lambda x: (
        *(x.max(1).values, *x.min(1, keepdim=True), torch.max(x, -x), torch.min(x, V)),
        *(x.amax(1), torch.cat([x, x], 1).amin(1), (x > 0).any(1), (x > -1).all(1)),
    ),
    "ordering": lambda x: (
        *(*tied(x).sort(dim=1, stable=True), *tied(x).sort(dim=1, descending=True, stable=True)),
        *(*matrix(x).topk(2), *matrix(x).kthvalue(2, 1), *tied(x).median(1)),
        *(*tied(x).cummax(1), *matrix(tied(x)).cummin(2)),
    ),
    "norms": lambda x: (
        *(x.norm(p, 1) for p in (1, 2, 3, 2.7, torch.inf)),
        *(linalg.norm(x, dim=1), linalg.norm(matrix(x), "fro", (1, 2)), (0 * x).norm(dim=1)),
        *(linalg.vector_norm(x, 1, -1, True), F.normalize(x), F.cosine_similarity(x, V[None])),
        torch.cdist(matrix(x), W[:, :3].expand(len(x), -1, -1)),
        torch.cdist(x[:, None], W, compute_mode="use_mm_for_euclid_dist"),
    ),
    "softmax": lambda x: (x.softmax(1), F.log_softmax(300 * x, -1), F.softmin(x, 1), F.glu(x)),
    "normalising": lambda x: (
        *(F.layer_norm(x, [6], V, W[0]), F.layer_norm(matrix(x), [2, 3]), F.rms_norm(x, [6], V)),
        *(F.group_norm(x, 2, V, W[0]), F.batch_norm(x, KNOTS[1:], KNOTS[1:].exp(), V, W[1])),
        F.instance_norm(matrix(x), weight=V[:2], bias=V[2:4]),
    ),
    "shared matrices": lambda x: (
        *(F.linear(x, W, W[:, 0]), F.linear(x, V), F.linear(matrix(x), W[:2, :3]), x @ W.T, x @ V),
        *((W @ x.T).T, x.mm(SQUARE), x.mv(V), (CUBE @ x[:, None, :, None])[..., 0], x.inner(W)),
        *(torch.addmm(V, x, SQUARE, alpha=2), torch.addmv(x[:, 0], x, V), torch.outer(x[:, 0], V)),
        *(F.bilinear(x, x, CUBE, V[:4]), torch.tensordot(x, CUBE, ([1], [2])), x[:, 1].ger(V)),
    ),
    "own matrices": lambda x: (
        *(matrix(x) @ matrix(x).mT, matrix(x).bmm(mass(x)), linalg.vecdot(x, x.flip(1))),
        *(torch.baddbmm(matrix(x), matrix(x), mass(x)), linalg.cross(x[:, :3], x[:, 3:])),
        *(torch.cross(x[:, :3], x[:, 3:], 1), linalg.solve(mass(x), x[:, :3])),
        *(linalg.solve(mass(x), matrix(x).mT), linalg.inv(mass(x)), mass(x).inverse()),
    ),
    "Cholesky": lambda x: (
        linalg.cholesky(mass(x) + 30 * torch.eye(3), upper=True),
        torch.cholesky_solve(x[:, :3, None], factor := linalg.cholesky(covariance(x))),
        *(torch.cholesky_inverse(factor), linalg.cholesky_ex(mass(x)).info),
        linalg.solve_triangular(factor.mT, matrix(x), upper=True, left=False, unitriangular=True),
    ),
    "other factorisations": lambda x: (
        *(*linalg.lu(mass(x)), *linalg.qr(matrix(x).mT), *linalg.qr(mass(x).triu())),
        linalg.lu_solve(*linalg.lu_factor(mass(x)), matrix(x), left=False),
        torch.triangular_solve(matrix(x).mT, covariance(x), transpose=True).solution,
    ),
    "determinants": lambda x: (
        *(mass(x).det(), *mass(x).slogdet(), covariance(x).logdet()),
        (SQUARE[:5, :5] + x[:, :5].diag_embed()).det(),
    ),
    "Fourier transforms": lambda x: (
        *parts(fft.rfft(x, 5), fft.fft(x, norm="ortho"), fft.ifft2(wave(x)[:, None] * V[:2, None])),
        *(fft.irfft(1j * V[:4] * fft.rfft(x)), fft.irfft2(fft.rfft2(matrix(x)) ** 2, (2, 3))),
        spectral_layer(x),
    ),
    "complex numbers": lambda x: (
        *parts((z := wave(x)).conj() * z.flip(1), z / z.roll(1, 1), z / (2 + 1j), 1 - z, z - 0.37),
        *parts((1j * x).exp(), torch.polar(x.abs(), x), torch.cat([z, x], 1), z.sum(1), z**-2),
        *parts(z @ torch.complex(W[:3], W[4:]).conj(), F.pad(z, (1, 0), value=2), z.conj()),
        *(z.abs(), (0 * z).abs(), z.angle(), z.norm(dim=1), torch.view_as_real(z)),
    ),
    "functions of complex numbers": lambda x: (
        *parts((z := wave(x)).sin(), z.cos(), z.sinh(), z.cosh(), z.log(), z.sqrt(), z**0.5),
        *parts(z.tanh(), (z + 1e3).tanh(), z.sgn(), (0 * z).sgn(), z.lerp(z.flip(1), 0.3)),
        *parts(z.addcmul(z, z.conj(), value=2j), z.index_add(1, torch.tensor([0, 0, 1]), z)),
    ),
    "a large block triangular system": lambda x: (
        linalg.solve(block_triangular(x), x.repeat(1, 3)),
    ),
    "distributions": lambda x: (
        distributions.Normal(V, x.exp(), validate_args=True).log_prob(x),
        distributions.MultivariateNormal(x[:, :3], covariance(x)).log_prob(V[:3]),
    ),
    "einsum": lambda x: (
        *(torch.einsum("bi,ji->bj", x, W), torch.einsum("bii->b", mass(x))),
        *(torch.einsum("bi,kij,bj->bk", x, CUBE, x), torch.einsum("...ij,...kj", mass(x), mass(x))),
        *(torch.einsum("bi,bj->bji", [x, x]), torch.einsum("...i,i", x, V)),
    ),
    "convolutions": lambda x: (
        F.conv1d(matrix(x), KERNEL[:, 0], V[:4], padding=1, stride=2),
        F.conv1d(matrix(x), KERNEL[:, :, 0], padding="same", dilation=2, groups=2),
        F.conv2d(matrix(x)[:, None], KERNEL, padding=(1, 0)),
        F.conv3d(volume(x), KERNEL[:1, None]),
        F.conv_transpose1d(matrix(x), KERNEL[:2, 0], V[:4], 2, 1, 1, groups=2),
        F.conv_transpose2d(image(x), KERNEL[:1], stride=(2, 1), dilation=(1, 2)),
    ),
    "cells": lambda x: (
        torch.gru_cell(x, -x[:, :2], SQUARE, W[1:, :2], V, W[0]),
        *torch.lstm_cell(x, (x[:, :1], x[:, 1:2]), W[:4], W[:4, :1], None, None),
        *(
            cell(x, x * x, SQUARE, W[1:], V, V)
            for cell in (torch.rnn_tanh_cell, torch.rnn_relu_cell)
        ),
    ),
    "attention": lambda x: (
        F.scaled_dot_product_attention(matrix(x), mass(x), mass(x).mT),
        F.scaled_dot_product_attention(*[mass(x)[:, None]] * 3, is_causal=True),
    ),
    "pooling": lambda x: (
        *(F.adaptive_avg_pool1d(matrix(x), 1), F.adaptive_avg_pool2d(matrix(x)[:, None], (1, 1))),
        *(F.avg_pool1d(x, 3, 2, 1), F.avg_pool2d(image(x), 2, ceil_mode=True)),
        *(F.avg_pool3d(volume(x), 2), F.adaptive_avg_pool1d(x, 4)),
        *(F.adaptive_avg_pool3d(volume(x), 2), F.adaptive_max_pool3d(volume(x), 2)),
        *F.max_pool2d(image(tied(x)), 2, padding=1, return_indices=True),
        *(F.max_pool3d(volume(x), 2), F.adaptive_max_pool1d(x, 4)),
    ),
    "resizing": lambda x: (
        *(F.interpolate(x[:, None], 8, mode=mode) for mode in (*NEAREST, "linear")),
        *(F.interpolate(image(x), (3, 2), mode=mode) for mode in (*NEAREST, "bicubic")),
        F.interpolate(image(x), scale_factor=1.5, mode="bilinear", align_corners=True),
        F.interpolate(image(x), 2, mode="bilinear", antialias=True),
        *(F.interpolate(volume(x), 2, mode=mode) for mode in ("nearest", "trilinear")),
    ),
    "decomposed by torch": lambda x: (x.nansum(1), x.count_nonzero(1), x.clone().renorm_(2, 0, 1)),
    "searching": lambda x: (
        *(torch.bucketize(x.round(), KNOTS, right=True), torch.searchsorted(KNOTS, x.round())),
        torch.searchsorted(x.abs().cumsum(1), x * x),
        *(
            torch.bucketize(at, EDGES, right=side)
            for at in (x, x.round())
            for side in (False, True)
        ),
    ),
    "interpolants": lambda x: [
        Interpolant(KNOTS, W, kind)(x[:, 0]) for kind in ("hold", "linear", "cubic")
    ],
    "an energy's gradient": gradient_of_an_energy,
    "a vector-Jacobian product": hutchinson,
    "backward operators": torch.func.vmap(torch.func.grad(energy)),
}


def joined(case):
    def function(x):
        out = case(x)
        parts = [out] if isinstance(out, torch.Tensor) else out
        return torch.cat([part.reshape(len(x), -1).to(x.dtype) for part in parts], 1)

    return function


pytestmark = pytest.mark.filterwarnings("ignore:index_reduce", "ignore:torch.triangular_solve")


@pytest.mark.parametrize("name", CASES)
def test_the_values_and_the_gradients_are_torchs(name):
    assert_as_in_torch(joined(CASES[name]), [torch.randn(5, 6).double()], SHARED, 1e-10)


def test_those_cases_use_every_rule():
    unused = {name for name, rule in RULES.items() if rule.kind is not RuleKind.ELEMENTWISE}

    class Watch(DispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            unused.discard(operator.overloadpacket.__name__.removesuffix("_"))
            return operator(*args, **kwargs or {})

    with Watch():
        for case in CASES.values():
            case(torch.randn(5, 6).double())
    # These have no room for a batch, and are in `test_one_system_rules.py`.
    assert unused == {"dot", "trace", "block_diag", "_pdist_forward", "_is_any_true"}


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 40), nn.PReLU(), nn.Linear(40, 3)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)).eval(),
        lambda: nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(), nn.Identity(), nn.Mish()).eval(),
        lambda: nn.Sequential(
            *(nn.Unflatten(1, (1, 6)), nn.Conv1d(1, 3, 3, padding=1, padding_mode="circular")),
            *(nn.GroupNorm(1, 3), nn.ReLU(inplace=True), nn.Flatten()),
        ),
        lambda: nn.Sequential(
            nn.Unflatten(1, (3, 2)), nn.TransformerEncoderLayer(2, 2, 3, batch_first=True).eval()
        ),
    ],
    ids=["layer norm", "weight norm", "spectral norm", "eval mode", "stencil", "transformer"],
)
def test_torchs_modules(make):
    module = make().double()
    assert_as_in_torch(module, [torch.randn(5, 6).double()], list(module.parameters()), 1e-10)
