// Runge-Kutta arithmetic and step control. The control follows batched.py, its PyTorch twin.
#pragma once

#include <cfloat>
#include <cmath>

#include "api.h"
#include "simd.h"

// Rows that a thread steps together: several register tiles, yet their buffers stay in cache.
constexpr int kTile = 24;
// A tile takes in new rows once it has this many free places, so that they start together.
constexpr int kIntake = 6;
constexpr int kMostStages = 7, kMostDegree = 4;

// Weights for the slopes of a step, without those that are zero.
struct Mix {
  int count = 0, stages[kMostStages];
  float weights[kMostStages];

  Mix() = default;
  HALTODE_NOINLINE Mix(const double* all, int n) {
    for (int i = 0; i < n; ++i) {
      if (all[i] != 0) stages[count] = i, weights[count++] = all[i];
    }
    if (count == 0) stages[0] = 0, weights[count++] = 0;
  }
};

struct Method {
  int order, stages, degree;
  bool adaptive, implicit;
  double gamma, c[kMostStages], matrix[kMostStages][kMostStages], dense[kMostDegree][kMostStages];
  Mix a[kMostStages], errors[2], powers[kMostDegree];

  explicit Method(const MethodSpec& spec)
      : order(spec.order), stages(spec.stages), degree(spec.degree), adaptive(spec.errors), implicit(spec.gamma != 0),
        gamma(spec.gamma) {
    auto take = [&](const double* rows, int count, double (*copies)[kMostStages], Mix* mixes) {
      for (int i = 0; i < count; ++i) {
        std::copy_n(rows + i * stages, stages, copies[i]);
        mixes[i] = Mix(copies[i], stages);
      }
    };
    std::copy_n(spec.c, stages, c);
    take(spec.a, stages, matrix, a);
    take(spec.dense, degree, dense, powers);
    for (int i = 0; i < adaptive + implicit; ++i) errors[i] = Mix(spec.errors + i * stages, stages);
  }

  // What gives y(t + theta h).
  HALTODE_NOINLINE Mix at(double theta) const {
    double weights[kMostStages] = {};
    for (int j = degree - 1; j >= 0; --j) {
      for (int i = 0; i < stages; ++i) weights[i] = (weights[i] + dense[j][i]) * theta;
    }
    return Mix(weights, stages);
  }
};

// The steps that a tile's rows are trying: their lengths, and their slopes at each stage.
class Slopes {
 public:
  Slopes(int stages, int columns) : k_(stages * kTile, columns) {}
  float* at(int stage, int row) { return k_[stage * kTile + row]; }

  // For rows [begin, end): out = base + h * the mix of the slopes, over the first `n` columns.
  // `out` points at the first of the rows, and is as wide as the slopes. A null `base` is zero.
  HALTODE_NOINLINE void combine(float* out, const Matrix* base, const Mix& mix, int begin, int end, int n) const {
    switch (mix.count) {
      case 1: return combine_of<1>(out, base, mix, begin, end, n);
      case 2: return combine_of<2>(out, base, mix, begin, end, n);
      case 3: return combine_of<3>(out, base, mix, begin, end, n);
      case 4: return combine_of<4>(out, base, mix, begin, end, n);
      case 5: return combine_of<5>(out, base, mix, begin, end, n);
      case 6: return combine_of<6>(out, base, mix, begin, end, n);
      case 7: return combine_of<7>(out, base, mix, begin, end, n);
    }
  }

  // A row's dense output from `y`, as the (degree + 1, n) powers of a Stretch.
  void write_powers(float* out, const Matrix& y, const Method& method, int row, int n) const {
    copy(out, y[row], n);
    for (int j = 0; j < method.degree; ++j) combine(out += n, nullptr, method.powers[j], row, row + 1, n);
  }

  float h[kTile];

 private:
  template <int kCount>
  HALTODE_INLINE void combine_of(float* out, const Matrix* base, const Mix& mix, int begin, int end, int n) const {
    const float *k[kCount], *from = base ? (*base)[begin] : nullptr;
    Vec weight[kCount];
    for (int i = 0; i < kCount; ++i) k[i] = k_[mix.stages[i] * kTile + begin], weight[i] = splat(mix.weights[i]);
    const ptrdiff_t stride = k_.stride;
    for (int r = 0; r < end - begin; ++r) {
      const Vec length = splat(h[begin + r]);
      for (ptrdiff_t at = r * stride, stop = at + n; at < stop; at += kLanes) {
        Vec total = weight[0] * load(k[0] + at);
        for (int i = 1; i < kCount; ++i) total += weight[i] * load(k[i] + at);
        store(out + at, from ? load(from + at) + length * total : length * total);
      }
    }
  }

  Matrix k_;
};

// The root mean square of v / (atol + rtol max(|y0|, |y1|)), over `count` real entries of `n`.
inline float scaled_norm(const float* v, const float* y0, const float* y1, float atol, float rtol, int n, int count) {
  Vec squares{};
  atol = std::max(atol, FLT_MIN);  // The padding is zero, and must not be divided by zero.
  for (int at = 0; at < n; at += kLanes) {
    const Vec scaled = load(v + at) / (atol + rtol * at_least(vabs(load(y0 + at)), vabs(load(y1 + at))));
    squares += scaled * scaled;
  }
  return std::sqrt(sum(squares) / count);
}

// Where a step of about `h` from `t` ends. It stretches to `limit` rather than leave a sliver.
inline double step_end(const Method& method, double t, double h, double limit, double longest) {
  const double rounding = 1 + 1e-9, remaining = std::abs(limit - t);
  const bool reaches = remaining <= (method.adaptive ? 1.05 : rounding) * h && remaining <= rounding * longest;
  return reaches ? limit : t + std::copysign(h, limit - t);
}

inline double next_step(const Method& method, double h, float error) {
  const float factor = std::isnan(error) ? 0 : 0.9f * std::pow(error, -1.0f / method.order);
  return std::abs(h) * std::clamp(factor, 0.2f, 10.0f);
}

inline double shortest_step(double t) { return std::max(4 * DBL_EPSILON * std::abs(t), 1e-30); }

inline Status why_stuck(float error) { return std::isfinite(error) ? kStepTooSmall : kNonfinite; }
