// Noticing that a tile's steps have crossed events, and locating the roots. The `batched` engine's
// events.py gives the reasons. Each lane has its own logic, and the event function is evaluated for
// all of them at once.
#pragma once

#include "tile.h"

// Where a lane's step meets an event.
struct Root {
  double low, high;  // the fractions of the step just short of it and just past it
  int event;
  Status status;
};

class Events : public Tile {
 protected:
  int event_count() const { return program().events.count; }
  EventColumn column(int k) const { return frame.items<EventColumn>(program().events)[k]; }

  // A threshold is the root of one polynomial, found by Newton's method inside a bracket.
  HALTODE_NOINLINE void locate_threshold(int lane) {
    const int terms = program().dense_terms;
    const Entries c = frame[kDense].from(program().threshold_column * terms);
    const double start = c(0, lane) - settings().threshold;
    double end = start;
    for (int j = 1; j < terms; ++j) end += c(j, lane);
    double low = 0, high = 1, theta = start < end ? std::clamp(start / (start - end), 0.0, 1.0) : 1;
    for (int iteration = 0; iteration < 200; ++iteration) {
      double g = 0, slope = 0;
      for (int j = terms - 1; j >= 0; --j) {
        slope = slope * theta + g;
        g = g * theta + (j > 0 ? c(j, lane) : start);
      }
      low = g < 0 ? theta : low;
      high = g < 0 ? high : theta;
      const double newton = theta - g / slope, previous = theta;
      theta = low <= newton && newton <= high ? newton : (low + high) / 2;
      if (std::abs(theta - previous) <= 4 * kEpsilon * theta) break;
    }
    roots_[lane] = {theta, theta, 0, kEvent};
  }

  void forget_sides(int lane) {
    frame[kSides].set_each(lane, kSideFields * event_count(), [](int) { return 0; });
    rebounded_ &= ~only(lane);
    were_reset_ &= ~only(lane);
  }

  // Learns the sides of rows that are new or whose state has just been changed. Returns the lanes
  // whose event is NaN. Those put in `on_surface` start on an event, and have a kSurfaceOffset.
  HALTODE_NOINLINE Lanes learn_sides(Lanes lanes, Lanes new_rows, Lanes& on_surface) {
    frame[kPoint].assign(frame[kState], size(), lanes);
    for (int lane : each(lanes)) frame[kPointTime].set(0, lane, clocks_.t[lane]);
    frame.run(kEventsAtPoint, lanes);
    const Entries values = frame[kEventsAtEnd];
    values.assign(frame[kResult], event_count(), lanes);
    const Lanes were_reset = lanes & were_reset_;
    were_reset_ &= ~lanes;
    Lanes broken = 0;
    LaneValues turn;  // 1 going back, -1 going through, 0 if off the event
    HALTODE_UNROLL
    for (int k = 0; k < event_count(); ++k) {
      Lanes doubtful = 0;
      for (int lane : each(lanes)) {
        const Real g = values(k, lane);
        const bool fired = side(kFired)(k, lane) != 0;
        if (std::isnan(g)) broken |= only(lane);
        if (fired) doubtful |= only(lane);
        if (fired || ((were_reset & only(lane)) && g == side(kValueAtStop)(k, lane))) continue;
        side(kLastReading).set(k, lane, g);
        set_zero(k, lane, 0, 0);
        if (g == 0) doubtful |= only(lane);
      }
      // The noise, and not the field, will say which way a new row leaves a zero.
      if (program().noises > 0) doubtful &= ~new_rows;
      if (!doubtful) continue;
      frame[kCotangent].set_all(event_count(), [k](int i, int) { return splat(i == k); });
      frame.run(kEventDerivative, doubtful);
      for (int lane : each(doubtful)) turn[lane] += settle(k, lane, values(k, lane));
      started_on_zero_ |= doubtful;
    }
    const Entries offset = frame[kSurfaceOffset];
    for (int lane : each(were_reset)) {
      rebounded_ = turn[lane] > 0 ? rebounded_ | only(lane) : rebounded_ & ~only(lane);
      if (turn[lane] != 0) on_surface |= only(lane);
      offset.set_each(lane, size() + 1,
                      [&](int i) { return offset(i, lane) * sign_of(turn[lane]); });
    }
    return broken;
  }

