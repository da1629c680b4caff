// The parameter gradient, by quadrature over the dense output of a and x. The reference is
// sensitivity/integral.py, which gives the reasons.
//
// A panel that is one backward step is integrated at once, in that step's lane. Longer panels, and
// the halves of inaccurate ones, wait in a queue until all the adjoints are solved. Then any of them
// may take any lane, and the order of a row's sums still does not depend on its neighbours.
//
// A panel's error is held to a share of the row's whole integral, of which only a part is known when
// its step is taken. If the rest will likely excuse it, it is added provisionally, and judged at the end.
#pragma once

#include "solve.h"
#include "terms.h"

// The pullback of the field along each lane's backward step, which the adjoint and the integral share.
struct Linearisation {
  Frame frame;  // Its cotangent keeps the constant adjoints.
  Projection projection;
  DenseOutput x, a;  // over the forward step, and over the backward one
  Clocks clocks;

  explicit Linearisation(const Solve& solve)
      : frame(solve.program.functions[Program::kField].pullback, solve.arguments, solve.vectors), projection(frame, solve.program),
        x(solve.method.degree, solve.x_size, solve.vectors), a(solve.method.degree, solve.x_size, solve.vectors) {}
};

// An accepted backward step, followed in memory by the dense output of a and then the constant
// adjoints, each padded to whole vectors.
struct AdjointStep {
  AdjointStep* next;    // in its panel
  const Step* forward;  // the step that it lies in
  double start, end;
  Real earliest, latest;  // that the field may see

  Real* coefficients() { return reinterpret_cast<Real*>(this + 1); }
};

struct Panel {
  AdjointStep* first;
  int64_t row;
  double start, end;
  Real s_start, s_end;  // the `Projection` of the integrand at its ends
  int depth = 0;
  // Its half of its parent's integral of |s|, which stands in for its own until its turn comes.
  Real size = 0;
  bool retracts = false;  // It runs the other way, to take a provisional panel out of the gradient.
};

// For one row: the integrals of s, of |s| and of 1 so far, and how many panels have been halved.
struct RowIntegral {
  Real total = 0, size = 0, length = 0;
  int64_t splits = 0;

  // What a panel's error is relative to.
  Real scale() const { return std::max(std::abs(total), size * Real(0.1)); }
};

class Integral {
 public:
  HALTODE_NOINLINE Integral(const Solve& solve, Linearisation& along, double* shared, Real* row_data, RowIntegral* rows,
                            int64_t* status)
      : solve_(solve), method_(solve.method), rows_(rows), status_(status), constants_(solve.size - solve.x_size), along_(along),
        frame_(along.frame), clocks_(along.clocks), sum_(frame_, solve.program, method_.nodes, shared, row_data),
        signs_(random_direction(method_.nodes * solve.x_size)) {}

  // Takes the steps that these lanes have just accepted. They lie at `of_x` within the `forward` ones.
  HALTODE_NOINLINE void add_steps(Lanes lanes, const Step* const* forward, const Fractions& of_x, const LaneValues& s_start,
                                  const LaneValues& s_end) {
    s_[method_.nodes] = s_start, s_[method_.nodes + 1] = s_end;
    if (method_.steps_in_a_panel > 1) {
      keep_steps(lanes, forward);
      for (int lane : each(lanes)) extend_panel(lane);
      return;
    }
    sample(lanes, [&](int node) { place(node, of_x, whole_steps_); });
    const Lanes inaccurate = find_inaccurate(lanes), provisional = likely_excused(inaccurate);
    sum_.add(lanes & ~(inaccurate & ~provisional));
    if (!inaccurate) return;
    keep_steps(inaccurate, forward);
    for (int lane : each(inaccurate)) {
      if (provisional & only(lane)) provisional_.push_back(outcome(panel_of_step(lane), lane)), rows_[frame_.rows[lane]].total += total_[lane];
      else halve(outcome(panel_of_step(lane), lane));
    }
  }

  // Ends the panel that a lane's steps have been extending, if there is one.
  void close_panel(int lane) {
    if (std::exchange(open_[lane].steps, 0) > 0) waiting_.push_back(open_[lane].panel);
  }

  // Once the adjoints are solved, integrates the panels that wait. False if time ran out first.
  bool finish(Deadline& deadline) {
    judge_provisional_panels();
    while (!waiting_.empty()) {
      if (deadline.passed()) return false;
      int count = 0;
      for (; !waiting_.empty() && count < solve_.lanes(); waiting_.pop_front()) panels_[count++] = waiting_.front();
      integrate_panels(first_lanes(count));
    }
    sum_.flush();
    return true;
  }

