// A CPU's vectors. The compiler lowers `Vec` to whatever the build's flags allow.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#ifdef __OPTIMIZE__
#define HALTODE_INLINE inline __attribute__((always_inline))
#else
#define HALTODE_INLINE inline
#endif
// For what has a whole tile to work on, or is rare. Copies of it would only slow the build.
#define HALTODE_NOINLINE __attribute__((noinline))
#define HALTODE_OUTLINED HALTODE_NOINLINE
#define HALTODE_UNROLL

constexpr bool kDouble = sizeof(Real) == 8;
constexpr int kVectorBytes = HALTODE_VECTOR_BYTES;
constexpr int kWidth = kVectorBytes / sizeof(Real);
constexpr int kTimeWidth = kVectorBytes / sizeof(double);
constexpr int kMostLanes = std::min(64, 8 * kWidth);

// A worker is one thread.
constexpr int kWorkerThreads = 1;
constexpr int thread_of_worker() { return 0; }
HALTODE_INLINE void sync_worker() {}
template <class T, class Join>
HALTODE_INLINE T across_worker(T value, Join) {
  return value;
}

using Unsigned = std::conditional_t<kDouble, uint64_t, uint32_t>;
typedef Real Vec __attribute__((vector_size(kVectorBytes)));
typedef Real UnalignedVec __attribute__((vector_size(kVectorBytes), aligned(sizeof(Real))));
typedef Unsigned Bits __attribute__((vector_size(kVectorBytes)));
using Mask = decltype(Vec{} < Vec{});

// The clocks are in float64 whatever `Real` is.
typedef double Times __attribute__((vector_size(kVectorBytes)));
typedef Real RealsForTimes __attribute__((vector_size(kTimeWidth * sizeof(Real))));
using TimeMask = decltype(Times{} < Times{});

HALTODE_INLINE Bits bits_of(Vec v) { return (Bits)v; }
HALTODE_INLINE Vec from_bits(Bits bits) { return (Vec)bits; }

// These two return `v` if either is NaN. For a constant bound, GCC would take two instructions.
#ifdef __AVX__
#define HALTODE_EXTREME(name, relation)                       \
  if constexpr (sizeof(v[0]) == 8) {                          \
    asm(name "pd %1, %2, %0" : "=v"(v) : "v"(v), "v"(bound)); \
  } else {                                                    \
    asm(name "ps %1, %2, %0" : "=v"(v) : "v"(v), "v"(bound)); \
  }                                                           \
  return v
#else
#define HALTODE_EXTREME(name, relation) return bound relation v ? bound : v
#endif
template <class Vector>
HALTODE_INLINE Vector at_least(Vector v, Vector bound) {
  HALTODE_EXTREME("vmax", >);
}
template <class Vector>
HALTODE_INLINE Vector at_most(Vector v, Vector bound) {
  HALTODE_EXTREME("vmin", <);
}

template <class Vector>
HALTODE_INLINE Vector magnitude(Vector v) {
  using Integers = decltype(v < v);
  return (Vector)((Integers)v & ~(Integers)(-Vector{}));
}

// A mask as one bit for each lane, from the lowest up.
template <class AnyMask>
HALTODE_INLINE uint64_t lanes_of(AnyMask mask) {
  constexpr int kSize = sizeof(mask[0]);
#if defined(__AVX512DQ__) && HALTODE_VECTOR_BYTES == 64
  typedef int Ints __attribute__((vector_size(64)));
  typedef long long Longs __attribute__((vector_size(64)));
  if constexpr (kSize == 4) return uint16_t(__builtin_ia32_cvtd2mask512((Ints)mask));
  return uint8_t(__builtin_ia32_cvtq2mask512((Longs)mask));
#elif defined(__AVX__) && HALTODE_VECTOR_BYTES == 32
  typedef float Floats __attribute__((vector_size(32)));
  if constexpr (kSize == 4) return unsigned(__builtin_ia32_movmskps256((Floats)mask));
  return unsigned(__builtin_ia32_movmskpd256((Times)mask));
#else
  uint64_t lanes = 0;
  for (int lane = 0; lane < kVectorBytes / kSize; ++lane) lanes |= uint64_t(mask[lane] & 1) << lane;
  return lanes;
#endif
}

// The reverse.
template <class AnyMask>
HALTODE_INLINE AnyMask mask_from(uint64_t lanes) {
  AnyMask bits{};
  using Integer = std::decay_t<decltype(bits[0])>;
  for (size_t lane = 0; lane < sizeof bits / sizeof bits[0]; ++lane) bits[lane] = 1 << lane;
  return (bits & Integer(lanes)) == bits;
}

template <class Function, class Vector, class... Others>
HALTODE_INLINE Vector each_lane(Function function, Vector first, Others... others) {
  Vector out{};
  for (size_t lane = 0; lane < sizeof out / sizeof out[0]; ++lane) {
    out[lane] = function(first[lane], others[lane]...);
  }
  return out;
}

