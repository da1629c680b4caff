// The kernel's C interface on a CPU, which native.py calls. The library is built once for each
// instruction set and each type of number.
//
// The caller keeps a program alive for as long as its passes run, and a problem likewise.
#include "passes.h"
#include "points.h"

#define HALTODE_EXPORT extern "C" __attribute__((visibility("default")))

namespace {

// Null if memory runs out.
template <class T, class... Arguments>
T* make(const Arguments&... arguments) try {
  return new T(arguments...);
} catch (const std::bad_alloc&) {
  return nullptr;
}

const ForwardPass& as_forward(const CpuPass* pass) {
  return *static_cast<const ForwardPass*>(pass);
}

}  // namespace

// By these, Python notices a library that was built from other headers than it has read.
HALTODE_EXPORT int64_t haltode_signature() {
  const size_t sizes = sizeof(Program) + sizeof(ProgramSpec) + sizeof(ProblemSpec) +
                       sizeof(PassSpec) + sizeof(Points);
  return (sizes * 1000 + int(Operation::count)) * 1000 + kRoutines;
}

HALTODE_EXPORT int haltode_vector_bytes() { return kVectorBytes; }

HALTODE_EXPORT ProgramCopy* haltode_load(const ProgramSpec* spec) {
  return make<ProgramCopy>(*spec);
}

HALTODE_EXPORT ProblemCopy* haltode_problem(const ProblemSpec* spec) {
  return make<ProblemCopy>(*spec);
}

HALTODE_EXPORT CpuPass* haltode_forward(const ProblemCopy* problem, const PassSpec* spec,
                                        const Request* request, const TimeTable* saved) {
  return make<ForwardPass>(*problem, *request, *saved, *spec);
}

HALTODE_EXPORT CpuPass* haltode_backward(const CpuPass* forward, const PassSpec* spec,
                                         Real* const* tensors) {
  if (static_cast<const ProgramCopy*>(spec->program)->program().discrete) {
    return make<BackwardPass<DiscreteAdjoint>>(as_forward(forward), *spec, tensors);
  }
  return make<BackwardPass<ContinuousAdjoint>>(as_forward(forward), *spec, tensors);
}

// The tangents of the tensors came with the problem.
HALTODE_EXPORT CpuPass* haltode_tangent(const CpuPass* forward, const PassSpec* spec) {
  return make<QueuedPass<TangentTile>>(forward->solve(), *spec);
}

HALTODE_EXPORT CpuPass* haltode_points(const PassSpec* spec, const Points* points) {
  return make<PointsPass>(*spec, *points);
}

HALTODE_EXPORT Progress haltode_advance(CpuPass* pass) try {
  return pass->advance();
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

// After the forward pass: the most resets of any row, and then their times and events, padded.
HALTODE_EXPORT int64_t haltode_most_resets(const CpuPass* forward) {
  return as_forward(forward).most_resets();
}

HALTODE_EXPORT void haltode_resets(const CpuPass* forward, int64_t most, Real* times,
                                   int64_t* events) {
  for (int64_t row = 0; row < forward->solve().settings.batch; ++row) {
    write_resets(forward->solve().paths[row], most, times + row * most, events + row * most);
  }
}

HALTODE_EXPORT void haltode_free_pass(CpuPass* pass) { delete pass; }
HALTODE_EXPORT void haltode_free_problem(ProblemCopy* problem) { delete problem; }
HALTODE_EXPORT void haltode_free_program(ProgramCopy* program) { delete program; }
