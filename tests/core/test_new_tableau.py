"""A new explicit method is a tableau and nothing else."""

import subprocess
import sys

from support import ROOT

# Cash and Karp (1990), and Ralston (1962). They are entered before anything else reads the table.
SCRIPT = """
from haltode.core.tableaus import TABLEAUS, Tableau

b = (37 / 378, 0, 250 / 621, 125 / 594, 0, 512 / 1771)
lower = (2825 / 27648, 0, 18575 / 48384, 13525 / 55296, 277 / 14336, 1 / 4)
TABLEAUS["cash_karp"] = Tableau(
    order=5,
    c=(0, 1 / 5, 3 / 10, 3 / 5, 1, 7 / 8),
    a=(
        (1 / 5,),
        (3 / 40, 9 / 40),
        (3 / 10, -9 / 10, 6 / 5),
        (-11 / 54, 5 / 2, -70 / 27, 35 / 27),
        (1631 / 55296, 175 / 512, 575 / 13824, 44275 / 110592, 253 / 4096),
    ),
    b=b,
    error=(*(x - y for x, y in zip(b, lower)), 0),
)
TABLEAUS["ralston"] = Tableau(order=2, c=(0, 2 / 3), a=((2 / 3,),), b=(1 / 4, 3 / 4))

import math
import torch
import haltode

tight = {"rtol": 1e-9, "atol": 1e-9}
for options in ({"method": "cash_karp", **tight}, {"method": "ralston", "dt": 0.004}):
    for engine in ("fused", "batched"):
        for adjoint in ("gauss", "backprop"):
            k = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
            stop = haltode.solve(
                lambda t, y: -k * y, k.new_full((1,), 2), t1=9.0, event=lambda t, y: y - 1,
                engine=engine, adjoint=adjoint, **options,
            ).t.sum()
            stop.backward()
            print(stop.item() - math.log(2) / 0.7, k.grad.item() + math.log(2) / 0.7**2)
"""


def test_a_tableau_alone_gives_a_method_with_events_and_gradients_on_both_engines():
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=ROOT, text=True)
    errors = [abs(float(x)) for x in printed.split()]
    assert len(errors) == 16
    assert max(errors) < 1e-5