  // Those of these accepted steps that have an event. Each gets its root.
  HALTODE_NOINLINE Lanes find_events(Lanes lanes) {
    frame.run_masked(kSampleEvents, lanes);
    const Lanes doubtful = lanes & frame[kMayReachZero].nonzero();
    const Lanes crossed = doubtful ? search(doubtful) : 0;
    for (int lane : each(lanes & started_on_zero_ & ~crossed)) leave_zero(lane);
    if (crossed) {
      narrow(crossed);
      choose(crossed);
      measure(crossed);
    }
    return crossed;
  }

  // Making a state consistent at its root must not count as taking it off the event's surface.
  HALTODE_NOINLINE void allow_for_consistency(Lanes lanes) const {
    frame[kPoint].assign(frame[kState], size(), lanes);
    for (int lane : each(lanes)) frame[kPointTime].set(0, lane, clocks_.t[lane]);
    frame.run(kEventsAtPoint, lanes);
    for (int lane : each(lanes)) {
      side(kRounding).set_each(lane, event_count(), [&](int k) {
        const Real moved = frame[kResult](k, lane) - side(kValueAtStop)(k, lane);
        return side(kRounding)(k, lane) + 2 * std::abs(moved);
      });
    }
  }

  Root roots_[kMostLanes] = {};
  // For lanes at a root: how long g takes there to change by the rounding error of the state.
  LaneTimes root_tolerance_;
  Lanes rebounded_ = 0;  // The last reset sent the row back to the side that it came from.

 private:
  static constexpr int kDeepest = 12;
  static constexpr int kRoundingsOffTheSurface = 4, kWidening = 8;

  // A depth-first search of a step. Each level is two cells of the one before, around a near miss.
  struct Search {
    int depth = 0;
    int levels_left = 0;  // Noise around zero could look like near misses without end.
    double low[kDeepest + 1];
    unsigned near_misses[kDeepest + 1];  // a bit for each one that is still to be looked at

    double cell() const { return 1.0 / (kCells * (int64_t{1} << 2 * depth)); }
  };

  Entries side(Side field) const { return frame[kSides].from(field * event_count()); }
  static Real finite_or_zero(Real x) { return std::isfinite(x) ? x : 0; }

  void set_zero(int k, int lane, Real zero, Real sign) const {
    side(kZero).set(k, lane, zero);
    side(kSignAtZero).set(k, lane, sign * kTiny);
  }

  Real reading(int k, int lane, Real g) const {
    const Real zero = side(kZero)(k, lane);
    return g == zero ? side(kSignAtZero)(k, lane) : g - zero;
  }

  // Positive before a crossing event's root, and infinite for the other events.
  Real distance(int k, int lane, Real g) const {
    const Real sign = side(kSignBeforeRoot)(k, lane);
    return sign == 0 ? kInfinity : reading(k, lane, g) * sign;
  }

  // Runs a routine with each of these lanes at its own fraction of its step.
  template <class Fraction>
  HALTODE_INLINE void run_at(Routine routine, Lanes lanes, Fraction fraction) const {
    const Entries theta = frame[kTheta], time = frame[kPointTime];
    for (int lane : each(lanes)) {
      const double own = fraction(lane);
      theta.set(0, lane, own);
      time.set(0, lane, clocks_.at(lane, own));
    }
    frame.run(routine, lanes);
  }

