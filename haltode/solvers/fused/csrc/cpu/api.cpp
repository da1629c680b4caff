// The entry points, which share the rows among threads.
#include "api.h"

#include <pthread.h>

#include <system_error>
#include <thread>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "../backward.h"
#include "../forward.h"
#include "../tangent.h"
#include "copies.h"
#include "points.h"

class Pass {
 public:
  virtual ~Pass() = default;
  virtual Progress advance() = 0;
};

namespace {

// A forked child has only the thread that forked. It would wait for ever for OpenMP's others, or
// for one that held the pool's lock. So the former end here, to be started again when next needed.
void before_fork() {
#ifdef _OPENMP
  omp_pause_resource_all(omp_pause_soft);
#endif
  ChunkPool::mutex.lock();
}
void after_fork() { ChunkPool::mutex.unlock(); }
[[maybe_unused]] const int kForkHandlers = pthread_atfork(before_fork, after_fork, after_fork);

// Calls work(0), ..., work(count - 1) in parallel. Each returns whether it has finished, and so does this.
template <class Work>
bool in_parallel(int count, Work work) {
  std::atomic<bool> exhausted{false}, finished{true};
  auto guarded = [&](int worker) {
    try {
      if (!work(worker)) finished = false;
    } catch (const std::bad_alloc&) {
      exhausted = true;
    }
  };
#ifdef _OPENMP
  // These are torch's own threads, which spin between its operations. Threads of ours would have
  // to fight them for the cores.
#pragma omp parallel for num_threads(count) schedule(static, 1) if (count > 1)
  for (int worker = 0; worker < count; ++worker) guarded(worker);
#else
  std::vector<std::thread> threads;
  threads.reserve(count);
  for (int worker = 1; worker < count; ++worker) {
    try {
      threads.emplace_back(guarded, worker);
    } catch (const std::system_error&) {
      guarded(worker);
    }
  }
  guarded(0);
  for (std::thread& thread : threads) thread.join();
#endif
  if (exhausted) throw std::bad_alloc();
  return finished;
}

Progress outcome(const int64_t* status, int64_t batch) {
  return std::any_of(status, status + batch, [](int64_t s) { return s > kEvent; }) ? kDoneWithFailures : kDone;
}

int workers_for(int64_t rows, int threads) { return std::clamp<int64_t>((rows + kWidth - 1) / kWidth, 1, std::max(threads, 1)); }

// A wide tile spreads the cost of decoding an instruction. But it must stay in the first-level
// cache, and its lanes should each get several rows, since those that finish last leave the rest idle.
int tile_vectors(const Program& program, bool implicit, int64_t batch, int threads) {
  if (Model::kEmitted) return Model::kVectors;
  const int64_t of_method = 16 * program.state_size + (implicit ? 4 * program.state_size * program.x_size : 0);
  const int64_t bytes = (program.functions[Program::kField].pullback.size + of_method) * kVectorBytes;
  const int64_t vectors_of_rows = batch / (workers_for(batch, threads) * kWidth);  // for each thread
  const int64_t pairs = std::min({32768 / bytes, vectors_of_rows / 4, int64_t{kMostVectors}}) / 2;
  // With 16 registers, one vector leaves a matrix product waiting for its loads.
  return pairs > 0 ? 2 * pairs : kVectorBytes < 64 && vectors_of_rows >= 2 ? 2 : 1;
}

// The threads take rows from one queue, since no result depends on which thread had it.
class ForwardPass final : public Pass {
  const std::shared_ptr<const ProblemCopy> copy_;
  const SortedTimes saved_;
  std::vector<Path> paths_;
  std::vector<Real> saved_velocities_;
  std::vector<const Reset*> last_resets_;
  std::vector<Arena> arenas_;  // one for each thread
  std::vector<std::unique_ptr<ForwardTile>> tiles_;
  const Outputs outputs_;
  std::atomic<int64_t> next_{0};

 public:
  ForwardPass(std::shared_ptr<const ProblemCopy> copy, const Request& request, const TimesSpec& saved, const Outputs& outputs, int threads)
      : copy_(std::move(copy)), saved_(saved, copy_->t0, copy_->t1), paths_(request.record ? copy_->batch : 0),
        saved_velocities_(request.saved_time_gradients ? copy_->batch * saved.count * copy_->program->state_size : 0),
        last_resets_(copy_->program->events.empty() ? 0 : copy_->batch), arenas_(workers_for(copy_->batch, threads)),
        tiles_(arenas_.size()), outputs_(outputs),
        solve(copy_->problem, request, saved_.schedule(), {paths_.data(), saved_velocities_.data(), last_resets_.data()},
              tile_vectors(*copy_->program, copy_->problem.method.implicit, copy_->batch, threads)) {}

