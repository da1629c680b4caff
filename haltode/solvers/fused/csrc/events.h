// Noticing that a tile's steps have crossed events, and locating the roots. The reference is
// core/events.py, which gives the reasons. Each lane has its own logic, and the event function is
// evaluated for all of them at once.
#pragma once

#include "frame.h"
#include "solve.h"

// Where a lane's step meets an event.
struct Root {
  double low, high;  // the fractions of the step just short of it and just past it
  int event;
  Status status;
};

// A threshold is the root of one polynomial, found by Newton's method inside a bracket.
HALTODE_NOINLINE inline Root locate_threshold(const DenseOutput& dense, int column, double threshold, int lane) {
  double c[kMostDegree + 1] = {}, total = -threshold;
  for (int j = 0; j < dense.terms; ++j) total += c[j] = dense.coefficients(column * dense.terms + j, lane);
  c[0] -= threshold;
  double low = 0, high = 1, theta = c[0] < total ? std::clamp(c[0] / (c[0] - total), 0.0, 1.0) : 1;
  for (int iteration = 0; iteration < 200; ++iteration) {
    double g = 0, slope = 0;
    for (int j = dense.terms - 1; j >= 0; --j) slope = slope * theta + g, g = g * theta + c[j];
    (g < 0 ? low : high) = theta;
    const double newton = theta - g / slope, previous = theta;
    theta = low <= newton && newton <= high ? newton : (low + high) / 2;
    if (std::abs(theta - previous) <= 4 * kEpsilon * theta) break;
  }
  return {theta, theta, 0, kEvent};
}

class Events {
 public:
  HALTODE_NOINLINE Events(const Solve& solve, const Clocks& clocks, const DenseOutput& dense)
      : nudge(solve.size + 1, solve.vectors), gradient(solve.size + 1, solve.vectors), solve_(solve), clocks_(clocks),
        dense_(dense), columns_(solve.program.events), count_(columns_.size()), size_(solve.size),
        value_(solve.program.functions[Program::kEvents].value, solve.arguments, solve.vectors),
        pullback_(solve.program.functions[Program::kEvents].pullback, solve.arguments, solve.vectors),
        samples_((kCells + 1) * count_, solve.vectors), at_end_(count_, solve.vectors), velocity_(size_, solve.vectors),
        sides_(solve.lanes() * count_), searches_(solve.lanes()) {}

  void bind(int lane, int64_t row) {
    value_.bind(lane, row), pullback_.bind(lane, row);
    std::fill_n(sides(lane), count_, Side{});
    rebounded[lane] = false;
  }

  // Learns the sides of rows that are new or whose state has just been changed, at the state y with derivative
  // f. Returns the lanes whose event is NaN. Those in `nudged` start on an event, and have a `nudge`.
  HALTODE_NOINLINE Lanes begin(Lanes lanes, Entries y, Entries f, const LaneValues& onwards, Lanes& nudged) {
    for (Frame* frame : {&value_, &pullback_}) {
      frame->y.assign(y, size_);
      for (int lane : each(lanes)) frame->t(0, lane) = clocks_.t[lane];
    }
    value_.run(kPrimal, lanes);
    Lanes broken = 0, was_reset = 0;
    Real turn[kMostLanes] = {};  // 1 going back, -1 going through, 0 if off the event
    for (int lane : each(lanes)) {
      if (std::any_of(sides(lane), sides(lane) + count_, [](const Side& s) { return s.fired; })) was_reset |= only(lane);
    }
    for (int k = 0; k < count_; ++k) {
      Lanes doubtful = 0;
      for (int lane : each(lanes)) {
        Side& side = sides(lane)[k];
        const Real g = value_.result(k, lane);
        if (std::isnan(g)) broken |= only(lane);
        if (side.fired) doubtful |= only(lane);
        if (side.fired || ((was_reset & only(lane)) && g == side.at_stop)) continue;
        side.last = g, side.offset = side.heading = 0;
        if (g == 0) doubtful |= only(lane);
      }
      if (!doubtful) continue;
      pullback_.cotangent.clear(count_);
      for (int lane : each(doubtful)) pullback_.cotangent(k, lane) = 1;
      differentiate(doubtful);
      for (int lane : each(doubtful)) turn[lane] += settle(sides(lane)[k], value_.result(k, lane), lane, f, onwards[lane]);
    }
    for (int lane : each(was_reset)) {
      rebounded[lane] = turn[lane] > 0;
      if (turn[lane] != 0) nudged |= only(lane);
      for (int i = 0; i <= size_; ++i) nudge(i, lane) *= sign_of(turn[lane]);
    }
    return broken;
  }

