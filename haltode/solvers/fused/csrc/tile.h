// What every pass has: a frame, a clock for each lane, and the way to attempt a step.
//
// A pass is a class that derives from `Tile`, with `finished()` and `take_turn()`. A turn does a
// bounded amount of work, so the platform can answer Ctrl-C or end a launch between any two. On a
// GPU a tile is then copied to memory and back, so none may point into itself.
#pragma once

#include "frame.h"
#include "saved.h"
#include "tape.h"

template <class T>
HALTODE_INLINE T shortest_step(T t) {
  constexpr double kRoundings = 4 * std::numeric_limits<double>::epsilon();
  if constexpr (sizeof(T) == sizeof(double)) {
    return std::max(kRoundings * std::abs(t), 100.0 * kTiny);
  } else {
    return at_least(kRoundings * magnitude(t), splat_time(100.0 * kTiny));
  }
}

HALTODE_INLINE double key_of(const SortedTimes& times, int64_t row, int64_t i) {
  return times.keys[row * times.stride + i];
}

// The first of a row's times from `first` to before `end` whose key is at least `key`, or `end`.
HALTODE_INLINE int64_t first_from(const SortedTimes& times, int64_t row, double key, int64_t first,
                                  int64_t end) {
  if (first >= end) return end;
  const double* const keys = times.keys + row * times.stride;
  // Bisection, in a form with no branch to mispredict.
  for (int64_t left = end - first; left > 1; left -= left / 2) {
    first += keys[first + left / 2 - 1] < key ? left / 2 : 0;
  }
  return first + (keys[first] < key);
}

// Where that time is in the user's (batch, count) table.
HALTODE_INLINE int64_t place_of(const SortedTimes& times, int64_t row, int64_t i) {
  return row * times.count + times.columns[row * times.stride + i];
}

class Tile {
 public:
  Frame frame;
  Arena arena;

 protected:
  // The step that each lane is trying.
  struct Clocks {
    LaneTimes t, end;
    LaneTimes h;      // the length to try next
    LaneTimes limit;  // where a step must end at the latest

    double at(int lane, double theta) const {
      return theta == 1 ? end[lane] : t[lane] + theta * (end[lane] - t[lane]);
    }
  };

  const Pass& pass() const { return *frame.pass; }
  const Solve& solve() const { return pass().solve; }
  const Settings& settings() const { return solve().settings; }
  const Program& program() const { return frame.program(); }
  int size() const { return program().state_size; }
  Lanes all_lanes() const { return first_lanes(frame.lane_count()); }

  // A row's saved times from `first` to before `end`. Their places are 0 at the time `zero`, and 1
  // at the time `one`.
  HALTODE_INLINE SavedRange saved_range(int64_t row, double direction, int64_t first, int64_t end,
                                        double zero, double one) const {
    const SortedTimes& times = solve().saved;
    const int64_t offset = row * times.stride + first;
    return {times.keys + offset,
            times.columns + offset,
            pass().results.saved + row * times.count * size(),
            end - first,
            zero * direction,
            (one - zero) * direction};
  }

  bool shares_steps() const { return kWidth > 1 && settings().in_step; }

  // Whether segments have their details.
  bool detailed() const {
    const bool has_stops = program().threshold_column >= 0 || program().functions > 1;
    return solve().request.record && (has_stops || solve().request.time_gradients);
  }

  Real* detail(const Segment* segment, Segment::Detail which) const {
    return numbers_of(segment) + which * (size() + 1);
  }

  // The impulse at a place in the table of jumps. A plain jump has the function -1.
  Change impulse_at(int64_t place) const {
    const int64_t column = place % solve().jumps.count;
    return column < settings().impulse_count ? solve().impulses[column] : Change{-1, 0};
  }

  // The reset or the impulse that follows a segment, in the same form.
  Change change_after(const Segment& segment) const {
    if (segment.event < 0) return segment.jump >= 0 ? impulse_at(segment.jump) : Change{-1, 0};
    if (program().threshold_column >= 0) return {-1, 0};
    return {frame.items<EventColumn>(program().events)[segment.event].reset, 0};
  }

  int change_routine(int function) const {
    return program().change_routines + function - kFirstChange;
  }

