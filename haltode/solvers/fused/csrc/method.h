// A method, its adjoint's quadrature rule, and step control. The reference is core/stepper.py.
#pragma once

#include "elementary.h"

constexpr int kMostStages = 7, kMostDegree = 4, kMostNodes = 15, kMostChecks = 3;

// Weights for the stages of a step, without those that are zero.
struct StageWeights {
  int count = 0, stages[kMostStages] = {};
  Real weights[kMostStages] = {};

  StageWeights() = default;
  HALTODE_NOINLINE StageWeights(const double*& next, int all) {
    for (int i = 0; i < all; ++i, ++next) {
      if (*next != 0) stages[count] = i, weights[count++] = *next;
    }
    count = std::max(count, 1);
  }
};

// Read from the numbers that methods.py writes, in the order of the members. The last stage of every
// method is f(t + h, y1), which is also the first of the next step.
struct Method {
  Known<Model::kOrder> order;
  Known<Model::kStages> stages;
  Known<Model::kDegree> degree;
  Known<Model::kErrorEstimates> error_estimates;
  Known<Model::kImplicit> implicit;
  double c[kMostStages];
  StageWeights a[kMostStages], dense[kMostDegree];
  StageWeights defects[2];             // Radau IIA's two estimates of its error
  Real error_weights[3][kMostStages];  // an explicit method's embedded estimate, and its null rules

  // The rule's nodes are strictly inside (0, 1). A check has weights for those, and then for 0 and 1.
  Known<Model::kNodes> nodes;
  Known<Model::kChecks> checks;
  Known<Model::kStepsInAPanel> steps_in_a_panel;
  double node[kMostNodes];
  Real weight[kMostNodes], check[kMostChecks][kMostNodes + 2];
  Real roughness[kMostNodes + 2];  // like a check, but of lower order and odd about the middle

  // Radau IIA's matrix is T diag(gamma, lambda, conj lambda) T^-1. These are the real one and then
  // the two parts of the complex one: of the eigenvalues, of the rows of T^-1, and of the columns of T.
  Real eigenvalues[3], to_eigenbasis[3][3], from_eigenbasis[3][3];

  explicit Method(const double* next) {
    order = *next++, stages = *next++, degree = *next++, error_estimates = *next++, implicit = *next++;
    auto read = [&](auto* out, int count) { std::copy_n(next, count, out), next += count; };
    read(c, stages);
    for (int i = 0; i < stages; ++i) a[i] = StageWeights(next, stages);
    for (int i = 0; i < error_estimates; ++i) {
      if (implicit) defects[i] = StageWeights(next, stages);
      else read(error_weights[i], stages);
    }
    for (int i = 0; i < degree; ++i) dense[i] = StageWeights(next, stages);
    nodes = *next++, checks = *next++, steps_in_a_panel = *next++;
    read(node, nodes), read(weight, nodes);
    for (int i = 0; i < checks; ++i) read(check[i], nodes + 2);
    if (checks) read(roughness, nodes + 2);
    if (!implicit) return;
    read(eigenvalues, 3);
    for (auto& row : to_eigenbasis) read(row, 3);
    for (auto& column : from_eigenbasis) read(column, 3);
  }

  bool adaptive() const { return error_estimates > 0; }

  // The next step, as a multiple of one that had this error in tolerances.
  HALTODE_INLINE Vec step_factor(Vec error) const {
    const Vec factor = Real(0.9) * Exponential(logarithm(error) * (Real(-1) / order)).value();
    return factor > Real(0.2) ? at_most(factor, splat(10)) : splat(0.2);
  }
};

inline double shortest_step(double t) { return std::max(4 * std::numeric_limits<double>::epsilon() * std::abs(t), 100.0 * kTiny); }

// A derivative that is singular at one end of a segment is taken this fraction of a step further in.
constexpr double kInside = 1.0 / 256;

inline Status why_stuck(Real error) { return std::isfinite(error) ? kStepTooSmall : kNonfinite; }

