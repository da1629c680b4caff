"""Loading the kernel that suits this CPU, and running a solve on it. See `csrc/cpu/api.h`."""

import ctypes
import warnings
import weakref
from array import array
from ctypes import c_char_p, c_int, c_int64, c_void_p
from functools import cache, lru_cache
from importlib.util import find_spec
from struct import Struct
from typing import Any

import torch
from torch import Tensor

from haltode._torch import Gradients
from haltode.core.problem import Problem, TimeTable
from haltode.errors import EngineError
from haltode.solvers.fused.building import build_for_cpu, emitted_text
from haltode.solvers.fused.methods import describe_method
from haltode.solvers.fused.passes import (
    KernelPasses,
    KernelProblem,
    Tensors,
    address,
    compact,
    in_plain_memory,
    pack_inputs,
)
from haltode.solvers.fused.program.encoding import TracedModel, encode
from haltode.solvers.fused.threads import thread_count
from haltode.solvers.fused.tracing.trace import Trace

# By what torch finds the CPU capable of, best first. ATEN_CPU_CAPABILITY lowers it.
_BUILDS = {"AVX512": ("avx512", "avx2", "portable"), "AVX2": ("avx2", "portable")}
_DONE_WITH_FAILURES, _UNFINISHED = 1, 2
_PROBLEM_SPEC, _TIMES_SPEC = Struct("8P P2q 3d"), Struct("P2q")  # The first follows the settings.
_POINTS = Struct("q8P")


class NativeLibrary:
    """One build of the kernel, and the programs that it has loaded."""

    def __init__(self, path: str) -> None:
        library = ctypes.CDLL(path)

        def function(name: str, result: Any, *arguments: Any) -> Any:
            found = getattr(library, f"haltode_{name}")
            found.restype, found.argtypes = result, arguments
            return found

        self.problem = function("problem", c_void_p, c_void_p, c_void_p)
        self.forward = function("forward", c_void_p, *[c_void_p] * 5, c_int)
        self.backward = function("backward", c_void_p, *[c_void_p] * 5, c_int)
        self.tangent = function("tangent", c_void_p, *[c_void_p] * 4, c_int)
        self.most_resets = function("most_resets", c_int64, c_void_p)
        self.resets = function("resets", None, *[c_void_p] * 3)
        self.tile_vectors = function("tile_vectors", c_int, c_void_p, c_int, c_int64, c_int)
        self.free_pass = function("free_pass", None, c_void_p)
        self.free_problem = function("free_problem", None, c_void_p)
        self._advance = function("advance", c_int, c_void_p)
        self._apply = function("apply", c_int, c_void_p, c_int, c_void_p)
        self._load = function("load", c_void_p, c_void_p, c_void_p)
        self._free_program = function("free_program", None, c_void_p)
        names = function("operations", c_char_p)().decode().split()
        self.opcodes = {name: code for code, name in enumerate(names)}
        self._programs: weakref.WeakKeyDictionary[TracedModel, int] = weakref.WeakKeyDictionary()

    def program(self, model: TracedModel) -> int:
        if (handle := self._programs.get(model)) is None:
            code, literals, *_ = encode(model, self.opcodes)
            self._programs[model] = handle = _allocated(self._load(code.ctypes, literals.ctypes))
            weakref.finalize(model, self._free_program, handle)
        return handle

    def apply(
        self,
        model: TracedModel,
        function: int,
        shared: Tensor,
        row_data: Tensor,
        inputs: Tensor,
        cotangents: Tensor,
    ) -> list[Tensor]:
        """A function's values, and its gradients in `inputs`, `shared` and `row_data`.

        The tensors are as in the struct `Points`.
        """
        given = [x.contiguous() for x in (shared, row_data, inputs, cotangents)]
        values, of_rows, of_inputs = (torch.zeros_like(given[i]) for i in (3, 1, 2))
        of_shared = torch.zeros_like(shared, dtype=torch.float64)
        points = _POINTS.pack(
            len(inputs), *map(address, (*given, values, of_shared, of_rows, of_inputs))
        )
        _allocated(self._apply(self.program(model), function, points) >= 0)
        return [values, of_inputs, of_shared.to(shared.dtype), of_rows]

    def complete(self, handle: int) -> bool:
        """Run a pass to its end, heeding Ctrl-C between turns. Returns whether a row failed."""
        while (progress := self._advance(handle)) == _UNFINISHED:
            pass
        _allocated(progress >= 0)
        return progress == _DONE_WITH_FAILURES

    def run_once(self, handle: int | None) -> bool:
        """The same, for a pass that nothing reads afterwards."""
        try:
            return self.complete(_allocated(handle))
        finally:
            self.free_pass(handle)


def _allocated(handle: Any) -> Any:
    if not handle:
        raise MemoryError("The fused engine ran out of memory. Use a smaller batch or fewer steps.")
    return handle


