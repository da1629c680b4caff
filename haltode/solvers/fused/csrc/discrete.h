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
    prepare_lanes([&](Lanes idle) { release(idle); }, [&](int lane) { enter_segment(lane); });
    if (going_ && !at_stop_) step();  // A step changes the adjoints of all the lanes.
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
    if (!step->previous) in_first_step_ |= only(lane);
    in_own_lane_ = (in_own_lane_ & ~only(lane)) | Lanes{segment.lane == lane % kWidth} << lane;
    of_start_[lane] = of_limit_[lane] = 0;
    frame[kShiftGradient].set(0, lane, 0);
    if (step == segment.last_step) in_last_step_ |= only(lane);
    with_saves_ = has_saves(row) ? with_saves_ | only(lane) : with_saves_ & ~only(lane);
  }

  HALTODE_INLINE void enter_previous_steps(Lanes lanes) {
    Lanes first = 0;
    for (int lane : each(lanes)) {
      const Step* const step = steps_[lane]->previous;
      enter_step(lane, step, step_start_[lane]);
      if (!step->previous) first |= only(lane);
    }
    in_first_step_ |= first;
  }

  // A processor that is asked for too many lines at once waits for them. So half of the vectors do
  // this before a step's work, and half after.
  HALTODE_INLINE void prefetch_shared(const Step* step) const {
    const int bytes = sizeof(Step) + std::min(program().recorded, 16) * kVectorBytes;
    for (int i = 0; i < bytes; i += 64) prefetch(reinterpret_cast<uintptr_t>(step) + i);
  }

  // As `load_steps`, where rows share their steps. Returns the lanes of the vectors whose rows are
  // still together, as they were in the forward pass.
  HALTODE_INLINE Lanes load_shared_steps(Lanes lanes) const {
    const Entries recorded = frame[kRecorded];
    const int count = program().recorded;
    Lanes together = 0;
    for (int v = 0; v < recorded.vectors(); ++v) {
      const Lanes own = in_vector(lanes, v) << v * kWidth;
      if (!own) continue;
      const Step* const step = steps_[lowest(own)];
      uintptr_t differences = own & ~in_own_lane_;
      for (int i = 0; i < kWidth; ++i)
        differences |= uintptr_t(steps_[v * kWidth + i]) ^ uintptr_t(step);
      if (differences) {
        for (int lane : each(own)) {
          const Real* const numbers = numbers_of(steps_[lane]) + rows_[lane].segment->lane;
          recorded.set_each(lane, count, [&](int i) { return numbers[i * kWidth]; });
        }
        continue;
      }
      for (int i = 0; i < count; ++i)
        recorded[i][v] = load_unaligned(numbers_of(step) + i * kWidth);
      if (v % 2 == 0) prefetch_shared(step->previous);
      together |= own;
    }
    return together;
  }

  // For lanes that are together.
  HALTODE_INLINE void enter_previous_shared_steps(Lanes lanes) {
    for (int v = 0, first = 0; first < frame.lane_count(); ++v, first += kWidth) {
      if (!in_vector(lanes, v)) continue;
      const Step* const later = steps_[first];
      const Step* const step = later->previous;
      const double start = step->start, end = later->start;
      for (int i = 0; i < kWidth; ++i) {
        steps_[first + i] = step;
        step_start_[first + i] = start;
        step_end_[first + i] = end;
      }
      if (v % 2 == 1) prefetch_shared(step->previous);
      if (!step->previous) in_first_step_ |= in_vector(lanes, v) << first;
    }
  }

  bool ends_at_limit(int lane) const {
    return (in_last_step_ & only(lane)) && rows_[lane].segment->reaches_limit;
  }

  double fraction_at(int lane, double t) const {
    return std::clamp((t - step_start_[lane]) / (step_end_[lane] - step_start_[lane]), 0.0, 1.0);
  }

  // The time of an output stays where it is if its step moves. So the state there moves the other
  // way, and the loss by `along_velocity`.
  HALTODE_INLINE void hold_in_place(int lane, double theta, double along_velocity) {
    const double of_limit = ends_at_limit(lane) ? -theta * along_velocity : 0;
    of_limit_[lane] += of_limit;
    of_start_[lane] -= along_velocity + of_limit;
  }

  // The moments of the saved states' gradients are the gradient in the dense output's coefficients.
  HALTODE_NOINLINE void add_saved_states(Lanes lanes) {
    int64_t end[kMostLanes];
    for (int lane : each(lanes)) {
      Row& row = rows_[lane];
      skip_unused_saves(row);
      end[lane] = row.saves_left;
      // A time just before the segment holds the state at its start.
      const double start = step_start_[lane] * row.direction;
      const double from = steps_[lane]->previous ? start : -kEndless;
      if (!has_saves(row) || last_key(row) < from) {
        lanes &= ~only(lane);
        continue;
      }
      if (last_key(row) > start) with_output_ |= only(lane);
      row.saves_left = first_save_from(row, from);
      if (solve().request.saved_velocities) hold_saved_times(lane, end[lane]);
    }
    auto range_of = [&](int lane) {
      const Row& row = rows_[lane];
      return saved_range(row.index, row.direction, row.saves_left, end[lane], step_start_[lane],
                         step_end_[lane]);
    };
    if (program().dense_terms > kPowers) {
      take_moments<kMostPowers>(frame[kMoments], size(), 0, lanes, range_of);
    } else {
      take_moments<kPowers>(frame[kMoments], size(), 0, lanes, range_of);
    }
  }

  HALTODE_NOINLINE void hold_saved_times(int lane, int64_t end) {
    const Row& row = rows_[lane];
    for (int64_t save = row.saves_left; save < end; ++save) {
      const int64_t place = place_of(solve().saved, row.index, save) * size();
      const Real* const jump = pass().results.saved + place;
      double along_velocity = 0;
      for (int i = 0; i < size(); ++i) {
        if (jump[i] != 0) along_velocity += jump[i] * solve().request.saved_velocities[place + i];
      }
      const double t = key_of(solve().saved, row.index, save) * row.direction;
      hold_in_place(lane, fraction_at(lane, t), along_velocity);
    }
  }

  // The adjoint of a row that stopped at an event is that of one more output of its last step.
  HALTODE_NOINLINE void add_stop(int lane) {
    const Entries a = frame[kState], moments = frame[kMoments];
    const double theta = fraction_at(lane, rows_[lane].segment->stop);
    hold_in_place(lane, theta, along(lane, Segment::kStopVelocity));
    for_entries(size(), [&](int i) {
      Real term = std::exchange(a.lanes(i)[lane], 0);
      HALTODE_UNROLL
      for (int power = 0; power < program().dense_terms; ++power) {
        moments.lanes(power * size() + i)[lane] += term;
        term *= Real(theta);
      }
    });
    if (theta > 0) with_output_ |= only(lane);
  }

  // Tells the program what the loss takes from within these lanes' steps, and where they start.
  HALTODE_INLINE void show_outputs(Lanes going, Lanes first) {
    frame[kMoments].fill(program().dense_terms * size(), 0);
    if (going & with_saves_) add_saved_states(going & with_saves_);
    for (int lane : each(going & in_last_step_)) {
      if (rows_[lane].segment->event >= 0) add_stop(lane);
    }
    if (program().events.count > 0) {
      frame[kSurfaceOffset].fill(size() + 1, 0);
      for (int lane : each(first)) {
        frame[kSurfaceOffset].read_in(lane, detail(rows_[lane].segment, Segment::kStartOffset),
                                      size() + 1);
      }
    }
    frame.set_flags(kMask, std::exchange(with_output_, 0));
  }

  HALTODE_NOINLINE void step() {
    const Lanes going = going_;
    const Lanes first = going & std::exchange(in_first_step_, 0);
    for_clocks([&](int i) {
      clocks_.t.from(i) = step_start_.from(i);
      clocks_.end.from(i) = step_end_.from(i);
    });
    show_steps();
    const Lanes together = shares_steps() ? load_shared_steps(going) : 0;
    if (!shares_steps()) load_steps(going);
    if (!program().ends_only) show_outputs(going, first);
    frame.run(kAttempt, going);
    const Lanes failed = going & not_finite();
    for (int lane : each(failed)) fail(rows_[lane].index, kNonfinite);
    going_ &= ~failed;
    gradient.add(frame, kField, going_);
    for (int lane : each(program().ends_only ? 0 : going_ & in_last_step_)) {
      const double of_length = ends_at_limit(lane) ? frame[kStepGradient](0, lane) : 0;
      of_start_[lane] -= of_length;
      if (ends_at_limit(lane)) add_to_limit(rows_[lane], of_limit_[lane] + of_length);
    }
    in_last_step_ = 0;
    enter_previous_steps(going_ & ~first & ~together);
    if (together) enter_previous_shared_steps(going_ & ~first & together);
    for (int lane : each(going_ & first)) {
      const double of_start = of_start_[lane] + frame[kShiftGradient](0, lane);
      leave_segment(lane, start_moves(*rows_[lane].segment) ? of_start : 0);
    }
  }

  bool finished_ = false;
  Lanes in_first_step_ = 0, in_last_step_ = 0, with_saves_ = 0;
  Lanes in_own_lane_ = 0;  // The row has the place in its vector that it had in the forward pass.
  Lanes with_output_ = 0;  // The loss depends on the dense output, and so on the step's last stage.
  // The derivatives in the segment's start, beside kShiftGradient, and in its limit.
  LaneTimes of_start_, of_limit_;
};