HALTODE_INLINE Real first_lane(Vec v) { return v[0]; }

// Between the clocks and the numbers of as many lanes.
HALTODE_INLINE Times load_times(const Real* from) {
  return each_lane([&from](double) { return *from++; }, Times{});
}
HALTODE_INLINE void store_times(Real* to, Times times) {
  *reinterpret_cast<RealsForTimes*>(to) = __builtin_convertvector(times, RealsForTimes);
}

// Of a whole number below 2^31.
HALTODE_INLINE Vec as_number(Bits whole) {
  if constexpr (!kDouble) return __builtin_convertvector((Mask)whole, Vec);
  const Vec offset = Real(0x1p52) - Vec{};  // Added to this, it is the low bits of the sum.
  return from_bits(whole | bits_of(offset)) - offset;
}

struct WideProduct {
  Bits low, high;
};

// Of the low 32 bits of each lane.
HALTODE_INLINE WideProduct wide_product(Bits words, uint32_t factor) {
  typedef uint64_t Longs __attribute__((vector_size(kVectorBytes)));
  auto times = [factor](Longs x) __attribute__((always_inline)) {
#ifdef __AVX__  // GCC would multiply all 64 bits.
    asm("vpmuludq %1, %2, %0" : "=v"(x) : "v"(x), "v"(uint64_t{factor} + Longs{}));
    return x;
#else
    return (x & 0xFFFFFFFF) * factor;
#endif
  };
  const Longs even = times((Longs)words);
  if constexpr (kDouble) return {(Bits)even, (Bits)(even >> 32)};
  const Longs odd = times((Longs)words >> 32);
  return {words * factor, mask_from<Mask>(0xAAAA) ? (Bits)odd : (Bits)(even >> 32)};
}

constexpr int how_many(uint64_t lanes) { return __builtin_popcountll(lanes); }
constexpr int lowest(uint64_t lanes) { return __builtin_ctzll(lanes); }

HALTODE_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

HALTODE_INLINE void store_unaligned(Real* to, Vec v) { *reinterpret_cast<UnalignedVec*>(to) = v; }
HALTODE_INLINE Vec load_unaligned(const Real* from) {
  return *reinterpret_cast<const UnalignedVec*>(from);
}

// The same for the first `count` numbers, from 1 to kWidth. The others are read as zeros.
HALTODE_INLINE Vec load_first(const Real* from, int count) {
#if defined(__AVX512DQ__) && HALTODE_VECTOR_BYTES == 64
  typedef float Floats __attribute__((vector_size(64)));
  const uint16_t mask = (1u << count * sizeof(Real) / 4) - 1;
  return (Vec)__builtin_ia32_loadups512_mask(reinterpret_cast<const float*>(from), Floats{}, mask);
#elif defined(__AVX__) && HALTODE_VECTOR_BYTES == 32
  typedef float Floats __attribute__((vector_size(32)));
  typedef int Ints __attribute__((vector_size(32)));
  const Mask mask = mask_from<Mask>((1u << count) - 1);
  return (Vec)__builtin_ia32_maskloadps256(reinterpret_cast<const Floats*>(from), (Ints)mask);
#else
  if (count == kWidth) return load_unaligned(from);
  Vec v{};
  for (int i = 0; i < kWidth - 1; ++i) v[i] = i < count ? from[i] : 0;
  return v;
#endif
}

// It stores in pieces, since some processors take long over a masked store.
HALTODE_INLINE void store_first(Real* to, Vec v, int count) {
  if (count == kWidth) return store_unaligned(to, v);
  const Real* from = reinterpret_cast<const Real*>(&v);
#pragma GCC unroll 4
  for (int piece = kWidth / 2; piece > 0; piece /= 2) {
    if (!(count & piece)) continue;
    std::memcpy(to, from, piece * sizeof(Real));
    to += piece;
    from += piece;
  }
}

// Swaps the off-diagonal blocks of size kHalf between two rows of a square of vectors.
template <int kHalf, int... kLane>
HALTODE_INLINE void swap_blocks(Vec& a, Vec& b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
#define HALTODE_SHUFFLE(index) __builtin_shufflevector(a, b, (index)...)
#else
#define HALTODE_SHUFFLE(index) __builtin_shuffle(a, b, Mask{(index)...})
#endif
  const Vec upper = HALTODE_SHUFFLE(kLane & kHalf ? kWidth + kLane - kHalf : kLane);
  b = HALTODE_SHUFFLE(kLane & kHalf ? kWidth + kLane : kLane + kHalf);
  a = upper;
}

template <int kHalf = kWidth / 2>
HALTODE_INLINE void transpose(Vec (&square)[kWidth]) {
#pragma GCC unroll 16
  for (int i = 0; i < kWidth; ++i) {
    if (i & kHalf) continue;
    swap_blocks<kHalf>(square[i], square[i | kHalf], std::make_integer_sequence<int, kWidth>{});
  }
  if constexpr (kHalf > 1) transpose<kHalf / 2>(square);
}
