// One of a program's functions at given points, which Python compares with the user's own.
#pragma once

#include "../terms.h"
#include "api.h"

inline void apply_at(const Program& program, int number, const Points& points) {
  const Function& function = program.functions[number];
  Arguments arguments{program, points.shared, points.row_data};
  arguments.prepare(function.value);
  arguments.prepare(function.pullback);
  Frame value(function.value, arguments, 1), pullback(function.pullback, arguments, 1);
  TermSum sum(pullback, program, 1, points.shared_gradient, points.row_gradient);
  const int inputs = function.value.inputs, results = function.pullback.cotangents, width = program.state_size + 2;
  LaneValues weights;
  weights.vectors[0] = splat(1);

  for (int64_t first = 0; first < points.count; first += kWidth) {
    const Lanes lanes = first_lanes(std::min<int64_t>(kWidth, points.count - first));
    for (int lane : each(lanes)) {
      const Real* point = points.inputs + (first + lane) * width;
      for (Frame* frame : {&value, &pullback}) {
        frame->bind(lane, first + lane);
        frame->y.set_lane(lane, point, inputs);
        frame->t(0, lane) = point[width - 1];
      }
      pullback.cotangent.set_lane(lane, points.cotangents + (first + lane) * results, results);
    }
    value.run(kPrimal, lanes);
    pullback.run({kPrimal, kCommon, kState, kTerms}, lanes);
    sum.set_aside(0, weights, lanes);
    sum.add(lanes);
    for (int lane : each(lanes)) {
      Real* gradient = points.input_gradient + (first + lane) * width;
      value.result.get_lane(lane, points.values + (first + lane) * results, results);
      pullback.result.get_lane(lane, gradient, inputs);
      gradient[width - 1] = pullback.result(inputs, lane);
    }
  }
  sum.flush();
}
