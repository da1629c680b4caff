"""Problems of the Test Set for IVP Solvers (F. Mazzia and C. Magherini, University of Bari).

The equations are written anew, with the test set's constants and its order of the components.
Those on scalars take `xp`, which is torch or NumPy, so that SciPy can solve them too.

Three more have an index of at most 1. EMEP (66 species) and the two-bit adding unit (350 unknowns)
take hundreds of lines each, and the NAND gate's mass matrix depends on the state.
"""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

import haltode
from haltode.core.solution import Solution

Scalars = Sequence[Any]


class OnScalars(NamedTuple):
    """The field of equations that are written one component at a time."""

    equations: Callable[[ModuleType, Any, Scalars], Scalars]

    def __call__(self, t: Tensor, y: Tensor) -> Tensor:
        return torch.stack(self.equations(torch, t, y.unbind(1)), 1)


class Problem(NamedTuple):
    field: Callable[[Tensor, Tensor], Tensor]
    y0: Sequence[float]
    t1: float
    method: str = "radau5"
    atol_share: float = 1.0  # of `rtol`
    jump_t: Sequence[float] | None = None
    mass: Tensor | None = None

    def solve(self, rtol: float) -> Solution:
        return haltode.solve(
            self.field,
            torch.tensor([self.y0], dtype=torch.float64),
            t1=self.t1,
            method=self.method,
            rtol=rtol,
            atol=rtol * self.atol_share,
            jump_t=self.jump_t,
            max_steps=1_000_000,
            mass=self.mass,
        )


def hires(xp: ModuleType, t: Any, y: Scalars) -> Scalars:
    bind = 280 * y[5] * y[7]
    return [
        -1.71 * y[0] + 0.43 * y[1] + 8.32 * y[2] + 0.0007,
        1.71 * y[0] - 8.75 * y[1],
        -10.03 * y[2] + 0.43 * y[3] + 0.035 * y[4],
        8.32 * y[1] + 1.71 * y[2] - 1.12 * y[3],
        -1.745 * y[4] + 0.43 * (y[5] + y[6]),
        0.69 * (y[3] + y[6]) + 1.71 * y[4] - 0.43 * y[5] - bind,
        bind - 1.81 * y[6],
        1.81 * y[6] - bind,
    ]


# The air's species with their initial amounts, and each reaction's rate, reactants and products.
AIR = {
    "NO2": 0, "NO": 0.2, "O3P": 0, "O3": 0.04, "HO2": 0, "OH": 0, "HCHO": 0.1, "CO": 0.3,
    "ALD": 0.01, "MEO2": 0, "C2O3": 0, "CO2": 0, "PAN": 0, "CH3O": 0, "HNO3": 0, "O1D": 0,
    "SO2": 0.007, "SO4": 0, "NO3": 0, "N2O5": 0,
}  # fmt: skip
REACTIONS = [
    (0.35, ["NO2"], ["NO", "O3P"]),
    (26.6, ["NO", "O3"], ["NO2"]),
    (12300, ["HO2", "NO"], ["NO2", "OH"]),
    (8.6e-4, ["HCHO"], ["HO2", "HO2", "CO"]),
    (8.2e-4, ["HCHO"], ["CO"]),
    (15000, ["HCHO", "OH"], ["HO2", "CO"]),
    (1.3e-4, ["ALD"], ["MEO2", "HO2", "CO"]),
    (24000, ["ALD", "OH"], ["C2O3"]),
    (16500, ["C2O3", "NO"], ["NO2", "MEO2", "CO2"]),
    (9000, ["C2O3", "NO2"], ["PAN"]),
    (0.022, ["PAN"], ["C2O3", "NO2"]),
    (12000, ["MEO2", "NO"], ["CH3O", "NO2"]),
    (1.88, ["CH3O"], ["HCHO", "HO2"]),
    (16300, ["NO2", "OH"], ["HNO3"]),
    (4.8e6, ["O3P"], ["O3"]),
    (3.5e-4, ["O3"], ["O1D"]),
    (0.0175, ["O3"], ["O3P"]),
    (1e8, ["O1D"], ["OH", "OH"]),
    (4.44e11, ["O1D"], ["O3P"]),
    (1240, ["SO2", "OH"], ["SO4", "HO2"]),
    (2.1, ["NO3"], ["NO"]),
    (5.78, ["NO3"], ["NO2", "O3P"]),
    (0.0474, ["NO2", "O3"], ["NO3"]),
    (1780, ["NO3", "NO2"], ["N2O5"]),
    (3.12, ["N2O5"], ["NO3", "NO2"]),
]


