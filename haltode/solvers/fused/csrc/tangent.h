// Forward mode, for one worker. Each lane takes one row's tangent along the steps that the forward
// pass has stored, through all its segments.
#pragma once

#include "following.h"

class TangentTile : public FollowingTile {
 public:
  bool finished() const { return !more_rows_ && !going_ && !at_stop_; }
  size_t bytes_in_a_turn() const { return 0; }

  // `next_row` is shared by the workers.
  HALTODE_INLINE void take_turn(int64_t* next_row) {
    if (more_rows_) admit(next_row);
    if (at_stop_) cross_stops();
    if (going_) step();
  }

 private:
  struct Row {
    int64_t index, next_save, resets;
    double direction;
    const Segment* segment;
    Real of_stop;  // the tangent of the segment's stop time
  };

  static Real entry(const double* tangents, int64_t place) {
    return tangents ? tangents[place] : 0;
  }

  // Lets a list that runs back in time be read forwards. Returns its first item.
  template <class Item>
  static HALTODE_INLINE const Item* link_forwards(const Item* item) {
    put(item->next, nullptr);
    for (; item->previous; item = item->previous) put(item->previous->next, item);
    return item;
  }

  HALTODE_NOINLINE void admit(int64_t* next_row) {
    for (int lane : each(lanes_to_refill(going_ | at_stop_, 1))) {
      const int64_t index = fetch_add(next_row, 1);
      more_rows_ = index < settings().batch;
      if (!more_rows_) return;
      const Path& path = solve().paths[index];
      if (path.status > kEvent) continue;
      Row& row = rows_[lane];
      row = {index, 0, 0, path.direction, link_forwards(path.last_segment)};
      attempts_left_[lane] = settings().max_steps + 3 * path.steps;
      const Real* const of_y0 = pass().inputs.y0;
      const int given = given_size();
      frame[kState].set_each(
          lane, size(), [&](int i) { return i < given && of_y0 ? of_y0[index * given + i] : 0; });
      frame.bind(lane, index);
      // A time before t0 holds y0, whatever t0 is.
      while (has_saves(row) && next_key(row) < row.segment->start * row.direction)
        save(lane, frame[kState]);
      enter_segment(lane, entry(pass().inputs.t0, index));
    }
  }

  bool has_saves(const Row& row) const { return row.next_save < solve().saved.count; }
  double next_key(const Row& row) const { return key_of(solve().saved, row.index, row.next_save); }
  bool save_is_due(const Row& row, double t) const {
    return has_saves(row) && next_key(row) <= t * row.direction;
  }

  // A saved state also moves with its time, at the path's velocity.
  HALTODE_INLINE void save(int lane, Entries s) {
    const int64_t place = place_of(solve().saved, rows_[lane].index, rows_[lane].next_save++);
    const Real of_time = entry(pass().inputs.saved, place);
    for_entries(size(), [&](int i) {
      const int64_t at = place * size() + i;
      const Real moved = of_time != 0 ? of_time * solve().request.saved_velocities[at] : 0;
      pass().results.saved[at] = s(i, lane) + moved;
    });
  }

  // Converts between the tangent at a fixed time and that at an end of the segment, which moves.
  HALTODE_INLINE void move_along(int lane, Segment::Detail velocity, Real by) const {
    if (by == 0) return;
    const Real* f = detail(rows_[lane].segment, velocity);
    const Entries s = frame[kState];
    s.set_each(lane, size(), [&](int i) { return s(i, lane) + by * f[i]; });
  }

  HALTODE_NOINLINE void enter_segment(int lane, Real of_start) {
    Row& row = rows_[lane];
    const Segment& segment = *row.segment;
    move_along(lane, Segment::kStartVelocity, -of_start);
    // A state saved at a change is the one after it.
    if (segment.previous) row.next_save = segment.first_save;
    while (save_is_due(row, segment.start)) save(lane, frame[kState]);
    begin_segment(lane, segment);
    clocks_.t[lane] = segment.start;
    going_ |= only(lane);
    starting_ |= only(lane);
    go_on_in(lane, segment.last_step ? link_forwards(segment.last_step) : nullptr);
  }

  HALTODE_INLINE void go_on_in(int lane, const Step* step) {
    const Segment& segment = *rows_[lane].segment;
    if (!step || (segment.stop - step->start) * rows_[lane].direction <= 0) {
      going_ &= ~only(lane);
      at_stop_ |= only(lane);
      return;
    }
    enter_step(lane, step, step->next ? step->next->start : segment.last_end);
    clocks_.limit[lane] = step->next ? step->next->start : segment.stop;
  }

  // Takes rows through the event, the reset, the impulse or the jump that ends their segment.
  HALTODE_NOINLINE void cross_stops() {
    Lanes lanes = std::exchange(at_stop_, 0);
    differentiate_stop_times(lanes);
    for (int lane : each(lanes)) {
      if (std::isfinite(rows_[lane].of_stop)) {
        move_along(lane, Segment::kStopVelocity, rows_[lane].of_stop);
      } else {
        fail(rows_[lane].index, kGrazing);
        lanes &= ~only(lane);
      }
    }
    HALTODE_UNROLL
    for (int function = kFirstChange; function < program().functions; ++function)
      change_states(lanes, function);
    const Results& results = pass().results;
    for (int lane : each(lanes)) {
      Row& row = rows_[lane];
      if (!row.segment->next) {
        while (has_saves(row)) save(lane, frame[kState]);
        write_final_state(lane, row.index);
        put(results.t[row.index], row.of_stop);
        continue;
      }
      if (row.segment->event >= 0)
        put(results.reset_times[row.index * results.most_resets + row.resets++], row.of_stop);
      row.segment = row.segment->next;
      enter_segment(lane, row.of_stop);
    }
  }

