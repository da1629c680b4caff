// The quadrature adjoint's integral: adaptive Gauss-Kronrod over the dense output of one row's
// adjoint. Its PyTorch twin is quadrature.py.
#pragma once

#include "points.h"

class Quadrature {
 public:
  // Keeps an accepted backward step, and returns the place for its `floats` powers of a.
  HALTODE_NOINLINE float* keep(Stretch stretch, const Step* source, int floats) {
    // Starting from a few steps to a panel shows the rule every feature that the solver met.
    const size_t index = pieces_.size();
    if (open_ && index - panels_.back().first < kStepsInAPanel) {
      panels_.back().last = index, panels_.back().end = stretch.end;
    } else {
      panels_.push_back({stretch, index, index, 0});
    }
    open_ = true;
    pieces_.push_back({stretch, source});
    powers_.resize(powers_.size() + floats);
    return &powers_[index * floats];
  }

  // No panel may span a jump in a.
  void cut() { open_ = false; }

  void clear() { pieces_.clear(), panels_.clear(), powers_.clear(), cut(); }

  // Adds the row's integral to the gradient, halving each panel until the rule is content.
  HALTODE_NOINLINE Status integrate(const Problem& problem, const Constants& constants, Points& points) {
    Sums sums;
    int64_t splits = 0;
    for (size_t next = 0; next < panels_.size(); ++next) {
      Panel panel = panels_[next];
      sums.size = std::max(sums.size - panel.size, 0.0f);
      Sums with = sums;
      const float error = problem.rule.error(terms(problem, panel, constants, points), problem.task.integral_tolerance, with);
      if (std::isnan(error)) return kNonfinite;
      // The clock can place a jump no better than its shortest step.
      if (error <= 1 || std::abs(panel.end - panel.start) <= shortest_step(panel.start)) {
        points.add_gradient(problem.rule.count);
        sums = with;
        continue;
      }
      if (++splits > problem.task.max_steps) return kMaxSteps;
      panel.size = (with.size - sums.size) / 2, sums.size = with.size;
      const double middle = (panel.start + panel.end) / 2;
      panels_.push_back(panel), panels_.back().end = middle;
      panels_.push_back(panel), panels_.back().start = middle;
    }
    return kReachedEnd;
  }

 private:
  static constexpr size_t kStepsInAPanel = 8;

  struct Piece : Stretch {
    const Step* source;  // the forward step that it lies in
  };

  struct Panel : Stretch {
    size_t first, last;  // the pieces that it lies in
    // Its half of its parent's integral of |s|, which stands in for its own until its turn. Judged
    // against itself alone, a panel whose integrand is mostly rounding would be halved for ever.
    float size;
  };

  const float* terms(const Problem& problem, const Panel& panel, const Constants& constants, Points& points) const {
    const Rule& rule = problem.rule;
    const int degree = problem.method.degree, n = problem.width;
    const double width = panel.start - panel.end;
    for (int point = 0; point < rule.count + 2; ++point) {
      const double t = panel.start - rule.nodes[point] * width;
      size_t i = panel.first;
      while (i < panel.last && (pieces_[i].end - t) * width > 0) ++i;
      points.place(point, *pieces_[i].source, t);
      pieces_[i].read(points.adjoint(point), &powers_[i * (degree + 1) * n], degree, n, t);
      points.seed(point, points.adjoint(point), constants, width * rule.weights[point]);
    }
    points.evaluate(rule.count + 2);
    points.differentiate();
    return points.along_direction();
  }

  std::vector<Piece> pieces_;
  std::vector<Panel> panels_;
  std::vector<float> powers_;
  bool open_ = false;  // whether the next step may join the last panel
};
