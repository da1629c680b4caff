// The parameter gradient, by quadrature over the dense output of a and x. The `batched` engine's
// integral.py gives the reasons.
//
// A panel that is one backward step is integrated at once, in that step's lane. Longer panels, and
// the halves of inaccurate ones, wait in a queue until all the adjoints are solved. Then any of
// them may take any lane, and the order of a row's sums still does not depend on its neighbours.
//
// A panel's error is held to a share of the row's whole integral, of which only a part is known
// when its step is taken. If the rest will likely bring it within the tolerance, it is added, and
// its verdict is deferred to the end. Should it fail then, it is subtracted again.
#pragma once

#include "backward.h"

// An accepted backward step, followed in memory by the numbers of kAdjointDense.
struct AdjointStep {
  const AdjointStep* next;  // in its panel
  const Step* forward;      // the step that it lies in
  double forward_end;
  double start, end;
  Real earliest, latest;  // that the field may see
};

struct Panel {
  const AdjointStep* first;
  int64_t row;
  double start, end;
  Real s_start, s_end;
  int depth = 0;
  bool subtracted = false;  // It runs the other way, to take a deferred panel out of the gradient.
  Real estimated_size =
      0;  // The integral of |s|, guessed as half of its parent's until it is sampled.
  // What sampling it has shown.
  Real integral = 0, size = 0, error = 0, s_middle = 0;
  Panel* next = nullptr;  // in its queue
};

class PanelQueue {
 public:
  bool empty() const { return !first_; }

  HALTODE_INLINE void push(Arena& arena, Panel panel) {
    Panel* const place =
        spare_ ? std::exchange(spare_, spare_->next) : RecordSize<Panel>(0).take(arena);
    panel.next = nullptr;
    put(*place, panel);
    if (first_) {
      put(last_->next, place);
    } else {
      first_ = place;
    }
    last_ = place;
  }

  HALTODE_INLINE Panel pop() {
    const Panel panel = *first_;
    Panel* const place = std::exchange(first_, panel.next);
    put(place->next, std::exchange(spare_, place));
    return panel;
  }

 private:
  Panel *first_ = nullptr, *last_ = nullptr, *spare_ = nullptr;
};

class Integral : public BackwardTile {
 public:
  // The most that a turn takes from the arena for one lane.
  size_t bytes_in_a_turn() const { return step_size().bytes + 3 * RecordSize<Panel>(0).bytes; }

 protected:
  bool has_integral() const { return program().nodes > 0; }
  bool panels_are_done() const { return deferred_.empty() && waiting_.empty(); }

  // Hands on the integrals of the rows that these lanes have had.
  HALTODE_INLINE void release(Lanes lanes) {
    for (int lane : each(BackwardTile::release(lanes))) {
      add_evaluations(frame.rows[lane], std::exchange(evaluations_[lane], 0));
      if (!program().checked) continue;
      RowIntegral& row = pass().integrals[frame.rows[lane]];
      put(row.total, std::exchange(total_[lane], 0));
      put(row.size, std::exchange(size_[lane], 0));
      length_[lane] = 0;
    }
  }

  // Each of these lanes has evaluated the field so many more times.
  HALTODE_INLINE void count_evaluations(Lanes lanes, double count) {
    for_clocks([&](int i) {
      evaluations_.from(i) += mask_from<TimeMask>(lanes >> i) ? splat_time(count) : Times{};
    });
  }

  // Takes the steps that these lanes have just accepted.
  HALTODE_NOINLINE void integrate_steps(Lanes lanes) {
    if (program().dense_evaluations) count_evaluations(lanes, program().dense_evaluations);
    if (program().steps_in_a_panel > 1) {
      keep_steps(lanes);
      for (int lane : each(lanes)) extend_panel(lane);
      return;
    }
    frame.run(kIntegrateStep, lanes);
    count_evaluations(lanes, program().nodes);
    Lanes deferred = 0;
    const Lanes inaccurate = program().checked ? judge_steps(lanes, deferred) : 0;
    gradient.add(frame, kField, lanes & ~(inaccurate & ~deferred));
    if (!inaccurate) return;
    keep_steps(inaccurate);
    for (int lane : each(inaccurate)) {
      const Panel panel = sampled(panel_of_step(lane), lane);
      if (deferred & only(lane)) {
        deferred_.push(arena, panel);
      } else {
        halve(panel);
      }
    }
  }

