// The passes on a CPU, which share the rows among threads.
#pragma once

#include "../continuous.h"
#include "../discrete.h"
#include "../forward.h"
#include "../interpreter.h"
#include "../tangent.h"
#include "copies.h"
#include "threads.h"

HALTODE_INLINE void Frame::run(int routine, Lanes lanes) const {
  routines[routine](*this, routine, lanes);
}

// A pass works for a short while at each call of `advance`, so that Python can answer Ctrl-C.
class CpuPass {
 public:
  virtual ~CpuPass() = default;
  virtual Progress advance() = 0;

  const Solve& solve() const { return pass_.solve; }

 protected:
  // A tile, with its frame's memory.
  template <class Kind>
  struct Worker {
    Buffer memory;
    Kind tile;

    explicit Worker(const CpuPass& owner)
        : memory(size_t(owner.program_.program().frame_size) * owner.vectors_) {
      tile.frame.entries = {memory.data(), owner.vectors_};
      tile.frame.pass = &owner.pass_;
      tile.frame.routines = owner.routines_.data();
      tile.frame.multiply = multiply<>;
      tile.frame.set_up();
    }

    // False if time ran out first.
    template <class... Arguments>
    bool run(Deadline deadline, Arguments... arguments) {
      while (!tile.finished()) {
        if (deadline.passed()) return false;
        tile.take_turn(arguments...);
      }
      return true;
    }
  };

  CpuPass(const Solve& solve, const PassSpec& spec)
      : program_(*static_cast<const ProgramCopy*>(spec.program)),
        weights_(program_.packed_weights(solve.shared)),
        pass_{solve,
              {program_.integers.data(), program_.constants.data(), weights_.numbers()},
              spec.results,
              spec.inputs,
              spec.counts},
        vectors_(spec.vectors),
        workers_(
            std::clamp<int64_t>((solve.settings.batch + kWidth - 1) / kWidth, 1, spec.threads)),
        routines_(program_.program().routines.count, interpreter_for(vectors_)) {
    if (spec.compiled)
      std::copy_n(static_cast<const RunRoutine*>(spec.compiled), routines_.size(),
                  routines_.begin());
  }

  Progress outcome() const {
    const int64_t* status = pass_.counts;
    const bool failed =
        std::any_of(status, status + solve().settings.batch, [](int64_t s) { return s > kEvent; });
    return failed ? kDoneWithFailures : kDone;
  }

  const ProgramCopy& program_;
  Buffer weights_;
  Pass pass_;
  const int vectors_, workers_;

 private:
  template <int kVectors = kMostVectors>
  static RunRoutine interpreter_for(int vectors) {
    if constexpr (kVectors > 1) {
      if (vectors < kVectors) return interpreter_for<kVectors / 2>(vectors);
    }
    return interpret<kVectors>;
  }

  std::vector<RunRoutine> routines_;
};

// The threads take rows from one queue.
template <class Kind>
class QueuedPass : public CpuPass {
 public:
  QueuedPass(const Solve& solve, const PassSpec& spec)
      : CpuPass(solve, spec), each_(workers_), tapes_(workers_) {}

  Progress advance() override {
    const Deadline deadline;
    const bool finished = in_parallel(workers_, [&](int number) {
      if (!each_[number]) each_[number] = std::make_unique<Worker<Kind>>(*this);
      return each_[number]->run(deadline, &next_row_);
    });
    if (!finished) return kUnfinished;
    for (int number = 0; number < workers_; ++number)
      tapes_[number] = std::move(each_[number]->tile.arena);
    each_.clear();
    weights_ = Buffer();
    return outcome();
  }

 private:
  std::vector<std::unique_ptr<Worker<Kind>>> each_;
  std::vector<Arena> tapes_;
  alignas(64) int64_t next_row_ = 0;
};

class ForwardPass final : public QueuedPass<ForwardTile> {
 public:
  ForwardPass(const ProblemCopy& problem, const Request& request, const TimeTable& saved,
              const PassSpec& spec)
      : QueuedPass(
            {problem.settings, request, problem.y0.data(), problem.atol.data(),
             problem.shared.data(), problem.row_data.data(), problem.t0.data(), problem.t1.data(),
             problem.grid.data(), problem.impulses.data(), problem.jumps.sorted()},
            spec),
        problem(problem),
        saved_(saved, problem.t0, problem.t1),
        paths_(new Path[problem.settings.batch]) {
    pass_.solve.saved = saved_.sorted();
    pass_.solve.paths = paths_.get();
  }

