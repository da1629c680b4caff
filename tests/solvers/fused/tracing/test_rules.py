"""The functions that move, reduce and multiply, each against torch."""

import pytest
import torch
import torch.nn.functional as F
from support.kernel import assert_as_in_torch
from torch import linalg, nn

from haltode import Interpolant
from haltode._dispatch import DispatchMode
from haltode.solvers.fused.tracing.rules import RULES, RuleKind

_random = torch.Generator().manual_seed(0)
W, SQUARE, V, CUBE, KERNEL = SHARED = [
    torch.randn(shape, generator=_random, dtype=torch.float64).requires_grad_()
    for shape in ((7, 6), (6, 6), (6,), (4, 6, 6), (4, 1, 2, 2))
]
ORDER, KNOTS = torch.tensor([4, 0, 0, 5, 2, 1]), torch.linspace(-2, 2, 7).double()


def matrix(x):
    return x.view(-1, 2, 3)


def mass(x):
    return x[:, :3, None] * x[:, None, 3:] + torch.eye(3, dtype=x.dtype).roll(1, 0)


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
    ),
    "padding": lambda x: (
        *(F.pad(x, (1, 2)), F.pad(x, (1, -1), value=0.3)),
        *(F.pad(x[:, None], (2, 1), mode) for mode in ("circular", "reflect", "replicate")),
        *(F.pad(mass(x)[:, None], (1, 0, 2, 1), mode) for mode in ("reflect", "replicate")),
    ),
    "indexing": lambda x: (
        *(x[..., None, 1:], x[:, [2, 0]], x[:, ORDER], x[:, ORDER > 1], x.index_select(1, ORDER)),
        *(matrix(x)[:, [0, 1], [2, 0]], x.index_add(1, ORDER, x * x, alpha=2)),
        x.T.index_put((ORDER[2:],), x.T[:4] * 2).T,
    ),
    "computed indices": lambda x: (
        *(W[x.argmax(1)], W[:, 0][x[:, 0].floor().long().clamp(-3, 3)], W[x.argmin(1), 2]),
        *(F.embedding(x.argmin(1), W), F.one_hot(x.argmax(1), 6) * x),
        *(x.gather(1, x.argmax(1, True)), x.take_along_dim(x.argmin(1, True), 1)),
        *(x.scatter(1, x.argmax(1, True), -x[:, :1]), x[torch.arange(len(x)), x.argmin(1)]),
    ),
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
    ),
    "extremes": lambda x: (
        *(x.max(1).values, *x.min(1, keepdim=True), torch.max(x, -x), torch.min(x, V)),
        *(x.amax(1), torch.cat([x, x], 1).amin(1), (x > 0).any(1), (x > -1).all(1)),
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
    "einsum": lambda x: (
        *(torch.einsum("bi,ji->bj", x, W), torch.einsum("bii->b", mass(x))),
        *(torch.einsum("bi,kij,bj->bk", x, CUBE, x), torch.einsum("...ij,...kj", mass(x), mass(x))),
        *(torch.einsum("bi,bj->bji", [x, x]), torch.einsum("...i,i", x, V)),
    ),
    "convolutions": lambda x: (
        F.conv1d(matrix(x), KERNEL[:, 0], V[:4], padding=1, stride=2),
        F.conv1d(matrix(x), KERNEL[:, :, 0], padding="same", dilation=2, groups=2),
        F.conv2d(matrix(x)[:, None], KERNEL, padding=(1, 0)),
    ),
    "cells": lambda x: (
        torch.gru_cell(x, -x[:, :2], SQUARE, W[1:, :2], V, W[0]),
        *torch.lstm_cell(x, (x[:, :1], x[:, 1:2]), W[:4], W[:4, :1], None, None),
        *(
            cell(x, x * x, SQUARE, W[1:], V, V)
            for cell in (torch.rnn_tanh_cell, torch.rnn_relu_cell)
        ),
    ),
    "attention": lambda x: F.scaled_dot_product_attention(matrix(x), mass(x), mass(x).mT),
    "pooling": lambda x: (
        *(F.adaptive_avg_pool1d(matrix(x), 1), F.adaptive_avg_pool2d(matrix(x)[:, None], (1, 1))),
    ),
    "decomposed by torch": lambda x: (
        *(x.nansum(1), x.index_fill(1, ORDER[:2], 0.3), x.count_nonzero(1)),
        F.scaled_dot_product_attention(*[mass(x)[:, None]] * 3, is_causal=True),
        F.pixel_shuffle(x.repeat(1, 4).view(-1, 4, 2, 3), 2),
    ),
    "searching": lambda x: (
        *(torch.bucketize(x.round(), KNOTS, right=True), torch.searchsorted(KNOTS, x.round())),
        torch.searchsorted(x.abs().cumsum(1), x * x),
    ),
    "interpolants": lambda x: [
        Interpolant(KNOTS, W, kind)(x[:, 0]) for kind in ("hold", "linear", "cubic")
    ],
    "an energy's gradient": gradient_of_an_energy,
    "a vector-Jacobian product": hutchinson,
}


def joined(case):
    def function(x):
        out = case(x)
        parts = [out] if isinstance(out, torch.Tensor) else out
        return torch.cat([part.reshape(len(x), -1).to(x.dtype) for part in parts], 1)

    return function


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
    assert unused == {"dot"}  # It has the rule of `mv`, and no room for a batch.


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
    ],
    ids=["layer norm", "weight norm", "spectral norm", "eval mode", "stencil"],
)
def test_torchs_modules(make):
    module = make().double()
    assert_as_in_torch(module, [torch.randn(5, 6).double()], list(module.parameters()), 1e-10)
