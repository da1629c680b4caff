// The forward pass of one thread. Each lane has a row with its own clock and step size, which goes
// through all its segments and then gives its place to the next row of the batch. The references
// are core/integrate.py and solvers/batched.
#pragma once

#include "events.h"
#include "stepper.h"

// Where a forward pass puts its results. api.h describes them.
struct Outputs {
  Results results;
  int64_t* counts;
};

class ForwardTile {
  friend Stepper<StateSize>;

 public:
  HALTODE_NOINLINE ForwardTile(const Solve& solve, Arena& arena, const Outputs& outputs)
      : solve_(solve), problem_(solve.problem), method_(solve.method), arena_(arena), outputs_(outputs),
        size_(solve.size), x_size_(solve.x_size), intake_(solve, problem_.dt ? 1 : 2),
        stepper_(method_, size_, x_size_, solve.vectors), dense_(method_.degree, size_, solve.vectors),
        field_(solve.program.functions[Program::kField].value, solve.arguments, solve.vectors),
        state_(size_, solve.vectors), velocity_(size_, solve.vectors) {
    const std::vector<Function>& functions = solve.program.functions;
    stepper_.tolerance = {problem_.atol, solve.program.norm_weights.data(), {}, Real(problem_.rtol), size_};
    std::fill_n(stepper_.tolerance.lane_atol.vectors, solve.vectors, splat(1));
    if (method_.implicit) pullback_ = std::make_unique<Frame>(functions[Program::kField].pullback, solve.arguments, solve.vectors);
    if (kMayHaveEvents && !solve.program.events.empty()) events_ = std::make_unique<Events>(solve, clocks_, dense_);
    for (size_t i = Program::kEvents + 1; i < functions.size(); ++i) {
      changes_.push_back(std::make_unique<Frame>(functions[i].value, solve.arguments, solve.vectors));
    }
  }

  // Solves rows until `next`, which the threads share, is past the batch. False if time ran out first.
  bool run(std::atomic<int64_t>& next, Deadline deadline) {
    while (!deadline.passed()) {
      if (more_rows_) admit(next);
      if (at_impulse_) apply_impulses();
      if (starting_) start_segments();
      if (going_ && !at_impulse_) step();
      if (!more_rows_ && !going_ && !starting_ && !at_impulse_) return true;
    }
    return false;
  }

 private:
  struct Row {
    int64_t index;
    double direction, segment_start = 0;
    int64_t evaluations = 0;  // other than one for each stage of an attempt
    int64_t resets = 0;
    int64_t next_save = 0, next_jump = 0;
    Segment* segment = nullptr;
    const Reset* last_reset = nullptr;
  };

  // Emitted code for a model without events leaves theirs out.
  static constexpr bool kMayHaveEvents = !Model::kEmitted || Model::kEventColumns > 0;
  bool has_events() const { return kMayHaveEvents && events_; }

  Entries stage_state() { return field_.y; }

  void evaluate(Lanes lanes, double c, bool, Entries out) {
    if (field_.routine.reads_time) clocks_.stage_times(c, field_.t);
    field_.run(kPrimal, lanes);
    out.assign(field_.result, size_);
  }

  void jacobian(Lanes lanes, Entries out) {
    Frame& frame = *pullback_;
    frame.y.assign(stepper_.y, x_size_), clocks_.stage_times(0, frame.t);
    frame.run(kPrimal, lanes);
    for (int i = 0; i < size_; ++i) {
      std::fill_n(frame.cotangent[i], solve_.vectors, splat(1));
      frame.run({kCommon, kState}, lanes);
      out.from(i * x_size_).assign(frame.result, x_size_);
      frame.cotangent.from(i).clear(1);
    }
  }

  HALTODE_NOINLINE void admit(std::atomic<int64_t>& next) {
    const Lanes idle = intake_.lanes(going_ | starting_ | at_impulse_);
    if (!idle) return;
    int64_t index = next.fetch_add(how_many(idle));
    for (int lane : each(idle)) {
      if (index >= problem_.batch) break;
      const double t0 = clocks_.t[lane] = problem_.t0[index];
      rows_[lane] = {index, problem_.t1[index] < t0 ? -1.0 : 1.0};
      clocks_.h[lane] = problem_.dt, attempts_[lane] = steps_[lane] = 0;
      const int given = solve_.program.part_sizes[0];
      stepper_.y.set_lane(lane, &problem_.y0[index * given], given);
      for (int i = given; i < size_; ++i) stepper_.y(i, lane) = 0;
      field_.bind(lane, index);
      if (pullback_) pullback_->bind(lane, index);
      if (has_events()) events_->bind(lane, index);
      starting_ |= only(lane), new_rows_ |= only(lane), ++index;
    }
    more_rows_ = index < problem_.batch;
  }