  // Ends the panel that a lane's steps have been extending, if there is one.
  HALTODE_INLINE void close_panel(int lane) {
    if (program().steps_in_a_panel <= 1 || std::exchange(steps_in_panel_[lane], 0) == 0) return;
    waiting_.push(arena, panels_[lane]);
  }

  // Once the adjoints are solved: a tile's worth of the panels that wait.
  HALTODE_NOINLINE void work_on_panels() {
    if (!deferred_.empty()) {
      for (int i = 0; i < frame.lane_count() && !deferred_.empty(); ++i)
        judge_deferred(deferred_.pop());
      return;
    }
    int count = 0;
    for (; count < frame.lane_count() && !waiting_.empty(); ++count)
      panels_[kMostLanes > 1 ? count : 0] = waiting_.pop();
    if (count > 0) integrate_panels(first_lanes(count));
  }

 private:
  static constexpr int kDepthToSuspectRounding = 3;
  // A worse panel might leave its rounding errors behind when it is subtracted.
  static constexpr Real kMostGrowth = 16;

  RecordSize<AdjointStep> step_size() const { return RecordSize<AdjointStep>(program().kept); }

  HALTODE_INLINE void add_evaluations(int64_t row, int64_t count) const {
    int64_t& total = pass().counts[kEvaluations * settings().batch + row];
    put(total, total + count);
  }

  // The error that a panel may have, given its row's integrals of s and of |s|.
  HALTODE_INLINE Vec allowed_error(Vec total, Vec size) const {
    return Real(settings().integral_tolerance) * at_least(magnitude(total), size * Real(0.1));
  }
  HALTODE_INLINE Real allowed_in_row(Real total, Real size) const {
    return first_lane(allowed_error(splat(total), splat(size)));
  }

  // The clock can place a jump no better than its shortest step.
  bool is_shortest(int lane) const {
    return std::abs(clocks_.end[lane] - clocks_.t[lane]) <= shortest_step(clocks_.t[lane]);
  }

  // Counts these steps towards their rows' integrals. Returns the inaccurate ones, of which some
  // may be `deferred`.
  HALTODE_INLINE Lanes judge_steps(Lanes lanes, Lanes& deferred) {
    const Entries integral = frame[kPanelIntegral], size = frame[kPanelSize],
                  error = frame[kPanelError];
    const Entries step = frame[kStep];
    Lanes doubtful = 0;
    for (int v = 0, first = 0; first < frame.lane_count(); ++v, first += kWidth) {
      const Mask taken = mask_of(lanes, v);
      Vec &total = total_.from(first), &row_size = size_.from(first);
      row_size += taken ? size[0][v] : Vec{};
      length_.from(first) += taken ? magnitude(step[0][v]) : Vec{};
      const Vec sum = total + integral[0][v];
      const Mask accurate =
          taken & (error[0][v] <= allowed_error(sum, row_size)) & (row_size < kInfinity);
      total = accurate ? sum : total;
      doubtful |= lanes_of(accurate != taken) << first;
    }
    Lanes inaccurate = 0;
    for (int lane : each(doubtful)) {
      const int64_t row = frame.rows[lane];
      if (!(size_[lane] < kInfinity)) {
        fail(row, kNonfinite);
        continue;
      }
      const Real sum = total_[lane] + integral(0, lane);
      if (!is_shortest(lane)) {
        inaccurate |= only(lane);
        // Would it be accurate if the integrand kept its size over the rest of the row's path?
        const Real growth = 1 + std::abs(clocks_.end[lane] - solve().t0[row]) / length_[lane];
        if (!(error(0, lane) <= std::min(growth, kMostGrowth) * allowed_in_row(sum, size_[lane])))
          continue;
        deferred |= only(lane);
      }
      total_[lane] = sum;
    }
    return inaccurate;
  }