  // At an event g stays zero, so the stop moves by the tangent of g over its slope, with a minus.
  HALTODE_INLINE void differentiate_stop_times(Lanes lanes) {
    const Inputs& given = pass().inputs;
    Lanes at_event = 0;
    for (int lane : each(lanes)) {
      Row& row = rows_[lane];
      const Segment& segment = *row.segment;
      const Real of_limit =
          segment.jump >= 0 ? entry(given.jumps, segment.jump) : entry(given.t1, row.index);
      row.of_stop = segment.event >= 0 ? 0 : of_limit;
      at_event |= Lanes{segment.event >= 0 && !settings().detach_time} << lane;
    }
    const int events = program().events.count;
    if (events > 0 && at_event) {
      for (int lane : each(at_event))
        place_at_stop(lane, rows_[lane].segment, Segment::kStopState, 0);
      frame[kCotangent].assign(frame[kState], size(), at_event);
      frame[kCotangent].from(size()).fill(1, 0);
      frame.run(kEventDerivative, at_event);
    }
    for (int lane : each(at_event)) {
      const Segment& segment = *rows_[lane].segment;
      const Real of_g = events > 0 ? frame[kResult].pick(segment.event, events, lane)
                                   : frame[kState](std::max(program().threshold_column, 0), lane);
      rows_[lane].of_stop = of_g == 0 ? 0 : -of_g / segment.event_slope;
    }
  }

  // Applies the pushforward of one reset or impulse, to those of these rows that it follows.
  HALTODE_INLINE void change_states(Lanes lanes, int function) const {
    Lanes own = 0;
    for (int lane : each(lanes)) {
      const Change change = change_after(*rows_[lane].segment);
      if (change.function != function) continue;
      place_at_stop(lane, rows_[lane].segment, Segment::kStateBeforeChange, change.item);
      frame[kCotangent].set(size(), lane, rows_[lane].of_stop);
      own |= only(lane);
    }
    if (!own) return;
    frame[kCotangent].assign(frame[kState], size(), own);
    frame.run(change_routine(function), own);
    frame[kState].assign(frame[kResult], size(), own);
  }

  // Where the derivative is not finite at one end of these lanes' steps, it is taken further in.
  HALTODE_INLINE void move_inside(Lanes lanes, bool last) const {
    for (int lane : each(lanes)) {
      const double t = last ? clocks_.end[lane] : clocks_.t[lane];
      move_end(lane, last, t + 2 * kInside * ((step_start_[lane] + clocks_.limit[lane]) / 2 - t));
    }
  }

  // A tangent that starts at zero has no size to hold its first error to.
  HALTODE_INLINE void find_negligible_steps() {
    const double share = std::min(settings().adjoint_floor, 1e-6);
    Lanes negligible = 0;
    for_clocks([&](int i) {
      const Times t = clocks_.t.from(i), whole = magnitude(step_end_.from(i) - step_start_.from(i));
      const Times least = at_least(share * whole, 100.0 * shortest_step(t));
      negligible |= lanes_of(magnitude(clocks_.end.from(i) - t) <= least) << i;
    });
    frame.set_flags(kNegligible, negligible);
  }

  HALTODE_NOINLINE void step() {
    const Lanes going = going_, arriving = plan_steps(going);
    Lanes starting = std::exchange(starting_, 0) & going;
    for (bool again = false; starting; again = true) {
      frame.run_masked(kRestart, starting);
      starting = again ? 0 : starting & not_finite();
      move_inside(starting, false);
    }
    if (program().adaptive) find_negligible_steps();
    Lanes accepted = 0;
    for (bool again = false;; again = true) {
      accepted = attempt(going, [](Lanes) {});
      const Lanes singular = going & not_finite();
      if (again || !singular) break;
      move_inside(singular, true);
    }
    const Lanes exhausted = going & count_attempts();
    const Lanes stuck = going & ~accepted & (program().adaptive ? adapt_steps() : going);
    if (solve().saved.count > 0) save_within_steps(accepted);
    advance(accepted);
    for (int lane : each(stuck | exhausted))
      fail(rows_[lane].index, stuck & only(lane) ? why_stuck(lane) : kMaxSteps);
    going_ &= ~(stuck | exhausted);
    for (int lane : each(going_ & accepted & arriving)) go_on_in(lane, steps_[lane]->next);
  }

  HALTODE_NOINLINE void save_within_steps(Lanes lanes) {
    frame.run(kWriteDense, lanes);
    while (true) {
      for (int lane : each(lanes)) {
        const Row& row = rows_[lane];
        const double t = clocks_.t[lane], end = clocks_.end[lane];
        if (save_is_due(row, end)) {
          frame[kTheta].set(0, lane, (next_key(row) * row.direction - t) / (end - t));
        } else {
          lanes &= ~only(lane);
        }
      }
      if (!lanes) return;
      frame.run(kInterpolate, lanes);
      for (int lane : each(lanes)) save(lane, frame[kPoint]);
    }
  }

  // A lane is going, or at the stop of a segment, or idle. Of those going, some have yet to take
  // its first step.
  Lanes going_ = 0, at_stop_ = 0, starting_ = 0;
  bool more_rows_ = true;
  Row rows_[kMostLanes] = {};
};
