// The elementary functions and the activations on vectors, to within a few roundings.
#pragma once

#include "lanes.h"

constexpr int kMantissaBits = kDouble ? 52 : 23, kExponentBias = kDouble ? 1023 : 127;
// Adding this rounds a small number to an integer, and leaves that integer in the low bits.
constexpr Real kRounder = Real(1.5) * (Unsigned{1} << kMantissaBits);
// ln 2 in two parts, of which the first is short enough for its multiples to be exact.
constexpr Real kLn2High = kDouble ? 0.6931471803691238 : 0.693359375;
constexpr Real kLn2Low = kDouble ? 1.9082149292705877e-10 : -2.1219444005469057e-4;

constexpr Unsigned kSignBit = Unsigned{1} << (8 * sizeof(Real) - 1);

HALTODE_INLINE Vec square_root(Vec v) {
  return each_lane([](Real x) { return std::sqrt(x); }, v);
}

constexpr double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }

// The sum of x^j / (kFirst + j kStep)! up to kLast!.
template <int kFirst, int kStep, int kLast>
HALTODE_INLINE Vec taylor(Vec x) {
  constexpr Real coefficient = 1 / factorial(kFirst);
  if constexpr (kFirst < kLast) return taylor<kFirst + kStep, kStep, kLast>(x) * x + coefficient;
  return splat(coefficient);
}

// The sum of 2 u^j / (kFirst + 2j) up to kLast. With kFirst = 1 it is 2 artanh(s) / s, for u = s^2.
template <int kFirst, int kLast>
HALTODE_INLINE Vec artanh_series(Vec u) {
  if constexpr (kFirst < kLast) return artanh_series<kFirst + 2, kLast>(u) * u + Real(2) / kFirst;
  return splat(Real(2) / kFirst);
}

HALTODE_INLINE Vec power_of_two(Vec n) {
  return from_bits(bits_of(n + (kRounder + kExponentBias)) << kMantissaBits);
}

// e^x = 2^n (1 + rest), where rest = e^r - 1 for r = x - n ln 2. Keeping the two apart gives
// e^x - 1 without cancellation. x is first brought within `bound` of zero.
struct Exponential {
  static constexpr Real kNormal = kDouble ? 708 : 87;  // Within this bound, 2^n is a normal number.
  Vec n, rest;

  HALTODE_INLINE explicit Exponential(Vec x, Real bound = kNormal) {
    x = at_most(at_least(x, splat(-bound)), splat(bound));
    n = (x * Real(1.4426950408889634) + kRounder) - kRounder;
    const Vec r = (x - n * kLn2High) - n * kLn2Low;
    rest = taylor<2, 1, kDouble ? 13 : 7>(r) * (r * r) + r;
  }
  HALTODE_INLINE Vec value() const { return power_of_two(n) * rest + power_of_two(n); }
  HALTODE_INLINE Vec minus_one() const {
    return power_of_two(n) * rest + (power_of_two(n) - Real(1));
  }
};

HALTODE_INLINE Vec exponential(Vec x) {
  // Scaling in two halves lets the result overflow and underflow as it should.
  const Exponential e(x, Real(1.3) * Exponential::kNormal);
  const Vec half = (e.n * Real(0.5) + kRounder) - kRounder;
  return (power_of_two(half) * e.rest + power_of_two(half)) * power_of_two(e.n - half);
}

HALTODE_INLINE Vec exponential_minus_one(Vec x) {
  return x > Real(40) ? exponential(x) : x == Real(0) ? x : Exponential(x).minus_one();
}

// ln(normal / 2^shift), for a positive number that is neither subnormal nor infinite.
HALTODE_INLINE Vec logarithm_of_normal(Vec normal, Vec shift) {
  // normal = 2^n m with m between 1/sqrt 2 and sqrt 2, and ln m = 2 artanh((m - 1) / (m + 1)).
  const Bits one = bits_of(splat(1)),
             biased = (bits_of(normal) + one - bits_of(splat(0.7071067811865476))) >> kMantissaBits;
  const Vec m = from_bits(bits_of(normal) + one - (biased << kMantissaBits));
  const Vec n = from_bits(biased + bits_of(splat(kRounder))) - (kRounder + kExponentBias) - shift;
  const Vec s = (m - Real(1)) / (m + Real(1));
  return n * kLn2High + (s * artanh_series<1, kDouble ? 21 : 9>(s * s) + n * kLn2Low);
}

HALTODE_INLINE Vec logarithm(Vec x) {
  const Mask subnormal = x < kTiny;
  const Vec normal = subnormal ? x * Real(Unsigned{1} << kMantissaBits) : x;
  const Vec result = logarithm_of_normal(normal, subnormal ? splat(kMantissaBits) : Vec{});
  return x > Real(0)    ? (x < kInfinity ? result : x)
         : x == Real(0) ? splat(-kInfinity)
                        : splat(kNan);
}

HALTODE_INLINE Vec logarithm_of_one_plus(Vec x) {
  const Vec u = Real(1) + x, correction = ((u - Real(1)) - x) / u;  // for the rounding of u
  return logarithm(u) - (correction == correction ? correction : Vec{});
}

HALTODE_INLINE Vec round_down(Vec v) {
  return each_lane([](Real x) { return std::floor(x); }, v);
}