  HALTODE_INLINE void judge_deferred(const Panel& panel) {
    RowIntegral& row = pass().integrals[panel.row];
    if (panel.error <= allowed_in_row(row.total, row.size)) return;
    put(row.total, row.total - panel.integral);
    waiting_.push(arena, {panel.first, panel.row, panel.end, panel.start, panel.s_end,
                          panel.s_start, 0, true});
    halve(panel);
  }

  // The same for a panel from the queue. False if it has to be halved.
  HALTODE_INLINE bool judge(const Panel& panel, int lane) const {
    RowIntegral& row = pass().integrals[panel.row];
    const Real total = row.total + panel.integral;
    const Real size = std::max(Real(row.size) - panel.estimated_size, Real(0)) + panel.size;
    put(row.size, size);
    if (!(size < kInfinity)) {
      fail(panel.row, kNonfinite);
      return true;
    }
    if (!(panel.error <= allowed_in_row(total, size)) && !is_shortest(lane)) return false;
    put(row.total, total);
    return true;
  }

  // Copies these lanes' steps out of the tile, to `kept_`.
  HALTODE_NOINLINE void keep_steps(Lanes lanes) {
    frame.run(kWriteDense, lanes);
    step_size().write(
        arena, frame[kAdjointDense], program().kept, lanes, [&](int lane, AdjointStep* step) {
          put(*step,
              AdjointStep{nullptr, steps_[lane], step_end_[lane], clocks_.t[lane],
                          clocks_.end[lane], frame[kEarliest](0, lane), frame[kLatest](0, lane)});
          if (steps_in_panel_[lane] > 0) put(const_cast<AdjointStep*>(kept_[lane])->next, step);
          kept_[lane] = step;
        });
  }

  HALTODE_INLINE Panel panel_of_step(int lane) const {
    return {kept_[lane],
            frame.rows[lane],
            clocks_.t[lane],
            clocks_.end[lane],
            frame[kIntegrandAtStart](0, lane),
            frame[kIntegrandAtEnd](0, lane)};
  }

  HALTODE_INLINE Panel sampled(Panel panel, int lane) const {
    panel.integral = frame[kPanelIntegral](0, lane);
    panel.size = frame[kPanelSize](0, lane);
    panel.error = frame[kPanelError](0, lane);
    panel.s_middle = frame[kIntegrand](program().nodes / 2, lane);  // A checked rule has that node.
    return panel;
  }

  HALTODE_INLINE void extend_panel(int lane) {
    const Panel added = panel_of_step(lane);
    Panel& panel = panels_[lane];
    if (steps_in_panel_[lane]++ == 0) panel = added;
    panel.end = added.end;
    panel.s_end = added.s_end;
    if (steps_in_panel_[lane] == program().steps_in_a_panel) close_panel(lane);
  }

  HALTODE_INLINE void halve(const Panel& panel) {
    int64_t& splits = pass().integrals[panel.row].splits;
    put(splits, splits + 1);
    if (splits > settings().max_steps) return fail(panel.row, kMaxSteps);
    const double middle = (panel.start + panel.end) / 2;
    Panel half{panel.first,    panel.row,       panel.start, middle,        panel.s_start,
               panel.s_middle, panel.depth + 1, false,       panel.size / 2};
    waiting_.push(arena, half);
    half.start = middle;
    half.end = panel.end;
    half.s_start = panel.s_middle;
    half.s_end = panel.s_end;
    waiting_.push(arena, half);
  }