  Impulse next_impulse(const Row& row) const { return problem_.impulse_at(problem_.jumps.place(row.index, row.next_jump)); }

  // An impulse stays a row's next jump until it has been applied, so it may end a segment of no length.
  bool impulse_is_due(const Row& row, double key) const {
    if (problem_.impulse_count == 0 || row.next_jump == problem_.jumps.count) return false;
    return problem_.jumps.key(row.index, row.next_jump) == key && next_impulse(row).function >= 0;
  }

  // Finds where a lane's segment ends at the latest, and the times that its field may see.
  void plan_segment(int lane) {
    Row& row = rows_[lane];
    const Schedule& jumps = problem_.jumps;
    row.segment_start = clocks_.end[lane] = clocks_.t[lane], clocks_.limit[lane] = problem_.t1[row.index];
    clocks_.earliest[lane] = -kInfinity, clocks_.latest[lane] = kInfinity;
    if (jumps.count == 0) return;
    const double now = row.segment_start * row.direction;
    while (row.next_jump < jumps.count && jumps.key(row.index, row.next_jump) <= now && !impulse_is_due(row, now)) ++row.next_jump;
    const double before = row.direction * (row.next_jump > 0 ? jumps.key(row.index, row.next_jump - 1) : -kEndless);
    const double after = row.direction * (row.next_jump < jumps.count ? jumps.key(row.index, row.next_jump) : kEndless);
    if ((clocks_.limit[lane] - after) * row.direction > 0) clocks_.limit[lane] = after;
    // On a jump the field could take either side, so it is shown a time just inside the segment.
    auto inside = [](double end, Real inwards) {
      constexpr double most = std::numeric_limits<Real>::max();
      const Real rounded = std::clamp(end, -most, most);
      return rounded + inwards * (2 * kEpsilon * std::abs(rounded) + kTiny);
    };
    clocks_.earliest[lane] = inside(std::min(before, after), 1), clocks_.latest[lane] = inside(std::max(before, after), -1);
    // Where the state's type has no time between two jumps, the field sees the side before them.
    if (row.direction < 0) clocks_.latest[lane] = std::max(clocks_.latest[lane], clocks_.earliest[lane]);
  }

  // Gives the rows that are new, or have just passed a jump, an impulse or a reset, their first stage and step.
  HALTODE_NOINLINE void start_segments() {
    const Lanes lanes = std::exchange(starting_, 0), new_rows = std::exchange(new_rows_, 0);
    const Entries y = stepper_.y, f = stepper_.k(0);
    for (int lane : each(lanes)) plan_segment(lane), ++rows_[lane].evaluations;
    field_.y.assign(y, x_size_), evaluate(lanes, 0, false, velocity_);
    f.assign(velocity_, size_, lanes);
    const LaneValues of_y = y.nan_unless_finite(size_), of_f = f.nan_unless_finite(size_);
    Lanes broken = 0, nudged = 0;
    if (const Lanes changed = new_rows | std::exchange(just_changed_, 0); has_events() && changed) {
      LaneValues onwards;
      for (int lane : each(changed)) onwards[lane] = sign_of(clocks_.limit[lane] - clocks_.t[lane]);
      broken = events_->begin(changed, y, f, onwards, nudged);
    }
    if (nudged) {
      for (int lane : each(nudged)) field_.t(0, lane) = clocks_.t[lane], ++rows_[lane].evaluations;
      evaluate_off_surface(nudged, y), f.assign(field_.result, size_, nudged);
    }
    going_ |= lanes;
    Lanes without_step = 0;
    for (int lane : each(lanes)) {
      Row& row = rows_[lane];
      if (solve_.record) open_segment(lane);
      // A time before t0 does not move the state. One just before a reset counts as that reset's time.
      const double now = clocks_.t[lane] * row.direction;
      while (save_is_due(row, now, true)) save(lane, y, next_key(row) < problem_.t0[row.index] * row.direction ? nullptr : &f);
      if ((broken & only(lane)) || of_y[lane] + of_f[lane] != 0) retire(lane, kNonfinite, -1);
      else if (clocks_.t[lane] == clocks_.limit[lane]) land(lane, f);
      else if (!method_.adaptive()) clocks_.h[lane] = problem_.dt;
      else if (clocks_.h[lane] == 0) without_step |= only(lane);
      else if (!(new_rows & only(lane))) clocks_.h[lane] = std::max(clocks_.h[lane], 100 * shortest_step(clocks_.t[lane]));
      clocks_.h[lane] = std::min(clocks_.h[lane], problem_.dt_max);
    }
    if (without_step) choose_first_steps(without_step);
  }

