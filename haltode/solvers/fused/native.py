"""Loading the kernel that suits this CPU, and running a solve on it. See `csrc/cpu/api.cpp`."""

import ctypes
import warnings
import weakref
from array import array
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_int64, c_void_p
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from haltode._torch import Gradients
from haltode.core.problem import Problem, TimeTable
from haltode.core.tableaus import EULER
from haltode.errors import EngineError
from haltode.solvers.fused import interface
from haltode.solvers.fused.building import build_for_cpu
from haltode.solvers.fused.passes import (
    KernelPasses,
    KernelProblem,
    Tensors,
    address,
    as_inputs,
    compact,
    in_plain_memory,
    with_saved_times,
)
from haltode.solvers.fused.program.functions import sizes_of
from haltode.solvers.fused.program.model import TracedModel
from haltode.solvers.fused.steps import program_for
from haltode.solvers.fused.steps.frame import Recipe
from haltode.solvers.fused.threads import thread_count
from haltode.solvers.fused.tracing.trace import Trace

# By what torch finds the CPU capable of, best first. ATEN_CPU_CAPABILITY lowers it.
_BUILDS = {"AVX512": ("avx512", "avx2", "portable"), "AVX2": ("avx2", "portable")}
_BUILD_OF_SIZE = {16: "portable", 32: "avx2", 64: "avx512"}
_FAILURES, _UNFINISHED, _OUT_OF_MEMORY = map(
    interface.constant, ("done_with_failures", "unfinished", "out_of_memory")
)
_MOST_LANES, _MOST_FRAME_BYTES = 64, 128 * 1024


class NativeLibrary:
    """One build of the kernel."""

    def __init__(self, path: str) -> None:
        library = ctypes.CDLL(path)

        def function(name: str, result: Any, *arguments: Any) -> Any:
            found = getattr(library, f"haltode_{name}")
            found.restype, found.argtypes = result, arguments
            return found

        if (
            not hasattr(library, "haltode_signature")
            or function("signature", c_int64)() != interface.signature()
        ):
            raise OSError(f"{path} was built from other sources.")
        self.vector_bytes = function("vector_bytes", c_int)()
        self.load = function("load", c_void_p, c_void_p)
        self.problem = function("problem", c_void_p, c_void_p)
        self.forward = function("forward", c_void_p, *[c_void_p] * 4)
        self.backward = function("backward", c_void_p, *[c_void_p] * 3)
        self.tangent = function("tangent", c_void_p, c_void_p, c_void_p)
        self.most_resets = function("most_resets", c_int64, c_void_p)
        self.resets = function("resets", None, c_void_p, c_int64, c_void_p, c_void_p)
        self.free_pass = function("free_pass", None, c_void_p)
        self.free_problem = function("free_problem", None, c_void_p)
        self.free_program = function("free_program", None, c_void_p)
        self._points = function("points", c_void_p, c_void_p, c_void_p)
        self._advance = function("advance", c_int, c_void_p)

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
        places = map(address, (*given, values, of_shared, of_rows, of_inputs))
        points = interface.Points(function, *cotangents.shape, *places)
        recipe = Recipe(EULER, "gauss", shared.dtype, atol_count=1, threshold_column=-1)
        program = model.build_once(_Program, self, recipe, "points")
        spec = interface.PassSpec(program.handle, vectors=1, threads=1)
        self.run_once(self._points(byref(spec), byref(points)))
        return [values, of_inputs, of_shared.to(shared.dtype), of_rows]

    def complete(self, handle: int) -> bool:
        """Run a pass to its end, heeding Ctrl-C between turns. Returns whether a row failed."""
        while (progress := self._advance(handle)) == _UNFINISHED:
            pass
        _allocated(progress != _OUT_OF_MEMORY)
        return progress == _FAILURES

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


