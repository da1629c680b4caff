"""A program as CUDA source, and the kind of worker that is to run it."""

import torch

from haltode.solvers.fused.building import C_TYPES
from haltode.solvers.fused.program.emission import emit
from haltode.solvers.fused.program.encoding import EncodedProgram

WARP = 32
_THREADS_IN_A_BLOCK = 64  # of lone threads. A warp is a block of its own.
# A frame has room for all that its routines compute, of which far less is needed at any one time.
_MOST_BYTES_FOR_A_THREAD, _MOST_STIFF = 3072, 4


def worker_threads(program: EncodedProgram, dtype: torch.dtype) -> int:
    """A small sample has a thread, with its frame in registers. That of a net has a warp."""
    header = program.header
    is_small = header.frame_size * dtype.itemsize <= _MOST_BYTES_FOR_A_THREAD
    # A thread's routines are all inlined and unrolled, and these would take a minute to build.
    is_long = header.has_constraints or (header.implicit and header.state_size > _MOST_STIFF)
    return 1 if is_small and not is_long and not len(program.weights) else WARP


def block_threads(threads: int) -> int:
    return _THREADS_IN_A_BLOCK if threads == 1 else threads


def macros(program: EncodedProgram, kind: str, dtype: torch.dtype, threads: int) -> str:
    """`kind` is that of the pass, and `threads` are a worker's."""
    adjoint = "DiscreteAdjoint" if program.header.discrete else "ContinuousAdjoint"
    values = {
        "CUDA": 1,
        "REAL": C_TYPES[dtype],
        "TILE": {"forward": "ForwardTile", "backward": adjoint, "tangent": "TangentTile"}[kind],
        "WORKER_THREADS": threads,
        "BLOCK_THREADS": block_threads(threads),
    }
    return "".join(f"#define HALTODE_{name} {value}\n" for name, value in values.items())


def cuda_text(program: EncodedProgram, kind: str, dtype: torch.dtype, threads: int) -> str:
    integers, numbers = program.integers, range(len(program.routines))
    first_instruction = integers[program.header.routines.first]
    cases = "".join(f"    case {i}: return routine_{i}(*this, 0, lanes);\n" for i in numbers)
    return (
        f"{macros(program, kind, dtype, threads)}"
        f"#define HALTODE_FRAME_SIZE {program.header.frame_size}\n"
        "#define HALTODE_CONSTANT_PROGRAM\n"
        f"static const int kProgram[] = {{{', '.join(map(str, integers[:first_instruction]))}}};\n"
        f'#include "cuda/emitted.h"\n{emit(program)}'
        "HALTODE_INLINE void Frame::run(int routine, Lanes lanes) const {\n"
        f"  switch (routine) {{\n{cases}  }}\n}}\n"
        '#include "cuda/kernels.h"\n'
    )