  // Those of these accepted steps, which end at `y1`, that have an event. Each gets its `roots`.
  HALTODE_NOINLINE Lanes find(Lanes lanes, Entries y1, Root* roots) {
    sample_steps(lanes, y1);
    Lanes crossed = 0, searching = lanes & may_reach_zero();
    for (int lane : each(searching)) {
      Search& search = searches_[lane];
      search.current = {0, 1, 0}, search.next = 0, search.dips.clear(), search.first_readings.clear();
      roots[lane].high = kEndless;
    }
    while (searching) {
      for (int lane : each(searching)) {
        if (inspect(lane, roots[lane])) crossed |= only(lane);
        if (!take_next_dip(lane, roots[lane])) searching &= ~only(lane);
      }
      if (searching) sample_dips(searching);
    }
    for (int lane : each(lanes & ~crossed)) {
      for (int k = 0; k < count_; ++k) {
        Side& side = sides(lane)[k];
        const Real g = at_end_(k, lane);
        if (g != side.offset && sign_of(g) == sign_of(side.last)) side.offset = side.heading = 0;
      }
    }
    if (crossed) narrow(crossed, roots), choose(crossed, roots), measure(crossed, roots);
    return crossed;
  }

  // For lanes at a root: the shift of [y, t] to the side that they came from, and dg/dy and dg/dt.
  const Array nudge, gradient;
  double blur[kMostLanes] = {};     // how long g takes there to change by the rounding error of the state
  bool rebounded[kMostLanes] = {};  // The last reset sent the row back to the side that it came from.

 private:
  static constexpr int kCells = 8, kDeepest = 12;

  // As in `EventSides`, for one event of one row.
  struct Side {
    Real last = 0, offset = 0, heading = 0, at_stop = 0, rounding = 0;
    Real crossing = 0;  // its sign before the bracket, if it crosses in that; or else 0
    bool fired = false;

    Real read(Real g) const { return g == offset ? heading : g - offset; }
    // Positive before a crossing event's root, and infinite for the other events.
    Real distance(Real g) const { return crossing == 0 ? kInfinity : read(g) * crossing; }
  };

  struct Interval {
    double low, width;
    int depth;
  };

  // The parts of a lane's step that are to be sampled more finely, and each one's first readings.
  struct Search {
    Interval current;
    std::vector<Interval> dips;
    std::vector<Real> first_readings;
    size_t next;
  };

  Side* sides(int lane) { return &sides_[lane * count_]; }
  static Real finite_or_zero(Real x) { return std::isfinite(x) ? x : 0; }

  void differentiate(Lanes lanes) { pullback_.run({kPrimal, kCommon, kState}, lanes); }

  // Puts each of these lanes of a frame at its own fraction of its step.
  template <class Fraction>
  void place(Frame& frame, Lanes lanes, Fraction fraction) {
    for (int lane : each(lanes)) {
      const double theta = fraction(lane);
      theta_[lane] = theta, frame.t(0, lane) = clocks_.at(lane, theta);
    }
    dense_.evaluate(theta_, value_.routine.first_read, value_.routine.end_of_read, frame.y);
  }

  template <class Fraction>
  void evaluate(Lanes lanes, Fraction fraction) {
    place(value_, lanes, fraction), value_.run(kPrimal, lanes);
  }

  // Decides whether a row starts on an event's zero. Returns 1 if it goes back from there, or -1 if through.
  Real settle(Side& side, Real g, int lane, Entries f, Real onwards) {
    const Entries dg = pullback_.result;
    Real slope = dg(size_, lane), of_state = 0;
    for (int i = value_.routine.first_read; i < value_.routine.end_of_read; ++i) {
      slope += dg(i, lane) * f(i, lane), of_state += std::abs(dg(i, lane) * pullback_.y(i, lane));
    }
    of_state = finite_or_zero(of_state);
    const Real of_time = finite_or_zero(std::abs(dg(size_, lane)) * (std::abs(clocks_.t[lane]) + 1));
    const Real old_side = side.fired ? sign_of(side.last) : 0;
    Real sign = onwards * sign_of(slope), residual = std::abs(side.at_stop);
    if (sign == 0) sign = old_side;
    if (g * old_side < 0) residual = std::min(residual, 64 * kEpsilon * (of_state + of_time));
    const bool on_zero = std::abs(g) <= residual + side.rounding + 8 * kEpsilon * of_state;
    side.offset = on_zero && g * sign <= 0 ? g : 0, side.heading = on_zero * sign * kTiny;
    side.last = side.read(g), side.fired = false;
    return on_zero * sign * old_side;
  }

