// The discrete adjoint, `backprop`: the pullback of each forward step, from the last to the first.
//
// It is the derivative of the very numbers that the forward pass gave, with the lengths of the
// steps held fixed. So a segment's steps all move with its start, except for an end at its limit,
// which moves with that. A saved state, or a stop at an event, is read from a step's dense output.
#pragma once

#include "backward.h"

class DiscreteAdjoint : public BackwardTile {
 public:
  bool finished() const { return finished_; }
  size_t bytes_in_a_turn() const { return 0; }

  HALTODE_INLINE void take_turn() {
    if (const Lanes idle = lanes_for_new_rows()) {
      release(idle);
      admit(idle);
    }
    if (at_stop_) {
      for (int lane : each(cross_stops())) enter_segment(lane);
    }
    if (going_) step();
    finished_ = rows_are_done();
    if (!finished_) return;
    release(all_lanes());
    gradient.flush(frame);
  }

 private:
  HALTODE_INLINE void enter_segment(int lane) {
    Row& row = rows_[lane];
    const Segment& segment = *row.segment;
    const Step* step = segment.last_step;
    double end = segment.last_end;
    skip_unused_saves(row);
    if (!step) {
      while (has_saves(row) && last_key(row) >= segment.start * row.direction) add_saved(lane);
      return leave_along_velocity(lane);
    }
    // An adjoint of zero stays zero, even where the field has no derivative. So it skips to the
    // last saved time that the loss depends on.
    if (adjoint_is_zero(lane)) {
      if (!has_saves(row)) return leave_segment(lane, 0);
      for (; step->previous && step->start * row.direction > last_key(row); step = step->previous)
        end = step->start;
    }
    begin_segment(lane, segment);
    enter_step(lane, step, end);
    of_start_[lane] = of_limit_[lane] = 0;
    frame[kShiftGradient].set(0, lane, 0);
    if (step == segment.last_step) in_last_step_ |= only(lane);
    with_saves_ = has_saves(row) ? with_saves_ | only(lane) : with_saves_ & ~only(lane);
  }

  bool ends_at_limit(int lane) const {
    return (in_last_step_ & only(lane)) && rows_[lane].segment->reaches_limit;
  }

  // Takes in the gradient of the state at the time t of a lane's step. Since that time stays where
  // it is if the step moves, the state then moves the other way, and the loss by `along_velocity`.
  template <class Value>
  HALTODE_INLINE void add_output(int lane, double t, double along_velocity, Value of_entry) {
    const double start = step_start_[lane];
    const double theta = std::clamp((t - start) / (step_end_[lane] - start), 0.0, 1.0);
    const double of_limit = ends_at_limit(lane) ? -theta * along_velocity : 0;
    of_limit_[lane] += of_limit;
    of_start_[lane] -= along_velocity + of_limit;
    const Entries dense = frame[kDenseGradient];
    const int terms = program().dense_terms;
    for_entries(size(), [&](int i) {
      Real term = of_entry(i);
      HALTODE_UNROLL
      for (int j = 0; j < terms; ++j, term *= Real(theta)) dense.lanes(i * terms + j)[lane] += term;
    });
    if (theta > 0) with_output_ |= only(lane);
  }

  HALTODE_NOINLINE void add_outputs(int lane) {
    Row& row = rows_[lane];
    const Segment& segment = *row.segment;
    const Entries a = frame[kState];
    if ((in_last_step_ & only(lane)) && segment.event >= 0) {
      add_output(lane, segment.stop, along(lane, Segment::kStopVelocity),
                 [&](int i) { return a(i, lane); });
      a.set_each(lane, size(), [](int) { return 0; });
    }
    // A time just before the segment holds the state at its start.
    const double from = steps_[lane]->previous ? step_start_[lane] * row.direction : -kEndless;
    for (skip_unused_saves(row); has_saves(row) && last_key(row) >= from; skip_unused_saves(row)) {
      const Real* const jump = pass().results.saved + last_place(row);
      const Real* const velocities = solve().request.saved_velocities;
      double along_velocity = 0;
      for (int i = 0; velocities && i < size(); ++i) {
        if (jump[i] != 0) along_velocity += jump[i] * velocities[last_place(row) + i];
      }
      add_output(lane, last_key(row) * row.direction, along_velocity,
                 [&](int i) { return jump[i]; });
      --row.saves_left;
    }
  }

  HALTODE_NOINLINE void step() {
    const Lanes going = going_;
    Lanes first = 0;
    for (int lane : each(going)) first |= Lanes{!steps_[lane]->previous} << lane;
    clocks_.t = step_start_;
    clocks_.end = step_end_;
    show_steps();
    load_steps(going);
    frame[kDenseGradient].fill(program().dense_terms * size(), 0);
    for (int lane : each(going & (in_last_step_ | with_saves_))) add_outputs(lane);
    if (program().events.count > 0) {
      frame[kSurfaceOffset].fill(size() + 1, 0);
      for (int lane : each(first)) {
        frame[kSurfaceOffset].read_in(lane, detail(rows_[lane].segment, Segment::kStartOffset),
                                      size() + 1);
      }
    }
    frame.set_flags(kMask, std::exchange(with_output_, 0));
    frame.run(kAttempt, going);
    const Lanes failed = going & not_finite();
    for (int lane : each(failed)) fail(rows_[lane].index, kNonfinite);
    going_ &= ~failed;
    gradient.add(frame, kField, going_);
    for (int lane : each(going_ & in_last_step_)) {
      const double of_length = ends_at_limit(lane) ? frame[kStepGradient](0, lane) : 0;
      of_start_[lane] -= of_length;
      if (ends_at_limit(lane)) add_to_limit(rows_[lane], of_limit_[lane] + of_length);
    }
    in_last_step_ = 0;
    for (int lane : each(going_ & ~first))
      enter_step(lane, steps_[lane]->previous, step_start_[lane]);
    for (int lane : each(going_ & first)) {
      const double of_start = of_start_[lane] + frame[kShiftGradient](0, lane);
      leave_segment(lane, start_moves(*rows_[lane].segment) ? of_start : 0);
    }
  }

  bool finished_ = false;
  Lanes in_last_step_ = 0, with_saves_ = 0;
  Lanes with_output_ = 0;  // The loss depends on the dense output, and so on the step's last stage.
  // The derivatives in the segment's start, beside kShiftGradient, and in its limit.
  LaneTimes of_start_, of_limit_;
};
