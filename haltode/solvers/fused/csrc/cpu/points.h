// One of a model's functions at given points, which Python compares with the user's own.
#pragma once

#include "passes.h"

// Its program has two routines for each function, from `change_routines` on: value and pullback.
class PointsPass final : public CpuPass {
 public:
  PointsPass(const PassSpec& spec, const Points& points)
      : CpuPass(solve_of(points), spec), points_(points) {
    pass_.row_gradients = points.row_gradient;
  }

  Progress advance() override {
    Worker<Tile> worker(*this);
    Frame& frame = worker.tile.frame;
    std::vector<double> sums(program_.targets.size());
    Gradient gradient{sums.data()};
    const int size = frame.program().state_size, width = size + 2, results = points_.results;
    const int routine = frame.program().change_routines + 2 * points_.function;
    for (int64_t first = 0; first < points_.count; first += kWidth) {
      const Lanes lanes = first_lanes(std::min<int64_t>(kWidth, points_.count - first));
      for (int lane : each(lanes)) {
        const Real* point = points_.inputs + (first + lane) * width;
        frame.bind(lane, first + lane);
        frame[kPoint].read_in(lane, point, size + 1);
        frame[kPointTime].set(0, lane, point[size + 1]);
        frame[kCotangent].read_in(lane, points_.cotangents + (first + lane) * results, results);
      }
      frame.run(routine, lanes);
      for (int lane : each(lanes))
        frame[kResult].write_out(lane, points_.values + (first + lane) * results, results);
      frame.run(routine + 1, lanes);
      gradient.add(frame, points_.function, lanes);
      for (int lane : each(lanes)) {
        Real* const of_inputs = points_.input_gradient + (first + lane) * width;
        frame[kResult].write_out(lane, of_inputs, size);
        of_inputs[size + 1] = frame[kResult](size, lane);
        gradient.flush_row(frame, points_.function, lane);
      }
    }
    gradient.flush(frame);
    for (size_t i = 0; i < sums.size(); ++i)
      points_.shared_gradient[program_.targets[i]] += sums[i];
    return kDone;
  }

 private:
  static Solve solve_of(const Points& points) {
    Solve solve{};
    solve.shared = points.shared;
    solve.row_data = points.row_data;
    return solve;
  }

  const Points points_;
};