  // Reads the events at the ends of the cells of each lane's step.
  HALTODE_NOINLINE void sample_steps(Lanes lanes, Entries y1) {
    for (int cell = 1; cell <= kCells; ++cell) {
      std::fill_n(theta_.vectors, solve_.vectors, splat(Real(cell) / kCells));
      if (cell == kCells) value_.y.assign(y1, value_.routine.end_of_read);  // exactly where the next step starts
      else dense_.evaluate(theta_, value_.routine.first_read, value_.routine.end_of_read, value_.y);
      if (value_.routine.reads_time) clocks_.times(double(cell) / kCells, value_.t);
      value_.run(kPrimal, lanes), samples_.from(cell * count_).assign(value_.result, count_);
    }
    at_end_.assign(value_.result, count_), read_samples(lanes);
    for (int lane : each(lanes)) {
      for (int k = 0; k < count_; ++k) samples_(k, lane) = std::exchange(sides(lane)[k].last, samples_(kCells * count_ + k, lane));
    }
  }

  // The same for each lane's current interval.
  HALTODE_NOINLINE void sample_dips(Lanes lanes) {
    for (int cell = 1; cell <= kCells; ++cell) {
      evaluate(lanes, [&](int lane) { return searches_[lane].current.low + searches_[lane].current.width * cell / kCells; });
      samples_.from(cell * count_).assign(value_.result, count_);
    }
    read_samples(lanes);
  }

  void read_samples(Lanes lanes) {
    for (int lane : each(lanes)) {
      for (int k = 0; k < count_; ++k) {
        const Side& side = sides(lane)[k];
        for (int cell = 1; (side.offset != 0 || side.heading != 0) && cell <= kCells; ++cell) {
          samples_(cell * count_ + k, lane) = side.read(samples_(cell * count_ + k, lane));
        }
      }
    }
  }

  // The lanes whose samples are worth a closer look: they change sign, or bend by more than their size.
  HALTODE_NOINLINE Lanes may_reach_zero() const {
    LaneValues doubt;
    for (int v = 0; v < solve_.vectors; ++v) {
      Mask clear = Vec{} == Vec{};
      for (int k = 0; k < count_; ++k) {
        const Vec side = samples_[k][v] < Real(0) ? splat(-1) : splat(1);
        auto height = [&](int j) { return samples_[j * count_ + k][v] * side; };
        for (int j = 0; j + 1 < kCells; ++j) {
          const Vec bend = at_least(height(j) - Real(2) * height(j + 1) + height(j + 2), Vec{});
          clear &= (height(j) > bend) & (height(j + 1) > bend) & (height(j + 2) > bend);
        }
      }
      doubt.vectors[v] = clear ? Vec{} : splat(1);
    }
    return lanes_where(solve_.lanes(), [&](size_t lane) { return doubt[lane] != 0; });
  }

  // Looks through a lane's samples for a crossing before the best so far, and for dips towards zero.
  HALTODE_NOINLINE bool inspect(int lane, Root& root) {
    Search& search = searches_[lane];
    const double low = search.current.low, cell = search.current.width / kCells;
    auto reading = [&](int j, int k) { return samples_(j * count_ + k, lane); };
    auto crossing = [&](int j, int k) {
      const Real before = sign_of(reading(j, k)), after = reading(j + 1, k);
      return !(before * after > 0) && (before != columns_[k].direction || std::isnan(after)) ? before : 0;
    };
    int first = kCells;
    unsigned dips = 0;
    for (int k = 0; k < count_; ++k) {
      for (int j = 0; j < first; ++j) {
        if (crossing(j, k) != 0) first = j;
      }
      for (int j = 0; j + 1 < kCells; ++j) dips |= is_dip(reading(j, k), reading(j + 1, k), reading(j + 2, k), j) << j;
    }
    // Noise around zero could dip without end.
    for (int j = 0; dips >> j && search.current.depth < kDeepest; ++j) {
      if (!(dips >> j & 1) || search.dips.size() >= size_t(kDeepest * kCells) * count_) continue;
      search.dips.push_back({low + j * cell, 2 * cell, search.current.depth + 1});
      for (int k = 0; k < count_; ++k) search.first_readings.push_back(reading(j, k));
    }
    if (first == kCells || low + (first + 1) * cell > root.high) return false;
    root.low = low + first * cell, root.high = root.low + cell;
    for (int k = 0; k < count_; ++k) sides(lane)[k].crossing = crossing(first, k);
    return true;
  }