  int64_t most_resets() const {
    int64_t most = 0;
    if (program_.program().events.count == 0) return 0;
    for (int64_t row = 0; row < problem.settings.batch; ++row)
      most = std::max(most, paths_[row].resets);
    return most;
  }

  const ProblemCopy& problem;

 private:
  const TimesCopy saved_;
  const std::unique_ptr<Path[]> paths_;
};

template <class Kind>
class BackwardPass final : public CpuPass {
 public:
  // `tensors` receive the gradients of the problem's, or are null.
  BackwardPass(const ForwardPass& forward, const PassSpec& spec, Real* const* tensors)
      : CpuPass(forward.solve(), spec),
        problem_(forward.problem),
        integrals_(problem_.settings.batch),
        row_gradients_(problem_.row_data.size()),
        tensors_(tensors, tensors + problem_.row_sizes.size() + problem_.shared_sizes.size()),
        each_(workers_) {
    pass_.integrals = integrals_.data();
    pass_.row_gradients = row_gradients_.data();
    const int64_t batch = problem_.settings.batch;
    const Inputs& gradients = pass_.inputs;
    auto clear = [](auto* gradient, int64_t count) {
      std::fill_n(gradient, gradient ? count : 0, 0);
    };
    clear(pass_.counts + kStatus * batch, batch);
    clear(pass_.counts + kEvaluations * batch, batch);
    clear(gradients.y0, problem_.y0.size());
    clear(gradients.t0, batch);
    clear(gradients.t1, batch);
    clear(gradients.jumps, batch * solve().jumps.count);
    deal_rows();
  }

  Progress advance() override {
    const Deadline deadline;
    const bool finished = in_parallel(workers_, [&](int number) {
      Share& own = each_[number];
      if (!own.worker) {
        own.sums.resize(program_.targets.size());
        own.worker = std::make_unique<Worker<Kind>>(*this);
        own.worker->tile.share = {own.rows.data(), int64_t(own.rows.size()), 1};
        own.worker->tile.gradient.sums = own.sums.data();
      }
      return own.worker->run(deadline);
    });
    if (!finished) return kUnfinished;
    write_tensor_gradients();
    return outcome();
  }

 private:
  struct Share {
    std::vector<int64_t> rows;
    std::vector<double> sums;
    std::unique_ptr<Worker<Kind>> worker;
  };

  void deal_rows() {
    std::vector<int64_t> rows(problem_.settings.batch);
    std::iota(rows.begin(), rows.end(), 0);
    // With the longest paths first, the lanes finish together. Among many rows that matters little.
    if (rows.size() <= size_t(16) * workers_ * vectors_ * kWidth) {
      const Path* paths = solve().paths;
      std::stable_sort(rows.begin(), rows.end(),
                       [paths](int64_t a, int64_t b) { return paths[a].steps > paths[b].steps; });
    }
    // Runs of rows go to one thread, so that the threads seldom write to the same cache line.
    size_t run = std::clamp<size_t>(rows.size() / (64 * workers_), 1, 64);
    if (problem_.settings.in_step) run = padded(run);  // Those of a vector stay together.
    for (size_t first = 0, next = 0; first < rows.size();
         first += run, next = (next + 1) % workers_) {
      std::vector<int64_t>& own = each_[next].rows;
      own.insert(own.end(), rows.begin() + first,
                 rows.begin() + std::min(first + run, rows.size()));
    }
  }

  void write_tensor_gradients() {
    Real* const* tensor = tensors_.data();
    const Real* of_rows = row_gradients_.data();
    for (int64_t size : problem_.row_sizes) {
      if (Real* out = *tensor++)
        problem_.copy_rows(of_rows, program_.program().row_columns, out, size, size);
      of_rows += size;
    }
    std::vector<double>& sums = each_[0].sums;
    for (int number = 1; number < workers_; ++number) {
      for (size_t i = 0; i < sums.size(); ++i) sums[i] += each_[number].sums[i];
    }
    std::vector<double> shared(problem_.shared.size());
    for (size_t i = 0; i < sums.size(); ++i) shared[program_.targets[i]] += sums[i];
    const double* of_shared = shared.data() + 1;
    for (int64_t size : problem_.shared_sizes) {
      if (Real* out = *tensor++) std::copy_n(of_shared, size, out);
      of_shared += size;
    }
  }

  const ProblemCopy& problem_;
  std::vector<RowIntegral> integrals_;
  std::vector<Real> row_gradients_;
  const std::vector<Real*> tensors_;
  std::vector<Share> each_;
};
