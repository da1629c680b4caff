"""A module's parameters as one vector."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from haltode.spelling import suggest

_TENSOR_GRAD: Any = Tensor.grad  # The slot that autograd fills, which our `grad` property hides.


class _Slice(NamedTuple):
    parameter: nn.Parameter
    place: slice

    def of(self, vector: Tensor) -> Tensor:
        return vector[self.place].view(self.parameter.shape)


class FlatParameters(nn.Parameter):
    """One vector that shares its memory, and its `grad`, with a module's trainable parameters.

    It is a parameter itself, so an optimiser takes it. `flat["layer_1.weight"]` is a view by the
    module's own name for it. Move or convert the module first, since that gives it new memory.
    """

    _parts: list[_Slice]
    _named: dict[str, _Slice]
    _gradient: Tensor | None

    def __new__(cls, module: nn.Module) -> Self:
        if not isinstance(module, nn.Module):
            raise TypeError(f"`module` must be an nn.Module, not {type(module).__name__}.")
        parameters = [p for p in module.parameters() if p.requires_grad]
        if len(kinds := sorted({f"{p.dtype} on {p.device}" for p in parameters})) != 1:
            raise ValueError(
                "The module must have trainable parameters of one type on one device, but it has "
                f"{' and '.join(kinds) or 'none'}."
            )
        self: Any = super().__new__(cls, torch.cat([p.detach().reshape(-1) for p in parameters]))
        parts, start = {}, 0
        for p in parameters:
            parts[p] = _Slice(p, slice(start, start := start + p.numel()))
            p.data = parts[p].of(self.data)
        named = module.named_parameters(remove_duplicate=False)  # A tied weight has two names.
        self._named = {name: parts[p] for name, p in named if p.requires_grad}
        self._parts, self._gradient = list(parts.values()), None
        return self

    def keys(self) -> list[str]:
        """The names of the views, in the order of the vector."""
        return list(self._named)

    def __getitem__(self, index: Any) -> Tensor:
        if not isinstance(index, str):
            return super().__getitem__(index)
        if index not in self._named:
            raise KeyError(f"There is no parameter {index!r}. {suggest(index, self.keys())}")
        self._check_shared()
        return self._named[index].of(self)

    def __setitem__(self, index: Any, value: Any) -> None:
        with torch.no_grad():
            if isinstance(index, str):
                self[index].copy_(torch.as_tensor(value, dtype=self.dtype))
            else:
                super().__setitem__(index, value)

    def __contains__(self, item: Any) -> bool:
        return item in self._named if isinstance(item, str) else super().__contains__(item)

    @property
    def grad(self) -> Tensor | None:
        """What has reached the module's parameters or this vector, with zeros for the unused."""
        self._check_shared()
        direct = _TENSOR_GRAD.__get__(self)
        if direct is None and all(p.grad is None for p, _ in self._parts):
            return None
        if self._gradient is None:
            self._gradient = torch.zeros_like(self.data)
        for part in self._parts:
            given, view = part.parameter.grad, part.of(self._gradient)
            if given is None:
                part.parameter.grad = view.zero_()
            elif given.data_ptr() != view.data_ptr():
                part.parameter.grad = view.copy_(given.detach())
        if direct is not None:
            self._gradient += direct.detach()
            _TENSOR_GRAD.__set__(self, None)
        return self._gradient

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        _TENSOR_GRAD.__set__(self, gradient)  # Setting it makes torch check the shape and the type.
        _TENSOR_GRAD.__set__(self, None)
        self._gradient = gradient
        for part in self._parts:
            part.parameter.grad = None if gradient is None else part.of(gradient)

    def to_numpy(self) -> NDArray[np.float64]:
        """A copy of the values, in float64 as SciPy wants them."""
        return _as_numpy(self)

    def assign(self, values: Tensor | ArrayLike) -> None:
        """Set the vector, and with it the module."""
        self._check_shared()
        given = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
        if given.shape != self.shape:
            raise ValueError(f"`values` has shape {tuple(given.shape)}, not ({len(self)},).")
        self[:] = given.to(self)

    def objective(
        self, loss: Callable[[], Tensor]
    ) -> Callable[[ArrayLike], tuple[float, NDArray[np.float64]]]:
        """`values -> (loss(), its gradient)`, for `scipy.optimize.minimize(..., jac=True)`."""

        @torch.enable_grad()
        def evaluate(values: ArrayLike) -> tuple[float, NDArray[np.float64]]:
            self.assign(values)
            self.grad = torch.zeros_like(self.data)
            (value := loss()).backward()
            return value.item(), _as_numpy(self.grad)

        return evaluate

    def _check_shared(self) -> None:
        start, size = self.data_ptr(), self.element_size()
        if any(p.numel() and p.data_ptr() != start + size * at.start for p, at in self._parts):
            raise RuntimeError(
                "The module has been moved, converted or flattened again, so it no longer shares "
                "this vector's memory. Make a new `FlatParameters`."
            )

    # A copy cannot share the module's memory, so it is a plain parameter.
    def __deepcopy__(self, memo: Any) -> Any:
        return nn.Parameter(self.detach().clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.detach()).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        shapes = (f"{name}: {tuple(p.shape)}" for name, (p, _) in self._named.items())
        return f"FlatParameters({len(self)} entries; {', '.join(shapes)})"


def _as_numpy(vector: Tensor) -> NDArray[np.float64]:
    return vector.detach().to("cpu", copy=True).double().numpy()