// e^(b ln a) misses by some roundings, which matters where the power is exact, as 10^3 is. Those
// lanes, and those whose base is not positive and finite, are left to the C library.
HALTODE_INLINE Vec power(Vec base, Vec exponent) {
  const Vec result = exponential(exponent * logarithm(base)), twice = exponent + exponent;
  const Vec from_integer = magnitude(result - round_down(result + Real(0.5)));
  const Mask plain = (from_integer > result * (128 * kEpsilon)) & (round_down(twice) != twice);
  if (!any(!plain)) return result;
  return plain ? result : each_lane([](Real a, Real b) { return std::pow(a, b); }, base, exponent);
}

// sin x, or for one quarter turn, cos x.
template <int kQuarterTurns>
HALTODE_INLINE Vec sine(Vec x) {
  // x = n pi/2 + r, with pi/2 in three parts (Cody and Waite). That is accurate up to `limit`.
  constexpr Real limit = kDouble ? 1e6 : 8192;
  constexpr Real first = kDouble ? 1.5707963267341256 : 1.5703125;
  constexpr Real second = kDouble ? 6.077100506303966e-11 : 4.837512969970703e-4;
  constexpr Real third = kDouble ? 2.0222662487959506e-21 : 7.549789954891882e-8;
  const Vec shifted = x * Real(0.6366197723675814) + kRounder, n = shifted - kRounder;
  const Vec r = ((x - n * first) - n * second) - n * third, u = -r * r;
  const Bits turns = bits_of(shifted) + Unsigned{kQuarterTurns};
  const Vec odd = taylor<3, 2, kDouble ? 17 : 9>(u) * (u * r) + r,
            even = taylor<0, 2, kDouble ? 16 : 10>(u);
  const Vec size = (turns & Unsigned{1}) != 0 ? even : odd,
            result = (turns & Unsigned{2}) != 0 ? -size : size;
  const Mask large = magnitude(x) > limit;
  if (!any(large)) return result;
  return large ? each_lane([](Real x) { return kQuarterTurns ? std::cos(x) : std::sin(x); }, x)
               : result;
}

HALTODE_INLINE Vec hyperbolic_tangent(Vec x) {
  if constexpr (kDouble) {
    const Vec e = Exponential(Real(2) * x, 40).minus_one();
    return x == Real(0) ? x : e / (e + Real(2));
  }
  // x P(x^2) / Q(x^2): a minimax fit of the relative error (2e-08) on [0, 9], beyond which
  // tanh rounds to 1. It takes half the operations of the other way.
  x = at_most(at_least(x, splat(-9)), splat(9));
  const Vec u = x * x;
  const Vec p =
      (((u * Real(1.341982710e-08) + Real(2.066126634e-05)) * u + Real(3.498996307e-03)) * u +
       Real(1.338398047e-01)) *
          u +
      Real(1);
  const Vec q =
      (((u * Real(7.804731504e-07) + Real(3.291038749e-04)) * u + Real(2.589020725e-02)) * u +
       Real(4.671730195e-01)) *
          u +
      Real(1);
  return at_most(at_least(x * p / q, splat(-1)), splat(1));
}

HALTODE_INLINE Vec sigmoid(Vec x) {
  if constexpr (kDouble) return Real(1) / (Real(1) + exponential(-x));
  // e^-x = 2^n 2^f, and 2^f = (even + f odd) / (even - f odd) by Pade's approximant of degree 3,
  // whose division is then the only one. A factor of 2 is moved from 2^n to 2^f, so that only the
  // product overflows, as e^-x does, and the result is then 0.
  constexpr Real ln2 = 0.6931471805599453, log2e = 1.4426950408889634,
                 offset = kRounder + (kExponentBias - 1);
  x = at_most(at_least(x, splat(-89)), splat(Exponential::kNormal));
  const Vec shifted = offset - x * log2e, f = (offset - shifted) - x * log2e, u = f * f;
  const Vec even = u * (ln2 * ln2 / 10) + Real(1), odd = u * (ln2 * ln2 * ln2 / 120) + ln2 / 2;
  const Vec above = even + f * odd, below = even - f * odd;
  return below / (from_bits(bits_of(shifted) << kMantissaBits) * (above + above) + below);
}

HALTODE_INLINE Vec softplus(Vec x) {
  // max(x, 0) + ln(1 + u) for u = e^-|x|, and ln(1 + u) = 2 artanh(s) for s = u / (2 + u).
  const Vec u = exponential(-magnitude(x)), scale = Real(1) / (Real(2) + u), s = u * scale;
  return x > Real(20)
             ? x
             : at_least(x, Vec{}) + u * (scale * artanh_series<1, kDouble ? 33 : 13>(s * s));
}

// The standard normal distribution and its density, which GELU is made of.
struct Normal {
  Vec below, density;

  HALTODE_INLINE explicit Normal(Vec x) {
    const Vec bell = exponential(Real(-0.5) * x * x);
    density = Real(0.3989422804014327) * bell;
    if constexpr (kDouble) {
      below =
          Real(0.5) * each_lane([](Real z) { return std::erfc(z); }, x * Real(-0.7071067811865476));
      return;
    }
    // Abramowitz and Stegun, 7.1.26.
    const Vec t = Real(1) / (Real(1) + Real(0.3275911 * 0.70710678) * magnitude(x));
    Vec series = t * Real(1.061405429) - Real(1.453152027);
    series = ((series * t + Real(1.421413741)) * t - Real(0.284496736)) * t + Real(0.254829592);
    const Vec tail = Real(0.5) * series * t * bell;
    below = x > Real(0) ? Real(1) - tail : tail;
  }
};