  Progress advance() override {
    const Deadline deadline;
    const bool finished = solve.problem.batch == 0 || in_parallel(tiles_.size(), [&](int worker) {
      auto& tile = tiles_[worker];
      if (!tile) tile = std::make_unique<ForwardTile>(solve, arenas_[worker], outputs_);
      return tile->run(next_, deadline);
    });
    if (!finished) return kUnfinished;
    tiles_.clear();
    return outcome(outputs_.counts, solve.problem.batch);
  }

  int64_t most_resets() const {
    int64_t most = 0;
    for (const Reset* last : last_resets_) most = std::max(most, last ? last->number + 1 : 0);
    return most;
  }

  size_t shared_numbers() const { return copy_->shared.size(); }

  const Solve solve;
};

// The rows are dealt out beforehand, which keeps the order of the gradient's sum the same from run to run.
class BackwardPass final : public Pass {
 public:
  BackwardPass(const ForwardPass& forward, const Results& upstream, const Inputs& gradients, Real* const* tensors, int64_t* status, int threads)
      : integrals_(forward.solve.problem.batch), row_gradients_(integrals_.size() * forward.solve.program.row_columns),
        shared_{forward.solve, upstream, gradients, status, integrals_.data(), row_gradients_.data()}, shared_numbers_(forward.shared_numbers()),
        tensors_(tensors, tensors + forward.solve.program.row_sizes.size() + forward.solve.program.shared_sizes.size()),
        workers_(workers_for(integrals_.size(), threads)) {
    const Solve& solve = forward.solve;
    const int64_t batch = solve.problem.batch;
    auto clear = [](auto* gradient, int64_t count) { std::fill_n(gradient, gradient ? count : 0, 0); };
    clear(status, batch), clear(gradients.y0, batch * solve.program.part_sizes[0]);
    clear(gradients.t0, batch), clear(gradients.t1, batch), clear(gradients.jumps, batch * solve.problem.jumps.count);

    std::vector<int64_t> rows;
    for (int64_t row = 0; row < batch; ++row) {
      if (solve.paths[row].status <= kEvent) rows.push_back(row);
    }
    // With the longest paths first, the lanes finish together. Among many rows that matters little.
    if (rows.size() <= 16 * workers_.size() * solve.lanes()) {
      auto longer = [&](int64_t a, int64_t b) { return std::pair(-solve.paths[a].steps, a) < std::pair(-solve.paths[b].steps, b); };
      std::sort(rows.begin(), rows.end(), longer);
    }
    // Runs of rows go to one thread, so that the threads seldom write to the same cache line.
    const size_t run = std::clamp<size_t>(rows.size() / (64 * workers_.size()), 1, 64);
    for (size_t i = 0; i < rows.size(); ++i) workers_[i / run % workers_.size()].rows.push_back(rows[i]);
  }

  Progress advance() override {
    const Solve& solve = shared_.solve;
    const Deadline deadline;
    const bool finished = in_parallel(workers_.size(), [&](int number) {
      Worker& worker = workers_[number];
      if (worker.gradient.empty()) {
        worker.gradient.resize(shared_numbers_);
        if (!worker.rows.empty()) worker.tile = std::make_unique<BackwardTile>(shared_, worker.rows, worker.gradient.data());
      }
      if (worker.tile && worker.tile->run(deadline)) worker.tile.reset();
      return !worker.tile;
    });
    if (!finished) return kUnfinished;
    write_tensor_gradients();
    for (int64_t row = 0; shared_.gradients.saved && row < solve.problem.batch; ++row) shared_.differentiate_saved_times(row);
    return outcome(shared_.status, solve.problem.batch);
  }

 private:
  struct Worker {
    std::vector<int64_t> rows;
    std::vector<double> gradient;  // in the shared numbers
    std::unique_ptr<BackwardTile> tile;
  };

  void write_tensor_gradients() {
    const Program& program = shared_.solve.program;
    Real* const* tensor = tensors_.data();
    int64_t first = 0;
    for (int size : program.row_sizes) {
      for (int64_t row = 0; *tensor && row < shared_.solve.problem.batch; ++row) {
        std::copy_n(row_gradients_.data() + row * program.row_columns + first, size, *tensor + row * size);
      }
      first += size, ++tensor;
    }
    std::vector<double>& total = workers_[0].gradient;
    for (size_t w = 1; w < workers_.size(); ++w) {
      for (size_t i = 0; i < total.size(); ++i) total[i] += workers_[w].gradient[i];
    }
    first = 1;
    for (int size : program.shared_sizes) {
      if (*tensor) std::copy_n(total.begin() + first, size, *tensor);
      first += size, ++tensor;
    }
  }