 private:
  struct OpenPanel {
    Panel panel;
    AdjointStep* last;
    int steps = 0;
  };

  // What sampling a panel has shown.
  struct Outcome {
    Panel panel;
    Real total, size, miss, s_middle;
  };

  Outcome outcome(const Panel& panel, int lane) const {
    return {panel, total_[lane], size_[lane], miss_[lane], s_[method_.nodes / 2][lane]};  // A rule with checks has a node there.
  }

  int constants_offset() const { return padded(solve_.step_numbers()); }

  // Copies these lanes' steps out of the tile, to `steps_`.
  HALTODE_NOINLINE void keep_steps(Lanes lanes, const Step* const* forward) {
    for (int lane : each(lanes)) {
      void* memory = Room<AdjointStep>(arena_, constants_offset() + padded(constants_)).next();
      steps_[lane] = new (memory) AdjointStep{nullptr, forward[lane], clocks_.t[lane], clocks_.end[lane], clocks_.earliest[lane], clocks_.latest[lane]};
      locate(lane, steps_[lane]);
    }
    scatter(lanes, solve_.step_numbers(), along_.a.coefficients, kept_a_);
    scatter(lanes, constants_, frame_.cotangent.from(solve_.x_size), kept_constants_);
  }

  void locate(int lane, AdjointStep* step) {
    kept_x_[lane] = step->forward->coefficients(), kept_a_[lane] = step->coefficients();
    kept_constants_[lane] = kept_a_[lane] + constants_offset();
  }

  Panel panel_of_step(int lane) const {
    return {steps_[lane], frame_.rows[lane], clocks_.t[lane], clocks_.end[lane], s_[method_.nodes][lane], s_[method_.nodes + 1][lane]};
  }

  void extend_panel(int lane) {
    OpenPanel& open = open_[lane];
    const Panel added = panel_of_step(lane);
    if (open.steps++ == 0) open.panel = added;
    else open.last->next = added.first, open.panel.end = added.end, open.panel.s_end = added.s_end;
    open.last = added.first;
    if (open.steps == method_.steps_in_a_panel) close_panel(lane);
  }

  void halve(const Outcome& outcome) {
    const auto& [panel, total, size, miss, s_middle] = outcome;
    if (++rows_[panel.row].splits > solve_.problem.max_steps) return void(status_[panel.row] = kMaxSteps);
    const double middle = (panel.start + panel.end) / 2;
    waiting_.push_back({panel.first, panel.row, panel.start, middle, panel.s_start, s_middle, panel.depth + 1, size / 2});
    waiting_.push_back({panel.first, panel.row, middle, panel.end, s_middle, panel.s_end, panel.depth + 1, size / 2});
  }

  // Those of these steps that would be accurate if the integrand kept its size over the rest of their row's path.
  Lanes likely_excused(Lanes lanes) const {
    Lanes found = 0;
    for (int lane : each(lanes)) {
      const int64_t index = frame_.rows[lane];
      const RowIntegral& row = rows_[index];
      const Real growth = std::min<Real>(1 + std::abs(clocks_.end[lane] - solve_.problem.t0[index]) / row.length, kMostGrowth);
      const Real scale = RowIntegral{row.total + total_[lane], row.size}.scale();
      found |= Lanes{miss_[lane] <= solve_.problem.integral_tolerance * growth * scale} << lane;
    }
    return found;
  }

  void judge_provisional_panels() {
    for (const Outcome& outcome : std::exchange(provisional_, {})) {
      const Panel& panel = outcome.panel;
      if (outcome.miss <= solve_.problem.integral_tolerance * rows_[panel.row].scale()) continue;
      rows_[panel.row].total -= outcome.total;
      waiting_.push_back({panel.first, panel.row, panel.end, panel.start, panel.s_end, panel.s_start, 0, 0, true});
      halve(outcome);
    }
  }

