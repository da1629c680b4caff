// The operations on single numbers, with their operands a, b and c. A truth value is 0 or 1.
// operations.py has the derivatives of those that a trace can have, under the same names.
#pragma once

#include "elementary.h"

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
#define HALTODE_FROM_LIBM(function, ...) \
  each_lane([](auto... x) { return std::function(x...); }, __VA_ARGS__)

// From a whole number, a size from 0.5 to 1.5 that looks random. The signs alternate.
HALTODE_INLINE Vec random_size(Vec number) {
  const Bits index = bits_of(number + kRounder);
  Bits hash = index * Unsigned(0x9E3779B97F4A7C15);
  hash = (hash ^ hash >> 4 * sizeof(Real)) * Unsigned(0xBF58476D1CE4E5B9);
  const Bits mantissa = hash >> (8 * sizeof(Real) - kMantissaBits);
  const Vec size = from_bits(bits_of(splat(1)) | mantissa) - Real(0.5);
  return from_bits(bits_of(size) | index << (8 * sizeof(Real) - 1));
}

// The interpreter has a loop for each of these at each width of a tile, and one for each long one.
#define HALTODE_SHORT_OPERATIONS(X)                                        \
  X(copy, a)                                                               \
  X(add, a + b)                                                            \
  X(sub, a - b)                                                            \
  X(mul, rounded_product(a, b))                                            \
  X(div, a / b)                                                            \
  X(neg, -a)                                                               \
  X(add_product, c + rounded_product(a, b))                                \
  X(sub_product, c - rounded_product(a, b))                                \
  X(lt, truth(a < b))                                                      \
  X(le, truth(a <= b))                                                     \
  X(eq, truth(a == b))                                                     \
  X(ne, truth(a != b))                                                     \
  X(where, a != Real(0) ? b : c)                                           \
  X(maximum, b != b ? b : at_least(a, b))                                  \
  X(minimum, b != b ? b : at_most(a, b))                                   \
  X(abs, magnitude(a))                                                     \
  X(sign, truth(a > Real(0)) - truth(a < Real(0)))                         \
  X(floor, round_down(a))                                                  \
  X(copysign, from_bits(bits_of(magnitude(a)) | (bits_of(b) & kSignBit)))  \
  X(sqrt, square_root(a))                                                  \
  X(sqrt_cubed, rounded_product(a, square_root(a)))                        \
  X(through_tanh, a*(Real(1) - b * b)) /* for b = tanh x */                \
  X(relu, at_least(a, Vec{}))                                              \
  X(silu, rounded_product(a, b)) /* These two are given b = sigmoid(a). */ \
  X(silu_slope, b*(Real(1) + a * (Real(1) - b)))                           \
  X(multiply_add, a* b + c)                                                \
  X(add_where, a != Real(0) ? b + c : c)                                   \
  X(at_least, at_least(a, b)) /* These two give a if either is NaN. */     \
  X(at_most, at_most(a, b))                                                \
  X(larger_magnitude, at_least(magnitude(a), magnitude(b)))                \
  X(finite_or, magnitude(a) < kInfinity ? a : b)

#define HALTODE_LONG_OPERATIONS(X)                       \
  X(trunc, HALTODE_FROM_LIBM(trunc, a))                  \
  X(round, HALTODE_FROM_LIBM(nearbyint, a))              \
  X(to_float32, each_lane(nearest_float32, a))           \
  X(fmod, HALTODE_FROM_LIBM(fmod, a, b))                 \
  X(hypot, HALTODE_FROM_LIBM(hypot, a, b))               \
  X(pow, power(a, b))                                    \
  X(exp, exponential(a))                                 \
  X(expm1, exponential_minus_one(a))                     \
  X(exp2, HALTODE_FROM_LIBM(exp2, a))                    \
  X(log, logarithm(a))                                   \
  X(log2, HALTODE_FROM_LIBM(log2, a))                    \
  X(log10, HALTODE_FROM_LIBM(log10, a))                  \
  X(log1p, logarithm_of_one_plus(a))                     \
  X(sin, sine<0>(a))                                     \
  X(cos, sine<1>(a))                                     \
  X(sinh, HALTODE_FROM_LIBM(sinh, a))                    \
  X(cosh, HALTODE_FROM_LIBM(cosh, a))                    \
  X(tanh, hyperbolic_tangent(a))                         \
  X(asin, HALTODE_FROM_LIBM(asin, a))                    \
  X(acos, HALTODE_FROM_LIBM(acos, a))                    \
  X(atan2, HALTODE_FROM_LIBM(atan2, a, b))               \
  X(asinh, HALTODE_FROM_LIBM(asinh, a))                  \
  X(acosh, HALTODE_FROM_LIBM(acosh, a))                  \
  X(erf, HALTODE_FROM_LIBM(erf, a))                      \
  X(erfc, HALTODE_FROM_LIBM(erfc, a))                    \
  X(elu, a >= Real(0) ? a : Exponential(a).minus_one())  \
  X(sigmoid, sigmoid(a))                                 \
  X(softplus, softplus(a))                               \
  X(gelu, rounded_product(a, Normal(a).below))           \
  X(gelu_slope, Normal(a).below + a * Normal(a).density) \
  X(random_size, random_size(a))

// Each of these takes one more pair of operands into its result so far, c.
#define HALTODE_REDUCTIONS(X)                               \
  X(dot, a* b + c)                                          \
  X(project, a* b + c) /* where b is among the constants */ \
  X(sum_of_squares, (a * b) * (a * b) + c)                  \
  X(largest, at_least(c, magnitude(a)))

// interpreter.h describes these.
#define HALTODE_OTHER_INSTRUCTIONS(X) \
  X(combine, )                        \
  X(polynomial, )                     \
  X(linear, )                         \
  X(lookup, )                         \
  X(knot, )                           \
  X(factor, )                         \
  X(factor_complex, )                 \
  X(solve, )                          \
  X(solve_complex, )                  \
  X(call, )

#define HALTODE_FUNCTION(name, expression)                                                   \
  HALTODE_INLINE Vec op_##name([[maybe_unused]] const Vec& a, [[maybe_unused]] const Vec& b, \
                               [[maybe_unused]] const Vec& c) {                              \
    return expression;                                                                       \
  }
HALTODE_SHORT_OPERATIONS(HALTODE_FUNCTION)
HALTODE_LONG_OPERATIONS(HALTODE_FUNCTION)
HALTODE_REDUCTIONS(HALTODE_FUNCTION)

#define HALTODE_OPERATIONS(X) \
  HALTODE_SHORT_OPERATIONS(X) \
  HALTODE_LONG_OPERATIONS(X) HALTODE_REDUCTIONS(X) HALTODE_OTHER_INSTRUCTIONS(X)

#define HALTODE_CODE(name, expression) name,
enum class Operation : int32_t { HALTODE_OPERATIONS(HALTODE_CODE) count };
