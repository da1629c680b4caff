// The kernel's own copies of a program and of a problem's values.
#pragma once

#include <numeric>

#include "../operations.h"
#include "matmul.h"
#include "resources.h"

struct ProgramCopy {
  const std::vector<int32_t> integers, targets;
  const std::vector<Real> constants;
  std::vector<int32_t> weights;  // the place of each among the shared numbers

  explicit ProgramCopy(const ProgramSpec& spec)
      : integers(spec.program, spec.program + spec.program_size),
        targets(spec.targets, spec.targets + spec.sum_count),
        constants(spec.constants, spec.constants + spec.constant_count),
        weights(spec.weight_count) {
    const List routines = program().routines;
    for (int routine = 0; routine < routines.count; ++routine) {
      const List list = reinterpret_cast<const List*>(&integers[routines.first])[routine];
      const Instruction* i = reinterpret_cast<const Instruction*>(integers.data() + list.first);
      for (const Instruction* const end = i + list.count; i != end; ++i) {
        if (Operation(i->operation) != Operation::linear) continue;
        sort_into_panels(spec.weights + i->b.first, &weights[i->b.first], i->count, i->b.step);
      }
    }
  }

  const Program& program() const { return *reinterpret_cast<const Program*>(integers.data()); }

  Buffer packed_weights(const Real* shared) const {
    Buffer packed(padded(weights.size()) / kWidth);
    std::transform(weights.begin(), weights.end(), packed.numbers(),
                   [shared](int32_t i) { return shared[i]; });
    return packed;
  }
};

class TimesCopy {
 public:
  TimesCopy(const TimeTable& table, const std::vector<double>& t0, const std::vector<double>& t1)
      : count_(table.count) {
    if (count_ == 0) return;
    const int64_t batch = t0.size(), count = count_;
    auto forwards = [&](int64_t row) { return !(t1[row] < t0[row]); };
    bool alike = table.stride == 0;
    for (int64_t row = 1; alike && row < batch; ++row) alike = forwards(row) == forwards(0);
    stride_ = alike ? 0 : count;
    const int64_t rows = std::min(batch, alike ? 1 : batch);
    keys_.resize(rows * count);
    columns_.resize(rows * count);
    for (int64_t row = 0; row < rows; ++row) {
      const double* times = table.times + row * table.stride;
      const double direction = forwards(row) ? 1 : -1;
      auto earlier = [&](int64_t a, int64_t b) {
        return std::pair(times[a] * direction, a) < std::pair(times[b] * direction, b);
      };
      int64_t* order = &columns_[row * count];
      std::iota(order, order + count, 0);
      if (!std::is_sorted(order, order + count, earlier)) std::sort(order, order + count, earlier);
      for (int64_t i = 0; i < count; ++i) keys_[row * count + i] = times[order[i]] * direction;
    }
  }

  SortedTimes sorted() const { return {keys_.data(), columns_.data(), count_, stride_}; }

 private:
  int64_t count_, stride_ = 0;
  std::vector<double> keys_;
  std::vector<int64_t> columns_;
};

struct ProblemCopy {
  const Settings settings;
  const std::vector<int64_t> row_sizes, shared_sizes;
  const std::vector<double> t0, t1, grid;
  const TimesCopy jumps;
  const std::vector<Change> impulses;
  const std::vector<Real> y0;
  std::vector<Real> atol, shared, row_data;

  explicit ProblemCopy(const ProblemSpec& spec)
      : settings(spec.settings),
        row_sizes(spec.sizes, spec.sizes + spec.row_tensors),
        shared_sizes(spec.sizes + spec.row_tensors,
                     spec.sizes + spec.row_tensors + spec.shared_tensors),
        t0(each_row(spec.each_t0, spec.t0)),
        t1(each_row(spec.each_t1, spec.t1)),
        grid(spec.grid, spec.grid + settings.grid_count),
        jumps(spec.jumps, t0, t1),
        impulses(spec.impulses, spec.impulses + settings.impulse_count),
        y0(spec.y0, spec.y0 + settings.batch * spec.y0_size) {
    for (int64_t i = 0; i < spec.atol_count; ++i)
      atol.push_back(std::max<Real>(spec.atol[i], kTiny));

    const Real* const* tensor = spec.tensors;
    const int64_t columns = std::accumulate(row_sizes.begin(), row_sizes.end(), int64_t{0});
    row_data.resize(settings.batch * columns);
    Real* first = row_data.data();
    for (int64_t size : row_sizes) {
      copy_rows(*tensor++, size, first, columns, size);
      first += size;
    }

    shared.reserve(
        std::accumulate(shared_sizes.begin(), shared_sizes.end(), 1 + spec.number_count));
    shared.push_back(0);
    for (int64_t size : shared_sizes) {
      shared.insert(shared.end(), *tensor, *tensor + size);
      ++tensor;
    }
    shared.insert(shared.end(), spec.numbers, spec.numbers + spec.number_count);
  }

  // `count` numbers of each row, between tables whose rows are so far apart.
  void copy_rows(const Real* from, int64_t from_stride, Real* to, int64_t to_stride,
                 int64_t count) const {
    if (from_stride == to_stride && count == to_stride) {
      std::copy_n(from, settings.batch * count, to);
      return;
    }
    for (int64_t row = 0; row < settings.batch; ++row)
      std::copy_n(from + row * from_stride, count, to + row * to_stride);
  }

 private:
  std::vector<double> each_row(const double* given, double otherwise) const {
    const int64_t count = settings.batch;
    return given ? std::vector<double>(given, given + count)
                 : std::vector<double>(count, otherwise);
  }
};