class _Program:
    """A pass's program, loaded into one build of the kernel."""

    def __init__(
        self, model: TracedModel, library: NativeLibrary, recipe: Recipe, kind: str
    ) -> None:
        self._encoded = encoded = program_for(model, recipe, kind)
        self._library, self._dtype = library, recipe.dtype
        arrays = encoded.integers, encoded.constants, encoded.weights, encoded.targets
        spec = interface.ProgramSpec(*(x.ctypes.data for x in arrays), *(x.size for x in arrays))
        self.handle = _allocated(library.load(byref(spec)))
        weakref.finalize(self, library.free_program, self.handle)
        self.compiled: dict[int, int | None] = {}  # its routines, by the vectors in a tile
        self._width = library.vector_bytes // recipe.dtype.itemsize
        fitting = _MOST_FRAME_BYTES // (encoded.header.frame_size * library.vector_bytes)
        # With 16 registers, one vector leaves a matrix product waiting for its loads.
        self._least_vectors = 2 if library.vector_bytes < 64 else 1
        self._most_vectors = max(self._least_vectors, min(fitting, _MOST_LANES // self._width, 8))

    def vectors_for(self, batch: int, threads: int) -> int:
        """A wide tile spreads the cost of control. But it should stay in the nearest caches, and
        its lanes should each get several rows, since those that finish last leave the rest idle."""
        of_rows = batch // (threads * self._width)  # for each thread
        wanted = max(min(of_rows // 4, self._most_vectors), min(of_rows, self._least_vectors), 1)
        return 1 << (wanted.bit_length() - 1)

    def compile(self, vectors: int) -> None:
        """Raises `EngineError` if it has to be interpreted after all."""
        build = _BUILD_OF_SIZE[self._library.vector_bytes]
        try:
            library = build_for_cpu(self._encoded, self._dtype, vectors, build)
        except EngineError:
            self.compiled[vectors] = None
            raise
        routines = c_void_p.in_dll(library, "haltode_routines")
        self.compiled[vectors] = ctypes.addressof(routines)


def _time_table(times: TimeTable | None) -> Any:
    if times is None:
        return interface.TimeTable()
    rows, count = times.shape
    return interface.TimeTable(times.data_ptr(), count, count * (rows > 1))


def _tensor_sizes(model: TracedModel) -> "array[int]":
    return array("q", sizes_of([*model.row_data, *model.shared]))


class NativeProblem(KernelProblem):
    handle: int | None = None

    def __init__(self, library: NativeLibrary, problem: Problem, trace: Trace) -> None:
        self.library = library
        super().__init__(problem, trace)

    def _copy(
        self,
        problem: Problem,
        trace: Trace,
        settings: Any,
        tensors: list[Tensor],
        impulses: "array[int]",
    ) -> None:
        y0, jumps, (t0, t1) = (
            in_plain_memory(problem.y0),
            compact(problem.jump_t),
            problem.span.ends,
        )
        grid = None if problem.grid is None else in_plain_memory(problem.grid)
        pointers = array("Q", [x.data_ptr() for x in tensors])
        numbers = array("d", trace.numbers + self.model.literals)
        given = self.settings.atol
        atol = array("d", given.flatten().tolist() if isinstance(given, Tensor) else [given])
        spec = interface.ProblemSpec(
            settings=settings,
            y0=y0.data_ptr(),
            y0_size=self.part_sizes[0],
            tensors=pointers.buffer_info()[0],
            sizes=self.model.build_once(_tensor_sizes).buffer_info()[0],
            row_tensors=len(trace.row_data),
            shared_tensors=len(trace.shared),
            numbers=numbers.buffer_info()[0],
            number_count=len(numbers),
            atol=atol.buffer_info()[0],
            atol_count=len(atol),
            grid=address(grid),
            impulses=impulses.buffer_info()[0],
            jumps=_time_table(jumps),
        )
        spec.each_t0, spec.t0 = (t0.data_ptr(), 0) if isinstance(t0, Tensor) else (0, t0)
        spec.each_t1, spec.t1 = (t1.data_ptr(), 0) if isinstance(t1, Tensor) else (0, t1)
        self.handle = _allocated(self.library.problem(byref(spec)))

    def passes(self, t_eval: TimeTable | None, tangents: Tensors | None = None) -> KernelPasses:
        return _NativePasses(self, t_eval, tangents)

    def __del__(self) -> None:
        self.library.free_problem(self.handle)


class _NativePasses(KernelPasses):
    problem: NativeProblem
    _handle: int | None = None

    def __del__(self) -> None:
        self.problem.library.free_pass(self._handle)

    def _program(self, kind: str) -> _Program:
        """Only a backward pass has a program for many saved times, and one for none."""
        problem = self.problem
        recipe = with_saved_times(problem.recipe, self._t_eval if kind == "backward" else None)
        if kind == "backward" and self._ends_only:
            recipe = recipe._replace(ends_only=True)
        return problem.model.build_once(_Program, problem.library, recipe, kind)

    def _spec(self, kind: str, results: Any, counts: Tensor) -> Any:
        program, threads = self._program(kind), thread_count()
        vectors = program.vectors_for(self.problem.batch, threads)
        compiled = program.compiled.get(vectors) if self.problem.settings.compile else None
        return interface.PassSpec(
            program.handle, compiled, vectors, threads, results, counts=counts.data_ptr()
        )

    def _compile(self, kinds: list[str]) -> None:
        """Build these passes' routines side by side; or warn, once, and leave them interpreted."""
        batch, threads = self.problem.batch, thread_count()
        tiles = [(x, x.vectors_for(batch, threads)) for x in map(self._program, kinds)]
        if new := [
            (program, vectors) for program, vectors in tiles if vectors not in program.compiled
        ]:
            with ThreadPoolExecutor(len(new)) as pool:
                builds = [pool.submit(program.compile, vectors) for program, vectors in new]
            try:
                for build in builds:
                    build.result()
            except EngineError as reason:
                warnings.warn(
                    f"The model is not compiled, and runs as it is: {reason}.", stacklevel=2
                )

    def _forward(self, request: Any, results: Any) -> tuple[bool, int]:
        problem, library = self.problem, self.problem.library
        if problem.settings.compile:
            later = ["tangent"] if self._tangents else ["backward"] if request.record else []
            self._compile(["forward", *later])
        spec, saved = self._spec("forward", results, self.counts), _time_table(self._t_eval)
        handle = library.forward(problem.handle, byref(spec), byref(request), byref(saved))
        self._handle = _allocated(handle)
        return library.complete(handle), library.most_resets(handle) if problem.model.events else 0

    def _write_resets(self, times: Tensor, events: Tensor) -> None:
        self.problem.library.resets(
            self._handle, times.shape[1], times.data_ptr(), events.data_ptr()
        )

    def _backward(self, upstream: Any, gradients: Gradients, counts: Tensor) -> bool:
        library, tensors = self.problem.library, array("Q", map(address, gradients[5:]))
        spec = self._spec("backward", upstream, counts)
        spec.inputs = as_inputs(gradients)
        return library.run_once(
            library.backward(self._handle, byref(spec), tensors.buffer_info()[0])
        )

    def _tangent(self, results: Any, tangents: Any, status: Tensor) -> bool:
        library, spec = self.problem.library, self._spec("tangent", results, status)
        spec.inputs = tangents
        return library.run_once(library.tangent(self._handle, byref(spec)))