  HALTODE_NOINLINE void integrate_panels(Lanes lanes) {
    Lanes deep = 0, retracting = 0;
    for (int lane : each(lanes)) {
      const Panel& panel = panels_[lane];
      frame_.bind(lane, panel.row);
      clocks_.t[lane] = panel.start, clocks_.end[lane] = panel.end, inherited_size_[lane] = panel.size;
      s_[method_.nodes][lane] = panel.s_start, s_[method_.nodes + 1][lane] = panel.s_end;
      deep |= Lanes{panel.depth >= kDepthToSuspectRounding} << lane, retracting |= Lanes{panel.retracts} << lane;
    }
    sample(lanes, [&](int node) { place_in_panels(lanes, node); });
    if (deep) excuse_rounding(deep);
    const Lanes inaccurate = find_inaccurate(lanes & ~retracting);
    sum_.add(lanes & ~inaccurate);
    for (int lane : each(inaccurate)) halve(outcome(panels_[lane], lane));
  }

  // Evaluates the integrand at each node, after `place(node)`.
  template <class Place>
  void sample(Lanes lanes, Place place) {
    // Backward steps run against the direction of the integral.
    for (int lane = 0, count = solve_.lanes(); lane < count; ++lane) width_[lane] = clocks_.t[lane] - clocks_.end[lane];
    for (int node = 0; node < method_.nodes; ++node) {
      for (int v = 0; v < solve_.vectors; ++v) weights_[node].vectors[v] = method_.weight[node] * width_.vectors[v];
      place(node), frame_.run({kPrimal, kCommon, kTerms}, lanes);
      if (method_.checks) along_.projection.compute(s_[node]);
      sum_.set_aside(node, weights_[node], lanes);
    }
    if (method_.checks) estimate_error();
  }

  // Puts t, x and a at this node into the frame.
  HALTODE_NOINLINE void place(int node, const Fractions& of_x, const Fractions& of_a) {
    const double u = method_.node[node];
    of_x.at(u, solve_.vectors, theta_), along_.x.evaluate(theta_, 0, solve_.x_size, frame_.y);
    of_a.at(u, solve_.vectors, theta_), along_.a.evaluate(theta_, 0, solve_.x_size, frame_.cotangent);
    if (frame_.routine.reads_time) clocks_.stage_times(u, frame_.t);
  }

  // The same, after loading the step of each panel that has the node. The nodes must come in order.
  HALTODE_NOINLINE void place_in_panels(Lanes lanes, int node) {
    bool moved = node == 0;
    for (int lane : each(node == 0 || method_.steps_in_a_panel > 1 ? lanes : 0)) {
      const Panel& panel = panels_[lane];
      AdjointStep* step = node == 0 ? panel.first : steps_[lane];
      while (step->next && (clocks_.at(lane, method_.node[node]) - step->end) * (panel.end - panel.start) > 0) step = step->next;
      if (node > 0 && step == steps_[lane]) continue;
      steps_[lane] = step, moved = true;
      of_a_.set(lane, panel.start, panel.end, step->start, step->end);
      of_x_.set(lane, panel.start, panel.end, step->forward->start, step->forward->end);
      clocks_.earliest[lane] = step->earliest, clocks_.latest[lane] = step->latest;
    }
    if (moved) load_steps(lanes);
    place(node, of_x_, of_a_);
  }

  void load_steps(Lanes lanes) {
    for (int lane = 0; lane < solve_.lanes(); ++lane) locate(lane, steps_[lanes & only(lane) ? lane : *each(lanes)]);
    gather(along_.x.coefficients, solve_.step_numbers(), kept_x_), gather(along_.a.coefficients, solve_.step_numbers(), kept_a_);
    gather(frame_.cotangent.from(solve_.x_size), constants_, kept_constants_);
  }

  // Sets each panel's integrals of s and of |s|, and by how much the first may miss.
  HALTODE_NOINLINE void estimate_error() {
    const int nodes = method_.nodes;
    for (int v = 0; v < solve_.vectors; ++v) {
      // The ends only serve the error estimate, so where one is singular, its neighbour stands in.
      for (int end : {0, 1}) {
        Vec& s = s_[nodes + end].vectors[v];
        s = magnitude(s) < kInfinity ? s : s_[end * (nodes - 1)].vectors[v];
      }
      Vec typical{}, sum{}, worst{};
      for (int n = 0; n < nodes + 2; ++n) typical += magnitude(s_[n].vectors[v]) * (Real(1) / (nodes + 2));
      for (int n = 0; n < nodes; ++n) sum += weights_[n].vectors[v] * s_[n].vectors[v];
      for (int i = 0; i < method_.checks; ++i) {
        Vec difference{};
        for (int n = 0; n < nodes + 2; ++n) difference += method_.check[i][n] * s_[n].vectors[v];
        worst = at_least(worst, magnitude(difference));
      }
      // Two jumps in a panel can cancel in a check, but not in this too. It is negligible if s is smooth.
      Vec roughness{};
      for (int n = 0; n < nodes + 2; ++n) roughness += method_.roughness[n] * s_[n].vectors[v];
      worst = at_least(worst, Real(0.1) * roughness * (roughness / (typical + kTiny)));
      total_.vectors[v] = sum, size_.vectors[v] = typical * magnitude(width_.vectors[v]), raw_miss_.vectors[v] = worst;
      // The estimate presumes a smooth integrand. Where it is large, as at a jump, trust it less.
      const Vec distrust = at_most(at_least(Real(100) * worst / (typical + kTiny), splat(1)), splat(10));
      miss_.vectors[v] = worst * distrust * magnitude(width_.vectors[v]);
    }
  }

