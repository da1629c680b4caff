// The forward pass of one worker. Each lane has a row with its own clock and step size, which goes
// through all its segments and then gives its place to the next row of the batch.
#pragma once

#include "events.h"
#include "noise.h"

class ForwardTile : public Events {
 public:
  bool finished() const { return !more_rows_ && !going_ && !starting_ && !at_impulse_; }

  // `next_row` is shared by the workers, since no result depends on which of them had a row.
  HALTODE_INLINE void take_turn(int64_t* next_row) {
    if (more_rows_) admit(next_row);
    if (at_impulse_) apply_impulses();
    if (starting_) start_segments();
    if (going_ && !at_impulse_) step();
  }

  // The most that a turn takes from the arena for one lane.
  size_t bytes_in_a_turn() const {
    const size_t reset = has_events() ? RecordSize<Reset>(0).bytes : 0;
    return reset + (solve().request.record ? step_size().bytes + segment_size().bytes : 0);
  }

 private:
  struct Row {
    int64_t index;
    double direction, segment_start;
    int64_t evaluations;  // other than one for each stage of an attempt
    int64_t resets, next_save, next_jump, next_in_grid;
    Segment* segment;
    const Reset* last_reset;
  };

  static constexpr double kHorizon = 1e30;                      // This stands for an infinite t1.
  static constexpr int kMostUpdates = 200, kMostHalvings = 40;  // in `make_consistent`
  static constexpr int kManySaves = 4;  // in a step: enough to pay for transposing its polynomials

  bool has_events() const { return event_count() > 0; }
  Real* saved_velocities() const { return solve().request.saved_velocities; }
  RecordSize<Step> step_size() const { return RecordSize<Step>(program().recorded); }
  RecordSize<Segment> segment_size() const {
    return RecordSize<Segment>(detailed() ? Segment::kDetails * (size() + 1) : 0);
  }

  HALTODE_NOINLINE void admit(int64_t* next_row) {
    const Lanes idle = lanes_to_refill(going_ | starting_ | at_impulse_, settings().dt ? 1 : 2);
    if (!idle) return;
    int64_t index = fetch_add(next_row, how_many(idle));
    const Entries y = frame[kState];
    const int given = given_size();
    for (int lane : each(idle)) {
      if (index >= settings().batch) break;
      const double t0 = solve().t0[index];
      rows_[lane] = {index, solve().t1[index] < t0 ? -1.0 : 1.0};
      clocks_.t[lane] = t0;
      clocks_.h[lane] = settings().dt;
      attempts_[lane] = steps_[lane] = 0;
      if (program().noises > 0) noise_.begin_row(lane, index);
      y.set_each(lane, size(),
                 [&](int i) { return i < given ? solve().y0[index * given + i] : 0; });
      frame.bind(lane, index++);
      if (has_events()) forget_sides(lane);
      starting_ |= only(lane);
      new_rows_ |= only(lane);
    }
    more_rows_ = index < settings().batch;
  }

  double next_jump_key(const Row& row) const {
    return key_of(solve().jumps, row.index, row.next_jump);
  }
  int64_t next_jump_place(const Row& row) const {
    return place_of(solve().jumps, row.index, row.next_jump);
  }

  // An impulse stays a row's next jump until it has been applied, so it may end an empty segment.
  bool impulse_is_due(const Row& row, double key) const {
    if (program().functions <= kFirstChange || settings().impulse_count == 0) return false;
    if (row.next_jump == solve().jumps.count || next_jump_key(row) != key) return false;
    return impulse_at(next_jump_place(row)).function >= 0;
  }

  // Finds where a lane's segment ends at the latest, and the times that its field may see.
  HALTODE_INLINE void plan_segment(int lane) {
    Row& row = rows_[lane];
    const SortedTimes& jumps = solve().jumps;
    row.segment_start = clocks_.end[lane] = clocks_.t[lane];
    clocks_.limit[lane] = solve().t1[row.index];
    if (jumps.count == 0) return set_window(lane, -kInfinity, kInfinity);
    const double now = row.segment_start * row.direction;
    while (row.next_jump < jumps.count && next_jump_key(row) <= now && !impulse_is_due(row, now)) {
      ++row.next_jump;
    }
    const double before =
        row.direction *
        (row.next_jump > 0 ? key_of(jumps, row.index, row.next_jump - 1) : -kEndless);
    const double after =
        row.direction * (row.next_jump < jumps.count ? next_jump_key(row) : kEndless);
    if ((clocks_.limit[lane] - after) * row.direction > 0) clocks_.limit[lane] = after;
    // On a jump the field could take either side, so it is shown a time just inside the segment.
    auto inside = [](double end, Real inwards) {
      constexpr double most = std::numeric_limits<Real>::max();
      const Real rounded = std::clamp(end, -most, most);
      return rounded + inwards * (2 * kEpsilon * std::abs(rounded) + kTiny);
    };
    const Real earliest = inside(std::min(before, after), 1),
               latest = inside(std::max(before, after), -1);
    // Where the state's type has no time between two jumps, the field sees the side before them.
    set_window(lane, earliest, row.direction < 0 ? std::max(latest, earliest) : latest);
  }

