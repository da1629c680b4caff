// On a GPU a worker has one sample, so a vector has one lane. See cpu/vectors.h.
#pragma once

#include "standard.h"

constexpr bool kDouble = sizeof(Real) == 8;
constexpr int kVectorBytes = sizeof(Real);
constexpr int kWidth = 1;
constexpr int kTimeWidth = 1;
constexpr int kMostLanes = 1;

// A worker is one thread, or a warp that is a block of its own.
constexpr int kWorkerThreads = HALTODE_WORKER_THREADS;
HALTODE_INLINE int thread_of_worker() { return kWorkerThreads == 1 ? 0 : threadIdx.x; }

HALTODE_INLINE void sync_worker() {
  if constexpr (kWorkerThreads > 1) __syncwarp();
}

// Joins the values of a worker's threads. Each gets the same bits if `join` commutes.
template <class T, class Join>
HALTODE_INLINE T across_worker(T value, Join join) {
  for (int distance = kWorkerThreads / 2; distance > 0; distance /= 2) {
    value = join(value, __shfl_xor_sync(0xffffffff, value, distance));
  }
  return value;
}

// A lone thread's frame stays in registers only if every index into it is a constant.
#if HALTODE_WORKER_THREADS == 1 && defined(__CUDACC_RTC__)
#define HALTODE_UNROLL _Pragma("unroll")
#define HALTODE_OUTLINED HALTODE_INLINE
#else
#define HALTODE_UNROLL
#define HALTODE_OUTLINED __attribute__((noinline))
#endif

using Unsigned = std::conditional_t<kDouble, uint64_t, uint32_t>;
using Vec = Real;
using Bits = Unsigned;
using Mask = bool;
using Times = double;
using TimeMask = bool;

HALTODE_INLINE Bits bits_of(Vec v) { return __builtin_bit_cast(Bits, v); }
HALTODE_INLINE Vec from_bits(Bits bits) { return __builtin_bit_cast(Vec, bits); }

template <class T>
HALTODE_INLINE T at_least(T v, T bound) {
  return bound > v ? bound : v;
}
template <class T>
HALTODE_INLINE T at_most(T v, T bound) {
  return bound < v ? bound : v;
}
template <class T>
HALTODE_INLINE T magnitude(T v) {
  return std::abs(v);
}

HALTODE_INLINE uint64_t lanes_of(bool mask) { return mask; }
template <class>
HALTODE_INLINE bool mask_from(uint64_t lanes) {
  return lanes & 1;
}

template <class Function, class T, class... Others>
HALTODE_INLINE T each_lane(Function function, T first, Others... others) {
  return function(first, others...);
}

HALTODE_INLINE Real first_lane(Vec v) { return v; }

HALTODE_INLINE Times load_times(const Real* from) { return *from; }
HALTODE_INLINE void store_times(Real* to, Times times) {
  sync_worker();
  if (thread_of_worker() == 0) *to = times;
  sync_worker();
}

HALTODE_INLINE Vec as_number(Bits whole) { return whole; }

struct WideProduct {
  Bits low, high;
};

HALTODE_INLINE WideProduct wide_product(Bits word, uint32_t factor) {
  const uint64_t product = uint64_t{uint32_t(word)} * factor;
  return {Bits(product), Bits(product >> 32)};
}

HALTODE_INLINE int how_many(uint64_t lanes) { return lanes & 1; }
HALTODE_INLINE int lowest(uint64_t) { return 0; }

HALTODE_INLINE void prefetch(uintptr_t) {}
HALTODE_INLINE void store_unaligned(Real* to, Vec v) { *to = v; }
HALTODE_INLINE Vec load_unaligned(const Real* from) { return *from; }
HALTODE_INLINE Vec load_first(const Real* from, int) { return *from; }
HALTODE_INLINE void store_first(Real* to, Vec v, int) { *to = v; }
HALTODE_INLINE void transpose(Vec (&)[1]) {}