  // Counts the panels towards their rows' integrals. One whose row has failed is not among those returned.
  HALTODE_NOINLINE Lanes find_inaccurate(Lanes lanes) {
    Lanes inaccurate = 0;
    const Real tolerance = solve_.problem.integral_tolerance;
    for (int lane : each(method_.checks ? lanes : 0)) {
      const int64_t index = frame_.rows[lane];
      RowIntegral& row = rows_[index];
      const Real total = row.total + total_[lane];
      row.size = std::max(row.size - inherited_size_[lane], Real(0)) + size_[lane], row.length += std::abs(width_[lane]);
      // The clock can place a jump no better than its shortest step.
      const bool accurate = miss_[lane] <= tolerance * RowIntegral{total, row.size}.scale() || std::abs(width_[lane]) <= shortest_step(clocks_.t[lane]);
      if (!(row.size < kInfinity)) status_[index] = kNonfinite;
      else if (accurate) row.total = total;
      else inaccurate |= only(lane);
    }
    return inaccurate;
  }

  // Forgives a miss that is within the change of s with the last bits of t and x. No halving gets below that.
  HALTODE_NOINLINE void excuse_rounding(Lanes lanes) {
    int larger[kMostLanes] = {};
    for (int node = 0; node < method_.nodes; ++node) {
      place_in_panels(lanes, node);
      for (int v = 0; v < solve_.vectors; ++v) {
        for (int i = 0; i < solve_.x_size; ++i) frame_.y[i][v] *= 1 + 8 * kEpsilon * signs_[node * solve_.x_size + i];
      }
      for (int lane : each(lanes)) {
        const Real start = panels_[lane].start, end = panels_[lane].end, t = frame_.t(0, lane);
        const Real nudged = t + 8 * kEpsilon * std::abs(t) * sign_of(node % 2 ? start - end : end - start);
        frame_.t(0, lane) = std::clamp(nudged, std::min(start, end), std::max(start, end));
      }
      clocks_.confine(frame_.t), frame_.run({kPrimal, kCommon, kTerms}, lanes), along_.projection.compute(s_moved_);
      for (int lane : each(lanes)) larger[lane] += std::abs(s_moved_[lane] - s_[node][lane]) >= raw_miss_[lane];
    }
    for (int lane : each(lanes)) {
      if (2 * larger[lane] > method_.nodes) miss_[lane] = 0;
    }
  }

  static constexpr int kDepthToSuspectRounding = 3;
  static constexpr Real kMostGrowth = 16;  // A worse panel might leave its rounding errors behind when it is retracted.

  const Solve& solve_;
  const Method& method_;
  RowIntegral* const rows_;
  int64_t* const status_;
  const Known<Model::kSize - Model::kXSize> constants_;
  Linearisation& along_;
  Frame& frame_;
  Clocks& clocks_;
  TermSum sum_;
  const std::vector<Real> signs_;

  Arena arena_;
  OpenPanel open_[kMostLanes];
  std::deque<Panel> waiting_;
  std::vector<Outcome> provisional_;

  // Of the panel in each lane.
  Panel panels_[kMostLanes];
  AdjointStep* steps_[kMostLanes];
  const Real* kept_x_[kMostLanes];  // These three are where the numbers of that step are.
  Real *kept_a_[kMostLanes], *kept_constants_[kMostLanes];
  const Fractions whole_steps_{{}, LaneValues::all(1)};
  Fractions of_x_, of_a_;
  LaneValues theta_, width_, s_[kMostNodes + 2], s_moved_, weights_[kMostNodes];
  LaneValues total_, size_, inherited_size_, miss_, raw_miss_;
};