  // Gives the rows that are new, or have just passed a jump, an impulse or a reset, their first
  // stage and step.
  HALTODE_NOINLINE void start_segments() {
    const Lanes lanes = std::exchange(starting_, 0), new_rows = std::exchange(new_rows_, 0);
    for (int lane : each(lanes)) plan_segment(lane);
    const Lanes inconsistent = program().has_constraints ? make_consistent(lanes) : 0;
    evaluate_at_clock(lanes, 0);
    frame[kSlope].assign(frame[kVelocity], size(), lanes);
    Lanes broken = ~(frame[kState].finite(size()) & frame[kSlope].finite(size())), on_surface = 0;
    const Lanes changed = new_rows | std::exchange(just_changed_, 0);
    if (has_events() && changed) broken |= learn_sides(changed, new_rows, on_surface);
    if (has_events() && on_surface) {
      evaluate_at_clock(on_surface, on_surface);
      frame[kSlope].assign(frame[kVelocity], size(), on_surface);
      frame[kVelocity].assign(frame[kSlope], size(), lanes);
    }
    going_ |= lanes;
    Lanes without_step = 0;
    for (int lane : each(lanes)) {
      Row& row = rows_[lane];
      row.evaluations += 1 + (on_surface >> lane & 1);
      if (solve().request.record) open_segment(lane, on_surface & only(lane));
      // A time before t0 does not move the state. One just before a reset counts as that reset's.
      while (save_is_due(row, clocks_.t[lane])) {
        save(lane, frame[kState], next_key(row) >= solve().t0[row.index] * row.direction);
      }
      double& h = clocks_.h[lane];
      if ((broken | inconsistent) & only(lane)) {
        retire(lane, broken & only(lane) ? kNonfinite : kInconsistent, -1);
      } else if (clocks_.t[lane] == clocks_.limit[lane]) {
        land(lane);
      } else if (!program().adaptive) {
        h = settings().dt;
      } else if (h == 0) {
        without_step |= only(lane);
      } else if (!(new_rows & only(lane))) {
        h = std::max(h, 100 * shortest_step(clocks_.t[lane]));
      }
      h = std::min(h, settings().dt_max);
    }
    if (without_step) choose_first_steps(without_step);
  }

  // Solves for the algebraic entries of these lanes' states. Returns the lanes where that fails.
  HALTODE_NOINLINE Lanes make_consistent(Lanes lanes) {
    show_steps();
    Lanes unsolved = lanes;
    for (int iteration = 0; lanes && iteration < kMostUpdates; ++iteration) {
      frame.run(kLineariseConstraints, lanes);
      Lanes trying = lanes;
      for (int halvings = 0; trying && halvings < kMostHalvings; ++halvings) {
        frame.run_masked(kTryUpdate, trying);
        trying &= frame[kIterating].nonzero();
      }
      unsolved &= ~(lanes & frame[kError].where([](Vec size) { return size <= Real(1); }));
      lanes &= unsolved & ~trying;
    }
    return unsolved;
  }

  // kVelocity is then the field at these lanes' states, of which some are taken off their surface.
  HALTODE_NOINLINE void evaluate_at_clock(Lanes lanes, Lanes offset) const {
    frame[kPoint].assign(frame[kState], program().x_size, lanes);
    if (program().reads_time) {
      for (int lane : each(lanes)) frame[kPointTime].set(0, lane, clocks_.t[lane]);
    }
    if (has_events() && offset) {
      frame[kPoint].add(frame[kSurfaceOffset], program().x_size, offset);
      frame[kPointTime].add(frame[kSurfaceOffset].from(size()), 1, offset);
    }
    frame.run(kEvaluate, lanes);
  }

