"""Every private name of torch that haltode uses, to be checked at each release of torch."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.autograd.graph import GradientEdge
from torch.overrides import handle_torch_function
from torch.utils._pytree import TreeSpec as TreeSpec
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_unflatten as tree_unflatten

P = ParamSpec("P")
T = TypeVar("T")
Gradients = list[Tensor | None]

CANNOT_BE_TRACED = (
    "haltode's solver cannot be traced by `torch.jit.trace` or `torch.export`, because its steps "
    "depend on the data. Trace the parts of the model around it, or use `torch.compile`."
)

BatchNormLayer = nn.modules.batchnorm._BatchNorm


def version(tensor: Tensor) -> int:
    """How many times the tensor has been changed in place. Inference tensors keep no count."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def tensor_stores(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dictionaries that hold a module's own parameters and buffers."""
    return module._parameters, module._buffers


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))  # Every module has these.


def parameters_of(modules: Sequence[nn.Module]) -> list[Tensor]:
    """As `parameters()` of each, in a quarter of the time. A tied parameter may come twice."""
    parts, seen = list(modules), set(map(id, modules))
    found: list[Tensor | None] = []
    for part in parts:
        found += part._parameters.values()
        for child in part._modules.values():
            if id(child) not in seen and child is not None:
                seen.add(id(child))
                parts.append(child)
    return [p for p in found if p is not None]


def is_replica(module: object) -> bool:
    """Whether `DataParallel` made this copy of a module, which hides its parameters."""
    return getattr(module, "_is_replica", False)


# Autograd

# As `torch.set_grad_enabled`, without the cost of a context manager.
set_grad_enabled = torch._C._set_grad_enabled


# Forward mode is off while the `forward` of an autograd Function runs.
is_forward_mode_enabled = torch._C._is_fwd_grad_enabled
set_forward_mode_enabled = forward_ad._set_fwd_grad_enabled
is_any_autocast_enabled = torch._C._is_any_autocast_enabled


class autograd_on:
    """Turns both modes on, as they are outside `no_grad` and any autograd Function."""

    def __enter__(self) -> None:
        self._reverse, self._forward = torch.is_grad_enabled(), is_forward_mode_enabled()
        set_grad_enabled(True)
        torch._C._set_fwd_grad_enabled(True)

    def __exit__(self, *_: object) -> None:
        set_grad_enabled(self._reverse)
        torch._C._set_fwd_grad_enabled(self._forward)


def dual_level() -> int:
    """That of `forward_ad.dual_level`, which `torch.func.jvp` enters too; or −1 outside one."""
    return forward_ad._current_level


def make_dual(tensor: Tensor, tangent: Tensor) -> Tensor:
    """`forward_ad.make_dual` would first script the rules of some layers, which takes 0.3 s."""
    return torch._make_dual(tensor, tangent, dual_level())


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0 and is_forward_mode_enabled()


def tangent_of(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or not in_forward_mode():
        return None
    tangent = forward_ad.unpack_dual(tensor).tangent
    if tangent is not None and is_batched_gradient(tangent):
        raise RuntimeError(
            "haltode cannot take the batch of tangents that `jacobian(strategy='forward-mode')` "
            "makes. Use `torch.func.jacfwd`."
        )
    return tangent


def is_tracked(tensor: Tensor) -> bool:
    """Whether either mode of autograd follows the tensor."""
    return tensor.requires_grad or tangent_of(tensor) is not None


def vjp(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor | GradientEdge],
    cotangents: Sequence[Tensor],
    create_graph: bool = False,
) -> Gradients:
    """Σ cotangentᵀ ∂output/∂input for each input, or None where no output depends on it.

    This is `torch.autograd.grad` without its checks, which take longer than a small field does.
    """
    pairs = [pair for pair in zip(outputs, cotangents, strict=True) if pair[0].requires_grad]
    if not pairs or not inputs:
        return [None] * len(inputs)
    roots, seeds = zip(*pairs, strict=True)
    engine: Any = torch.autograd.Variable._execution_engine
    # The three constants are retain_graph, allow_unused and accumulate_grad.
    return list(engine.run_backward(roots, seeds, True, create_graph, tuple(inputs), True, False))