  // Decides whether a row starts on an event's zero. Returns 1 if it goes back from there, or -1 if
  // it goes through.
  HALTODE_NOINLINE Real settle(int k, int lane, Real g) const {
    const Entries dg = frame[kResult], f = frame[kSlope], y = frame[kPoint];
    Real slope = dg(size(), lane), of_state = 0;
    HALTODE_UNROLL
    for (int i = program().first_read; i < program().end_of_read; ++i) {
      slope += dg(i, lane) * f(i, lane);
      of_state += std::abs(dg(i, lane) * y(i, lane));
    }
    of_state = finite_or_zero(of_state);
    const Real of_time =
        finite_or_zero(std::abs(dg(size(), lane)) * (std::abs(clocks_.t[lane]) + 1));
    const Real old_side = side(kFired)(k, lane) * sign_of(side(kLastReading)(k, lane));
    Real sign = sign_of(clocks_.limit[lane] - clocks_.t[lane]) * sign_of(slope);
    if (sign == 0) sign = old_side;
    Real residual = std::abs(side(kValueAtStop)(k, lane));
    if (g * old_side < 0) residual = std::min(residual, 64 * kEpsilon * (of_state + of_time));
    const bool on_zero =
        std::abs(g) <= residual + side(kRounding)(k, lane) + 8 * kEpsilon * of_state;
    set_zero(k, lane, on_zero && g * sign <= 0 ? g : 0, on_zero * sign);
    side(kLastReading).set(k, lane, reading(k, lane, g));
    side(kFired).set(k, lane, 0);
    return on_zero * sign * old_side;
  }

  // Once a row is clear of the zero that it started on, its events are read as they are.
  HALTODE_INLINE void leave_zero(int lane) {
    bool remains = false;
    HALTODE_UNROLL
    for (int k = 0; k < event_count(); ++k) {
      const Real g = frame[kEventsAtEnd](k, lane);
      const bool clear =
          g != side(kZero)(k, lane) && sign_of(g) == sign_of(side(kLastReading)(k, lane));
      if (clear) set_zero(k, lane, 0, 0);
      remains |= !clear;
    }
    if (!remains) started_on_zero_ &= ~only(lane);
  }

  // Looks for each lane's first crossing, and returns those that have one.
  HALTODE_NOINLINE Lanes search(Lanes lanes) {
    Search searches[kMostLanes];
    for (int lane : each(lanes)) {
      searches[lane].low[0] = 0;
      roots_[lane].high = kEndless;
    }
    Lanes crossed = 0;
    while (true) {
      for (int lane : each(lanes)) {
        if (inspect(lane, searches[lane])) crossed |= only(lane);
        if (!go_to_next_near_miss(searches[lane], roots_[lane])) lanes &= ~only(lane);
      }
      if (!lanes) return crossed;
      sample_near_misses(lanes, searches);
    }
  }

  HALTODE_NOINLINE void sample_near_misses(Lanes lanes, const Search* searches) const {
    const int count = event_count();
    HALTODE_UNROLL
    for (int cell = 0; cell <= kCells; ++cell) {
      auto fraction = [&](int lane) {
        const Search& search = searches[lane];
        return search.low[search.depth] + cell * search.cell();
      };
      run_at(kEventsInStep, lanes, fraction);
      for (int lane : each(lanes)) {
        // The search goes from left to right, so the step's first reading is still in its place.
        if (fraction(lane) == 0) continue;
        frame[kSamples].from(cell * count).set_each(lane, count, [&](int k) {
          return reading(k, lane, frame[kResult](k, lane));
        });
      }
    }
  }

  // Looks through a lane's samples for a crossing before the best so far, and for near misses.
  HALTODE_NOINLINE bool inspect(int lane, Search& search) {
    const Entries samples = frame[kSamples];
    const int count = event_count();
    auto sign_before = [&](int j, int k) {
      const Real before = sign_of(samples(j * count + k, lane)),
                 after = samples((j + 1) * count + k, lane);
      return !(before * after > 0) && (before != column(k).direction || std::isnan(after)) ? before
                                                                                           : 0;
    };
    int first = kCells;
    unsigned near_misses = 0;
    HALTODE_UNROLL
    for (int k = 0; k < count; ++k) {
      HALTODE_UNROLL
      for (int j = 0; j < kCells; ++j) first = sign_before(j, k) != 0 ? std::min(first, j) : first;
      HALTODE_UNROLL
      for (int j = 0; j + 1 < kCells; ++j) {
        const Entries three = samples.from(j * count + k);
        near_misses |= is_near_miss(three(0, lane), three(count, lane), three(2 * count, lane), j)
                       << j;
      }
    }
    const bool may_go_on = search.depth == 0 || (search.depth < kDeepest && search.levels_left > 0);
    search.near_misses[search.depth] = may_go_on ? near_misses : 0;

    Root& root = roots_[lane];
    const double low = search.low[search.depth] + first * search.cell();
    if (first == kCells || low + search.cell() > root.high) return false;
    root.low = low;
    root.high = low + search.cell();
    side(kSignBeforeRoot).set_each(lane, count, [&](int k) {
      Real sign = 0;
      HALTODE_UNROLL
      for (int j = 0; j < kCells; ++j) sign += (j == first) * sign_before(j, k);
      return sign;
    });
    return true;
  }