  HALTODE_NOINLINE void choose_first_steps(Lanes lanes) {
    for (int lane : each(lanes)) clocks_.end[lane] = clocks_.limit[lane];
    show_steps();
    frame.run(kChooseFirstStep, lanes);
    const Entries chosen = frame[kFactor];
    for (int lane : each(lanes)) {
      const double h = chosen(0, lane) > 0 ? chosen(0, lane) : 1e-6;
      clocks_.h[lane] =
          std::min(std::max(h, 100 * shortest_step(clocks_.t[lane])), settings().dt_max);
      ++rows_[lane].evaluations;
    }
  }

  // A step stretches to the limit rather than leave a sliver. Returns the lanes that it takes
  // there.
  HALTODE_INLINE Lanes plan_steps() {
    const double rounding = 1 + 1e-9, stretch = program().adaptive ? 1.05 : rounding;
    const double longest = rounding * settings().dt_max;
    Lanes landing = 0;
    for_clocks([&](int i) {
      const Times t = clocks_.t.from(i), h = clocks_.h.from(i), limit = clocks_.limit.from(i);
      const TimeMask reaches = magnitude(limit - t) <= at_most(stretch * h, splat_time(longest));
      const Times end = reaches ? limit : t + (limit < t ? -h : h);
      clocks_.end.from(i) = end;
      landing |= lanes_of(end == limit) << i;
    });
    show_steps();
    return landing;
  }

  // The same for fixed steps that end at the times of the grid. None of them is empty.
  HALTODE_NOINLINE Lanes plan_steps_on_grid() {
    const int64_t last = settings().grid_count - 1;
    Lanes landing = 0;
    for (int lane : each(going_)) {
      int64_t& next = rows_[lane].next_in_grid;
      while (next < last && solve().grid[next] == clocks_.t[lane]) ++next;
      clocks_.end[lane] = next < last ? solve().grid[next] : clocks_.limit[lane];
      landing |= Lanes{clocks_.end[lane] == clocks_.limit[lane]} << lane;
    }
    show_steps();
    return landing;
  }

  // Returns the lanes whose next step would be too short.
  HALTODE_INLINE Lanes adapt_steps(Lanes landed) {
    const Real* const factor = frame[kFactor].lanes();
    const Times longest = splat_time(settings().dt_max);
    Lanes stuck = 0;
    for_clocks([&](int i) {
      const Times t = clocks_.t.from(i);
      Times& h = clocks_.h.from(i);
      // A step that the limit cut short says little about the next.
      const Times least = mask_from<TimeMask>(landed >> i) ? h : Times{};
      h = at_most(at_least(magnitude(clocks_.end.from(i) - t) * load_times(factor + i), least),
                  longest);
      stuck |= lanes_of(h < shortest_step(t)) << i;
    });
    return stuck;
  }

  // Returns the lanes that have had all their attempts.
  HALTODE_INLINE Lanes count_attempts(Lanes accepted) {
    const double most = settings().max_steps;
    Lanes exhausted = 0;
    for_clocks([&](int i) {
      steps_.from(i) += mask_from<TimeMask>(accepted >> i) ? splat_time(1) : Times{};
      attempts_.from(i) += 1.0;
      exhausted |= lanes_of(attempts_.from(i) >= most) << i;
    });
    return exhausted;
  }

  HALTODE_NOINLINE void step() {
    const Lanes going = going_;
    const Lanes landing = settings().grid_count > 0 ? plan_steps_on_grid() : plan_steps();
    if (program().noises > 0) noise_.draw(frame[kNoise], program().noises, settings().seed, going);
    Lanes accepted = attempt(going, [&](Lanes iterating) {
      for (int lane : each(iterating)) rows_[lane].evaluations += 3;
    });
    if (accepted) accepted &= ~write_dense(accepted);
    const Lanes stuck = going & (program().adaptive ? adapt_steps(accepted & landing) : ~accepted);
    const Lanes exhausted = going & count_attempts(accepted);
    const Lanes crossed = accepted ? follow_steps(accepted) : 0;
    const Lanes landed = accepted & landing & ~crossed;
    if (landed && (detailed() || saved_velocities())) {
      frame[kVelocity].assign(frame[kNextSlope], size(), landed);
      frame[kTheta].fill(1, 1);
      frame.run(kCorrectVelocity, landed);
    }
    advance(accepted & ~crossed);
    for (int lane : each(landed)) land(lane);
    for (int lane : each((stuck | exhausted) & ~landed & ~crossed)) {
      retire(lane, stuck & only(lane) ? why_stuck(lane) : kMaxSteps, -1);
    }
    if (crossed) stop_at_roots(crossed);
    if (program().has_constraints && (going_ & ~accepted)) restart(going_ & ~accepted);
  }

