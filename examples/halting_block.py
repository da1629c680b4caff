"""A halting block in an ordinary PyTorch loop, which learns to tell a disc from a ring.

The block is a module like any other. Its `time` has a gradient, so adding that to the loss teaches
it to stop sooner wherever it can afford to.
"""

import torch
import torch.nn.functional as F
from torch import nn

import haltode

torch.manual_seed(0)
labels = torch.arange(256) % 2
points = F.normalize(torch.randn(256, 2)) * (labels + torch.rand(256) / 2)[:, None]

stem, head = nn.Linear(2, 4), nn.Linear(4, 2)
field = nn.Sequential(nn.Linear(4, 32), nn.SiLU(), nn.Linear(32, 4))
halting = nn.Sequential(nn.Linear(4, 16), nn.SiLU(), nn.Linear(16, 1), nn.Softplus())
block = haltode.HaltingODE(field, halting)
model = nn.ModuleList([stem, block, head])
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

for _ in range(200):
    out = block(stem(points))
    logits = head(out.readout)
    loss = F.cross_entropy(logits, labels) + 0.05 * out.time.mean()
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()

print(f"accuracy {(logits.argmax(1) == labels).float().mean():.3f}")
for label, name in enumerate(["disc", "ring"]):
    print(f"the points of the {name} stop at {out.time[labels == label].mean():.2f}")