  // The field at `y` and the frame's time, each shifted by the events' nudge.
  void evaluate_off_surface(Lanes lanes, Entries y) {
    for (int v = 0; v < solve_.vectors; ++v) {
      for (int i = 0; i < x_size_; ++i) field_.y[i][v] = has_events() ? y[i][v] + events_->nudge[i][v] : y[i][v];
      if (has_events()) field_.t[0][v] += events_->nudge[size_][v];
    }
    clocks_.confine(field_.t), field_.run(kPrimal, lanes);
  }

  // As `StepController.initial_step`.
  HALTODE_NOINLINE void choose_first_steps(Lanes lanes) {
    const Entries y = stepper_.y, f = stepper_.k(0);
    auto norm = [&](auto entry) {
      LaneValues out;
      for (int v = 0; v < solve_.vectors; ++v) {
        Vec sum{};
        for (int i = 0; i < size_; ++i) {
          const Vec scaled = entry(i, v) / (solve_.problem.atol[i] + Real(problem_.rtol) * magnitude(y[i][v]));
          sum += scaled * scaled;
        }
        out.vectors[v] = square_root(sum / Real(size_));
      }
      return out;
    };
    const LaneValues size = norm([&](int i, int v) { return y[i][v]; }), speed = norm([&](int i, int v) { return f[i][v]; });
    LaneValues trial;
    for (int lane : each(lanes)) {
      Row& row = rows_[lane];
      clocks_.h[lane] = size[lane] < 1e-5 || speed[lane] < 1e-5 ? 1e-6 : 0.01 * size[lane] / speed[lane];
      clocks_.h[lane] = std::min(clocks_.h[lane], std::abs(clocks_.limit[lane] - clocks_.t[lane]));
      trial[lane] = row.direction * clocks_.h[lane], clocks_.end[lane] = clocks_.t[lane] + row.direction * clocks_.h[lane];
    }
    for (int i = 0; i < x_size_; ++i) {
      for (int v = 0; v < solve_.vectors; ++v) field_.y[i][v] = y[i][v] + trial.vectors[v] * f[i][v];
    }
    evaluate(lanes, 1, false, velocity_);
    LaneValues guess = norm([&](int i, int v) { return velocity_[i][v] - f[i][v]; });
    for (int v = 0; v < solve_.vectors; ++v) {
      const Vec acceleration = guess.vectors[v] / magnitude(trial.vectors[v]);
      const Vec change = at_least(acceleration, speed.vectors[v]);
      const Vec time_scale = at_least(speed.vectors[v], square_root(acceleration)) / acceleration;
      guess.vectors[v] = at_most(exponential(logarithm(Real(10) / change) / Real(method_.order)), Real(0.5) * time_scale);
    }
    for (int lane : each(lanes)) {
      Row& row = rows_[lane];
      const double h = std::min<double>(guess[lane], 1000 * clocks_.h[lane]);
      clocks_.h[lane] = std::min(std::max(h > 0 ? h : 1e-6, 100 * shortest_step(clocks_.t[lane])), problem_.dt_max);
      ++row.evaluations;
    }
  }