  // At a kink of an algebraic equation, Newton's method may have left a state on the wrong side.
  HALTODE_NOINLINE void restart(Lanes lanes) {
    make_consistent(lanes);
    evaluate_at_clock(lanes, 0);
    frame[kSlope].assign(frame[kVelocity], size(), lanes);
  }

  HALTODE_INLINE Lanes past_threshold(Lanes lanes) const {
    if (program().threshold_column < 0) return 0;
    const Real* const level = frame[kNextState].lanes(program().threshold_column);
    const double threshold = settings().threshold;
    Lanes past = 0;
    for_clocks([&](int i) { past |= lanes_of(load_times(level + i) >= threshold) << i; });
    return past & lanes;
  }

  // Of those steps whose dense output will be read. Returns those that it rejects, because a stage
  // that it alone needs is not finite.
  HALTODE_INLINE Lanes write_dense(Lanes accepted) {
    const bool is_read =
        has_events() || solve().saved.count > 0 || (program().corrects_velocity && detailed());
    const bool is_recorded = solve().request.record && !program().discrete;
    const Lanes crossed = past_threshold(accepted);
    const Lanes lanes = is_read || is_recorded ? accepted : crossed;
    if (lanes) frame.run(kWriteDense, lanes);
    if (is_read || crossed) frame.run(kWriteDenseOfQuadratures, lanes);
    if (!lanes || program().dense_evaluations == 0) return 0;
    for (int lane : each(lanes)) rows_[lane].evaluations += program().dense_evaluations;
    const Lanes spoilt = lanes & ~frame[kDense].finite(program().dense_terms * program().x_size);
    for (int lane : each(spoilt)) {
      frame[kError].set(0, lane, kNan);
      frame[kFactor].set(0, lane, 0.5);
    }
    return spoilt;
  }

  // Records the accepted steps, finds their events and saves their states. Returns those with one.
  HALTODE_NOINLINE Lanes follow_steps(Lanes accepted) {
    Lanes crossed = past_threshold(accepted);
    if (solve().request.record && shares_steps()) {
      record_shared_steps(accepted);
    } else if (solve().request.record) {
      step_size().write(arena, frame[kRecorded], program().recorded, accepted,
                        [&](int lane, Step* step) {
                          put(step->previous, std::exchange(last_steps_[lane], step));
                          put(step->start, clocks_.t[lane]);
                        });
    }
    for (int lane : each(crossed)) locate_threshold(lane);
    if (has_events()) crossed = find_events(accepted);
    if (solve().saved.count > 0) save_within_steps(accepted, crossed);
    return crossed;
  }

  HALTODE_INLINE void record_shared_steps(Lanes lanes) {
    const int count = program().recorded;
    const RecordSize<Step> size(count * kWidth);
    const Entries recorded = frame[kRecorded];
    for (int v = 0; v < recorded.vectors(); ++v) {
      if (!in_vector(lanes, v)) continue;
      const int lane = v * kWidth + lowest(in_vector(lanes, v));
      Step* const step = size.take(arena);
      *step = {last_steps_[lane], nullptr, clocks_.t[lane]};
      for (int i = 0; i < count; ++i) {
        prefetch(reinterpret_cast<uintptr_t>(numbers_of(step) + i * kWidth) + 2048);
        store_unaligned(numbers_of(step) + i * kWidth, recorded[i][v]);
      }
      for (int i = 0; i < kWidth; ++i) last_steps_[v * kWidth + i] = step;
    }
  }

  double next_key(const Row& row) const { return key_of(solve().saved, row.index, row.next_save); }

  bool save_is_due(const Row& row, double t) const {
    return row.next_save < solve().saved.count && next_key(row) <= t * row.direction;
  }