// The step that each lane is trying, and the times that its field may see: just inside the jumps.
struct Clocks {
  double t[kMostLanes] = {}, end[kMostLanes] = {};
  double h[kMostLanes] = {}, limit[kMostLanes] = {};  // the length to try next, and where a step must end at the latest
  LaneValues earliest, latest;

  double at(int lane, double theta) const { return theta == 1 ? end[lane] : t[lane] + theta * (end[lane] - t[lane]); }

  // Moves these of the first `count` lanes to the end of their step.
  void advance(Lanes lanes, int count) {
    for (Lanes lane = 0, last = count & -kWidth; lane < last; ++lane) t[lane] = lanes >> lane & 1 ? +end[lane] : +t[lane];
  }

  // The time at the fraction `c` of each step.
  HALTODE_NOINLINE void times(double c, Entries out) const {
    const double *from = c == 1 ? end : t, part = c == 1 ? 0 : c;
    Real* __restrict all = &out(0, 0);
    for (int lane = 0, count = out.vectors * kWidth; lane < count; ++lane) all[lane] = from[lane] + part * (end[lane] - t[lane]);
  }

  // The same, within the window.
  void stage_times(double c, Entries out) const { times(c, out), confine(out); }

  void confine(Entries times) const {
    for (int v = 0; v < times.vectors; ++v) times[0][v] = at_most(at_least(times[0][v], earliest.vectors[v]), latest.vectors[v]);
  }
};

// Where intervals lie in their steps: at the fraction u of an interval, theta = start + u * rate.
struct Fractions {
  LaneValues start, rate;

  void set(size_t lane, double from, double to, double step_start, double step_end) {
    const double scale = 1 / (step_end - step_start);
    start[lane] = (from - step_start) * scale, rate[lane] = (to - from) * scale;
  }

  void at(Real u, int vectors, LaneValues& theta) const {
    for (int v = 0; v < vectors; ++v) theta.vectors[v] = start.vectors[v] + u * rate.vectors[v];
  }
};

// Each lane's step as a polynomial in the fraction of it that has passed: for each entry of the
// state, its coefficients from the constant one up.
class DenseOutput {
 public:
  DenseOutput(int degree, int size, int vectors) : terms(degree + 1), coefficients(int64_t{terms} * size, vectors) {}

  // The entries from `first` to short of `end`, each in its own place of `out`.
  HALTODE_NOINLINE void evaluate(const LaneValues& theta, int first, int end, Entries out) const {
    switch (terms) {
      case 2: return horner<2>(theta, first, end, out);
      case 4: return horner<4>(theta, first, end, out);
      default: return horner<5>(theta, first, end, out);
    }
  }

  // Their derivatives in that fraction.
  HALTODE_NOINLINE void derivative(const LaneValues& theta, int first, int end, Entries out) const {
    for (int i = first; i < end; ++i) {
      for (int v = 0; v < out.vectors; ++v) {
        Vec sum{};
        for (int j = terms - 1; j > 0; --j) sum = sum * theta.vectors[v] + Real(j) * coefficients[i * terms + j][v];
        out[i][v] = sum;
      }
    }
  }

  const Known<Model::kDegree + 1> terms;
  const Array coefficients;

 private:
  template <int kCount>
  HALTODE_INLINE void horner(const LaneValues& theta, int first, int end, Entries out) const {
    parallel_for(first, end, [&theta, out, all = Entries(coefficients)](int first, int end) {
      const ptrdiff_t step = out.vectors;
      for (int v = 0; v < step; ++v) {
        const Vec fraction = theta.vectors[v], *c = all[first * kCount] + v;
        for (int i = first; i < end; ++i, c += kCount * step) {
          Vec sum = c[(kCount - 1) * step];
          for (int j = kCount - 2; j >= 0; --j) sum = sum * fraction + c[j * step];
          out[i][v] = sum;
        }
      }
    });
  }
};