  // A step stretches to the limit rather than leave a sliver.
  void plan_steps() {
    const double rounding = 1 + 1e-9, stretch = method_.adaptive() ? 1.05 : rounding, longest = rounding * problem_.dt_max;
    for (int lane = 0, count = solve_.lanes(); lane < count; ++lane) {
      const double t = clocks_.t[lane], h = clocks_.h[lane], limit = clocks_.limit[lane], remaining = std::abs(limit - t);
      const double end = (remaining <= stretch * h) & (remaining <= longest) ? limit : t + std::copysign(h, limit - t);
      clocks_.end[lane] = end, stepper_.h[lane] = end - t;
    }
  }

  // Returns the lanes whose next step would be too short.
  Lanes adapt_steps() {
    const double longest = problem_.dt_max;
    return lanes_where(solve_.lanes(), [&](size_t lane) {
      const double t = clocks_.t[lane], end = clocks_.end[lane], h = clocks_.h[lane];
      // A step that the limit cut short says little about the next.
      const double least = (stepper_.error[lane] <= 1) & (end == clocks_.limit[lane]) ? h : 0;
      const double next = clocks_.h[lane] = std::min(std::max(std::abs(end - t) * stepper_.factor[lane], +least), +longest);
      return next < shortest_step(t);
    });
  }

  HALTODE_NOINLINE void step() {
    const Lanes going = going_;
    plan_steps(), stepper_.attempt(*this, going);
    const Lanes accepted = going & stepper_.within_tolerance();
    const Lanes stuck = going & (method_.adaptive() ? adapt_steps() : ~accepted);
    Lanes landed = accepted & lanes_where(solve_.lanes(), [&](size_t lane) { return clocks_.end[lane] == clocks_.limit[lane]; });
    const Lanes exhausted = going & lanes_where(solve_.lanes(), [&, most = problem_.max_steps](size_t lane) {
      return steps_[lane] += accepted >> lane & 1, ++attempts_[lane] >= most;
    });
    for (int lane : each(method_.implicit ? going : 0)) rows_[lane].evaluations += 3 * (stepper_.iterations[lane] - 1);

    const Lanes crossed = follow_steps(accepted);
    landed &= ~crossed;
    if (landed && (solve_.detailed || solve_.saved_time_gradients)) find_final_velocity();
    stepper_.advance(accepted & ~crossed);
    clocks_.advance(accepted & ~crossed, solve_.lanes());
    for (int lane : each(landed)) land(lane, velocity_);
    if (crossed) stop_at_roots(crossed);
    for (int lane : each((stuck | exhausted) & ~landed & ~crossed)) {
      retire(lane, stuck & only(lane) ? why_stuck(stepper_.error[lane]) : kMaxSteps, -1);
    }
  }

  // Records the accepted steps, finds their events and saves their states. Returns those with an event.
  HALTODE_NOINLINE Lanes follow_steps(Lanes accepted) {
    Lanes crossed = 0;
    const int column = problem_.threshold_column;
    if (column >= 0) crossed = accepted & lanes_where(solve_.lanes(), [&](size_t lane) { return stepper_.y1(column, lane) >= problem_.threshold; });
    const bool whole_state = crossed || has_events() || solve_.saved.count > 0 || method_.implicit;
    if (!accepted || !(whole_state || solve_.record)) return 0;
    stepper_.write_dense(dense_, 0, whole_state ? int(size_) : int(x_size_));
    if (solve_.record) record_steps(accepted);
    for (int lane : each(crossed)) roots_[lane] = locate_threshold(dense_, column, problem_.threshold, lane);
    if (has_events()) crossed = events_->find(accepted, stepper_.y1, roots_);
    if (solve_.saved.count > 0) save_within_steps(accepted, crossed);
    return crossed;
  }

  void record_steps(Lanes accepted) {
    Room<Step> room(arena_, padded(solve_.step_numbers()), how_many(accepted));
    for (int lane : each(accepted)) {
      Step* step = new (room.next()) Step{last_steps_[lane], clocks_.t[lane], clocks_.end[lane]};
      last_steps_[lane] = step, coefficients_[lane] = step->coefficients();
    }
    scatter(accepted, solve_.step_numbers(), dense_.coefficients, coefficients_);
  }

  double next_key(const Row& row) const { return solve_.saved.key(row.index, row.next_save); }

  bool save_is_due(const Row& row, double key, bool inclusive) const {
    return row.next_save < solve_.saved.count && (inclusive ? next_key(row) <= key : next_key(row) < key);
  }