@contextmanager
def hooks_suspended(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Silence the tensors' gradient hooks, which are for a finished gradient and not its terms."""
    hooks = [(x._backward_hooks, dict(x._backward_hooks)) for x in tensors if x._backward_hooks]
    for live, _ in hooks:
        live.clear()
    try:
        yield
    finally:
        for live, saved in hooks:
            live.update(saved)


def saved_by(node: Any, name: str) -> Any:
    """The argument of this name that a node of the autograd graph has saved."""
    return getattr(node, f"_saved_{name}")


def result_shape(node: Any) -> list[int]:
    """The shape of the tensor that the operation of this node of the autograd graph returned."""
    return node._input_metadata[0].shape


# Each thread numbers the nodes of the graph in the order that it makes them.
next_node_number = torch._C._autograd._get_sequence_nr


def node_number(node: Any) -> int:
    return node._sequence_nr()


def call_after_backward(callback: Callable[[], None]) -> None:
    """Within a backward pass, have it end with this call. A pass that fails drops it instead."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(callback)


@contextmanager
def nothing_saved_for_backward() -> Iterator[None]:
    """Graphs are then made, but hold no memory, and raise if they need what they have not kept."""
    hooks: AbstractContextManager[Any] = nullcontext()
    if torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda none: none)
    with hooks:
        yield


without_function_modes = torch._C.DisableTorchFunction


# Autograd Functions, which torch shows to no mode.

_BaseFunction: Any = torch.autograd.function._SingleLevelFunction


def apply_unseen(function: Any, *args: Any, **kwargs: Any) -> Any:
    return super(_BaseFunction, function).apply(*args, **kwargs)


def apply_function(function: Any, *args: Any, **kwargs: Any) -> Any:
    """What a `TorchFunctionMode` sees of `function.apply(*args)`, within `showing_functions`."""
    if threading.get_ident() in _showing_functions and torch._C._is_torch_function_mode_enabled():
        return handle_torch_function(apply_function, (), function, *args, **kwargs)
    return apply_unseen(function, *args, **kwargs)


_showing_functions: list[int] = []  # the threads that are
_showing_lock = threading.Lock()


@contextmanager
def showing_functions() -> Iterator[None]:
    """Every `apply` ends in that of the base class, even one that was bound beforehand."""
    with _showing_lock:
        _showing_functions.append(threading.get_ident())
        _BaseFunction.apply = classmethod(apply_function)
    try:
        yield
    finally:
        with _showing_lock:
            _showing_functions.remove(threading.get_ident())
            if not _showing_functions:
                del _BaseFunction.apply


def has_setup_context(function: Any) -> bool:
    return function.setup_context is not _BaseFunction.setup_context


def backward_of(function: Any) -> Callable[..., Any]:
    """Without any `once_differentiable`, which would turn autograd off."""
    backward = function.vjp if function.backward is _BaseFunction.backward else function.backward
    is_of_torch = backward.__code__.co_filename == torch.autograd.function.__file__
    return getattr(backward, "__wrapped__", backward) if is_of_torch else backward


# The transforms of `torch.func`, which wrap a tensor once for each of them.

are_transforms_active = torch._C._are_functorch_transforms_active
is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
outside_transforms = temporarily_clear_interpreter_stack


def unwrapped(tensor: Tensor) -> Tensor:
    """The plain tensor inside, which has one more axis for each `vmap`."""
    while is_wrapped(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def example_of(tensor: Tensor) -> Tensor:
    """Outside the transforms, a plain tensor of the same shape: the first that `vmap` maps over."""
    if not is_wrapped(tensor):
        return tensor.detach()
    functorch = torch._C._functorch
    inner = example_of(functorch.get_unwrapped(tensor))
    is_mapped = functorch.is_batchedtensor(tensor)
    return inner.select(functorch.maybe_get_bdim(tensor), 0) if is_mapped else inner


# `autograd.grad(is_grads_batched=True)` uses an older `vmap`, which has no rules for Functions.
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor


def unbind_gradients(batched: Tensor) -> Sequence[Tensor]:
    return torch._remove_batch_dim(batched, 1, 0, 0).unbind()


def batch_gradients(gradients: Sequence[Tensor]) -> Tensor:
    return torch._add_batch_dim(torch.stack(list(gradients)), 0, 1)


def is_being_traced() -> bool:
    """Whether `torch.jit.trace`, `torch.export` or `make_fx` is making a graph."""
    proxies = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    return torch._C._is_tracing() or torch.compiler.is_exporting() or proxies is not None


# The compiler. Loading it takes seconds, and until something has loaded it, nothing is compiled.


class _EagerStance:
    """The compiler's stance is the whole process's, so the last thread to leave restores it."""

    def __init__(self) -> None:
        self._lock, self._entered, self._restore = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._entered:
                self._restore.enter_context(torch.compiler.set_stance("force_eager"))
            self._entered += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entered -= 1
            if not self._entered:
                self._restore.close()


_EAGER = _EagerStance()


def run_eagerly() -> AbstractContextManager[Any]:
    """Within this, compiled functions run as written: traceable, and twice differentiable."""
    return _EAGER if "torch._dynamo" in sys.modules else nullcontext()


def never_compiled(function: Callable[P, T]) -> Callable[P, T]:
    """Have a compiled model call this function as it is. A solve's control flow is all data."""
    opaque: Callable[P, T] | None = None

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        nonlocal opaque
        if opaque is None and "torch._dynamo" in sys.modules:
            opaque = torch.compiler.disable(function, reason=CANNOT_BE_TRACED)
        return (function if opaque is None else opaque)(*args, **kwargs)

    return call