  // Saves a lane's next state. If that `moves` with its time, it does so at kVelocity.
  HALTODE_INLINE void save(int lane, Entries y, bool moves) {
    Row& row = rows_[lane];
    const int64_t place = place_of(solve().saved, row.index, row.next_save++) * size();
    y.write_out(lane, pass().results.saved + place, size());
    if (!saved_velocities()) return;
    for_entries(size(), [&](int i) {
      saved_velocities()[place + i] = moves ? frame[kVelocity](i, lane) : 0;
    });
  }

  // The key up to which a step saves. A time at its end is left to what comes next, which has that
  // state exactly.
  double end_of_saves(int lane, Lanes crossed) const {
    const double stop =
        crossed & only(lane) ? clocks_.at(lane, roots_[lane].high) : clocks_.end[lane];
    return stop * rows_[lane].direction;
  }

  bool has_saves_before(const Row& row, double key, int count) const {
    const int64_t last = row.next_save + count - 1;
    return last < solve().saved.count && key_of(solve().saved, row.index, last) < key;
  }

  // The lanes take one saved time each in a round, except for those that have many.
  HALTODE_NOINLINE void save_within_steps(Lanes lanes, Lanes crossed) {
    const Entries theta = frame[kTheta], time = frame[kPointTime];
    Lanes crowded = 0;
    while (true) {
      for (int lane : each(lanes)) {
        const Row& row = rows_[lane];
        const double key = end_of_saves(lane, crossed);
        if (!has_saves_before(row, key, 1)) {
          lanes &= ~only(lane);
          continue;
        }
        crowded |= Lanes{!saved_velocities() && has_saves_before(row, key, kManySaves)} << lane;
        const double start = clocks_.t[lane], t = next_key(row) * row.direction;
        theta.set(0, lane, (t - start) / (clocks_.end[lane] - start));
        time.set(0, lane, t);
      }
      lanes &= ~crowded;
      if (!lanes) break;
      frame.run(kInterpolate, lanes);
      if (saved_velocities()) {
        frame.run(kEvaluate, lanes);
        frame.run(kCorrectVelocity, lanes);
      }
      for (int lane : each(lanes)) save(lane, frame[kPoint], true);
    }
    if (crowded) save_all_at_once(crowded, crossed);
  }

  HALTODE_NOINLINE void save_all_at_once(Lanes lanes, Lanes crossed) {
    int64_t first[kMostLanes];
    for (int lane : each(lanes)) {
      Row& row = rows_[lane];
      first[lane] = row.next_save;
      row.next_save = first_from(solve().saved, row.index, end_of_saves(lane, crossed), first[lane],
                                 solve().saved.count);
    }
    auto range_of = [&](int lane) {
      const Row& row = rows_[lane];
      return saved_range(row.index, row.direction, first[lane], row.next_save, clocks_.t[lane],
                         clocks_.end[lane]);
    };
    if (const int terms = program().dense_terms; terms > kPowers) {
      interpolate_saved<kMostPowers>(frame[kDense], terms, size(), lanes, range_of);
    } else {
      interpolate_saved<kPowers>(frame[kDense], terms, size(), lanes, range_of);
    }
  }

  // The place of the jump that is a lane's limit, or -1 if that is t1.
  int64_t limiting_jump(int lane) const {
    const Row& row = rows_[lane];
    const double limit = clocks_.limit[lane];
    const bool is_end =
        limit == solve().t1[row.index] && !impulse_is_due(row, limit * row.direction);
    return is_end ? -1 : next_jump_place(row);
  }

  // Ends the segment of a lane that is at its limit, with the velocity there in kVelocity.
  HALTODE_INLINE void land(int lane) {
    const double t = clocks_.limit[lane];
    close_segment(lane, -1);
    if (limiting_jump(lane) < 0)
      return finish(lane, std::abs(t) == kHorizon ? kMaxSteps : kReachedEnd, -1);
    going_ &= ~only(lane);
    if (impulse_is_due(rows_[lane], t * rows_[lane].direction)) {
      at_impulse_ |= only(lane);
    } else {
      starting_ |= only(lane);
    }
  }

  HALTODE_NOINLINE void apply_impulses() {
    HALTODE_UNROLL
    for (int function = kFirstChange; function < program().functions; ++function) {
      Lanes own = 0;
      for (int lane : each(at_impulse_)) {
        const Change impulse = impulse_at(next_jump_place(rows_[lane]));
        if (impulse.function != function) continue;
        frame[kPoint].set(size(), lane, impulse.item);
        ++rows_[lane].next_jump;
        own |= only(lane);
      }
      if (!own) continue;
      at_impulse_ &= ~own;
      frame[kPoint].assign(frame[kState], size(), own);
      for (int lane : each(own & ~change_states(own, function))) retire(lane, kNonfinite, -1);
    }
  }