  // Puts a state that a segment has kept into kPoint, at the segment's stop.
  HALTODE_INLINE void place_at_stop(int lane, const Segment* segment, Segment::Detail state,
                                    int64_t item) const {
    frame[kPoint].read_in(lane, detail(segment, state), size());
    frame[kPoint].set(size(), lane, item);
    frame[kPointTime].set(0, lane, segment->stop);
  }

  // Calls `visit(first entry, size, part)` for each of the arrays that a state is handed back in.
  template <class Visit>
  HALTODE_INLINE void for_parts(Visit visit) const {
    const Items<int32_t> sizes = frame.items(program().part_sizes);
    int first = 0;
    HALTODE_UNROLL
    for (int part = 0; part < sizes.count; ++part) {
      visit(first, sizes[part], part);
      first += sizes[part];
    }
  }

  // The size of y0. The other parts of the state start at zero.
  int given_size() const { return frame.items(program().part_sizes)[0]; }

  HALTODE_INLINE void write_final_state(int lane, int64_t row) const {
    for_parts([&](int first, int size, int part) {
      frame[kState].from(first).write_out(lane, pass().results.y[part] + row * size, size);
    });
  }

  // Calls `body(lane)` for the first lane of each vector of times.
  template <class Body>
  HALTODE_INLINE void for_clocks(Body body) const {
    for (int lane = 0, count = frame.lane_count(); lane < count; lane += kTimeWidth) body(lane);
  }

  // Tells the program the steps from `t` to `end`.
  HALTODE_NOINLINE void show_steps() {
    Real* const step = frame[kStep].lanes();
    for_clocks([&](int i) { store_times(step + i, clocks_.end.from(i) - clocks_.t.from(i)); });
    if (!program().reads_time) return;
    Real *const time = frame[kTime].lanes(), *const rest = frame[kTimeRest].lanes();
    Real *const first = frame[kFirstTime].lanes(), *const last = frame[kLastTime].lanes();
    for_clocks([&](int i) {
      const Times t = clocks_.t.from(i);
      store_times(time + i, t);
      store_times(rest + i, t - load_times(time + i));
      store_times(first + i, t);
      store_times(last + i, clocks_.end.from(i));
    });
  }

  void set_window(int lane, Real earliest, Real latest) const {
    frame[kEarliest].set(0, lane, earliest);
    frame[kLatest].set(0, lane, latest);
  }

  // Returns the lanes whose error is within the tolerance. Before each of Newton's iterations after
  // the first, it calls `iterating` with the lanes that need it.
  template <class Iterating>
  HALTODE_INLINE Lanes attempt(Lanes lanes, Iterating iterating, Routine routine = kAttempt) const {
    if (program().implicit) {
      frame.run(kBeginNewton, lanes);
      for (int iteration = 1; iteration < kMostIterations; ++iteration) {
        const Lanes going = lanes & frame[kIterating].nonzero();
        if (!going) break;
        iterating(going);
        frame.run(kIterateNewton, going);
      }
    }
    frame.run(routine, lanes);
    return lanes & frame[kError].where([](Vec error) { return error <= Real(1); });
  }

  // Moves these lanes to the end of their step.
  HALTODE_INLINE void advance(Lanes lanes) {
    frame.run_masked(kAdvance, lanes);
    for_clocks([&](int i) {
      Times& t = clocks_.t.from(i);
      t = mask_from<TimeMask>(lanes >> i) ? clocks_.end.from(i) : t;
    });
  }

  Status why_stuck(int lane) const {
    return std::isfinite(frame[kError](0, lane)) ? kStepTooSmall : kNonfinite;
  }

  // The lanes to give new rows now. That costs about as much as so many evaluations of the whole
  // tile, so it waits until as many have been wasted on idle lanes.
  HALTODE_INLINE Lanes lanes_to_refill(Lanes busy, int evaluations) {
    const Lanes idle = all_lanes() & ~busy;
    if (kMostLanes == 1) return idle;
    if (shares_steps()) return busy ? 0 : idle;
    wasted_ += program().evaluations * how_many(idle);
    if (busy && wasted_ < evaluations * frame.lane_count()) return 0;
    wasted_ = 0;
    return idle;
  }

  Clocks clocks_;

 private:
  static constexpr int kMostIterations = 10;
  int wasted_ = 0;
};
