// Vectors of kLanes floats. The compiler lowers them to whatever the build's flags allow, so the
// portable, AVX2 and AVX-512 libraries all come from this one source.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <new>
#include <vector>

#define HALTODE_INLINE inline __attribute__((always_inline))

constexpr int kLanes = HALTODE_LANES;
typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));

// Every row of every buffer is padded to whole vectors, so no loop has a remainder.
constexpr int padded(int n) { return (n + kLanes - 1) / kLanes * kLanes; }

// Unlike memcpy, a store through this type is known to leave pointers and strides alone.
typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));
HALTODE_INLINE Vec load(const float* p) { return *reinterpret_cast<const Unaligned*>(p); }
HALTODE_INLINE void store(float* p, Vec v) { *reinterpret_cast<Unaligned*>(p) = v; }
HALTODE_INLINE Vec splat(float x) { return x - Vec{}; }
HALTODE_INLINE Vec vabs(Vec v) { return (Vec)((Bits)v & 0x7fffffffu); }

// These return `v` when it is NaN. GCC makes a compare and a blend of the plain form.
#if defined(__AVX2__) && HALTODE_LANES == 8
HALTODE_INLINE Vec at_least(Vec v, Vec bound) { return __builtin_ia32_maxps256(bound, v); }
HALTODE_INLINE Vec at_most(Vec v, Vec bound) { return __builtin_ia32_minps256(bound, v); }
#else
HALTODE_INLINE Vec at_least(Vec v, Vec bound) { return bound > v ? bound : v; }
HALTODE_INLINE Vec at_most(Vec v, Vec bound) { return bound < v ? bound : v; }
#endif

HALTODE_INLINE float sum(Vec v) {
  typedef float Quad __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  std::memcpy(quads, &v, sizeof v);
  for (int i = 1; i < kLanes / 4; ++i) quads[0] += quads[i];
  return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

HALTODE_INLINE float dot(const float* a, const float* b, int n) {
  Vec total{};
  for (int i = 0; i < n; i += kLanes) total += load(a + i) * load(b + i);
  return sum(total);
}

HALTODE_INLINE float largest_magnitude(const float* a, int n) {
  Vec most{};
  for (int i = 0; i < n; i += kLanes) most = at_least(most, vabs(load(a + i)));
  float result = 0;
  for (int lane = 0; lane < kLanes; ++lane) result = std::max(result, most[lane]);
  return result;
}

HALTODE_INLINE bool all_finite(const float* a, int n) {
  Vec zero{};
  for (int i = 0; i < n; i += kLanes) zero += load(a + i) * 0.0f;
  return sum(zero) == 0;
}

template <class T>
struct CacheAligned {
  using value_type = T;
  CacheAligned() = default;
  template <class U>
  CacheAligned(const CacheAligned<U>&) {}
  T* allocate(size_t n) { return static_cast<T*>(::operator new(n * sizeof(T), std::align_val_t{64})); }
  void deallocate(T* p, size_t) { ::operator delete(p, std::align_val_t{64}); }
  bool operator==(const CacheAligned&) const { return true; }
  bool operator!=(const CacheAligned&) const { return false; }
};

// A row-major matrix that starts as zeros. m[r] points at row r, and rows are `stride` apart.
class Matrix {
 public:
  Matrix() = default;
  Matrix(int64_t rows, int columns) : stride(padded(columns)), data_(rows * stride) {}
  float* operator[](int64_t row) { return data_.data() + row * stride; }
  const float* operator[](int64_t row) const { return data_.data() + row * stride; }
  void copy_row(int64_t from, int64_t to) { std::memmove((*this)[to], (*this)[from], 4 * stride); }

  int stride = 0;

 private:
  std::vector<float, CacheAligned<float>> data_;
};
