// What both passes share: the block, Runge-Kutta arithmetic and step control.
// The control follows batched.py, its plain PyTorch twin.
#pragma once

#include <cfloat>
#include <cmath>

#include "api.h"
#include "net.h"
#include "tape.h"

// Rows that a thread steps together: several register tiles, yet their buffers stay in cache.
constexpr int kTile = 24;
// A tile takes in new rows once it has this many free places, so that they start together.
constexpr int kIntake = 6;
constexpr int kMostStages = 8, kMostDegree = 4, kMostNodes = 3;

struct Method {
  int order, stages, degree, node_count;
  bool adaptive;
  double c[kMostStages], nodes[kMostNodes];
  float a[kMostStages][kMostStages], error[kMostStages], dense[kMostDegree][kMostStages];
  float weights[kMostNodes], check[kMostNodes + 2];

  explicit Method(const MethodSpec& spec)
      : order(spec.order), stages(spec.stages), degree(spec.degree), node_count(spec.node_count),
        adaptive(spec.error) {
    std::copy_n(spec.c, stages, c);
    for (int i = 0; i < stages; ++i) std::copy_n(spec.a + i * stages, stages, a[i]);
    for (int j = 0; j < degree; ++j) std::copy_n(spec.dense + j * stages, stages, dense[j]);
    std::copy_n(spec.nodes, node_count, nodes);
    std::copy_n(spec.weights, node_count, weights);
    if (!adaptive) return;
    std::copy_n(spec.error, stages, error);
    std::copy_n(spec.check, node_count + 2, check);
  }

  // The weights of the slopes that give y(t + theta h).
  void weights_at(double theta, float* out) const {
    for (int i = 0; i < stages; ++i) {
      double weight = 0;
      for (int j = degree - 1; j >= 0; --j) weight = (weight + dense[j][i]) * theta;
      out[i] = weight;
    }
  }
};

struct Block {
  Net field, halting;
  Method method;
  Options options;
  int dim, width;             // width is dim, padded
  std::vector<Path> paths;    // for each row, if a backward pass may follow
  std::vector<Arena> arenas;  // for each thread
};

// The slopes of a tile's rows at each stage.
class Slopes {
 public:
  Slopes(int stages, int columns) : k_(stages, Matrix(kTile, columns)) {}
  Matrix& operator[](int stage) { return k_[stage]; }

  // out = base + h * sum of weights[i] * k[i][row], over the first `count` stages and `n` columns.
  // A null `base` is zero.
  void combine(float* out, const float* base, float h, const float* weights, int count, int row, int n) const {
    switch (count) {
      case 1: return combine<1>(out, base, h, weights, row, n);
      case 2: return combine<2>(out, base, h, weights, row, n);
      case 3: return combine<3>(out, base, h, weights, row, n);
      case 4: return combine<4>(out, base, h, weights, row, n);
      case 5: return combine<5>(out, base, h, weights, row, n);
      case 6: return combine<6>(out, base, h, weights, row, n);
      case 7: return combine<7>(out, base, h, weights, row, n);
      case 8: return combine<8>(out, base, h, weights, row, n);
    }
  }

 private:
  template <int kCount>
  HALTODE_INLINE void combine(float* out, const float* base, float h, const float* weights, int row, int n) const {
    const float* k[kCount];
    Vec weight[kCount];
    for (int i = 0; i < kCount; ++i) k[i] = k_[i][row], weight[i] = splat(weights[i]);
    for (int at = 0; at < n; at += kLanes) {
      Vec total = weight[0] * load(k[0] + at);
      for (int i = 1; i < kCount; ++i) total += weight[i] * load(k[i] + at);
      store(out + at, (base ? load(base + at) : Vec{}) + h * total);
    }
  }

  std::vector<Matrix> k_;
};

// The root mean square of v / (atol + rtol max(|y0|, |y1|)), over `count` real entries of `n`.
inline float scaled_norm(const float* v, const float* y0, const float* y1, float atol, float rtol, int n, int count) {
  Vec squares{};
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
