// The forward pass of one thread. Each row of its tile has its own clock and step size, and a row
// that stops gives its place to the next one in the batch.
#pragma once

#include <atomic>

#include "stepping.h"

class ForwardTile {
 public:
  ForwardTile(Block& block, Arena& arena, const float* x0, int64_t batch, const Stops& stops, int64_t* counts)
      : block_(block), arena_(arena), method_(block.method), options_(block.options), x0_(x0),
        batch_(batch), stops_(stops), counts_(counts), width_(block.width), mass_(2 * width_),
        columns_(mass_ + kLanes), y_(kTile, columns_), y1_(kTile, columns_), spare_(1, columns_),
        k_(method_.stages, columns_), field_(block.field, kTile, false),
        halting_(block.halting, kTile, false) {}

  // Solves rows until `next`, which the threads share, passes the end of the batch.
  void run(std::atomic<int64_t>& next, int capacity) {
    for (bool more = true; more || count_ > 0;) {
      if (const int free = capacity - count_; more && (free >= kIntake || count_ == 0)) {
        const int64_t first = next.fetch_add(free);
        more = first + free < batch_;
        if (first < batch_) admit(first, std::min<int64_t>(free, batch_ - first));
      }
      if (count_ > 0) step();
    }
  }

 private:
  struct Row {
    int64_t index, steps, rejected;
    double t, h, end;
  };

  // The slope of z = [x, mean, A] is [f, rate x, rate].
  void evaluate(const Matrix& z, Matrix& slope, int begin, int end) {
    field_.forward(z[begin], columns_, times_ + begin, end - begin);
    halting_.forward(z[begin], columns_, times_ + begin, end - begin);
    for (int r = begin, n = width_; r < end; ++r) {
      const float rate = halting_.output(r - begin)[0] + float(options_.h_min);
      const float *f = field_.output(r - begin), *x = z[r];
      float* out = slope[r];
      for (int i = 0; i < n; i += kLanes) store(out + i, load(f + i)), store(out + n + i, rate * load(x + i));
      store(out + mass_, Vec{rate});
    }
  }

  float norm(const float* v, const float* y0, const float* y1) const {
    return scaled_norm(v, y0, y1, options_.atol, options_.rtol, columns_, 2 * block_.dim + 1);
  }

  void admit(int64_t first, int count) {
    const int begin = count_;
    for (int64_t index = first; index < first + count; ++index, ++count_) {
      rows_[count_] = {index, 0, 0, 0, std::min(options_.dt, options_.dt_max), 0};
      times_[count_] = 0;
      std::fill_n(y_[count_], columns_, 0.0f);
      std::copy_n(x0_ + index * block_.dim, block_.dim, y_[count_]);
    }
    evaluate(y_, k_[0], begin, count_);
    if (options_.dt == 0) choose_first_steps(begin);
    for (int r = count_ - 1; r >= begin; --r) {
      if (!all_finite(y_[r], columns_) || !all_finite(k_[0][r], columns_)) retire(r, kNonfinite);
    }
  }

  // Hairer, Norsett and Wanner, Solving ODEs I, section II.4.
  void choose_first_steps(int begin) {
    const float one = 1, difference[] = {-1, 1};
    double speeds[kTile];
    for (int r = begin; r < count_; ++r) {
      const double size = norm(y_[r], y_[r], y_[r]), speed = speeds[r] = norm(k_[0][r], y_[r], y_[r]);
      rows_[r].h = std::min(size < 1e-5 || speed < 1e-5 ? 1e-6 : 0.01 * size / speed, options_.t_max);
      times_[r] = rows_[r].h;
      k_.combine(y1_[r], y_[r], rows_[r].h, &one, 1, r, width_);
    }
    evaluate(y1_, k_[1], begin, count_);
    for (int r = begin; r < count_; ++r) {
      k_.combine(spare_[0], nullptr, 1, difference, 2, r, columns_);
      const double change = std::max(speeds[r], norm(spare_[0], y_[r], y_[r]) / rows_[r].h);
      const double h = std::min(100 * rows_[r].h, std::pow(0.01 / change, 1.0 / method_.order));
      rows_[r].h = std::min(h > 0 ? h : 1e-6, options_.dt_max);
    }
  }

  void step() {
    for (int r = 0; r < count_; ++r) {
      rows_[r].end = step_end(method_, rows_[r].t, rows_[r].h, options_.t_max, options_.dt_max);
    }
    for (int stage = 1; stage < method_.stages; ++stage) {
      // The nets read only x, so the rest of z waits for the last stage, which is the new state.
      const int n = stage == method_.stages - 1 ? columns_ : width_;
      for (int r = 0; r < count_; ++r) {
        const double h = rows_[r].end - rows_[r].t;
        times_[r] = rows_[r].t + method_.c[stage] * h;
        k_.combine(y1_[r], y_[r], h, method_.a[stage], stage, r, n);
      }
      evaluate(y1_, k_[stage], 0, count_);
    }
    // Downwards, because the last row takes the place of one that retires.
    for (int r = count_ - 1; r >= 0; --r) judge(r);
  }

