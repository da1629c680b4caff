// A quadrature rule, and its verdict on a panel.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "api.h"

// The integral of s, the integrand along one fixed direction in the parameters, and that of |s|.
struct Sums {
  float total = 0, size = 0;
};

struct Rule {
  static constexpr int kMostNodes = 15, kMostChecks = 3;

  int count, check_count;
  double nodes[kMostNodes];
  float weights[kMostNodes], checks[kMostChecks][kMostNodes + 2] = {};  // for the nodes, then 0 and 1

  explicit Rule(const MethodSpec& spec) : count(spec.node_count), check_count(spec.check_count) {
    std::copy_n(spec.nodes, count, nodes);
    std::copy_n(spec.weights, count, weights);
    for (int i = 0; i < check_count; ++i) std::copy_n(spec.checks + i * (count + 2), count + 2, checks[i]);
  }

  // A panel's error in tolerances, or NaN. `terms` has width * weight * s at each node, and `start`
  // and `end` are width * s. The panel is added to `sums`.
  float error(const float* terms, float start, float end, float tolerance, Sums& sums) const {
    float typical = 0, miss = 0, misses[kMostChecks] = {};
    for (int n = 0; n < count + 2; ++n) {
      const float s = n < count ? terms[n] / weights[n] : n == count ? start : end;
      typical += std::abs(s);
      if (n < count) sums.total += terms[n];
      for (int i = 0; i < kMostChecks; ++i) misses[i] += checks[i][n] * s;
    }
    if (!std::isfinite(typical)) return NAN;
    for (int i = 0; i < check_count; ++i) miss = std::max(miss, std::abs(misses[i]));
    typical /= count + 2;
    sums.size += typical;
    miss *= std::clamp(100 * miss / (typical + FLT_MIN), 1.0f, 10.0f);
    return miss / (tolerance * std::max(std::abs(sums.total), sums.size / 10) + FLT_MIN);
  }
};