def usable_builds(dtype: torch.dtype = torch.float32) -> dict[str, str]:
    """The built kernels that this CPU can run, best first, with their paths."""
    names = _BUILDS.get(torch.backends.cpu.get_cpu_capability(), ("portable",))
    specs = {name: find_spec(f"{__package__}._{name}_float{8 * dtype.itemsize}") for name in names}
    return {name: spec.origin for name, spec in specs.items() if spec and spec.origin}


@cache
def kernel(dtype: torch.dtype = torch.float32) -> NativeLibrary | None:
    """The best kernel that loads, or None if the install could not build one."""
    for path in usable_builds(dtype).values():
        try:
            return NativeLibrary(path)
        except OSError:
            continue
    return None


def compiled_kernel(
    interpreter: NativeLibrary, problem: Problem, model: TracedModel
) -> NativeLibrary:
    """The kernel with this model's own code; or, after a warning, the interpreter."""
    settings, y0 = problem.settings, problem.y0
    vectors = interpreter.tile_vectors(
        interpreter.program(model), settings.implicit, len(y0), thread_count()
    )
    return _compiled_kernel(
        interpreter, model, y0.dtype, settings.method, settings.adjoint.name, vectors
    )


@lru_cache(maxsize=256)
def _compiled_kernel(
    interpreter: NativeLibrary,
    model: TracedModel,
    dtype: torch.dtype,
    method: str,
    adjoint: str,
    vectors: int,
) -> NativeLibrary:
    text = emitted_text(model, encode(model, interpreter.opcodes), dtype, method, adjoint, vectors)
    try:
        path = build_for_cpu(text, next(iter(usable_builds(dtype))))
        try:
            return NativeLibrary(str(path))
        except OSError as error:
            raise EngineError(f"it cannot load what it built ({error}). Delete that file") from None
    except EngineError as reason:
        warnings.warn(f"The model is not compiled, and runs as it is: {reason}.", stacklevel=2)
        return interpreter


def _times_spec(times: TimeTable | None) -> tuple[int, int, int]:
    if times is None:
        return 0, 0, 0
    rows, count = times.shape
    return times.data_ptr(), count, count * (rows > 1)


class NativeProblem(KernelProblem):
    handle: int | None = None

    def __init__(self, library: NativeLibrary, problem: Problem, trace: Trace) -> None:
        self.library = library
        super().__init__(problem, trace)

    def _copy(
        self,
        problem: Problem,
        trace: Trace,
        settings: bytes,
        tensors: list[Tensor],
        impulses: "array[int]",
    ) -> None:
        y0, jumps, atol = in_plain_memory(problem.y0), compact(problem.jump_t), self.settings.atol
        pointers, numbers = array("Q", [x.data_ptr() for x in tensors]), array("d", trace.numbers)
        (each_t0, t0), (each_t1, t1) = (
            (end.data_ptr(), 0) if isinstance(end, Tensor) else (0, end)
            for end in problem.span.ends
        )
        method = describe_method(self.settings.method, self.settings.adjoint.name)
        spec = _PROBLEM_SPEC.pack(
            *(
                y0.data_ptr(),
                pointers.buffer_info()[0],
                atol.data_ptr() if isinstance(atol, Tensor) else 0,
            ),
            *(
                numbers.buffer_info()[0],
                method.buffer_info()[0],
                each_t0,
                each_t1,
                impulses.buffer_info()[0],
            ),
            *(*_times_spec(jumps), t0, t1, self.settings.least_atol),
        )
        self.handle = _allocated(
            self.library.problem(self.library.program(trace.model), settings + spec)
        )

    def passes(self, t_eval: TimeTable | None, tangents: Tensors | None = None) -> KernelPasses:
        return _NativePasses(self, t_eval, tangents)

    def __del__(self) -> None:
        self.library.free_problem(self.handle)


class _NativePasses(KernelPasses):
    _handle: int | None = None

    def __init__(
        self, problem: NativeProblem, t_eval: TimeTable | None, tangents: Tensors | None
    ) -> None:
        self._problem, self._library = problem, problem.library
        super().__init__(problem, t_eval, tangents)

    def __del__(self) -> None:
        self._library.free_pass(self._handle)

    def _forward(self, request: bytes, results: bytes) -> tuple[bool, int]:
        library, saved = self._library, _TIMES_SPEC.pack(*_times_spec(self._t_eval))
        where = results, self.counts.data_ptr()
        self._handle = handle = _allocated(
            library.forward(self._problem.handle, request, saved, *where, thread_count())
        )
        return library.complete(handle), library.most_resets(handle)

    def _write_resets(self, times: Tensor, events: Tensor) -> None:
        self._library.resets(self._handle, times.data_ptr(), events.data_ptr())

    def _backward(self, upstream: bytes, gradients: Gradients, status: Tensor) -> bool:
        library, tensors = self._library, array("Q", map(address, gradients[5:]))
        where = pack_inputs(gradients), tensors.buffer_info()[0], status.data_ptr()
        return library.run_once(library.backward(self._handle, upstream, *where, thread_count()))

    def _tangent(self, results: bytes, tangents: bytes, status: Tensor) -> bool:
        given = self._handle, results, tangents, status.data_ptr()
        return self._library.run_once(self._library.tangent(*given, thread_count()))