  // Whether an event may reach zero and turn back within the cells j and j + 1.
  static bool is_near_miss(Real left, Real middle, Real right, int j) {
    const Real sign = sign_of(middle);
    left *= sign;
    middle *= sign;
    right *= sign;
    const Real bend = left - 2 * middle + right, nearest = std::min(std::min(left, middle), right);
    if (!(nearest < bend && nearest > kTiny)) return false;
    const bool turns = std::abs(right - left) < 3 * bend;
    const bool at_an_end = j == 0 ? left <= middle : j == kCells - 2 && right < middle;
    return (middle < left && middle <= right) || (turns && at_an_end);
  }

  HALTODE_INLINE bool go_to_next_near_miss(Search& search, const Root& root) const {
    for (; search.depth >= 0; --search.depth) {
      unsigned& left = search.near_misses[search.depth];
      for (int j = 0; left >> j; ++j) {
        const double low = search.low[search.depth] + j * search.cell();
        if (!(left >> j & 1) || low >= root.high) continue;
        left &= ~(1u << j);
        search.levels_left =
            search.depth == 0 ? kDeepest * kCells * event_count() : search.levels_left - 1;
        search.low[++search.depth] = low;
        return true;
      }
    }
    return false;
  }

  // The least distance of a lane's crossing events, or NaN, after they have been evaluated.
  HALTODE_INLINE double nearest(int lane) const {
    Real least = kInfinity;
    HALTODE_UNROLL
    for (int k = 0; k < event_count(); ++k) {
      const Real own = distance(k, lane, frame[kResult](k, lane));
      if (own < least || std::isnan(own)) least = own;
    }
    return least;
  }

  // Closes each bracket to the rounding of its fraction, by the Illinois method.
  HALTODE_NOINLINE void narrow(Lanes going) {
    double f_low[kMostLanes], f_high[kMostLanes], theta[kMostLanes];
    int moved[kMostLanes];  // which end moved last: -1 for the low one, and 1 for the high
    run_at(kEventsInStep, going, [&](int lane) { return roots_[lane].low; });
    for (int lane : each(going)) f_low[lane] = nearest(lane);
    run_at(kEventsInStep, going, [&](int lane) { return roots_[lane].high; });
    for (int lane : each(going)) {
      f_high[lane] = nearest(lane);
      moved[lane] = 0;
      if (f_low[lane] <= 0) roots_[lane].high = roots_[lane].low;
    }
    for (int iteration = 0; iteration < 200; ++iteration) {
      for (int lane : each(going)) {
        const double low = roots_[lane].low, high = roots_[lane].high, margin = kEpsilon * high;
        const bool closed = !(high - low > 2 * margin) | (f_high[lane] == 0);
        going &= ~(Lanes{closed} << lane);
        const double fraction = f_low[lane] / (f_low[lane] - f_high[lane]);
        const bool usable =
            fraction > (low == 0 ? 1e-6 : 1e-30) && (iteration < 12 || iteration % 2 == 0);
        const double guess = low + (usable ? fraction : 0.5) * (high - low);
        theta[lane] = std::min(std::max(guess, low + margin), high - margin);
      }
      if (!going) return;
      run_at(kEventsInStep, going, [&](int lane) { return theta[lane]; });
      for (int lane : each(going)) {
        const double value = nearest(lane);
        const int end = value > 0 ? -1 : 1;
        const double shrink = std::exchange(moved[lane], end) == end ? 0.5 : 1;
        if (end < 0) {
          roots_[lane].low = theta[lane];
          f_low[lane] = value;
          f_high[lane] *= shrink;
        } else {
          roots_[lane].high = theta[lane];
          f_high[lane] = value;
          f_low[lane] *= shrink;
        }
      }
    }
  }