def pollution(xp: ModuleType, t: Any, y: Scalars) -> Scalars:
    amounts = dict(zip(AIR, y, strict=True))
    slopes = dict.fromkeys(AIR, 0)
    for rate, reactants, products in REACTIONS:
        flux = rate * math.prod(amounts[name] for name in reactants)
        for name in reactants:
            slopes[name] = slopes[name] - flux
        for name in products:
            slopes[name] = slopes[name] + flux
    return list(slopes.values())


def ring_modulator(xp: ModuleType, t: Any, y: Scalars) -> Scalars:
    """Seven voltages and eight currents, in a ring of four diodes that mixes two tones."""
    u1, u2, u3, u4, u5, u6, u7, i1, i2, i3, i4, i5, i6, i7, i8 = y
    signal = 0.5 * xp.sin(2e3 * math.pi * t)
    bias = u7 + 2 * xp.sin(2e4 * math.pi * t)
    drops = u3 - u5 - bias, u6 - u4 - bias, u4 + u5 + bias, bias - u3 - u6
    d1, d2, d3, d4 = (40.67286402e-9 * xp.expm1(17.7493332 * drop) for drop in drops)
    return [
        (i1 + (i4 - i3) / 2 + i7 - u1 / 25e3) / 1.6e-8,
        (i2 + (i6 - i5) / 2 + i8 - u2 / 25e3) / 1.6e-8,
        (i3 - d1 + d4) / 2e-12,
        (d2 - d3 - i4) / 2e-12,
        (i5 + d1 - d3) / 2e-12,
        (d4 - d2 - i6) / 2e-12,
        (d1 + d2 - d3 - d4 - u7 / 50) / 1e-8,
        -u1 / 4.45,
        -u2 / 4.45,
        (u1 / 2 - u3 - 17.3 * i3) / 5e-4,
        (u4 - u1 / 2 - 17.3 * i4) / 5e-4,
        (u2 / 2 - u5 - 17.3 * i5) / 5e-4,
        (u6 - u2 / 2 - 17.3 * i6) / 5e-4,
        (signal - u1 - 86.3 * i7) / 2e-3,
        (-u2 - 636.3 * i8) / 2e-3,
    ]


DEPTH = torch.arange(1, 201, dtype=torch.float64) / 200
ADVECTION = (DEPTH - 1) ** 3 / 8 * 200 / 2
DIFFUSION = (DEPTH - 1) ** 4 / 16 * 200**2


def medical_akzo(t: Tensor, y: Tensor) -> Tensor:
    """Antibodies u, supplied until t = 5, enter tissue v. The two alternate along 200 points."""
    u, v = y[:, ::2], y[:, 1::2]
    supply = 2 * (t <= 5).to(y.dtype)
    left = torch.cat([supply[:, None], u[:, :-1]], 1)
    right = F.pad(u[:, 1:], (0, 1))  # Both coefficients vanish at the last point.
    reaction = 100 * u * v
    spread = ADVECTION * (right - left) + DIFFUSION * (left - 2 * u + right)
    return torch.stack([spread - reaction, -reaction], 2).flatten(1)


