// The entry points on a GPU. Each takes one struct, which device.py mirrors field for field.
#pragma once

#include "../backward.h"
#include "../forward.h"
#include "../tangent.h"

// Each is built apart from the others, by a line such as HALTODE_KERNEL(forward, ForwardLaunch).
#define HALTODE_KERNEL(name, Fields) \
  extern "C" __global__ void __launch_bounds__(kBlockThreads) haltode_##name(const Fields launch) { run_##name(launch); }

struct Launch {
  Heap heap;
  int64_t workers, shared_bytes;

  int64_t worker() const { return kHelpers ? blockIdx.x : int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }

  // Has each worker call `work`, unless the launch will be repeated anyway. A leader's fast memory is
  // its block's shared memory. That of a lone thread is so many bytes of local memory, which the
  // hardware interleaves with its neighbours'.
  template <size_t kLocalBytes = 0, class Work>
  HALTODE_INLINE void run(Work work) const {
#if HALTODE_HELPERS
    if (threadIdx.x > 0) return help();
    char *const fast = reinterpret_cast<char*>(shared_memory), *const end = fast + shared_bytes;
#else
    alignas(8) char fast[kLocalBytes + 1], *const end = fast + kLocalBytes;
#endif
    memory_of_threads[threadIdx.x] = {heap, fast, end};
    if (worker() < workers && !heap.exhausted()) work();
    dismiss_helpers();
  }
};

template <class T>
const T& root_of(const HeapHeader* header) {
  return *static_cast<const T*>(header->root);
}

// One worker reads the program into a heap, once for each model.
struct LoadLaunch : Launch {
  const int32_t* code;
  const double* literals;
};

HALTODE_INLINE void run_load(const LoadLaunch& launch) {
  launch.run([&] { launch.heap.header->root = std::make_unique<Program>(Reader(launch.code), launch.literals).get(); });
}

// One worker sets up a solve in the heap that will hold its tape.
struct PrepareLaunch : Launch {
  const HeapHeader* program;
  const double* method;
  Settings settings;
  ProblemArrays arrays;
  Request request;
  Schedule saved;
};

template <class T>
T* entries_if(bool needed, int64_t count) {
  return needed ? reinterpret_cast<T*>(take_from_heap(count * sizeof(T))) : nullptr;
}

HALTODE_INLINE void run_prepare(const PrepareLaunch& launch) {
  launch.run([&] {
    const Program& program = root_of<Program>(launch.program);
    const Problem* problem = new (allocate(sizeof(Problem))) Problem{launch.settings, launch.arrays, program, Method(launch.method)};
    const int64_t batch = problem->batch;
    const Records records{entries_if<Path>(launch.request.record, batch),
                          entries_if<Real>(launch.request.saved_time_gradients, batch * launch.saved.count * program.state_size),
                          entries_if<const Reset*>(!program.events.empty(), batch)};
    launch.heap.header->root = std::make_unique<Solve>(*problem, launch.request, launch.saved, records, kMostVectors).get();
    launch.heap.header->fixed = launch.heap.header->working.value;
  });
}

struct ForwardLaunch : Launch {
  Outputs outputs;
};

HALTODE_INLINE void run_forward(const ForwardLaunch& launch) {
  launch.run<sizeof(ForwardTile) + HALTODE_FORWARD_BYTES>([&] {
    Arena arena;
    std::make_unique<ForwardTile>(root_of<Solve>(launch.heap.header), arena, launch.outputs)->run(launch.heap.header->next_row, {});
  });
}

// A worker for each row.
struct ResetsLaunch : Launch {
  int64_t most;
  Real* times;
  int64_t* events;
};

HALTODE_INLINE void run_resets(const ResetsLaunch& launch) {
  launch.run([&] { root_of<Solve>(launch.heap.header).write_resets(launch.worker(), launch.most, launch.times, launch.events); });
}

// All that it writes to must start as zeros. Each worker has fixed rows and a gradient of its own in
// the shared numbers, and the host adds those up, so the order of the sums is always the same.
struct BackwardLaunch : Launch {
  const HeapHeader* solve;
  Results upstream;
  Inputs gradients;
  int64_t* status;
  RowIntegral* integrals;
  Real* row_gradients;
  double* shared_gradients;  // (workers, shared_numbers)
  int64_t shared_numbers;
};

HALTODE_INLINE void run_backward(const BackwardLaunch& launch) {
  launch.run<sizeof(BackwardTile) + HALTODE_BACKWARD_BYTES>([&] {
    const Solve& solve = root_of<Solve>(launch.solve);
    const BackwardShared pass{solve, launch.upstream, launch.gradients, launch.status, launch.integrals, launch.row_gradients};
    std::vector<int64_t> rows;
    for (int64_t row = launch.worker(); row < solve.problem.batch; row += launch.workers) {
      if (solve.paths[row].status <= kEvent) rows.push_back(row);
      if (launch.gradients.saved) pass.differentiate_saved_times(row);
    }
    std::make_unique<BackwardTile>(pass, rows, launch.shared_gradients + launch.worker() * launch.shared_numbers)->run({});
  });
}

// The results and the status must start as zeros.
struct TangentLaunch : Launch {
  const HeapHeader* solve;
  Results results;
  Inputs tangents;
  int64_t* status;
};

HALTODE_INLINE void run_tangent(const TangentLaunch& launch) {
  if constexpr (Model::kForwardMode) {
    launch.run<sizeof(TangentTile) + HALTODE_BACKWARD_BYTES>([&] {
      const TangentShared pass{root_of<Solve>(launch.solve), launch.tangents, launch.results, launch.status};
      std::make_unique<TangentTile>(pass)->run(launch.heap.header->next_row, {});
    });
  }
}
