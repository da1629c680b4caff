// Activations and their slopes, to about float32 rounding. NaN passes through all of them.
#pragma once

#include "api.h"
#include "simd.h"

// e^x = scale (1 + rest), where scale = 2^n and rest = e^r - 1 for r = x - n ln 2, |r| <= ln 2 / 2.
// Keeping the two apart gives e^x - 1 without cancellation.
struct Exponential {
  Vec scale, rest;

  HALTODE_INLINE explicit Exponential(Vec x) {
    x = at_most(at_least(x, splat(-87.0f)), splat(87.0f));
    // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits, here with the bias.
    const float magic = 12582912.0f + 127.0f;
    const Vec shifted = x * 1.44269504f + magic;
    const Vec n = shifted - magic;
    const Vec r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts
    Vec taylor = r * (1.0f / 5040) + 1.0f / 720;
    taylor = taylor * r + 1.0f / 120;
    taylor = taylor * r + 1.0f / 24;
    taylor = taylor * r + 1.0f / 6;
    taylor = taylor * r + 0.5f;
    rest = taylor * (r * r) + r;
    scale = (Vec)((Bits)shifted << 23);
  }
  HALTODE_INLINE Vec value() const { return scale * rest + scale; }
  HALTODE_INLINE Vec minus_one() const { return scale * rest + (scale - 1.0f); }
};

template <Activation kind>
HALTODE_INLINE Vec activate(Vec x, Vec& slope) {
  if constexpr (kind == kTanh) {
    // x P(x^2) / Q(x^2): a minimax fit of the relative error (2e-08) on [0, 9], beyond which
    // tanh rounds to 1. Half the operations of a route through the exponential.
    x = at_most(at_least(x, splat(-9.0f)), splat(9.0f));
    const Vec u = x * x;
    const Vec p = (((u * 1.341982710e-08f + 2.066126634e-05f) * u + 3.498996307e-03f) * u + 1.338398047e-01f) * u + 1.0f;
    const Vec q = (((u * 7.804731504e-07f + 3.291038749e-04f) * u + 2.589020725e-02f) * u + 4.671730195e-01f) * u + 1.0f;
    const Vec y = x * p / q;
    slope = 1.0f - y * y;
    return y;
  } else if constexpr (kind == kSigmoid || kind == kSilu) {
    const Vec s = 1.0f / (1.0f + Exponential(-x).value());
    const Vec y = kind == kSilu ? x * s : s;
    slope = kind == kSilu ? s + y * (1.0f - s) : s * (1.0f - s);
    return y;
  } else if constexpr (kind == kSoftplus) {
    // max(x, 0) + ln(1 + u) for u = e^-|x|, and ln(1 + u) = 2 artanh(u / (2 + u)).
    const Vec u = Exponential(-vabs(x)).value();
    const Vec s = u / (2.0f + u);
    Vec series = splat(2.0f / 13);
    for (int power = 11; power > 0; power -= 2) series = series * (s * s) + 2.0f / power;
    slope = (x > 0 ? splat(1) : u) / (1.0f + u);
    return at_least(x, Vec{}) + series * s;
  } else if constexpr (kind == kRelu) {
    slope = x > 0 ? splat(1) : Vec{};
    return at_least(x, Vec{});
  } else if constexpr (kind == kElu) {
    const Exponential e(x);
    slope = x > 0 ? splat(1) : e.value();
    return x > 0 ? x : e.minus_one();
  } else {
    static_assert(kind == kGelu);
    // The normal tail, by Abramowitz and Stegun 7.1.26.
    const Vec bell = Exponential(-0.5f * x * x).value();
    const Vec t = 1.0f / (1.0f + (0.3275911f * 0.70710678f) * vabs(x));
    Vec series = t * 1.061405429f - 1.453152027f;
    series = ((series * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f;
    const Vec tail = 0.5f * series * t * bell;
    const Vec below = x > 0 ? 1.0f - tail : tail;
    slope = below + 0.39894228f * x * bell;
    return x * below;
  }
}

template <Activation kind>
void activate_each(float* values, float* slopes, int count) {
  Vec slope;
  if (!slopes) {
#pragma GCC unroll 2
    for (int i = 0; i < count; i += kLanes) store(values + i, activate<kind>(load(values + i), slope));
    return;
  }
#pragma GCC unroll 2
  for (int i = 0; i < count; i += kLanes) {
    store(values + i, activate<kind>(load(values + i), slope));
    store(slopes + i, slope);
  }
}

// Applies the activation in place. `slopes` may be null, and is untouched by the identity.
HALTODE_NOINLINE inline void activate_all(int32_t kind, float* values, float* slopes, int count) {
  switch (kind) {
    case kTanh: return activate_each<kTanh>(values, slopes, count);
    case kSilu: return activate_each<kSilu>(values, slopes, count);
    case kSoftplus: return activate_each<kSoftplus>(values, slopes, count);
    case kRelu: return activate_each<kRelu>(values, slopes, count);
    case kGelu: return activate_each<kGelu>(values, slopes, count);
    case kElu: return activate_each<kElu>(values, slopes, count);
    case kSigmoid: return activate_each<kSigmoid>(values, slopes, count);
  }
}
