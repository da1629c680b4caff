"""The halting snapshot: when test samples stop, as the dashboard and `haltode plot` draw it."""

import base64
import math
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from haltode.errors import SolveError
from haltode.frontend.solve import solve
from haltode.models.halting import HaltingODE
from haltode.models.network import Network, keep, timed
from haltode.training.artifacts.snapshot import Snapshot, commonest
from haltode.training.artifacts.working import working
from haltode.training.data.signature import Signature
from haltode.training.data.splits import Split
from haltode.training.losses import classes_of, true_classes
from haltode.training.records import HALTING_FILE, HALTING_VERSION, Record, histogram

_SAMPLES, _IMAGES, _IMAGE_SIDE = 2048, 8, 64
_MAP_SIDE, _POINTS, _PATHS, _PATH_TIMES = 48, 400, 48, 16


class HaltingSnapshot(Snapshot):
    """Writes `halting.json` from a subset of the test set."""

    def __init__(
        self,
        model: Network,
        test: Split,
        signature: Signature,
        threshold: float,
        batch_size: int,
        out: Path,
    ) -> None:
        super().__init__(model, out / HALTING_FILE, HALTING_VERSION)
        self._model, self._signature, self._size = model, signature, batch_size
        self._threshold = threshold
        self._samples = test.take(slice(0, None, math.ceil(len(test) / _SAMPLES)))

    def _describe(self) -> Record:
        times, guesses = self._solve(self._samples.inputs)
        if not (solved := times.isfinite()).any():
            return {}
        samples, times, guesses = self._samples.take(solved), times[solved], guesses[solved]
        names, classes = self._classes(samples.targets)
        span = float(times.min()), float(times.max())
        content: Record = {"samples": len(times), "classes": [], "images": None, "map": None}
        for index in commonest(classes, len(names)).tolist():
            if len(own := times[classes == index]):
                spread = histogram(own.tolist(), span)
                content["classes"].append(
                    {"label": names[index], "mean": float(own.mean()), **spread}
                )
        labels = [names[index] for index in classes.tolist()]
        if self._signature.place_axes:
            content["working"] = self._working(samples, times)
        elif self._signature.images:

            def image(row: int) -> Record:
                guess = names[guesses[row]] if self._has_classes else None
                facts = {"time": float(times[row]), "label": labels[row], "predicted": guess}
                return facts | _pixels(samples.inputs[row])

            order = times.argsort(stable=True).tolist()
            ends = {"first": order[:_IMAGES], "last": order[::-1][:_IMAGES]}
            content["images"] = {end: list(map(image, rows)) for end, rows in ends.items()}
        elif self._signature.shape == [2]:
            with suppress(SolveError):
                content["map"] = self._map(samples.inputs, times, labels)
        return content

    def _working(self, samples: Split, times: Tensor) -> dict[str, Record]:
        """How the sample of the median stop is worked out, and the one that stops last."""
        if not isinstance(self._model.block, HaltingODE):
            return {}
        order, found = times.argsort(stable=True).tolist(), {}
        for name, row in (("median", order[len(order) // 2]), ("last", order[-1])):
            sample, stop = samples.take(slice(row, row + 1)), float(times[row])
            found[name] = working(self._model, sample, stop, self._signature, self._threshold)
        return found

    @property
    def _has_classes(self) -> bool:
        """Whether each sample has one."""
        signature = self._signature
        return signature.task in ("classification", "distribution") and not signature.place_axes

    def _classes(self, targets: Tensor) -> tuple[list[str], Tensor]:
        """The names of the classes, and each row's class index."""
        if not self._has_classes:
            return ["all"], targets.new_zeros(len(targets), dtype=torch.int64)
        return self._signature.class_names, true_classes(targets)

    def _solve(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's halting time, which is NaN if its solve failed, and its likeliest class."""
        times = torch.full((len(inputs),), torch.nan, device=inputs.device)
        guesses = torch.zeros_like(times, dtype=torch.int64)
        for rows in torch.arange(len(inputs), device=inputs.device).split(self._size):
            result = self._model(inputs[rows], 0)
            rows = keep(result.solved, rows)
            times[rows] = result.time.float()
            if self._has_classes:
                guesses[rows] = classes_of(result.outputs)
        return times, guesses

    def _map(self, inputs: Tensor, times: Tensor, labels: list[str]) -> Record:
        """The halting time over the plane, in the data's units, and the paths of some samples."""
        some = slice(0, None, math.ceil(len(inputs) / _PATHS))
        paths = self._paths(inputs[some], times[some])
        seen = torch.cat([inputs, paths.flatten(0, 1)])
        least, most = inputs.aminmax(dim=0)
        reach = 1.5 * (most - least)  # Paths that go further would shrink the data to a dot.
        low, high = seen.clamp(least - reach, most + reach).aminmax(dim=0)
        margin = 0.05 * (high - low).clamp(min=1e-3)
        fractions = torch.linspace(0, 1, _MAP_SIDE).to(low)[:, None]
        axes = low - margin + fractions * (high - low + 2 * margin)
        grid, _ = self._solve(torch.cartesian_prod(axes[:, 1], axes[:, 0]).flip(1))
        shown, features = slice(0, None, math.ceil(len(inputs) / _POINTS)), self._signature.features
        x, y = self._in_data_units(axes).T.tolist()
        return {
            "axes": [f.name for f in features] if features and len(features) == 2 else ["x₁", "x₂"],
            "x": x,
            "y": y,
            "time": [
                [t if t == t else None for t in row] for row in grid.view(-1, _MAP_SIDE).tolist()
            ],
            "points": self._in_data_units(inputs[shown]).tolist(),
            "labels": labels[shown],
            "paths": self._in_data_units(paths).tolist(),
            "path_labels": labels[some][: len(paths)],
        }

    def _paths(self, inputs: Tensor, times: Tensor) -> Tensor:
        """The paths of the state's first two entries, or none if a stem transforms inputs."""
        model, block = self._model, self._model.block
        plain = isinstance(model.stem, torch.nn.Flatten | torch.nn.Identity)
        if not plain or not isinstance(block, HaltingODE):
            return inputs.new_zeros(0, _PATH_TIMES, 2)
        noise = None if block.diffusion is None else timed(block, block.diffusion)
        saved = times[:, None] * torch.linspace(0, 1, _PATH_TIMES).to(times)
        options = {**model.options, "throw": True, "diffusion": noise, "seed": 0}
        field = timed(block, block.field)
        return solve(field, model.encode(inputs), t1=times, t_eval=saved, **options).ys[..., :2]

    def _in_data_units(self, points: Tensor) -> np.ndarray:
        values, scale = points.cpu().double().numpy(), self._signature.scale
        return values if scale is None else scale.undo(values)


def _pixels(image: Tensor) -> Record:
    """Encode an image as base64 bytes, row by row, in grey or RGB."""
    stride = math.ceil(max(image.shape[1:]) / _IMAGE_SIDE)
    image = image[: 3 if len(image) >= 3 else 1, ::stride, ::stride].permute(1, 2, 0).cpu()
    if image.dtype != torch.uint8:
        image = (255 * (image - image.min()) / (image.max() - image.min()).clamp(min=1e-30)).byte()
    return {
        "shape": list(image.shape),
        "pixels": base64.b64encode(image.numpy().tobytes()).decode(),
    }