  std::vector<RowIntegral> integrals_;
  std::vector<Real> row_gradients_;
  const BackwardShared shared_;
  const size_t shared_numbers_;
  std::vector<Real*> tensors_;
  std::vector<Worker> workers_;
};

class TangentPass final : public Pass {
 public:
  TangentPass(const Solve& solve, const Results& results, const Inputs& tangents, int64_t* status, int threads)
      : shared_{solve, tangents, results, status}, tiles_(workers_for(solve.problem.batch, threads)) {
    std::fill_n(status, solve.problem.batch, 0);
  }

  Progress advance() override {
    const Deadline deadline;
    const bool finished = in_parallel(tiles_.size(), [&](int worker) {
      if (!tiles_[worker]) tiles_[worker] = std::make_unique<TangentTile>(shared_);
      return tiles_[worker]->run(next_, deadline);
    });
    return finished ? outcome(shared_.status, shared_.solve.problem.batch) : kUnfinished;
  }

 private:
  const TangentShared shared_;
  std::atomic<int64_t> next_{0};
  std::vector<std::unique_ptr<TangentTile>> tiles_;
};

using ProgramHandle = std::shared_ptr<const Program>;
using ProblemHandle = std::shared_ptr<const ProblemCopy>;

const ForwardPass& as_forward(const Pass* pass) { return *static_cast<const ForwardPass*>(pass); }

}  // namespace

#define HALTODE_NAME(name, expression) #name " "
const char* haltode_operations() { return HALTODE_OPERATIONS(HALTODE_NAME) HALTODE_OTHER_INSTRUCTIONS(HALTODE_NAME); }

void* haltode_load(const int32_t* code, const double* literals) try {
  return new ProgramHandle(std::make_shared<Program>(Reader(code), literals));
} catch (const std::bad_alloc&) {
  return nullptr;
}

void* haltode_problem(const void* program, const ProblemSpec* spec) try {
  return new ProblemHandle(std::make_shared<ProblemCopy>(*static_cast<const ProgramHandle*>(program), *spec));
} catch (const std::bad_alloc&) {
  return nullptr;
}

Pass* haltode_forward(const void* problem, const Request* request, const TimesSpec* saved, const Results* results,
                      int64_t* counts, int threads) try {
  return new ForwardPass(*static_cast<const ProblemHandle*>(problem), *request, *saved, {*results, counts}, threads);
} catch (const std::bad_alloc&) {
  return nullptr;
}

Pass* haltode_backward(const Pass* forward, const Results* upstream, const Inputs* gradients, Real* const* tensors,
                       int64_t* status, int threads) try {
  return new BackwardPass(as_forward(forward), *upstream, *gradients, tensors, status, threads);
} catch (const std::bad_alloc&) {
  return nullptr;
}

Pass* haltode_tangent(const Pass* forward, const Results* results, const Inputs* tangents, int64_t* status, int threads) try {
  return Model::kForwardMode ? new TangentPass(as_forward(forward).solve, *results, *tangents, status, threads) : nullptr;
} catch (const std::bad_alloc&) {
  return nullptr;
}

Progress haltode_advance(Pass* pass) try {
  return pass->advance();
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

Progress haltode_apply(const void* program, int function, const Points* points) try {
  // Emitted code is a copy of a program that the interpreter has run.
  if constexpr (!Model::kEmitted) apply_at(**static_cast<const ProgramHandle*>(program), function, *points);
  return kDone;
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

int64_t haltode_most_resets(const Pass* forward) { return as_forward(forward).most_resets(); }

void haltode_resets(const Pass* forward, Real* times, int64_t* events) {
  const Solve& solve = as_forward(forward).solve;
  for (int64_t row = 0, most = haltode_most_resets(forward); row < solve.problem.batch; ++row) solve.write_resets(row, most, times, events);
}

int haltode_tile_vectors(const void* program, int implicit, int64_t batch, int threads) {
  return tile_vectors(**static_cast<const ProgramHandle*>(program), implicit, batch, threads);
}

void haltode_free_pass(Pass* pass) { delete pass; }
void haltode_free_problem(void* problem) { delete static_cast<ProblemHandle*>(problem); }
void haltode_free_program(void* program) { delete static_cast<ProgramHandle*>(program); }