  // Whether an event may reach zero and turn back within the cells j and j + 1.
  static bool is_dip(Real left, Real middle, Real right, int j) {
    const Real side = sign_of(middle);
    left *= side, middle *= side, right *= side;
    const Real bend = left - 2 * middle + right, nearest = std::min(std::min(left, middle), right);
    if (!(nearest < bend && nearest > kTiny)) return false;
    const bool turns = std::abs(right - left) < 3 * bend;
    return (middle < left && middle <= right) || (turns && (j == 0 ? left <= middle : j == kCells - 2 && right < middle));
  }

  bool take_next_dip(int lane, const Root& root) {
    Search& search = searches_[lane];
    while (search.next < search.dips.size() && search.dips[search.next].low >= root.high) ++search.next;
    if (search.next == search.dips.size()) return false;
    samples_.set_lane(lane, &search.first_readings[search.next * count_], count_);
    search.current = search.dips[search.next++];
    return true;
  }

  // The least distance of a lane's crossing events, or NaN, after the value has run.
  double nearest(int lane) {
    Real least = kInfinity;
    for (int k = 0; k < count_; ++k) {
      const Real distance = sides(lane)[k].distance(value_.result(k, lane));
      if (distance < least || std::isnan(distance)) least = distance;
    }
    return least;
  }

  // Closes each bracket to the rounding of its fraction, by the Illinois method.
  HALTODE_NOINLINE void narrow(Lanes going, Root* roots) {
    double f_low[kMostLanes], f_high[kMostLanes], theta[kMostLanes];
    int moved[kMostLanes] = {};  // which end moved last: -1 for the low one, and 1 for the high
    evaluate(going, [&](int lane) { return roots[lane].low; });
    for (int lane : each(going)) f_low[lane] = nearest(lane);
    evaluate(going, [&](int lane) { return roots[lane].high; });
    for (int lane : each(going)) {
      f_high[lane] = nearest(lane);
      if (f_low[lane] <= 0) roots[lane].high = roots[lane].low;
    }
    for (int iteration = 0; iteration < 200; ++iteration) {
      for (int lane : each(going)) {
        const double low = roots[lane].low, high = roots[lane].high, margin = kEpsilon * high;
        if (!(high - low > 2 * margin) || f_high[lane] == 0) {
          going &= ~only(lane);
          continue;
        }
        const double fraction = f_low[lane] / (f_low[lane] - f_high[lane]);
        const bool usable = fraction > (low == 0 ? 1e-6 : 1e-30) && (iteration < 12 || iteration % 2 == 0);
        theta[lane] = std::min(std::max(low + (usable ? fraction : 0.5) * (high - low), low + margin), high - margin);
      }
      if (!going) return;
      evaluate(going, [&](int lane) { return theta[lane]; });
      for (int lane : each(going)) {
        const double value = nearest(lane);
        const int end = value > 0 ? -1 : 1;
        if (end == moved[lane]) (end < 0 ? f_high : f_low)[lane] /= 2;
        (end < 0 ? f_low : f_high)[lane] = value, (end < 0 ? roots[lane].low : roots[lane].high) = theta[lane];
        moved[lane] = end;
      }
    }
  }

