"""What the recorder has to know about one of torch's functions, which it tells by the name."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from haltode import _dispatch


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SIZES = _names("shape size numel nelement len stride")
_QUESTIONS = _SIZES | _names(
    "dim ndim ndimension dtype device layout is_cpu is_cuda is_mps is_sparse is_nested "
    "is_floating_point is_complex is_contiguous is_same_size _has_same_storage_numel"
)
_RANDOM = _names(
    "rand randn randint randperm rand_like randn_like randint_like normal uniform random bernoulli "
    "poisson multinomial exponential cauchy log_normal geometric gumbel_softmax binomial "
    "_standard_gamma _sample_dirichlet"
)
# These reach a tensor's graph or its memory, or give a result whose shape depends on its values.
_REFUSED = _names(
    "register_hook retain_grad backward grad grad_fn is_leaf as_strided set resize resize_as "
    "nonzero argwhere masked_select unique unique_consecutive"
)
_NEW = _names("new_zeros new_ones new_empty new_full")
_FOR_THE_BATCH = _NEW | _names(
    "zeros ones empty full arange expand broadcast_to repeat tile repeat_interleave"
)
# What one system may write its result into, whatever the size.
_FRESH = _NEW | _names(
    "zeros ones empty full zeros_like ones_like empty_like full_like eye clone tensor new_tensor"
)
_LAYERS = _names(
    "linear bilinear conv1d conv2d conv3d layer_norm group_norm rms_norm batch_norm embedding"
)
_OPERATORS = _names("add sub mul div truediv floordiv mod pow and or xor lshift rshift matmul")
# These hand each number to an elementwise operator as it is, so it can be an input of the program.
_ARITHMETIC = (_OPERATORS - {"matmul"}) | _names(
    "radd rsub rmul rdiv rtruediv rfloordiv rmod rpow subtract multiply divide true_divide "
    "floor_divide remainder fmod addcmul addcdiv lerp lt le gt ge eq ne less less_equal greater "
    "greater_equal not_equal where masked_fill fill clamp clip clamp_min clamp_max maximum minimum "
    "softplus leaky_relu elu celu threshold _threshold logical_and logical_or logical_not invert"
)
# So do these, but their integers are sizes and indices.
_FILLING = _names("setitem full full_like new_full")


@dataclass(frozen=True, slots=True)
class Traits:
    name: str
    is_question: bool  # Its answer depends on no value.
    tells_size: bool
    is_random: bool
    is_outside_the_graph: bool  # On a traced tensor it is refused, or is about autograd.
    may_vary: bool  # It is a layer that may draw a mask, or update its statistics.
    writes: bool  # into its first argument
    may_be_for_the_batch: bool  # It makes a tensor of a given size, with no sample in it yet.
    is_fresh: bool  # Its result has memory of its own, and is often written into.
    is_layer: bool  # Its arguments after the first are weights.
    repeats: bool  # its first argument, as is done to indices for `gather` and `scatter`
    value_arguments: slice  # Of the others it takes only the type and the device.
    input_numbers: tuple[type, ...]  # The Python numbers of these types can be inputs.


def _draws(operator: Any) -> bool:
    """Attention may draw a mask, and the replay refuses it if it does."""
    return torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in str(operator)


@lru_cache(maxsize=4096)
def traits_of(function: Any) -> Traits:
    is_operator = _dispatch.is_aten(function)
    full_name = getattr(function.overloadpacket if is_operator else function, "__name__", "")
    sets_attribute, is_special = full_name == "__set__", full_name.startswith("__")
    if full_name in ("__get__", "__set__"):
        full_name, is_special = getattr(function.__self__, "__name__", ""), False
    name = full_name.strip("_") if is_special else full_name.removesuffix("_")
    writes = name == "setitem" or (not is_special and name != full_name)
    if is_special and name.startswith("i") and name[1:] in _OPERATORS:
        name, writes = name[1:], True
    package = getattr(function, "__module__", None) or "torch"
    is_foreign = package.partition(".")[0] != "torch" or package.startswith("torch._ops")
    is_foreign &= not is_operator
    is_random = name in _RANDOM or (is_operator and _draws(function))
    is_refused = name in _REFUSED or is_foreign or sets_attribute or full_name == "detach_"
    value_arguments = slice(1) if name in ("to", "type_as") else slice(None)
    if (name in _NEW and not is_operator) or name == "new_tensor":
        value_arguments = slice(1, None)
    return Traits(
        name,
        is_question=name in _QUESTIONS,
        tells_size=name in _SIZES,
        is_random=is_random,
        is_outside_the_graph=is_refused or is_random or name == "requires_grad",
        may_vary="dropout" in name or name in ("rrelu", "batch_norm", "instance_norm"),
        writes=writes or sets_attribute,
        may_be_for_the_batch=name in _FOR_THE_BATCH,
        is_fresh=name in _FRESH,
        is_layer=name in _LAYERS,
        repeats=name in ("expand", "expand_as", "broadcast_to", "repeat", "tile"),
        value_arguments=value_arguments,
        input_numbers=(float, int) if name in _ARITHMETIC else (float,) if name in _FILLING else (),
    )