  // Moves these lanes to their roots, where they stop or are reset.
  HALTODE_NOINLINE void stop_at_roots(Lanes lanes) {
    for (int lane : each(lanes)) {
      frame[kTheta].set(0, lane, roots_[lane].low);
      clocks_.h[lane] = std::abs(clocks_.end[lane] - clocks_.t[lane]);
      clocks_.t[lane] = clocks_.at(lane, roots_[lane].high);
    }
    frame.run(kInterpolate, lanes);
    frame[kState].assign(frame[kPoint], size(), lanes);
    if (solve().request.record) {
      evaluate_at_clock(lanes, lanes);
      frame.run(kCorrectVelocity, lanes);
    }
    Lanes to_reset = 0;
    for (int lane : each(lanes)) {
      const Root& root = roots_[lane];
      close_segment(lane, root.event);
      if (root.status != kEvent || !has_events() || column(root.event).reset < 0) {
        finish(lane, root.status, root.status == kNonfinite ? -1 : root.event);
      } else if (too_many_resets(lane)) {
        retire(lane, kMaxEvents, root.event);
      } else {
        to_reset |= only(lane);
        frame[kTheta].set(0, lane, root.high);
      }
    }
    if (program().has_constraints && to_reset) {
      make_consistent(to_reset);
      allow_for_consistency(to_reset);
    }
    HALTODE_UNROLL
    for (int function = kFirstChange; function < program().functions; ++function) {
      Lanes own = 0;
      for (int lane : each(to_reset))
        own |= Lanes{column(roots_[lane].event).reset == function} << lane;
      if (own) reset(own, function);
    }
  }

  Real event_slope(int lane) const {
    const Entries velocity = frame[kVelocity], dg = frame[kEventGradient];
    if (!has_events()) return velocity(std::max(program().threshold_column, 0), lane);
    Real slope = dg(size(), lane);
    HALTODE_UNROLL
    for (int i = 0; i < size(); ++i) slope += dg(i, lane) * velocity(i, lane);
    return slope;
  }

  // Whether a row has had its share of resets, or bounces within the rounding of its root.
  bool too_many_resets(int lane) const {
    const Row& row = rows_[lane];
    const Reset* last = row.last_reset;
    if (row.resets >= settings().max_events) return true;
    if (!last || last->event != roots_[lane].event) return false;
    const double flight = std::abs(clocks_.t[lane] - last->t),
                 height = flight / (4 * root_tolerance_[lane]);
    const bool no_shorter = last->previous && flight >= std::abs(last->t - last->previous->t);
    const bool rounding_sustains_it = height <= 2 || (height <= 128 && no_shorter);
    return flight <= shortest_step(clocks_.t[lane]) ||
           ((rebounded_ & only(lane)) && rounding_sustains_it);
  }

  // The reset sees the state just past the root. What it leaves alone stays just short of it.
  HALTODE_NOINLINE void reset(Lanes lanes, int function) {
    frame.run(kInterpolate, lanes);
    const Lanes changed = change_states(lanes, function);
    for (int lane : each(lanes & ~changed)) retire(lane, kNonfinite, roots_[lane].event);
    for (int lane : each(changed)) {
      Row& row = rows_[lane];
      const double t = clocks_.t[lane];
      Reset* const record = RecordSize<Reset>(0).take(arena);
      put(*record, Reset{std::exchange(row.last_reset, record), roots_[lane].event, t});
      ++row.resets;
      // Shrinking the step with the segments keeps ever faster bounces in view.
      double& h = clocks_.h[lane];
      h = std::min(h, std::max(2 * std::abs(t - row.segment_start), h / 4));
    }
  }