  // Decides which event fired. `low` becomes the fraction at which the row's state stops.
  HALTODE_NOINLINE void choose(Lanes lanes, Root* roots) {
    evaluate(lanes, [&](int lane) { return roots[lane].high; });
    at_end_.assign(value_.result, count_);
    for (int lane : each(lanes)) {
      Root& root = roots[lane];
      Side* all = sides(lane);
      auto distance = [&](int k) { return std::max(all[k].distance(at_end_(k, lane)), Real(0)); };
      root.event = 0;
      for (int k = 1; k < count_ && !std::isnan(distance(root.event)); ++k) {
        if (!(distance(k) >= distance(root.event))) root.event = k;
      }
      const EventColumn& column = columns_[root.event];
      const Real own = all[root.event].distance(at_end_(root.event, lane));
      // A row that carries on stops just short of the root, so no ball is under the floor.
      if (!(column.reset >= 0 && own < 0)) root.low = root.high;
      root.status = std::isnan(own) || all[root.event].crossing == column.direction ? kNonfinite : kEvent;
      for (int k = 0; k < count_; ++k) all[k].fired = columns_[k].owner == column.owner && distance(k) <= distance(root.event);
    }
    // The row stops with the state at `low`, but at the time at `high`, which the frame still has.
    for (int lane : each(lanes)) theta_[lane] = roots[lane].low;
    dense_.evaluate(theta_, value_.routine.first_read, value_.routine.end_of_read, value_.y), value_.run(kPrimal, lanes);
    for (int lane : each(lanes)) {
      for (int k = 0; k < count_; ++k) {
        Side& side = sides(lane)[k];
        side.at_stop = value_.result(k, lane), side.rounding = std::abs(at_end_(k, lane) - side.at_stop);
        side.last = side.distance(side.at_stop) <= 0 ? side.crossing * kTiny : side.read(side.at_stop);
      }
    }
  }

  // Takes the slope of g around each root, to see if it only grazes, and sets the public members.
  HALTODE_NOINLINE void measure(Lanes lanes, Root* roots) {
    constexpr double kFar = 1.0 / 4, kNear = 1.0 / 64, offsets[] = {-kFar, kFar, -kNear, kNear, 0};
    const int first = value_.routine.first_read, end = value_.routine.end_of_read, vectors = solve_.vectors;
    const Entries dg = pullback_.result;
    LaneValues length, slopes[5];
    pullback_.cotangent.clear(count_);
    for (int lane : each(lanes)) pullback_.cotangent(roots[lane].event, lane) = 1, length[lane] = clocks_.end[lane] - clocks_.t[lane];
    for (int probe = 0; probe < 5; ++probe) {
      place(pullback_, lanes, [&](int lane) { return std::clamp(roots[lane].high + offsets[probe], 0.0, 1.0); });
      differentiate(lanes);
      dense_.derivative(theta_, first, end, velocity_);
      for (int v = 0; v < vectors; ++v) {
        Vec slope = dg[size_][v] * length.vectors[v];
        for (int i = first; i < end; ++i) slope += dg[i][v] * velocity_[i][v];
        slopes[probe].vectors[v] = slope == slope ? magnitude(slope) : Vec{};
      }
    }
    gradient.assign(dg, size_ + 1);
    for (int lane : each(lanes)) {
      Root& root = roots[lane];
      const Side& side = sides(lane)[root.event];
      const Real t = pullback_.t(0, lane), rtol = std::max<Real>(solve_.problem.rtol, kEpsilon);
      auto nudge_by = [&](int i, Real size) { nudge(i, lane) = side.crossing * sign_of(dg(i, lane)) * (4 * kEpsilon * size + kTiny); };
      nudge_by(size_, std::abs(t) + root.high * std::abs(length[lane]));
      double uncertainty = kEpsilon * std::abs(dg(size_, lane) * t), resolution = 0;
      for (int i = first; i < end; ++i) {
        const Real y = std::abs(pullback_.y(i, lane)), slope = std::abs(dg(i, lane));
        uncertainty += slope * (solve_.problem.atol[i] + rtol * y), resolution += kEpsilon * slope * y;
        Real size = 0;
        for (int j = dense_.terms - 1; j >= 0; --j) size = size * root.high + (1 + j) * std::abs(dense_.coefficients(i * dense_.terms + j, lane));
        nudge_by(i, size);
      }
      const double slope = slopes[4][lane], far = std::max(slopes[0][lane], slopes[1][lane]);
      blur[lane] = resolution > 0 ? std::abs(length[lane]) * resolution / slope : 0;
      const bool flat = slope == 0 ? 8 * std::max(slopes[2][lane], slopes[3][lane]) < far
                                   : 8 * slope < far && slope * slope * kFar < 2 * uncertainty * far;
      const bool grazes = flat && far > 8 * uncertainty;
      // However low a bounce is, it comes down.
      if (grazes && side.heading == 0 && root.status == kEvent) root.status = kGrazing;
    }
  }

  const Solve& solve_;
  const Clocks& clocks_;
  const DenseOutput& dense_;
  const std::vector<EventColumn>& columns_;
  const Known<Model::kEventColumns> count_;
  const StateSize size_;
  Frame value_, pullback_;
  const Array samples_, at_end_, velocity_;
  LaneValues theta_;
  std::vector<Side> sides_;
  std::vector<Search> searches_;
};
