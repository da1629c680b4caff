// The continuous adjoints, `gauss` and `quadrature`: da/dt = -a df/dx, solved back along the tape
// under its own error control.
//
// No derivative reads the quadrature variables, so their adjoints are constants between jumps of
// the adjoint, and only that of x is solved.
//
// The adjoint jumps at each saved time. A step either lands on the next of those, or crosses
// several and spreads their jumps, as steps/spreading.py explains.
#pragma once

#include "integral.h"

class ContinuousAdjoint : public Integral {
 public:
  bool finished() const { return finished_; }

  HALTODE_INLINE void take_turn() {
    if (!rows_are_done()) {
      prepare_lanes([&](Lanes idle) { release(idle); }, [&](int lane) { enter_segment(lane); });
      if (going_) step();
      return;
    }
    release(all_lanes());
    if (has_integral()) work_on_panels();
    finished_ = panels_are_done();
    if (finished_) gradient.flush(frame);
  }

 private:
  static constexpr int kLeastInAStep = 2;  // One that spreads costs about as much as two that land.

  // What a lane knows of spreading in its segment.
  struct Spread {
    int64_t first_save;       // that its step crosses
    int64_t most_saves_left;  // It lands on each saved time until no more than these are left.
    int rejections;           // in a row
  };

  HALTODE_INLINE void enter_segment(int lane) {
    Row& row = rows_[lane];
    const Segment& segment = *row.segment;
    begin_segment(lane, segment);
    singular_start_ &= ~only(lane);
    singular_stop_ &= ~only(lane);
    jumped_ |= only(lane);
    if (program().spreads) {
      spreads_[lane] = {0, row.saves_left, 0};
      const bool is_crowded =
          solve().saved.count >= kSavesToSpread * solve().paths[row.index].steps;
      crowded_ = is_crowded ? crowded_ | only(lane) : crowded_ & ~only(lane);
    }
    clocks_.t[lane] = segment.stop;
    // An adjoint of zero stays zero, so it skips to the last saved time that the loss depends on.
    if (adjoint_is_zero(lane)) {
      skip_unused_saves(row);
      const bool has_save = has_saves(row) && last_key(row) > segment.start * row.direction;
      clocks_.t[lane] = has_save ? last_key(row) * row.direction : segment.start;
    }
    arrive(lane, segment.last_step, segment.last_end);
  }

  // Adds the gradients of the states that were saved at a row's time, and finds where it must land
  // next. That is in `step`, which ends at `end`, or before it.
  HALTODE_NOINLINE void arrive(int lane, const Step* step, double end) {
    Row& row = rows_[lane];
    const double now = clocks_.t[lane] * row.direction;
    for (skip_unused_saves(row); has_saves(row) && last_key(row) >= now; skip_unused_saves(row)) {
      add_saved(lane);
      jumped_ |= only(lane);
    }
    for (; step && step->start * row.direction >= now; step = step->previous) end = step->start;
    if ((jumped_ & only(lane)) || !step) close_panel(lane);  // No panel may span a jump in a.
    if (!step) return leave_along_velocity(lane);
    enter_step(lane, step, end);
    with_saves_ &= ~only(lane);
    if (!has_saves(row)) return;
    with_saves_ |= only(lane);
    limit_to_next_save(lane);
  }

  HALTODE_INLINE void limit_to_next_save(int lane) {
    const Row& row = rows_[lane];
    if (last_key(row) > step_start_[lane] * row.direction)
      clocks_.limit[lane] = last_key(row) * row.direction;
  }

  // Returns those of these lanes whose next step is to cross saved times, and gives them kMoments.
  HALTODE_NOINLINE Lanes choose_spreading(Lanes lanes) {
    for (int lane : each(lanes)) clocks_.limit[lane] = step_start_[lane];
    choose_ends();
    for (int lane : each(lanes)) {
      if (is_worth_spreading(lane)) {
        const Row& row = rows_[lane];
        spreads_[lane].first_save = first_save_from(row, clocks_.end[lane] * row.direction);
        close_panel(lane);
      } else {
        limit_to_next_save(lane);
        lanes &= ~only(lane);
      }
    }
    if (!lanes) return 0;
    take_moments<kPowers>(frame[kMoments], size(), -1, lanes, [&](int lane) {
      const Row& row = rows_[lane];
      return saved_range(row.index, row.direction, spreads_[lane].first_save, row.saves_left,
                         clocks_.at(lane, 0.5), clocks_.end[lane]);
    });
    frame[kStateBefore].assign(frame[kState], size(), lanes);
    frame.set_flags(kSpreading, lanes);
    return lanes;
  }

  HALTODE_INLINE bool is_worth_spreading(int lane) const {
    Row row = rows_[lane];
    if (row.saves_left > spreads_[lane].most_saves_left) return false;
    for (int i = 0; i < kLeastInAStep; ++i) {
      skip_unused_saves(row);
      if (!has_saves(row) || last_key(row) <= clocks_.end[lane] * row.direction) return false;
      --row.saves_left;
    }
    return true;
  }

