// The Gauss adjoint of one thread.
//
// No derivative depends on A or on the mean, so their adjoints a_A and a_mean are constants, and
// only the adjoint a of x is solved. In reversed time, with rate = h(x) + h_min:
//
//     da/ds = a . df/dx + (a_A + a_mean . x) dh/dx + rate a_mean
//
// and the parameter gradient is the integral of a . df/dp + (a_A + a_mean . x) dh/dp. A backward
// step never spans two forward steps. With an adaptive method it is accepted only if both a and
// the integral are accurate, the latter judged along one fixed direction in the parameters.
#pragma once

#include "stepping.h"

class BackwardTile {
 public:
  BackwardTile(const Block& block, const Stops& upstream, float* grad_x0, int64_t* status)
      : field_gradient(block.field), halting_gradient(block.halting), block_(block),
        method_(block.method), options_(block.options), upstream_(upstream), grad_x0_(grad_x0),
        status_(status), width_(block.width), a_(kTile, width_), a1_(kTile, width_),
        a_mean_(kTile, width_), x_(kPoints, width_), spare_(1, width_), fresh_(kTile, width_),
        k_(method_.stages, width_), field_(block.field, kPoints, true),
        halting_(block.halting, kPoints, true) {
    for (int n = 0; n < method_.node_count; ++n) method_.weights_at(method_.nodes[n], at_node_[n]);
  }

  void run(const std::vector<int64_t>& indices) {
    for (size_t next = 0; next < indices.size() || count_ > 0;) {
      if (const size_t free = kTile - count_; next < indices.size() && free >= kIntake) {
        const int count = std::min(free, indices.size() - next);
        admit(indices.data() + next, count);
        next += count;
      }
      step();
    }
  }

  NetGradient field_gradient, halting_gradient;

 private:
  static constexpr int kPoints = kTile * kMostNodes;

  struct Row {
    const Path* path;
    int64_t index, step, attempts;
    double t, h, end;
    float a_mass, constants;  // a_A, and the largest magnitude in a_A and a_mean
    float s_start, s_end;     // the integrand along the fixed direction, at the ends of the step
    float s_total, s_size;    // its integral so far, and that of its magnitude
  };

  // Reads a row's x at time t from the tape, into a point at which the nets will be evaluated.
  void place(int point, const Row& row, double t) {
    const Path::Step& step = row.path->steps[row.step];
    const float theta = (t - step.start) / (step.end - step.start);
    const int degree = method_.degree, n = width_;
    const float* powers = step.powers;
    float* out = x_[point];
    for (int i = 0; i < n; i += kLanes) {
      Vec x = load(powers + degree * n + i);
      for (int j = degree - 1; j >= 0; --j) x = x * theta + load(powers + j * n + i);
      store(out + i, x);
    }
    times_[point] = t;
  }

  void evaluate(int points) {
    field_.forward(x_[0], width_, times_, points);
    halting_.forward(x_[0], width_, times_, points);
  }

  float rate(int point) const { return halting_.output(point)[0] + float(options_.h_min); }

  void seed_halting(int point, int r) {
    store(halting_.cotangent(point), Vec{rows_[r].a_mass + dot(a_mean_[r], x_[point], width_)});
  }

  float along_direction(int point) const {
    return field_.along_direction(point) + halting_.along_direction(point);
  }

  // da/ds for rows [begin, count_), whose points have been evaluated, into the top of `out`.
  void slope(const Matrix& a, int begin, Matrix& out) {
    for (int r = begin, point = 0, n = width_; r < count_; ++r, ++point) {
      const float weight = rate(point), *adjoint = a[r], *a_mean = a_mean_[r];
      float *cotangent = field_.cotangent(point), *direct = out[point];
      for (int i = 0; i < n; i += kLanes) {
        store(cotangent + i, load(adjoint + i));
        store(direct + i, weight * load(a_mean + i));
      }
      seed_halting(point, r);
    }
    field_.backward(&out);
    halting_.backward(&out);
  }

  void admit(const int64_t* indices, int count) {
    const int begin = count_, dim = block_.dim;
    for (int point = 0; point < count; ++point, ++count_) {
      const int64_t index = indices[point];
      const Path& path = block_.paths[index];
      rows_[count_] = {&path, index, int64_t(path.steps.size()) - 1, 0, path.stop, INFINITY};
      // Back through the readout, mean + (1 - A) x.
      float *a = a_[count_], *a_mean = a_mean_[count_];
      std::copy_n(upstream_.mean_field + index * dim, dim, a_mean);
      for (int j = 0; j < width_; ++j) a[j] = j < dim ? upstream_.x[index * dim + j] + (1 - path.mass) * a_mean[j] : 0;
      place(point, rows_[count_], path.stop);
    }
    evaluate(count);
    for (int r = begin, point = 0; r < count_; ++r, ++point) {
      Row& row = rows_[r];
      row.a_mass = -dot(a_mean_[r], x_[point], width_);
      if (row.path->status == kEvent && !options_.detach_time) {
        // The event correction of stop.py, for g = A - threshold, whose slope is the rate:
        // mu = (dL/dx . f + dL/dT) / rate. The terms of A and of the mean cancel.
        row.a_mass -= (dot(a_[r], field_.output(point), width_) + upstream_.time[row.index]) / rate(point);
      }
      row.constants = std::max(std::abs(row.a_mass), largest_magnitude(a_mean_[r], width_));
    }
    slope(a_, begin, fresh_);
    for (int r = begin; r < count_; ++r) {
      std::copy_n(fresh_[r - begin], width_, k_[0][r]);
      if (method_.adaptive) rows_[r].s_start = along_direction(r - begin);
    }
  }