  void judge(int r) {
    Row& row = rows_[r];
    const double h = row.end - row.t;
    const float* last_slope = k_[method_.stages - 1][r];
    float error = all_finite(y1_[r], columns_) && all_finite(last_slope, columns_) ? 0 : NAN;
    bool stuck = error != 0;
    if (method_.adaptive) {
      k_.combine(spare_[0], nullptr, h, method_.error, method_.stages, r, columns_);
      error += norm(spare_[0], y_[r], y1_[r]);
      row.h = std::min(next_step(method_, h, error), options_.dt_max);
      stuck = row.h < shortest_step(row.t);
    }
    if (error <= 1) {
      ++row.steps;
      if (!block_.paths.empty()) record(r);
      if (y1_[r][mass_] >= options_.threshold) return stop_at_root(r);
      row.t = row.end;
      std::copy_n(y1_[r], columns_, y_[r]);
      std::copy_n(last_slope, columns_, k_[0][r]);
      if (row.t == options_.t_max) return retire(r, kReachedEnd);
    } else {
      ++row.rejected;
    }
    if (stuck) return retire(r, why_stuck(error));
    if (row.steps + row.rejected >= options_.max_steps) retire(r, kMaxSteps);
  }

  void record(int r) {
    const Row& row = rows_[r];
    float* out = arena_.take((method_.degree + 1) * width_);
    block_.paths[row.index].steps.push_back({row.t, row.end, out});
    out = std::copy_n(y_[r], width_, out);
    for (int j = 0; j < method_.degree; ++j, out += width_) {
      k_.combine(out, nullptr, row.end - row.t, method_.dense[j], method_.stages, r, width_);
    }
  }

  // Finds A = threshold on the step's polynomial, by Newton's method kept inside a bracket.
  void stop_at_root(int r) {
    Row& row = rows_[r];
    const double h = row.end - row.t;
    double powers[kMostDegree + 1] = {y_[r][mass_] - options_.threshold};
    for (int j = 0; j < method_.degree; ++j) {
      for (int i = 0; i < method_.stages; ++i) powers[j + 1] += h * method_.dense[j][i] * k_[i][r][mass_];
    }
    double low = 0, high = 1, theta = -powers[0] / (y1_[r][mass_] - y_[r][mass_]);
    for (int iteration = 0; iteration < 100; ++iteration) {
      double gap = 0, slope = 0;
      for (int j = method_.degree; j >= 0; --j) slope = slope * theta + gap, gap = gap * theta + powers[j];
      (gap < 0 ? low : high) = theta;
      const double newton = theta - gap / slope, previous = theta;
      theta = low <= newton && newton <= high ? newton : (low + high) / 2;
      if (std::abs(theta - previous) <= 1e-10 * theta) break;
    }
    float weights[kMostStages];
    method_.weights_at(theta, weights);
    k_.combine(y_[r], y_[r], h, weights, method_.stages, r, columns_);
    row.t += theta * h;
    retire(r, kEvent);
  }

  void retire(int r, Status status) {
    const Row& row = rows_[r];
    const int64_t i = row.index, attempts = row.steps + row.rejected;
    const float *x = y_[r], *mean = x + width_, mass = x[mass_];
    std::copy_n(x, block_.dim, stops_.x + i * block_.dim);
    for (int j = 0; j < block_.dim; ++j) stops_.mean_field[i * block_.dim + j] = mean[j] + (1 - mass) * x[j];
    stops_.time[i] = row.t;
    counts_[i] = status;
    counts_[batch_ + i] = row.steps;
    counts_[2 * batch_ + i] = row.rejected;
    counts_[3 * batch_ + i] = 1 + (options_.dt == 0) + attempts * (method_.stages - 1);
    if (!block_.paths.empty()) {
      Path& path = block_.paths[i];
      path.stop = row.t, path.mass = mass, path.status = status;
    }

    rows_[r] = rows_[--count_];
    y_.copy_row(count_, r);
    k_[0].copy_row(count_, r);
  }

  Block& block_;
  Arena& arena_;
  const Method& method_;
  const Options& options_;
  const float* x0_;
  const int64_t batch_;
  const Stops& stops_;
  int64_t* counts_;
  const int width_, mass_, columns_;  // a row of z is x, the mean, then A alone in one vector

  int count_ = 0;
  Row rows_[kTile];
  float times_[kTile];
  Matrix y_, y1_, spare_;
  Slopes k_;
  Pass field_, halting_;
};
