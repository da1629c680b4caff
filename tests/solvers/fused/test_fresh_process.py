"""What only a fresh process can show: a solve after a `fork`, and the memory that tracing takes."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")

FORKS = """
import math, os, signal, torch
torch.set_num_threads(2)

def solve():
    import haltode
    sol = haltode.solve(lambda t, y: -y, torch.ones(512), t1=2.0, rtol=1e-6)
    assert sol.stats.engine == "fused" and abs(sol.y[-1] * math.exp(2) - 1) < 1e-4

{before}
if not (child := os.fork()):
    signal.alarm(60)
    solve()
    os._exit(0)
status = os.waitpid(child, 0)[1]
solve()
print(status)
"""
KEEPS_NO_INTERMEDIATES = """
import resource, torch, haltode

def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

def field(t, y):
    for _ in range(400):
        y = y.sin()
    return y

y0, options = torch.rand(2**16, 4), {"t1": 1.0, "method": "euler", "dt": 1.0, "engine": "fused"}
haltode.solve(lambda t, y: y, y0, **options)
before = peak()
haltode.solve(field, y0, **options)
print((peak() - before) // y0.nbytes)
"""


def printed_by(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return int(done.stdout)


@pytest.mark.parametrize("before", ["solve()", "torch.ones(2**20).sin()"], ids=["ours", "torch's"])
def test_a_child_solves_though_its_parent_had_started_threads(before):
    assert printed_by(FORKS.format(before=before)) == 0


def test_tracing_holds_far_fewer_states_than_the_field_computes():
    assert printed_by(KEEPS_NO_INTERMEDIATES) < 100
