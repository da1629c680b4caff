"""Loading the kernel that suits this CPU, and calling it. The structs mirror `csrc/api.h`."""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import POINTER, byref, c_double, c_int, c_int32, c_int64, c_void_p
from functools import cache
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from haltode.solvers import rules
from haltode.solvers.fused.recognise import Net
from haltode.solvers.fused.task import Counts, Stops, Task
from haltode.solvers.results import raise_for_failures
from haltode.solvers.tableaus import TABLEAUS

_ACTIVATIONS = ("identity", "tanh", "silu", "softplus", "relu", "gelu", "elu", "sigmoid")
# By what torch finds the CPU capable of, best first. ATEN_CPU_CAPABILITY lowers it.
_BUILDS = {"AVX512": ("avx512", "avx2", "portable"), "AVX2": ("avx2", "portable")}
_MOST_STAGES, _MOST_DEGREE, _MOST_NODES = 8, 4, 3


def _struct(name: str, *groups: tuple[type, str]) -> type[ctypes.Structure]:
    fields = [(field, kind) for kind, names in groups for field in names.split()]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


_Layer = _struct("LayerSpec", (c_void_p, "weight bias"), (c_int32, "inputs outputs activation"))
_Net = _struct("NetSpec", (POINTER(_Layer), "layers"), (c_int32, "depth time_column"))
_Method = _struct(
    "MethodSpec",
    (POINTER(c_double), "c a error dense nodes weights check"),
    (c_int32, "order stages degree node_count"),
)
_Options = _struct(
    "Options",
    (c_double, "t_max threshold h_min rtol atol adjoint_floor integral_tolerance dt dt_max"),
    (c_double, "adjoint_rtol"),
    (c_int64, "max_steps"),
    (c_int32, "detach_time"),
)
_Stops = _struct("Stops", (c_void_p, "x mean_field time"))


def usable_builds() -> dict[str, str]:
    """The built kernels that this CPU can run, best first, with their paths."""
    names = _BUILDS.get(torch.backends.cpu.get_cpu_capability(), ("portable",))
    specs = {name: find_spec(f"{__package__}._{name}") for name in names}
    return {name: spec.origin for name, spec in specs.items() if spec and spec.origin}


