// The little of C++'s standard library that the solver uses, which NVRTC does not have.
#pragma once

#ifndef __CUDACC_RTC__  // The tests build this text for the host too.
#define HALTODE_INLINE inline
#define HALTODE_NOINLINE
#else
// All the control flow is inlined, so that a worker's variables stay in registers.
#define HALTODE_INLINE inline __attribute__((always_inline))
#define HALTODE_NOINLINE __attribute__((always_inline))

using int32_t = int;
using uint32_t = unsigned;
using int64_t = long;
using uint64_t = unsigned long;
using uintptr_t = unsigned long;
#endif

namespace standard {

using ::acos, ::acosh, ::asin, ::asinh, ::atan2, ::cos, ::erf, ::erfc, ::sin;
using ::ceil, ::floor, ::fmod, ::isfinite, ::isnan, ::memcpy, ::nearbyint, ::sqrt, ::trunc;
using ::cosh, ::exp2, ::hypot, ::log10, ::log2, ::pow, ::sinh;

template <bool kFirst, class A, class B>
struct conditional {
  using type = A;
};
template <class A, class B>
struct conditional<false, A, B> {
  using type = B;
};
template <bool kFirst, class A, class B>
using conditional_t = typename conditional<kFirst, A, B>::type;

template <class T>
struct numeric_limits {
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr T epsilon() { return kSingle ? 0x1p-23 : 0x1p-52; }
  static constexpr T min() { return kSingle ? 0x1p-126 : 0x1p-1022; }
  static constexpr T max() { return kSingle ? 0x1.fffffep127 : 0x1.fffffffffffffp1023; }
  static constexpr T infinity() { return __builtin_bit_cast(double, 0x7ff0000000000000); }
  static constexpr T quiet_NaN() { return __builtin_bit_cast(double, 0x7ff8000000000000); }
};

template <class T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}
template <class T>
constexpr T clamp(T x, T low, T high) {
  return x < low ? low : high < x ? high : x;
}
template <class T>
T abs(T x) {
  return ::fabs(x);
}

template <class T, class U>
HALTODE_INLINE T exchange(T& x, U replacement) {
  const T old = x;
  x = replacement;
  return old;
}

}  // namespace standard

#define std standard