STAR_MASSES = torch.arange(1, 8, dtype=torch.float64)
STARS = [
    3, 3, -1, -3, 2, -2, 2,  # x
    3, -3, 2, 0, 0, -4, 4,  # y
    0, 0, 0, 0, 0, 1.75, -1.5,  # dx/dt
    0, 0, 0, -1.25, 1, 0, 0,  # dy/dt
]  # fmt: skip


def pleiades(t: Tensor, y: Tensor) -> Tensor:
    places = y[:, :14].reshape(-1, 2, 7)
    gaps = places[:, :, None, :] - places[:, :, :, None]
    # The ones keep a star's pull on itself from being 0/0.
    squares = gaps.square().sum(1, keepdim=True) + torch.eye(7, dtype=y.dtype)
    pull = (STAR_MASSES * gaps / squares**1.5).sum(3)
    return torch.cat([y[:, 14:], pull.flatten(1)], 1)


BEAM_DIAGONAL = torch.tensor([1] + [2] * 38 + [3], dtype=torch.float64)


def off_diagonal(below: Tensor, above: Tensor, x: Tensor) -> Tensor:
    """The product of x with a matrix that has only the two diagonals beside the main one."""
    return F.pad(below * x[:, :-1], (1, 0)) + F.pad(above * x[:, 1:], (0, 1))


def solve_tridiagonal(diagonal: Tensor, beside: Tensor, b: Tensor) -> Tensor:
    """Thomas's algorithm, for a symmetric matrix. `fused` has `linalg.solve` only up to 16 rows."""
    pivots, x = list(diagonal), list(b.unbind(1))
    for i in range(1, len(x)):
        factor = beside[:, i - 1] / pivots[i - 1]
        pivots[i] = pivots[i] - factor * beside[:, i - 1]
        x[i] = x[i] - factor * x[i - 1]
    x[-1] = x[-1] / pivots[-1]
    for i in reversed(range(len(x) - 1)):
        x[i] = (x[i] - beside[:, i] * x[i + 1]) / pivots[i]
    return torch.stack(x, 1)


def beam(t: Tensor, y: Tensor) -> Tensor:
    """The angles θ of 40 segments, clamped at one end and pushed at the other until t = π.

    θ'' = C v + D C⁻¹ (D v + θ'²), where v is the torque and C and D are tridiagonal.
    """
    angle, speed = y.chunk(2, 1)
    push = torch.where(t <= math.pi, 1.5 * t.sin() ** 2, 0)[:, None]
    bending = torch.cat([-angle[:, :1], angle, angle[:, -1:]], 1).diff(2)
    torque = 40**4 * bending + 40**2 * push * (angle.cos() + angle.sin())
    cosines, sines = angle.diff().cos(), angle.diff().sin()
    load = off_diagonal(-sines, sines, torque) + speed**2
    tension = solve_tridiagonal(BEAM_DIAGONAL, -cosines, load)
    c_torque = BEAM_DIAGONAL * torque - off_diagonal(cosines, cosines, torque)
    return torch.cat([speed, c_torque + off_diagonal(-sines, sines, tension)], 1)


def van_der_pol(xp: ModuleType, t: Any, y: Scalars) -> Scalars:
    x, speed = y
    return [speed, 1000 * (1 - x * x) * speed - x]


def oregonator(xp: ModuleType, t: Any, y: Scalars) -> Scalars:
    a, b, c = y
    return [77.27 * (b + a * (1 - 8.375e-6 * a - b)), (c - (1 + a) * b) / 77.27, 0.161 * (a - c)]


def robertson(xp: ModuleType, t: Any, y: Scalars) -> Scalars:
    a, b, c = y
    slow, fast, back = 0.04 * a, 3e7 * b * b, 1e4 * b * c
    return [back - slow, slow - back - fast, fast]


def e5(xp: ModuleType, t: Any, y: Scalars) -> Scalars:
    a, b, c, d = y
    decay, capture = 7.89e-10 * a, 1.1e7 * a * c
    slope_b = decay - 1.13e9 * b * c
    slope_d = capture - 1.13e3 * d
    # b − c − d is conserved. The difference keeps it so under rounding, which b ≈ 1e-22 needs.
    return [-decay - capture, slope_b, slope_b - slope_d, slope_d]