def open_kernel(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    pointer = c_void_p
    library.haltode_forward.argtypes = [*[pointer] * 5, c_int64, pointer, pointer, c_int, pointer]
    library.haltode_backward.argtypes = [*[pointer] * 5, c_int]
    library.haltode_free.argtypes, library.haltode_free.restype = [pointer], None
    return library


@cache
def kernel() -> ctypes.CDLL | None:
    """The best kernel that loads, or None if the install could not build one."""
    for path in usable_builds().values():
        try:
            return open_kernel(path)
        except OSError:
            continue
    return None


@cache
def _describe_method(name: str) -> ctypes.Structure:
    """A method and its quadrature rule, as the kernel takes them."""
    tableau = TABLEAUS[name]
    rule = rules.gauss(tableau.order, checked=tableau.adaptive)
    # The kernel has the integrand at both ends of a step already, from the adjoint's own stages.
    inside = (rule.nodes > 0) & (rule.nodes < 1)
    nodes, weights, check = rule.nodes[inside], rule.weights[inside], rule.checks
    degree = len(tableau.dense)
    assert tableau.stages <= _MOST_STAGES
    assert degree <= _MOST_DEGREE
    assert len(nodes) <= _MOST_NODES
    arrays = (tableau.nodes, tableau.matrix, tableau.error, tableau.dense, nodes, weights, check)
    copies = [None if x is None else (c_double * np.size(x))(*np.ravel(x)) for x in arrays]
    return _Method(*copies, tableau.order, tableau.stages, degree, len(nodes))


class Tape:
    """The kernel's copy of the weights, and its record of every step."""

    def __init__(self, library: ctypes.CDLL, handle: c_void_p, task: Task) -> None:
        self._library, self._handle, self._max_steps = library, handle, task.settings.max_steps
        weights = [layer.weight for layer in task.layers]
        self._shapes = [shape for w in weights for shape in (w.shape, w.shape[:1])]
        weakref.finalize(self, library.haltode_free, handle)

    def backward(self, given: Stops) -> list[Tensor | None]:
        assert given.mean_field is not None
        upstream = tuple(g.contiguous() for g in (given.x, given.mean_field, given.time))
        x, sizes = upstream[0], [shape.numel() for shape in self._shapes]
        grad_x0, flat = x.new_zeros(x.shape), x.new_zeros(sum(sizes))
        status = x.new_zeros(x.shape[0], dtype=torch.int64)
        outputs = (out.data_ptr() for out in (grad_x0, flat, status))
        threads = torch.get_num_threads()
        if _failed(
            self._library.haltode_backward(self._handle, _stops(upstream), *outputs, threads)
        ):
            raise_for_failures(status, None, self._max_steps)
        parts = zip(flat.split_with_sizes(sizes), self._shapes, strict=True)
        return [grad_x0, *(part if len(shape) == 1 else part.view(shape) for part, shape in parts)]


def forward(task: Task, x0: Tensor, record: bool) -> tuple[Stops, Counts, Tape | None]:
    """The CPU's `Kernel`."""
    library, settings, halting = kernel(), task.settings, task.halting
    assert library is not None
    assert halting is not None
    resolution = torch.finfo(torch.float32).eps
    options = _Options(
        *(task.t1, halting.threshold, halting.h_min, settings.rtol, settings.least_atol),
        *(settings.adjoint_floor(resolution), settings.integral_tolerance(resolution)),
        *(settings.dt or 0.0, settings.longest_step, settings.adjoint_rtol),
        *(min(settings.max_steps, 2**62), halting.detach_time),
    )
    x0 = x0.contiguous()
    batch, dim = x0.shape
    held: list[Tensor] = []
    nets = [byref(_describe_net(net, dim, held)) for net in (task.field, halting.net)]
    stops = x0.new_empty(batch, dim), x0.new_empty(batch, dim), x0.new_empty(batch)
    counts = x0.new_empty(4, batch, dtype=torch.int64)
    handle = c_void_p()
    failed = _failed(
        library.haltode_forward(
            *(
                *nets,
                byref(_describe_method(settings.method)),
                byref(options),
                x0.data_ptr(),
                batch,
                _stops(stops),
            ),
            *(counts.data_ptr(), torch.get_num_threads(), byref(handle) if record else None),
        )
    )
    tape = Tape(library, handle, task) if record else None
    if failed and settings.throw:
        raise_for_failures(counts[0], stops[2], settings.max_steps)
    return Stops(stops[0], stops[2], stops[1], None), counts, tape


def _describe_net(net: Net, dim: int, held: list[Tensor]) -> ctypes.Structure:
    """`held` keeps alive the tensors that the description points into."""

    def address(tensor: Tensor | None) -> int | None:
        if tensor is None:
            return None
        held.append(tensor.contiguous())
        return held[-1].data_ptr()

    layers = (_Layer * len(net.layers))()
    for i, layer in enumerate(net.layers):
        outputs, inputs = layer.weight.shape
        activation = _ACTIVATIONS.index(layer.activation)
        layers[i] = _Layer(address(layer.weight), address(layer.bias), inputs, outputs, activation)
    return _Net(layers, len(layers), net.inputs.index("t") * dim if "t" in net.inputs else -1)


def _stops(tensors: Sequence[Tensor]) -> object:
    return byref(_Stops(*(tensor.data_ptr() for tensor in tensors)))


def _failed(code: int) -> bool:
    if code < 0:
        raise MemoryError("The fused engine ran out of memory. Use a smaller batch or fewer steps.")
    return code > 0
