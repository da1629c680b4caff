// Solving a linear equation along the steps that the forward pass has stored: the adjoint's, or the
// tangent's. A lane's own step is a forward step, or a part of one.
#pragma once

#include "tile.h"

// A derivative that is singular at an end of a step is taken this fraction of a step further in.
constexpr double kInside = 1.0 / 256;

class FollowingTile : public Tile {
 protected:
  void enter_step(int lane, const Step* step, double end) {
    steps_[lane] = step;
    step_start_[lane] = step->start;
    step_end_[lane] = end;
  }

  // Puts the forward steps of these lanes into kRecorded.
  HALTODE_NOINLINE void load_steps(Lanes lanes) {
    // The other lanes read a step too, so each is given one once.
    for (int lane : each(all_lanes() & ~lanes & ~with_step_)) steps_[lane] = steps_[lowest(lanes)];
    with_step_ = all_lanes();
    gather(frame[kRecorded], program().recorded, lanes,
           [&](int lane) { return numbers_of(steps_[lane]); });
  }

  // Tells the program the steps from `t` to `end`, and where they lie in the forward ones.
  HALTODE_NOINLINE void show_fractions() {
    Real *const fraction = frame[kFraction].lanes(), *const rate = frame[kRate].lanes();
    Real *const first = frame[kFirstFraction].lanes(), *const last = frame[kLastFraction].lanes();
    for_clocks([&](int i) {
      const Times t = clocks_.t.from(i), end = clocks_.end.from(i), start = step_start_.from(i);
      const Times scale = 1.0 / (step_end_.from(i) - start);
      store_times(fraction + i, (t - start) * scale);
      store_times(rate + i, (end - t) * scale);
      store_times(first + i, (t - start) * scale);
      store_times(last + i, (end - start) * scale);
    });
    show_steps();
  }

  // Has a lane's derivative at one end of its step taken at this time instead.
  void move_end(int lane, bool last, double t) const {
    const double theta = (t - step_start_[lane]) / (step_end_[lane] - step_start_[lane]);
    if (last) {
      frame[kLastFraction].set(0, lane, theta);
      frame[kLastTime].set(0, lane, t);
    } else {
      frame[kFirstFraction].set(0, lane, theta);
      frame[kFirstTime].set(0, lane, t);
    }
  }

  // Each lane goes to its limit in one step if that is likely to pass, and otherwise in equal ones.
  // Returns the lanes that the step takes there.
  HALTODE_INLINE Lanes choose_ends() {
    Lanes arriving = 0;
    for_clocks([&](int i) {
      const Times t = clocks_.t.from(i), limit = clocks_.limit.from(i);
      const Times steps = magnitude(limit - t) / clocks_.h.from(i);
      const Times whole = each_lane([](double x) { return std::ceil(x); }, steps);
      const Times end = steps > 1.1 ? t + (limit - t) / whole : limit;
      clocks_.end.from(i) = end;
      arriving |= lanes_of(end == limit) << i;
    });
    return arriving;
  }

  // The same, and tells the program.
  HALTODE_INLINE Lanes plan_steps(Lanes lanes) {
    const Lanes arriving = choose_ends();
    show_fractions();
    load_steps(lanes);
    return arriving;
  }

  // Returns the lanes whose next step would be too short.
  HALTODE_INLINE Lanes adapt_steps() {
    const Real* const factors = frame[kFactor].lanes();
    Lanes stuck = 0;
    for_clocks([&](int i) {
      const Times t = clocks_.t.from(i), factor = load_times(factors + i);
      Times& h = clocks_.h.from(i);
      // A step that was far shorter than it could have been says little about the next.
      h = at_least(magnitude(clocks_.end.from(i) - t) * factor, factor > 2.0 ? h : Times{});
      stuck |= lanes_of(h < shortest_step(t)) << i;
    });
    return stuck;
  }

  // Returns the lanes that have had more attempts than they may.
  HALTODE_INLINE Lanes count_attempts() {
    Lanes exhausted = 0;
    for_clocks([&](int i) {
      attempts_left_.from(i) -= 1.0;
      exhausted |= lanes_of(attempts_left_.from(i) < 0.0) << i;
    });
    return exhausted;
  }

  // The lanes whose kError is NaN or infinite.
  Lanes not_finite() const {
    return ~frame[kError].where([](Vec error) { return error < kInfinity; });
  }

  void begin_segment(int lane, const Segment& segment) {
    clocks_.h[lane] = kEndless;
    set_window(lane, segment.earliest, segment.latest);
    if (program().implicit) frame[kLeastScale].set(0, lane, 0);
  }

  void fail(int64_t row, Status status) const { put(pass().counts[row], status); }

  // The forward step that each lane is in.
  const Step* steps_[kMostLanes] = {};
  LaneTimes step_start_, step_end_;
  LaneTimes attempts_left_;

 private:
  Lanes with_step_ = 0;
};