  // Saves a lane's next state, with the velocity at which that moves with its time, if it does.
  void save(int lane, Entries y, const Entries* velocity) {
    Row& row = rows_[lane];
    const int64_t place = solve_.saved.place(row.index, row.next_save++) * size_;
    y.get_lane(lane, outputs_.results.saved + place, size_);
    if (!solve_.saved_time_gradients) return;
    if (velocity) velocity->get_lane(lane, &solve_.saved_velocities[place], size_);
    else std::fill_n(&solve_.saved_velocities[place], size_, 0);
  }

  // A time at the end of a step is left to what comes next, which has that state exactly.
  HALTODE_NOINLINE void save_within_steps(Lanes lanes, Lanes crossed) {
    while (true) {
      for (int lane : each(lanes)) {
        const Row& row = rows_[lane];
        const double start = clocks_.t[lane], end = clocks_.end[lane];
        if (!save_is_due(row, row.direction * (crossed & only(lane) ? clocks_.at(lane, roots_[lane].high) : end), false)) {
          lanes &= ~only(lane);
          continue;
        }
        const double t = next_key(row) * row.direction;
        theta_[lane] = (t - start) / (end - start), field_.t(0, lane) = t;
      }
      if (!lanes) return;
      dense_.evaluate(theta_, 0, size_, state_);
      if (solve_.saved_time_gradients) {
        field_.y.assign(state_, x_size_), clocks_.confine(field_.t), field_.run(kPrimal, lanes);
        find_velocity(field_.result);
      }
      for (int lane : each(lanes)) save(lane, state_, &velocity_);
    }
  }

  // dy/dt along the path at the fractions `theta_`, given the field there. As `path_velocity`.
  HALTODE_NOINLINE void find_velocity(Entries f) {
    if (!method_.implicit) return velocity_.assign(f, size_);
    const Entries difference = pullback_->cotangent;
    dense_.derivative(theta_, 0, size_, velocity_);
    for (int i = 0; i < size_; ++i) {
      for (int v = 0; v < solve_.vectors; ++v) difference[i][v] = f[i][v] - (velocity_[i][v] /= stepper_.h.vectors[v]);
    }
    stepper_.filter(difference);
    for (int i = 0; i < size_ * solve_.vectors; ++i) velocity_.data[i] += std::exchange(difference.data[i], Vec{});
  }

  void find_final_velocity() {
    std::fill_n(theta_.vectors, solve_.vectors, splat(1));
    find_velocity(stepper_.last_stage());
  }

  void land(int lane, Entries velocity) {
    Row& row = rows_[lane];
    const double t = clocks_.limit[lane];
    const bool at_impulse = impulse_is_due(row, t * row.direction);
    close_segment(lane, velocity);
    if (t == problem_.t1[row.index] && !at_impulse) return finish(lane, std::abs(t) == kHorizon ? kMaxSteps : kReachedEnd, -1, velocity);
    if (row.segment) row.segment->jump = problem_.jumps.place(row.index, row.next_jump);
    going_ &= ~only(lane), (at_impulse ? at_impulse_ : starting_) |= only(lane);
  }

  HALTODE_NOINLINE void apply_impulses() {
    for (size_t i = 0; at_impulse_; ++i) {
      Frame& frame = *changes_[i];
      Lanes own = 0;
      for (int lane : each(at_impulse_)) own |= Lanes{next_impulse(rows_[lane]).function == int64_t(Program::kEvents + 1 + i)} << lane;
      if (!own) continue;
      frame.y.assign(stepper_.y, size_), at_impulse_ &= ~own;
      for (int lane : each(own)) frame.y(size_, lane) = next_impulse(rows_[lane]).item, ++rows_[lane].next_jump;
      for (int lane : each(own & ~change_states(own, frame))) retire(lane, kNonfinite, -1);
    }
  }

