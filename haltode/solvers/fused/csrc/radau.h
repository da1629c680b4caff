// What Radau IIA needs beyond an explicit method. Its twin, radau.py, gives the reasons.
//
// Stages 1 to 3 are the collocation slopes, found by Newton's method. The others are explicit: the
// slope at the start, that at the point where the defect is checked, and that at the end.
// Only x enters the Jacobians. No slope depends on the rest of a halting block's state.
#pragma once

#include "pass.h"
#include "problem.h"

// The LU factors of a matrix, with partial pivoting. A singular one gives NaN.
class Factors {
 public:
  explicit Factors(int n) : n_(n), columns_(n, n), pivots_(n) {}
  float* column(int j) { return columns_[j]; }

  HALTODE_NOINLINE void factor() {
    for (int j = 0; j < n_; ++j) {
      float* c = columns_[j];
      eliminate(c, j);
      int& pivot = pivots_[j] = j;
      for (int i = j + 1; i < n_; ++i) pivot = std::abs(c[i]) > std::abs(c[pivot]) ? i : pivot;
      std::swap(c[j], c[pivot]);
      for (int i = j + 1; i < n_; ++i) c[i] /= c[j];
    }
  }

  HALTODE_NOINLINE void solve(float* v) const {
    eliminate(v, n_);
    for (int j = n_ - 1; j >= 0; --j) subtract(v, v[j] /= columns_[j][j], columns_[j], 0, j);
  }

 private:
  static void subtract(float* v, float factor, const float* column, int begin, int end) {
    for (; begin + kLanes <= end; begin += kLanes) store(v + begin, load(v + begin) - factor * load(column + begin));
    for (; begin < end; ++begin) v[begin] -= factor * column[begin];
  }

  // Applies the first `count` eliminations to v.
  HALTODE_NOINLINE void eliminate(float* v, int count) const {
    for (int j = 0; j < count; ++j) {
      std::swap(v[j], v[pivots_[j]]);
      subtract(v, v[j], columns_[j], j + 1, n_);
    }
  }

  int n_;
  Matrix columns_;
  std::vector<int> pivots_;
};

class Radau {
 public:
  // A tile's Slopes have a second place for each collocation slope, `kWanted` further on.
  static constexpr int kNodes = 3, kWanted = 5, kPlaces = kWanted + kNodes + 1;

  HALTODE_NOINLINE Radau(const Problem& problem, int columns)
      : method_(problem.method), dim_(problem.dim), columns_(columns), entries_(problem.entries()),
        jacobians_(kTile * dim_, dim_), spare_(kTile, columns), joined_(1, kNodes * dim_), filter_(dim_) {}

  // Takes df/dx, or its transpose, at the rows on which `field` has just been evaluated.
  HALTODE_NOINLINE void linearise(Pass& field, int rows, bool transposed) {
    for (int i = 0; i < dim_; ++i) {
      for (int r = 0; r < rows; ++r) field.cotangent().clear_row(r), field.cotangent()[r][i] = 1;
      field.backward(spare_[0]);
      for (int r = 0; r < rows; ++r) {
        for (int j = 0; j < dim_; ++j) jacobians_[r * dim_ + (transposed ? i : j)][transposed ? j : i] = spare_[r][j];
      }
    }
  }

  // Starts Newton's method for k = f(y + h A k), from zero.
  HALTODE_NOINLINE void begin(Slopes& k, int rows) {
    while (int(newton_.size()) < rows) newton_.emplace_back(kNodes * dim_);
    for (int r = 0; r < rows; ++r) {
      for (int n = 0; n < kNodes; ++n) {
        std::fill_n(k.at(1 + n, r), columns_, 0.0f);
        for (int m = 0; m < kNodes; ++m) fill(newton_[r], r, m, n, k.h[r] * method_.matrix[1 + m][1 + n]);
      }
      newton_[r].factor();
      progress_[r] = {};
    }
  }