  // Decides which event fired. `low` becomes the fraction at which the row's state stops.
  HALTODE_NOINLINE void choose(Lanes lanes) {
    run_at(kEventsInStep, lanes, [&](int lane) { return roots_[lane].high; });
    const Entries past = frame[kEventsAtEnd];
    past.assign(frame[kResult], event_count(), lanes);
    for (int lane : each(lanes)) {
      Root& root = roots_[lane];
      auto remaining = [&](int k) { return std::max(distance(k, lane, past(k, lane)), Real(0)); };
      Real least = remaining(0), own = distance(0, lane, past(0, lane));
      root.event = 0;
      HALTODE_UNROLL
      for (int k = 1; k < event_count(); ++k) {
        if (std::isnan(least) || remaining(k) >= least) continue;
        root.event = k;
        least = remaining(k);
        own = distance(k, lane, past(k, lane));
      }
      const EventColumn fired = column(root.event);
      // A row that carries on stops just short of the root, so no ball is under the floor.
      if (!(fired.reset >= 0 && own < 0)) root.low = root.high;
      const bool wrong_way =
          side(kSignBeforeRoot).pick(root.event, event_count(), lane) == fired.direction;
      root.status = std::isnan(own) || wrong_way ? kNonfinite : kEvent;
      side(kFired).set_each(lane, event_count(), [&](int k) {
        return column(k).owner == fired.owner && remaining(k) <= least;
      });
      // The row stops with the state at `low`, but at the time at `high`, which the frame still
      // has.
      frame[kTheta].set(0, lane, root.low);
    }
    were_reset_ |= lanes;
    frame.run(kEventsInStep, lanes);
    for (int lane : each(lanes)) {
      for_entries(event_count(), [&](int k) {
        const Real g = frame[kResult](k, lane), sign = side(kSignBeforeRoot)(k, lane);
        side(kValueAtStop).lanes(k)[lane] = g;
        side(kRounding).lanes(k)[lane] = std::abs(past(k, lane) - g);
        side(kLastReading).lanes(k)[lane] =
            distance(k, lane, g) <= 0 ? sign * kTiny : reading(k, lane, g);
      });
    }
  }

  // Takes the slope of g around each root, to see if it only grazes. Leaves kEventGradient there.
  HALTODE_NOINLINE void measure(Lanes lanes) {
    constexpr double kFar = 1.0 / 4, kNear = 1.0 / 64;
    for (int lane : each(lanes)) {
      frame[kCotangent].set_each(lane, event_count(),
                                 [&](int k) { return k == roots_[lane].event; });
    }
    // The larger slope of the two at this distance from each root.
    auto slopes_at = [&](double offset, LaneValues& slopes) __attribute__((always_inline)) {
      for (int sign = offset > 0 ? -1 : 1; sign <= 1; sign += 2) {
        run_at(kEventSlopeInStep, lanes,
               [&](int lane) { return std::clamp(roots_[lane].high + sign * offset, 0.0, 1.0); });
        for (int lane : each(lanes))
          slopes[lane] = std::max(slopes[lane], frame[kEventSlope](0, lane));
      }
    };
    LaneValues far, near, here;
    slopes_at(kFar, far);
    slopes_at(0, here);
    if (lanes & ~frame[kEventSlope].where([](Vec slope) { return slope > Real(0); })) {
      slopes_at(kNear, near);
      slopes_at(0, here);
    }
    Lanes on_zero = 0;
    for (int lane : each(lanes)) {
      Root& root = roots_[lane];
      const double uncertainty = measure_rounding(lane, here[lane]), slope = here[lane];
      const bool flat =
          slope == 0 ? 8 * near[lane] < far[lane]
                     : 8 * slope < far[lane] && slope * slope * kFar < 2 * uncertainty * far[lane];
      const bool grazes = flat && far[lane] > 8 * uncertainty;
      // However low a bounce is, it comes down.
      const bool bounced = side(kSignAtZero).pick(root.event, event_count(), lane) != 0;
      if (grazes && !bounced && root.status == kEvent) root.status = kGrazing;
      const Real past = frame[kEventsAtEnd].pick(root.event, event_count(), lane);
      if (past == 0 && slope > 0) on_zero |= only(lane);
    }
    if (on_zero) clear_of_zero(on_zero);
  }