  // Moves these lanes to their roots, where they stop or are reset.
  HALTODE_NOINLINE void stop_at_roots(Lanes lanes) {
    for (int lane : each(lanes)) theta_[lane] = roots_[lane].low;
    dense_.evaluate(theta_, 0, size_, state_);
    stepper_.y.assign(state_, size_, lanes);
    for (int lane : each(lanes)) {
      clocks_.h[lane] = std::abs(clocks_.end[lane] - clocks_.t[lane]);
      field_.t(0, lane) = clocks_.t[lane] = clocks_.at(lane, roots_[lane].high);
    }
    if (solve_.record) evaluate_off_surface(lanes, state_), find_velocity(field_.result);
    Lanes to_reset = 0;
    for (int lane : each(lanes)) {
      const Root& root = roots_[lane];
      close_segment(lane, velocity_);
      if (Segment* segment = rows_[lane].segment) segment->event = root.event, segment->event_slope = event_slope(lane);
      if (root.status != kEvent || !has_events() || solve_.program.events[root.event].reset < 0) {
        finish(lane, root.status, root.status == kNonfinite ? -1 : root.event, velocity_);
      } else if (too_many_resets(lane)) {
        retire(lane, kMaxEvents, root.event);
      } else {
        to_reset |= only(lane), theta_[lane] = root.high;
      }
    }
    for (size_t i = 0; to_reset && i < changes_.size(); ++i) {
      Lanes own = 0;
      for (int lane : each(to_reset)) own |= Lanes{solve_.program.events[roots_[lane].event].reset == int(Program::kEvents + 1 + i)} << lane;
      if (own) reset(own, *changes_[i]);
    }
  }

  Real event_slope(int lane) const {
    if (!has_events()) return velocity_(problem_.threshold_column, lane);
    Real slope = events_->gradient(size_, lane);
    for (int i = 0; i < size_; ++i) slope += events_->gradient(i, lane) * velocity_(i, lane);
    return slope;
  }

  // As `Resetter.apply` and `_unresolved`.
  bool too_many_resets(int lane) const {
    const Row& row = rows_[lane];
    const Reset* last = row.last_reset;
    if (row.resets >= problem_.max_events) return true;
    if (!last || last->event != roots_[lane].event) return false;
    const double flight = std::abs(clocks_.t[lane] - last->t), height = flight / (4 * events_->blur[lane]);
    const bool rounding_sustains_it = height <= 2 || (height <= 128 && last->previous && flight >= std::abs(last->t - last->previous->t));
    return flight <= shortest_step(clocks_.t[lane]) || (events_->rebounded[lane] && rounding_sustains_it);
  }

  // The reset sees the state just past the root. What it leaves alone stays just short of it.
  HALTODE_NOINLINE void reset(Lanes lanes, Frame& frame) {
    dense_.evaluate(theta_, 0, size_, frame.y);
    const Lanes changed = change_states(lanes, frame);
    for (int lane : each(lanes & ~changed)) retire(lane, kNonfinite, roots_[lane].event);
    for (int lane : each(changed)) {
      Row& row = rows_[lane];
      const double t = clocks_.t[lane];
      row.last_reset = new (Room<Reset>(arena_, 0).next()) Reset{row.last_reset, row.resets++, roots_[lane].event, t};
      // Shrinking the step with the segments keeps ever faster bounces in view.
      clocks_.h[lane] = std::min(clocks_.h[lane], std::max(2 * std::abs(t - row.segment_start), clocks_.h[lane] / 4));
    }
  }

  // Runs a reset or an impulse on the states in its frame. Returns the lanes whose result is finite.
  HALTODE_NOINLINE Lanes change_states(Lanes lanes, Frame& frame) {
    for (int lane : each(lanes)) frame.bind(lane, rows_[lane].index), frame.t(0, lane) = clocks_.t[lane];
    frame.run(kPrimal, lanes);
    const LaneValues nan = frame.result.nan_unless_finite(size_);
    lanes &= lanes_where(solve_.lanes(), [&](size_t lane) { return nan[lane] == 0; });
    for (int lane : each(lanes)) {
      Row& row = rows_[lane];
      for (int i = 0; i < size_; ++i) {
        if (frame.result(i, lane) != frame.y(i, lane)) stepper_.y(i, lane) = frame.result(i, lane);
      }
      if (row.segment) frame.y.get_lane(lane, row.segment->detail(Segment::kStateBeforeChange, size_), size_);
      // A dose at t = 1 is located only to rounding, and a save at t = 1 is always to follow it.
      const double t = clocks_.t[lane], t0 = problem_.t0[row.index], slack = 2 * kEpsilon * std::min(std::abs(t), 8 * std::abs(t - t0));
      const double from = std::max(t * row.direction - slack, t0 * row.direction);
      while (row.next_save > 0 && solve_.saved.key(row.index, row.next_save - 1) >= from) --row.next_save;
    }
    going_ &= ~lanes, starting_ |= lanes, just_changed_ |= lanes;
    return lanes;
  }