def chemical_akzo(xp: ModuleType, t: Any, y: Scalars) -> Scalars:
    """Five reactions, fed with carbon dioxide. The sixth species is in equilibrium."""
    r1 = 18.7 * y[0] ** 4 * xp.sqrt(y[1])
    r2 = 0.58 * y[2] * y[3]
    r3 = 0.58 / 34.4 * y[0] * y[4]
    r4 = 0.09 * y[0] * y[3] ** 2
    r5 = 0.42 * y[5] ** 2 * xp.sqrt(y[1])
    inflow = 3.3 * (0.9 / 737 - y[1])
    return [
        r2 - 2 * r1 - r3 - r4,
        inflow - (r1 + r5) / 2 - r4,
        r1 - r2 + r3,
        r3 - r2 - 2 * r4,
        r2 - r3 + r5,
        115.83 * y[0] * y[3] - y[5],
    ]


def transistor_amplifier(xp: ModuleType, t: Any, y: Scalars) -> Scalars:
    """The currents into eight nodes, but for those through the capacitors."""
    signal = 0.1 * xp.sin(200 * math.pi * t)
    first = 1e-6 * xp.expm1((y[1] - y[2]) / 0.026)
    second = 1e-6 * xp.expm1((y[4] - y[5]) / 0.026)
    return [
        (signal - y[0]) / 1000,
        (6 - 2 * y[1]) / 9000 - 0.01 * first,
        first - y[2] / 9000,
        (6 - y[3]) / 9000 - 0.99 * first,
        (6 - 2 * y[4]) / 9000 - 0.01 * second,
        second - y[5] / 9000,
        (6 - y[6]) / 9000 - 0.99 * second,
        -y[7] / 9000,
    ]


# Capacitors of 1 to 5 μF, between two nodes or to the ground. The matrix has rank 5.
BETWEEN = torch.tensor([[1, -1], [-1, 1]], dtype=torch.float64)
GROUNDED = torch.ones(1, 1, dtype=torch.float64)
CAPACITANCE = 1e-6 * torch.block_diag(BETWEEN, 2 * GROUNDED, 3 * BETWEEN, 4 * GROUNDED, 5 * BETWEEN)

# By the test set's names.
PROBLEMS = {
    "hires": Problem(OnScalars(hires), [1, 0, 0, 0, 0, 0, 0, 0.0057], t1=321.8122),
    "pollu": Problem(OnScalars(pollution), list(AIR.values()), t1=60),
    "ringmod": Problem(OnScalars(ring_modulator), [0] * 15, t1=1e-3),
    "medakzo": Problem(medical_akzo, [0, 1] * 200, t1=20, jump_t=[5.0]),
    "plei": Problem(pleiades, STARS, t1=3, method="dop853"),
    "beam": Problem(beam, [0] * 80, t1=5),
    "vdpol": Problem(OnScalars(van_der_pol), [2, 0], t1=2000),
    "orego": Problem(OnScalars(oregonator), [1, 2, 3], t1=360),
    "rober": Problem(OnScalars(robertson), [1, 0, 0], t1=1e11, atol_share=1e-4),
    "e5": Problem(OnScalars(e5), [1.76e-3, 0, 0, 0], t1=1e13, atol_share=1e-17),
    "chemakzo": Problem(
        OnScalars(chemical_akzo),
        [0.444, 0.00123, 0, 0.007, 0, 115.83 * 0.444 * 0.007],
        t1=180,
        mass=torch.tensor([1, 1, 1, 1, 1, 0], dtype=torch.float64),
    ),
    "transamp": Problem(
        OnScalars(transistor_amplifier), [0, 3, 3, 6, 3, 3, 6, 0], t1=0.2, mass=CAPACITANCE
    ),
}