  // One iteration, once the wanted slopes are in place. Whether some row needs another.
  HALTODE_NOINLINE bool improve(Slopes& k, const Matrix& y, int rows, const float* atols, float rtol) {
    const float enough = std::min(0.03f, std::sqrt(rtol)), relative = enough * rtol + 10 * FLT_EPSILON;
    bool more = false;
    for (int r = 0; r < rows; ++r) {
      Progress& progress = progress_[r];
      if (!progress.going) continue;
      correct(k, r);
      float *moved = spare_[0], *y1 = spare_[1], squares = 0;
      k.combine(y1, &y, method_.a[kNodes], r, r + 1, columns_);
      for (int n = 1; n <= kNodes; ++n) {
        Mix of_changes = method_.a[n];
        for (int i = 0; i < of_changes.count; ++i) of_changes.stages[i] += kWanted;
        k.combine(moved, nullptr, of_changes, r, r + 1, columns_);
        const float size = scaled_norm(moved, y[r], y1, enough * atols[r], relative, columns_, entries_);
        squares += size * size;
      }
      const float move = std::sqrt(squares / kNodes);
      progress.going = ++progress.iterations < kMostIterations && move > 1 && move < 2 * progress.move;
      progress.move = move;
      more |= progress.going;
    }
    return more;
  }

  int iterations(int row) const { return progress_[row].iterations; }

  // Of a row's step, in tolerances, or NaN.
  HALTODE_NOINLINE float error(const Slopes& k, int row, const float* y0, const float* y1, float atol, float rtol) {
    float worst = progress_[row].move <= 1 ? 0 : kUnconverged;
    prepare_filter(row, k.h[row]);
    for (const Mix& defect : method_.errors) {
      k.combine(spare_[0], nullptr, defect, row, row + 1, columns_);
      filter_.solve(spare_[0]);
      const float error = scaled_norm(spare_[0], y0, y1, atol, rtol, columns_, entries_);
      if (std::isnan(error) || error > worst) worst = error;
    }
    return worst;
  }

  // a . dx/dt at time t, from the transposed Jacobian and f there. The velocity is f in slow
  // components and the step's own slope in stiff ones, whose error f magnifies.
  HALTODE_NOINLINE float along_path(int row, const float* a, const float* f, const Step& step, double t) {
    const float h = step.end - step.start, theta = (t - step.start) / h;
    const int n = padded(dim_);
    float *filtered = spare_[0], total = 0;
    copy(filtered, a, n);
    prepare_filter(row, h);
    filter_.solve(filtered);
    for (int i = 0; i < dim_; ++i) {
      const float* p = step.powers() + i;
      const float slope = ((3 * p[3 * n] * theta + 2 * p[2 * n]) * theta + p[n]) / h;
      total += a[i] * slope + filtered[i] * (f[i] - slope);
    }
    return total;
  }

 private:
  static constexpr int kMostIterations = 10;
  static constexpr float kUnconverged = 10;  // An error that halves the step.

  struct Progress {
    bool going = true;
    int iterations = 0;
    float move = INFINITY;  // of the last iteration, in Newton's tolerances
  };

  // Makes block (m, n) of `matrix` that of the identity, less `factor` times the row's Jacobian.
  HALTODE_NOINLINE void fill(Factors& matrix, int row, int m, int n, float factor) const {
    for (int j = 0; j < dim_; ++j) {
      float* out = matrix.column(n * dim_ + j) + m * dim_;
      for (int i = 0; i < dim_; ++i) out[i] = -factor * jacobians_[row * dim_ + j][i];
      out[j] += m == n;
    }
  }

  // (I - gamma h J)^-1 turns a defect into an error, in slow and stiff components alike.
  void prepare_filter(int row, float h) { fill(filter_, row, 0, 0, method_.gamma * h), filter_.factor(); }

  // Adds Newton's changes to a row's slopes, and leaves them in the place of the wanted ones.
  void correct(Slopes& k, int r) {
    for (int n = 0; n < kNodes; ++n) {
      float* change = k.at(kWanted + 1 + n, r);
      for (int i = 0; i < columns_; i += kLanes) store(change + i, load(change + i) - load(k.at(1 + n, r) + i));
      std::copy_n(change, dim_, joined_[0] + n * dim_);
    }
    newton_[r].solve(joined_[0]);
    for (int n = 0; n < kNodes; ++n) {
      float *change = k.at(kWanted + 1 + n, r), *slope = k.at(1 + n, r);
      std::copy_n(joined_[0] + n * dim_, dim_, change);
      for (int i = 0; i < columns_; i += kLanes) store(slope + i, load(slope + i) + load(change + i));
    }
  }

  const Method& method_;
  const int dim_, columns_, entries_;
  Matrix jacobians_;  // each row's, by columns
  Matrix spare_, joined_;
  Factors filter_;
  std::vector<Factors> newton_;  // for each row
  Progress progress_[kTile];
};