  // Runs a reset or an impulse on the states in kPoint. Returns the lanes whose result is finite.
  HALTODE_NOINLINE Lanes change_states(Lanes lanes, int function) {
    for (int lane : each(lanes)) frame[kPointTime].set(0, lane, clocks_.t[lane]);
    frame.run(change_routine(function), lanes);
    const Entries before = frame[kPoint], after = frame[kResult], y = frame[kState];
    lanes &= after.finite(size());
    for (int lane : each(lanes)) {
      Row& row = rows_[lane];
      y.set_each(lane, size(), [&](int i) {
        return after(i, lane) != before(i, lane) ? after(i, lane) : y(i, lane);
      });
      if (row.segment)
        before.write_out(lane, detail(row.segment, Segment::kStateBeforeChange), size());
      // A dose at t = 1 is located only to rounding, and a save at t = 1 is always to follow it.
      const double t = clocks_.t[lane], t0 = solve().t0[row.index];
      const double slack = 2 * kEpsilon * std::min(std::abs(t), 8 * std::abs(t - t0));
      const double from = std::max(t * row.direction - slack, t0 * row.direction);
      while (row.next_save > 0 && key_of(solve().saved, row.index, row.next_save - 1) >= from)
        --row.next_save;
    }
    going_ &= ~lanes;
    starting_ |= lanes;
    just_changed_ |= lanes;
    return lanes;
  }

  HALTODE_INLINE void open_segment(int lane, bool on_surface) {
    Row& row = rows_[lane];
    Segment* const segment = segment_size().take(arena);
    put(segment->previous, std::exchange(row.segment, segment));
    put(segment->start, clocks_.t[lane]);
    put(segment->lane, lane % kWidth);
    put(segment->first_save, row.next_save);
    put(segment->earliest, frame[kEarliest](0, lane));
    put(segment->latest, frame[kLatest](0, lane));
    last_steps_[lane] = nullptr;
    if (!detailed()) return;
    frame[kSlope].write_out(lane, detail(segment, Segment::kStartVelocity), size());
    if (!program().discrete || !has_events()) return;
    Real* const offset = detail(segment, Segment::kStartOffset);
    for_entries(size() + 1,
                [&](int i) { offset[i] = on_surface ? frame[kSurfaceOffset](i, lane) : 0; });
  }

  HALTODE_INLINE void close_segment(int lane, int event) const {
    Segment* const segment = rows_[lane].segment;
    if (!segment) return;
    put(segment->last_step, last_steps_[lane]);
    put(segment->stop, clocks_.t[lane]);
    put(segment->last_end, clocks_.end[lane]);
    put(segment->jump, limiting_jump(lane));
    put(segment->reaches_limit, clocks_.end[lane] == clocks_.limit[lane]);
    put(segment->event, event);
    if (!detailed()) return;
    if (event >= 0) put(segment->event_slope, event_slope(lane));
    frame[kVelocity].write_out(lane, detail(segment, Segment::kStopVelocity), size());
    if (has_events()) frame[kState].write_out(lane, detail(segment, Segment::kStopState), size());
  }

  // Retires a row whose velocity at its stop is in kVelocity.
  HALTODE_INLINE void finish(int lane, Status status, int event) {
    while (save_is_due(rows_[lane], clocks_.t[lane])) save(lane, frame[kState], true);
    retire(lane, status, event);
  }

  HALTODE_NOINLINE void retire(int lane, Status status, int event) {
    Row& row = rows_[lane];
    while (row.next_save < solve().saved.count) save(lane, frame[kState], false);
    write_final_state(lane, row.index);
    put(pass().results.t[row.index], clocks_.t[lane]);
    const int64_t steps = steps_[lane], attempts = attempts_[lane], batch = settings().batch;
    int64_t* const counts = pass().counts + row.index;
    put(counts[kStatus * batch], status);
    put(counts[kFiredEvent * batch], event);
    put(counts[kSteps * batch], steps);
    put(counts[kRejected * batch], attempts - steps);
    put(counts[kEvaluations * batch], row.evaluations + attempts * program().evaluations);
    put(counts[kResets * batch], row.resets);
    put(counts[kNextStep * batch], __builtin_bit_cast(int64_t, clocks_.h[lane]));
    put(solve().paths[row.index],
        Path{row.segment, row.last_reset, steps, row.resets, status, row.direction});
    going_ &= ~only(lane);
  }

  // A lane is going, or at an impulse, or starting a segment, or idle. Of those starting, some are
  // new, and some have just had their state changed.
  Lanes going_ = 0, at_impulse_ = 0, starting_ = 0, new_rows_ = 0, just_changed_ = 0;
  bool more_rows_ = true;
  Row rows_[kMostLanes] = {};
  LaneTimes attempts_, steps_;
  Noise noise_;
  const Step* last_steps_[kMostLanes] = {};  // of the segments
};