  void open_segment(int lane) {
    Row& row = rows_[lane];
    void* memory = Room<Segment>(arena_, solve_.detailed ? Segment::kDetails * size_ : 0).next();
    last_steps_[lane] = nullptr;
    row.segment = new (memory) Segment{row.segment, clocks_.t[lane], row.next_save, clocks_.earliest[lane], clocks_.latest[lane]};
    if (needs_start_velocity(*row.segment)) stepper_.k(0).get_lane(lane, row.segment->detail(Segment::kStartVelocity, size_), size_);
  }

  bool needs_start_velocity(const Segment& segment) const {
    return solve_.time_gradients || (segment.previous && segment.previous->event >= 0);
  }

  void close_segment(int lane, Entries velocity) {
    Segment* segment = rows_[lane].segment;
    if (segment) segment->stop = clocks_.t[lane], segment->last_step = last_steps_[lane];
    if (!solve_.detailed) return;
    velocity.get_lane(lane, segment->detail(Segment::kStopVelocity, size_), size_);
    if (has_events()) stepper_.y.get_lane(lane, segment->detail(Segment::kStopState, size_), size_);
  }

  // Retires a row whose velocity at its stop is known.
  void finish(int lane, Status status, int event, Entries velocity) {
    while (save_is_due(rows_[lane], clocks_.t[lane] * rows_[lane].direction, true)) save(lane, stepper_.y, &velocity);
    retire(lane, status, event);
  }

  HALTODE_NOINLINE void retire(int lane, Status status, int event) {
    Row& row = rows_[lane];
    while (row.next_save < solve_.saved.count) save(lane, stepper_.y, nullptr);
    int part = 0, first = 0;
    for (int size : solve_.program.part_sizes) {
      stepper_.y.from(first).get_lane(lane, outputs_.results.y[part++] + row.index * size, size), first += size;
    }
    outputs_.results.t[row.index] = clocks_.t[lane];
    const int64_t evaluations = row.evaluations + attempts_[lane] * (method_.stages - 1);
    int64_t counts[7] = {status, event, steps_[lane], attempts_[lane] - steps_[lane], evaluations, row.resets};
    std::memcpy(&counts[6], &clocks_.h[lane], sizeof(double));
    for (int i = 0; i < 7; ++i) outputs_.counts[i * problem_.batch + row.index] = counts[i];
    if (has_events()) solve_.last_resets[row.index] = row.last_reset;
    if (solve_.record) solve_.paths[row.index] = {row.segment, steps_[lane], row.resets, row.direction, status};
    going_ &= ~only(lane);
  }

  static constexpr double kHorizon = 1e30;  // This stands for an infinite t1.

  const Solve& solve_;
  const Problem& problem_;
  const Method& method_;
  Arena& arena_;
  const Outputs outputs_;
  const StateSize size_;
  const XSize x_size_;

  // A lane is going, or at an impulse, or starting a segment, or idle. Of those starting, some are
  // new, and some have just had their state changed.
  Lanes going_ = 0, at_impulse_ = 0, starting_ = 0, new_rows_ = 0, just_changed_ = 0;
  bool more_rows_ = true;
  Intake intake_;
  Row rows_[kMostLanes];
  int64_t attempts_[kMostLanes] = {}, steps_[kMostLanes] = {};
  const Step* last_steps_[kMostLanes];  // of the segments
  Real* coefficients_[kMostLanes];      // of those steps
  Root roots_[kMostLanes];
  Clocks clocks_;
  LaneValues theta_;
  Stepper<StateSize> stepper_;
  DenseOutput dense_;
  Frame field_;
  const Array state_, velocity_;
  std::unique_ptr<Frame> pullback_;  // of the field, for an implicit method
  std::unique_ptr<Events> events_;
  std::vector<std::unique_ptr<Frame>> changes_;  // of the resets and the impulses
};