  void step() {
    for (int r = 0; r < count_; ++r) {
      Row& row = rows_[r];
      row.end = step_end(method_, row.t, row.h, row.path->steps[row.step].start, INFINITY);
    }
    for (int stage = 1; stage < method_.stages; ++stage) {
      // x depends on t alone, so stages at the same time share one evaluation of the nets.
      const bool moved = stage == 1 || method_.c[stage] != method_.c[stage - 1];
      for (int r = 0; r < count_; ++r) {
        const double h = rows_[r].t - rows_[r].end;
        if (moved) place(r, rows_[r], rows_[r].t - method_.c[stage] * h);
        k_.combine(a1_[r], a_[r], h, method_.a[stage], stage, r, width_);
      }
      if (moved) evaluate(count_);
      slope(a1_, 0, k_[stage]);
    }
    for (int r = 0; method_.adaptive && r < count_; ++r) rows_[r].s_end = along_direction(r);

    differentiate_at_nodes();
    float errors[kTile], weights[kPoints];
    for (int r = 0, point = 0; r < count_; ++r) {
      errors[r] = error(r);
      const float h = errors[r] <= 1 ? rows_[r].t - rows_[r].end : 0;
      for (int n = 0; n < method_.node_count; ++n) weights[point++] = h * method_.weights[n];
    }
    field_.add_gradient(weights, field_gradient);
    halting_.add_gradient(weights, halting_gradient);
    // Downwards, because the last row takes the place of one that retires.
    for (int r = count_ - 1; r >= 0; --r) advance(r, errors[r]);
  }

  // One pass through the nets for all the Gauss nodes of all the rows.
  void differentiate_at_nodes() {
    for (int r = 0, point = 0; r < count_; ++r) {
      const double h = rows_[r].t - rows_[r].end;
      for (int n = 0; n < method_.node_count; ++n, ++point) {
        place(point, rows_[r], rows_[r].t - method_.nodes[n] * h);
        k_.combine(field_.cotangent(point), a_[r], h, at_node_[n], method_.stages, r, width_);
        seed_halting(point, r);
      }
    }
    evaluate(count_ * method_.node_count);
    field_.backward(nullptr);
    halting_.backward(nullptr);
  }

  // The step's error in tolerances, or NaN. If it passes, the step joins the row's sums.
  float error(int r) {
    Row& row = rows_[r];
    if (!all_finite(a1_[r], width_)) return NAN;
    if (!method_.adaptive) return 0;

    const float h = row.t - row.end;
    const float atol = options_.adjoint_floor * std::max(row.constants, largest_magnitude(a_[r], width_)) + FLT_MIN;
    k_.combine(spare_[0], nullptr, h, method_.error, method_.stages, r, width_);
    const float of_adjoint = scaled_norm(spare_[0], a_[r], a1_[r], atol, options_.adjoint_rtol, width_, 2 * block_.dim + 1);

    // The rule of integral.py, which gives the reasons.
    const int nodes = method_.node_count;
    float miss = method_.check[0] * row.s_start + method_.check[nodes + 1] * row.s_end;
    float typical = std::abs(row.s_start) + std::abs(row.s_end), total = row.s_total;
    for (int n = 0; n < nodes; ++n) {
      const float s = along_direction(r * nodes + n);
      miss += method_.check[n + 1] * s, typical += std::abs(s), total += h * method_.weights[n] * s;
    }
    typical /= nodes + 2;
    miss = std::abs(miss) * std::clamp(100 * std::abs(miss) / (typical + FLT_MIN), 1.0f, 10.0f);
    const float size = row.s_size + h * typical;
    const float allowed = options_.integral_tolerance * std::max(std::abs(total), size / 10);
    const float of_integral = h * miss / (allowed + FLT_MIN);

    const float worst = std::isnan(of_adjoint + of_integral) ? NAN : std::max(of_adjoint, of_integral);
    if (worst <= 1) row.s_total = total, row.s_size = size;
    return worst;
  }

  void advance(int r, float error) {
    Row& row = rows_[r];
    const bool landed = error <= 1 && row.end == row.path->steps[row.step].start;
    // After landing, try the whole of the next forward step.
    row.h = landed ? INFINITY : next_step(method_, row.t - row.end, error);
    if (error <= 1) {
      row.t = row.end, row.s_start = row.s_end;
      std::copy_n(a1_[r], width_, a_[r]);
      std::copy_n(k_[method_.stages - 1][r], width_, k_[0][r]);
    }
    if (landed && --row.step < 0) return retire(r, kReachedEnd);
    if (!landed && (!method_.adaptive || row.h < shortest_step(row.t))) return retire(r, why_stuck(error));
    // A forward step that has to be split costs a rejection and two steps.
    if (++row.attempts - 3 * int64_t(row.path->steps.size()) > options_.max_steps) retire(r, kMaxSteps);
  }

  void retire(int r, Status status) {
    std::copy_n(a_[r], block_.dim, grad_x0_ + rows_[r].index * block_.dim);
    status_[rows_[r].index] = status;
    rows_[r] = rows_[--count_];
    a_.copy_row(count_, r);
    a_mean_.copy_row(count_, r);
    k_[0].copy_row(count_, r);
  }

  const Block& block_;
  const Method& method_;
  const Options& options_;
  const Stops& upstream_;
  float* grad_x0_;
  int64_t* status_;
  const int width_;

  int count_ = 0;
  Row rows_[kTile];
  float times_[kPoints], at_node_[kMostNodes][kMostStages];
  Matrix a_, a1_, a_mean_, x_, spare_, fresh_;
  Slopes k_;
  Pass field_, halting_;
};
