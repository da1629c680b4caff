"""How fast the inner parts of a field move, which the solver's steps need not show.

At θ = 0 the state does not feel a term θ cos ωt, but the gradient does. Five samples cannot tell
such a term from the noise of many kinks. Its argument ωt can, because that does not oscillate. So
the field's operations are followed from t and y, and each nonlinear one's argument is read.
"""

import math
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from haltode._dispatch import operation_name
from haltode.core.nested import tensors_in


def _names(names: str) -> frozenset[str]:
    return frozenset(names.split())


_CONSTANT = _names(
    "empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full"
)
_LINEAR = _names(
    "add sub rsub neg sum mean cumsum cat stack clone copy _to_copy fill detach alias view "
    "_unsafe_view _reshape_alias as_strided expand repeat squeeze unsqueeze t transpose permute "
    "slice select split split_with_sizes unbind index index_select gather flip roll "
    "constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d "
    "avg_pool2d avg_pool3d _adaptive_avg_pool2d upsample_nearest2d upsample_bilinear2d "
    "pixel_shuffle pixel_unshuffle"
)
_PRODUCTS = _names("mul mm bmm mv dot addmm baddbmm addcmul convolution")
_PIECEWISE_LINEAR = _names(
    "relu leaky_relu _prelu_kernel hardtanh abs clamp clamp_min clamp_max maximum minimum "
    "max_pool2d_with_indices"
)
# These change their course when their argument moves by about 1.
_OF_UNIT_SCALE = _names("sin cos tanh sigmoid exp expm1 erf silu gelu elu softplus mish _softmax")
# These do when their operand at this place moves by about its own size.
_OF_ANY_SCALE = {"sqrt": 0, "rsqrt": 0, "reciprocal": 0, "log": 0, "div": 1}
_NORMS = _names("native_group_norm native_layer_norm native_batch_norm cudnn_batch_norm")
_HIGHEST_DEGREE = 5  # that the Gauss rule integrates exactly
# The kinks of a narrower layer are not a crowd. Two of them can make a steep ramp.
_NARROWEST_LAYER = 16


class Arguments:
    """Runs the operations of a field on `t` and `y`, whose rows are successive points of a path.

    Attributes:
        moves: The furthest that any argument moves from each point to the next. It is infinite if
            the field does something whose course cannot be told that way, such as a comparison.
    """

    def __init__(self, t: Tensor, y: Tensor) -> None:
        self._rows = len(t)
        self.moves: Float[Tensor, " gaps"] = t.new_zeros(len(t) - 1)
        # The degree of each value that varies, as a polynomial in t, y and nonlinear functions.
        # It is kept by storage, so that writing to a view also marks its base.
        self._degrees: dict[object, float] = {_storage(t): 1, _storage(y): 1}

    def run(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # Arguments are read first, because an operation in place overwrites them.
        name = operation_name(operation)
        if name in _OF_UNIT_SCALE and self._degree(args[0]):
            self._read(args[0])
        elif name in _OF_ANY_SCALE and self._degree(size := args[_OF_ANY_SCALE[name]]):
            self._read(size, relative=True)
        out = operation(*args, **kwargs)
        self._follow(name, args, kwargs, out)
        return out

    def _follow(self, name: str, args: Any, kwargs: dict[str, Any], out: Any) -> None:
        # A tensor that is made from a list or an array may hold anything.
        if name == "lift_fresh" and out.shape[:1] == (self._rows,):
            self.moves.fill_(math.inf)
        degrees = [self._degree(x) for x in tensors_in((args, kwargs))]
        if not any(degrees) or name in _CONSTANT:
            return
        degree = self._degree_of_result(name, args, out, degrees)
        results = tensors_in(out)
        rounds = kwargs.get("rounding_mode") or not (results and results[0].is_floating_point())
        if rounds or degree > _HIGHEST_DEGREE:
            self.moves.fill_(math.inf)
        for storage in map(_storage, results):
            self._degrees[storage] = max(degree, self._degrees.get(storage, 0))

    def _degree_of_result(self, name: str, args: Any, out: Any, degrees: list[float]) -> float:
        if name in _PRODUCTS:
            return sum(degrees)
        if name == "pow" and _is_whole(args[1]):
            return degrees[0] * int(args[1])
        fewest = _NARROWEST_LAYER * self._rows
        if name in _PIECEWISE_LINEAR and tensors_in(out)[0].numel() >= fewest:
            return max(degrees)
        if name in _NORMS:
            # The third result is 1 / the standard deviation, or empty if that is a fixed one.
            self._read(out[2], relative=True)
            return max(degrees)
        if name == "linalg_vector_norm":
            self._read(out, relative=True)
            return max(degrees)
        is_known = name in _LINEAR or name in _OF_UNIT_SCALE or name in _OF_ANY_SCALE
        return max(degrees) if is_known else math.inf

    def _degree(self, x: object) -> float:
        return self._degrees.get(_storage(x), 0) if isinstance(x, Tensor) else 0

    def _read(self, argument: Tensor, relative: bool = False) -> None:
        if argument.numel() == 0:
            return
        if argument.ndim == 0 or len(argument) % self._rows:
            self.moves.fill_(math.inf)
            return
        x = argument.detach().reshape(self._rows, -1)
        moves = x.diff(dim=0).abs()
        if relative:
            moves = moves / x[:-1].abs().minimum(x[1:].abs())
        moves = moves.nan_to_num(0, math.inf)
        self.moves = self.moves.maximum(moves.amax(1).to(self.moves))


def _is_whole(exponent: object) -> bool:
    return isinstance(exponent, int | float) and exponent >= 0 and exponent % 1 == 0


def _storage(x: Tensor) -> object:
    return x.untyped_storage() if x.layout == torch.strided else x