  // Widens the offsets until g is not zero on either side. One that never is stays as it was.
  // Where g adds a large constant, as y + 273 - c does, it is zero for many roundings of y.
  HALTODE_NOINLINE void clear_of_zero(const Lanes lanes) {
    const Entries offset = frame[kSurfaceOffset], point = frame[kPoint], time = frame[kPointTime];
    auto move_by = [&](Real factor, Lanes which) {
      for (int lane : each(which)) {
        point.set_each(lane, size(),
                       [&](int i) { return point(i, lane) + factor * offset(i, lane); });
        time.set(0, lane, time(0, lane) + factor * offset(size(), lane));
      }
    };
    Lanes on_zero = lanes;
    Real position = 0;  // of the point, in offsets from the root
    for (Real scale = 1; on_zero; scale *= kWidening) {
      const double share = kRoundingsOffTheSurface * kEpsilon * scale;
      if (share * share * share >= kEpsilon) break;
      Lanes clear = on_zero;
      for (int sign = -1; sign <= 1; sign += 2) {
        move_by(sign * scale - position, on_zero);
        position = sign * scale;
        frame.run(kEventsAtPoint, on_zero);
        for (int lane : each(on_zero)) {
          const Real g = frame[kResult].pick(roots_[lane].event, event_count(), lane);
          if (g == 0) clear &= ~only(lane);
        }
      }
      for (int lane : each(clear))
        offset.set_each(lane, size() + 1, [&](int i) { return scale * offset(i, lane); });
      on_zero &= ~clear;
    }
    run_at(kEventsInStep, lanes, [&](int lane) { return roots_[lane].high; });
  }

  // Sets a root's tolerance, and its offset to the side that the row came from. Returns the error
  // that g may have there.
  HALTODE_INLINE double measure_rounding(int lane, double slope) {
    const Root& root = roots_[lane];
    const Entries dg = frame[kEventGradient];
    const int first = program().first_read, end = program().end_of_read,
              terms = program().dense_terms;
    const Real t = frame[kPointTime](0, lane),
               length = std::abs(clocks_.end[lane] - clocks_.t[lane]);
    const Real sign = side(kSignBeforeRoot).pick(root.event, event_count(), lane);
    frame[kSurfaceOffset].set_each(lane, size() + 1, [&](int i) {
      Real size_here = i == size() ? std::abs(t) + root.high * length : 0;
      if (i < size() && (i < first || i >= end)) return Real(0);
      HALTODE_UNROLL
      for (int j = terms - 1; i < size() && j >= 0; --j) {
        size_here = size_here * root.high + (1 + j) * std::abs(frame[kDense](i * terms + j, lane));
      }
      return sign * sign_of(dg(i, lane)) * (kRoundingsOffTheSurface * kEpsilon * size_here + kTiny);
    });
    const Real rtol = std::max<Real>(settings().rtol, kEpsilon);
    double uncertainty = kEpsilon * std::abs(dg(size(), lane) * t), resolution = 0;
    HALTODE_UNROLL
    for (int i = first; i < end; ++i) {
      const Real y = std::abs(frame[kPoint](i, lane)), steepness = std::abs(dg(i, lane));
      uncertainty += steepness * (solve().atol[program().atol_count > 1 ? i : 0] + rtol * y);
      resolution += kEpsilon * steepness * y;
    }
    root_tolerance_[lane] = resolution > 0 ? length * resolution / slope : 0;
    return uncertainty;
  }

  Lanes started_on_zero_ = 0;  // Some event may have a kZero.
  Lanes were_reset_ = 0;       // Some event has fired, and the row has not started again.
};