  HALTODE_NOINLINE void integrate_panels(Lanes lanes) {
    Lanes deep = 0;
    for (int lane : each(lanes)) {
      const Panel& panel = panels_[lane];
      frame.bind(lane, panel.row);
      add_evaluations(panel.row, program().nodes);
      clocks_.t[lane] = panel.start;
      clocks_.end[lane] = panel.end;
      frame[kIntegrandAtStart].set(0, lane, panel.s_start);
      frame[kIntegrandAtEnd].set(0, lane, panel.s_end);
      deep |= Lanes{panel.depth >= kDepthToSuspectRounding} << lane;
    }
    for (int node = 0; node < program().nodes; ++node) {
      load_steps_at(node, lanes);
      frame.run(program().node_routines + node, lanes);
    }
    frame.run(kEstimatePanel, lanes);
    if (deep) allow_for_rounding(deep);
    Lanes accurate = lanes;
    for (int lane : each(lanes)) {
      const Panel panel = sampled(panels_[lane], lane);
      if (panel.subtracted || judge(panel, lane)) continue;
      accurate &= ~only(lane);
      halve(panel);
    }
    gradient.add(frame, kField, accurate);
    if (Gradient::terms_of(frame, kField).row_columns.count == 0) return;
    for (int lane : each(accurate)) gradient.flush_row(frame, kField, lane);
  }

  Real fraction_of(int node) const { return pass().code.constants[program().first_node + node]; }

  // Loads the step of each panel that has this node. The nodes must come in order.
  HALTODE_NOINLINE void load_steps_at(int node, Lanes lanes) {
    if (node > 0 && program().steps_in_a_panel == 1) return;
    bool moved = false;
    for (int lane : each(lanes)) {
      const Panel& panel = panels_[lane];
      const double t = clocks_.at(lane, fraction_of(node)), width = panel.end - panel.start;
      const AdjointStep* step = node == 0 ? panel.first : kept_[lane];
      while (step->next && (t - step->end) * width > 0) step = step->next;
      if (node > 0 && step == kept_[lane]) continue;
      kept_[lane] = step;
      moved = true;
      FollowingTile::enter_step(lane, step->forward, step->forward_end);
      const double scale = 1 / (step->end - step->start);
      frame[kAdjointFraction].set(0, lane, (panel.start - step->start) * scale);
      frame[kAdjointRate].set(0, lane, width * scale);
      set_window(lane, step->earliest, step->latest);
    }
    if (!moved) return;
    show_fractions();
    load_steps(lanes);
    for (int lane : each(all_lanes() & ~lanes)) kept_[lane] = kept_[lowest(lanes)];
    gather(frame[kAdjointDense], program().kept, lanes,
           [&](int lane) { return numbers_of(kept_[lane]); });
  }

  // Forgives an error that is within the change of s with the last bits of t and x. No halving gets
  // below that.
  HALTODE_NOINLINE void allow_for_rounding(Lanes lanes) {
    int larger[kMostLanes] = {};
    const Entries x = frame[kPoint], time = frame[kPointTime];
    const int x_size = program().x_size;
    for (int node = 0; node < program().nodes; ++node) {
      load_steps_at(node, lanes);
      frame[kTheta].fill(1, fraction_of(node));
      frame.run(kPlaceNode, lanes);
      x.set_all(x_size, [&](int i, int v) {
        return x[i][v] * (Real(1) + 8 * kEpsilon * random_size(splat(node * x_size + i)));
      });
      for (int lane : each(lanes)) {
        const Real start = panels_[lane].start, end = panels_[lane].end, t = time(0, lane);
        const Real moved =
            t + 8 * kEpsilon * std::abs(t) * sign_of(node % 2 ? start - end : end - start);
        time.set(0, lane, std::clamp(moved, std::min(start, end), std::max(start, end)));
      }
      frame.run(kProjectIntegrand, lanes);
      for (int lane : each(lanes)) {
        const Real s = frame[kIntegrand].pick(node, program().nodes, lane);
        larger[lane] += std::abs(frame[kResult](0, lane) - s) >= frame[kCheck](0, lane);
      }
    }
    for (int lane : each(lanes)) {
      add_evaluations(panels_[lane].row, program().nodes);
      if (2 * larger[lane] > program().nodes) frame[kPanelError].set(0, lane, 0);
    }
  }

  LaneValues total_, size_, length_;  // each lane's integrals of s, of |s| and of 1 so far
  LaneTimes evaluations_;
  PanelQueue waiting_, deferred_;
  Panel panels_[kMostLanes] = {};  // the one that each lane is extending, or integrating
  int steps_in_panel_[kMostLanes] = {};
  const AdjointStep* kept_[kMostLanes] = {};
};
