// The operations on single numbers, with their operands a, b and c. A truth value is 0 or 1.
// operations.py has their derivatives, under the same names.
#pragma once

#include "elementary.h"

HALTODE_INLINE Vec truth(Mask mask) { return mask ? splat(1) : Vec{}; }

// A product that is rounded before anything is added to it, as torch's is. In a fused multiply-add
// it would not be, and a * b - a * b would not be zero.
HALTODE_INLINE Vec rounded_product(Vec a, Vec b) {
#ifdef __CUDA_ARCH__
  return kDouble ? __dmul_rn(a, b) : __fmul_rn(a, b);
#else
  Vec product = a * b;
#if defined(__AVX__) || (defined(__x86_64__) && HALTODE_VECTOR_BYTES == 16)
  asm("" : "+v"(product));
#elif defined(__aarch64__)
  asm("" : "+w"(product));
#else
  asm("" : "+m"(product));
#endif
  return product;
#endif
}

// Without `volatile`, GCC 12 drops the two conversions from a loop that it vectorises.
inline Real nearest_float32(Real x) {
  const volatile float narrow = x;
  return narrow;
}

// For functions that are too rare in a field to be worth a vector form.
#define HALTODE_FROM_LIBM(function, ...) each_lane([](auto... x) { return std::function(x...); }, __VA_ARGS__)

#define HALTODE_OPERATIONS(X)                                                  \
  X(copy, a)                                                                   \
  X(add, a + b)                                                                \
  X(sub, a - b)                                                                \
  X(mul, rounded_product(a, b))                                                \
  X(div, a / b)                                                                \
  X(neg, -a)                                                                   \
  X(add_product, c + rounded_product(a, b))                                    \
  X(sub_product, c - rounded_product(a, b))                                    \
  X(lt, truth(a < b))                                                          \
  X(le, truth(a <= b))                                                         \
  X(eq, truth(a == b))                                                         \
  X(ne, truth(a != b))                                                         \
  X(where, a != Real(0) ? b : c)                                               \
  X(maximum, b != b ? b : at_least(a, b))                                      \
  X(minimum, b != b ? b : at_most(a, b))                                       \
  X(abs, magnitude(a))                                                         \
  X(sign, truth(a > Real(0)) - truth(a < Real(0)))                             \
  X(floor, round_down(a))                                                      \
  X(trunc, HALTODE_FROM_LIBM(trunc, a))                                        \
  X(round, HALTODE_FROM_LIBM(nearbyint, a))                                    \
  X(to_float32, each_lane(nearest_float32, a))                                 \
  X(fmod, HALTODE_FROM_LIBM(fmod, a, b))                                       \
  X(copysign, from_bits(bits_of(magnitude(a)) | (bits_of(b) & kSignBit)))      \
  X(sqrt, square_root(a))                                                      \
  X(sqrt_cubed, rounded_product(a, square_root(a)))                            \
  X(hypot, HALTODE_FROM_LIBM(hypot, a, b))                                     \
  X(pow, power(a, b))                                                          \
  X(exp, exponential(a))                                                       \
  X(expm1, exponential_minus_one(a))                                           \
  X(exp2, HALTODE_FROM_LIBM(exp2, a))                                          \
  X(log, logarithm(a))                                                         \
  X(log2, HALTODE_FROM_LIBM(log2, a))                                          \
  X(log10, HALTODE_FROM_LIBM(log10, a))                                        \
  X(log1p, logarithm_of_one_plus(a))                                           \
  X(sin, sine<0>(a))                                                           \
  X(cos, sine<1>(a))                                                           \
  X(sinh, HALTODE_FROM_LIBM(sinh, a))                                          \
  X(cosh, HALTODE_FROM_LIBM(cosh, a))                                          \
  X(tanh, hyperbolic_tangent(a))                                               \
  X(through_tanh, a * (Real(1) - b * b)) /* for b = tanh x */                  \
  X(asin, HALTODE_FROM_LIBM(asin, a))                                          \
  X(acos, HALTODE_FROM_LIBM(acos, a))                                          \
  X(atan2, HALTODE_FROM_LIBM(atan2, a, b))                                     \
  X(asinh, HALTODE_FROM_LIBM(asinh, a))                                        \
  X(acosh, HALTODE_FROM_LIBM(acosh, a))                                        \
  X(erf, HALTODE_FROM_LIBM(erf, a))                                            \
  X(erfc, HALTODE_FROM_LIBM(erfc, a))                                          \
  X(relu, at_least(a, Vec{}))                                                  \
  X(elu, a >= Real(0) ? a : Exponential(a).minus_one())                        \
  X(sigmoid, sigmoid(a))                                                       \
  X(softplus, softplus(a))                                                     \
  X(silu, rounded_product(a, b)) /* These two are given b = sigmoid(a). */     \
  X(silu_slope, b * (Real(1) + a * (Real(1) - b)))                             \
  X(gelu, rounded_product(a, Normal(a).below))                                 \
  X(gelu_slope, Normal(a).below + a * Normal(a).density)

#define HALTODE_FUNCTION(name, expression) \
  HALTODE_INLINE Vec op_##name(const Vec& a, const Vec& b, const Vec& c) { return (void)b, (void)c, expression; }
HALTODE_OPERATIONS(HALTODE_FUNCTION)

// The instructions that are not of that form. `Frame` describes them.
#define HALTODE_OTHER_INSTRUCTIONS(X) X(dot, ) X(linear, ) X(lookup, ) X(knot, )

#define HALTODE_CODE(name, expression) name,
enum class Operation : int32_t { HALTODE_OPERATIONS(HALTODE_CODE) HALTODE_OTHER_INSTRUCTIONS(HALTODE_CODE) };
