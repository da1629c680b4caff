"""Repeat the annuli study of github.com/LucasGrasso/AIT, and print its table beside ours.

It names each mean that is further from the published one than the published spread over seeds.
"""

import math
import statistics

import study
from study import Row, show, spread

# The mean and the standard deviation of the last epoch's accuracy and halting time over 10 runs,
# from that repository's result files (commit 0fc6fb2). A weight of None is the fixed-time model.
PUBLISHED = {
    (2, 1e-4): ((0.99903, 0.00112), (0.599, 0.087)),
    (2, 1e-3): ((0.99827, 0.00242), (0.595, 0.092)),
    (2, 1e-2): ((0.99877, 0.00103), (0.528, 0.060)),
    (2, 1e-1): ((0.99837, 0.00179), (0.419, 0.108)),
    (2, None): ((0.99710, 0.00346), (1.0, 0.0)),
    (1, 1e-4): ((0.87087, 0.22253), (0.583, 0.136)),
    (1, 1e-3): ((0.88063, 0.19930), (0.582, 0.134)),
    (1, 1e-2): ((0.88147, 0.19741), (0.520, 0.149)),
    (1, 1e-1): ((0.89090, 0.15726), (0.236, 0.098)),
    (1, None): ((0.66713, 0.00678), (1.0, 0.0)),
}
PUBLISHED_RUNS = 10


def row(dim: int, weight: float | None) -> Row:
    last_only = "train.eval_every=100"
    if weight is None:
        return Row(f"{dim}-D, fixed time", f"annuli_{dim}d_fixed", (last_only,))
    changes = last_only, f"loss.ponder_weight={weight}"
    return Row(f"{dim}-D, λ = {weight:g}", f"annuli_{dim}d", changes)


def welch(ours: tuple[float, float], theirs: tuple[float, float], runs: int) -> str:
    """The difference of the means, in standard errors."""
    error = math.sqrt(ours[1] ** 2 / runs + theirs[1] ** 2 / PUBLISHED_RUNS)
    return f"{(ours[0] - theirs[0]) / error:+.1f}" if error else ""


def main() -> None:
    options = study.parser(__doc__, "annuli", PUBLISHED_RUNS).parse_args()
    rows, apart = [row(*key) for key in PUBLISHED], []
    results = study.run(rows, options)
    print("| Model | Accuracy | Median | Published | t | Mean T* | Published | t | Evaluations |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    for one, runs, published in zip(rows, results, PUBLISHED.values(), strict=True):
        cells = [one.title]
        for key, digits, theirs in zip(
            ("accuracy", "halt_time_mean"), (4, 2), published, strict=True
        ):
            ours = spread(runs, key)
            cells += [show(ours, digits), show(theirs, digits), welch(ours, theirs, len(runs))]
            if abs(ours[0] - theirs[0]) > theirs[1]:
                apart.append(f"{one.title}: {key}")
        cells.insert(2, f"{statistics.median(run['accuracy'] for run in runs):.4f}")
        print(f"| {' | '.join(cells)} | {spread(runs, 'evaluations_mean')[0]:.0f} |")
    verdict = f"APART: {'; '.join(apart)}." if apart else "Every mean is within that."
    print(f"\n± is the standard deviation over seeds. {verdict}")


if __name__ == "__main__":
    main()