  // After the lanes have advanced.
  HALTODE_NOINLINE void end_spreading(Lanes spreading, Lanes accepted) {
    frame.run_masked(kEndSpreading, accepted);
    gradient.add(frame, program().functions, accepted);
    count_evaluations(spreading, program().adaptive ? 3 : 2);  // the slopes, and the defect
    jumped_ |= spreading;
    for (int lane : each(accepted)) {
      rows_[lane].saves_left = spreads_[lane].first_save;
      spreads_[lane].rejections = 0;
    }
    // Where spreading keeps failing, ever more saved times are landed on before the next try.
    for (int lane : each(spreading & ~accepted)) {
      Spread& spread = spreads_[lane];
      spread.most_saves_left = rows_[lane].saves_left - (int64_t{1} << spread.rejections++) / 4;
    }
  }

  // Where the derivative is not finite at an end of the segment, it is taken a little further in.
  HALTODE_NOINLINE void avoid_singular_ends(Lanes lanes) const {
    for (int lane : each(lanes)) {
      const Segment& segment = *rows_[lane].segment;
      const double start = step_start_[lane], length = step_end_[lane] - start;
      if ((singular_stop_ & only(lane)) && clocks_.t[lane] == segment.stop) {
        move_end(lane, false, segment.stop - kInside * (segment.stop - start));
      }
      if ((singular_start_ & only(lane)) && clocks_.end[lane] == segment.start) {
        move_end(lane, true,
                 start + kInside * std::min((segment.stop - start) / length, 1.0) * length);
      }
    }
  }

  // Gives the rows whose adjoint has just begun or jumped their first stage.
  HALTODE_NOINLINE void restart(Lanes lanes, Lanes spreading) {
    while (lanes) {
      // Since kBeginSpreading moves the state of all that spread, it must restart them all.
      frame.run_masked(spreading ? kBeginSpreading : kRestart, lanes | spreading);
      count_evaluations(lanes, 1);
      const Lanes doubtful = std::exchange(lanes, 0) & not_finite() & ~singular_stop_;
      for (int lane : each(doubtful))
        lanes |= Lanes{clocks_.t[lane] == rows_[lane].segment->stop} << lane;
      singular_stop_ |= lanes;
      if (lanes) avoid_singular_ends(lanes);
    }
  }

  // Those of these rejected lanes that met a NaN on reaching their segment's start, for the first
  // time.
  HALTODE_INLINE Lanes find_singular_starts(Lanes rejected) {
    Lanes found = 0;
    for (int lane : each(rejected & not_finite() & ~singular_start_)) {
      found |= Lanes{clocks_.end[lane] == rows_[lane].segment->start} << lane;
    }
    singular_start_ |= found;
    return found;
  }

  HALTODE_NOINLINE void step() {
    const Lanes going = going_, may_spread = program().spreads ? going & with_saves_ & crowded_ : 0;
    const Lanes spreading = may_spread ? choose_spreading(may_spread) : 0;
    const Lanes arriving = plan_steps(going);
    if (const Lanes singular = going & (singular_start_ | singular_stop_))
      avoid_singular_ends(singular);
    if (jumped_ | spreading) restart((std::exchange(jumped_, 0) & going) | spreading, spreading);
    const Lanes accepted = attempt(
        going, [&](Lanes iterating) { count_evaluations(iterating, 3); },
        spreading ? kAttemptSpreading : kAttempt);
    count_evaluations(going, program().evaluations);
    const Lanes arrived = accepted & (arriving | spreading);
    const Lanes exhausted = going & count_attempts();
    const Lanes retried = find_singular_starts(going & ~accepted);
    const Lanes stuck =
        going & ~arrived & ~retried & ~spreading & (program().adaptive ? adapt_steps() : going);
    for (int lane : each(exhausted | stuck)) {
      fail(rows_[lane].index, exhausted & only(lane) ? kMaxSteps : why_stuck(lane));
    }
    if (has_integral() && accepted) integrate_steps(accepted);
    advance(accepted);
    if (spreading) end_spreading(spreading, spreading & accepted);
    going_ &= ~(exhausted | stuck);
    for (int lane : each(exhausted | stuck)) close_panel(lane);
    Lanes plain = arrived & going_ & ~with_saves_;
    for (int lane : each(plain)) plain &= ~(Lanes{!steps_[lane]->previous} << lane);
    for (int lane : each(plain)) enter_step(lane, steps_[lane]->previous, step_start_[lane]);
    for (int lane : each(arrived & going_ & ~plain)) arrive(lane, steps_[lane], step_end_[lane]);
  }

  bool finished_ = false;
  Spread spreads_[kMostLanes] = {};
  Lanes jumped_ = 0;
  Lanes crowded_ = 0;     // The row has enough saved times to spread them.
  Lanes with_saves_ = 0;  // The segment has saved times that are still to come.
  Lanes singular_start_ = 0, singular_stop_ = 0;  // The derivative is not finite at that end of it.
};
