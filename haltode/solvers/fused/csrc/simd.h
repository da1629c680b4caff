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
// For what has a whole tile to work on, or is rare. Copies of it would only slow the build.
#define HALTODE_NOINLINE __attribute__((noinline))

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

typedef float Quad __attribute__((vector_size(16)));

HALTODE_INLINE Quad fold(Vec v) {
  Quad quads[kLanes / 4];
  std::memcpy(quads, &v, sizeof v);
  for (int i = 1; i < kLanes / 4; ++i) quads[0] += quads[i];
  return quads[0];
}

HALTODE_INLINE float sum(Vec v) {
  const Quad q = fold(v);
  return (q[0] + q[2]) + (q[1] + q[3]);
}

#ifdef __clang__
#define HALTODE_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
typedef int32_t QuadIndex __attribute__((vector_size(16)));
#define HALTODE_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, QuadIndex{__VA_ARGS__})
#endif

// The sums of four vectors, for little more than the price of one.
HALTODE_INLINE Quad sums_of(const Vec (&v)[4]) {
  const Quad a = fold(v[0]), b = fold(v[1]), c = fold(v[2]), d = fold(v[3]);
  const Quad ab = HALTODE_SHUFFLE(a, b, 0, 4, 1, 5) + HALTODE_SHUFFLE(a, b, 2, 6, 3, 7);
  const Quad cd = HALTODE_SHUFFLE(c, d, 0, 4, 1, 5) + HALTODE_SHUFFLE(c, d, 2, 6, 3, 7);
  return HALTODE_SHUFFLE(ab, cd, 0, 1, 4, 5) + HALTODE_SHUFFLE(ab, cd, 2, 3, 6, 7);
}

HALTODE_INLINE void scale(float* out, float factor, const float* v, int n) {
  for (int i = 0; i < n; i += kLanes) store(out + i, factor * load(v + i));
}

HALTODE_INLINE void copy(float* out, const float* v, int n) { scale(out, 1, v, n); }

inline bool any_nonzero(const float* v, int64_t count) {
  return std::any_of(v, v + count, [](float x) { return x != 0; });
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
  HALTODE_NOINLINE Matrix(int64_t rows, int columns) : stride(padded(columns)), data_(rows * stride) {}
  float* operator[](int64_t row) { return data_.data() + row * stride; }
  const float* operator[](int64_t row) const { return data_.data() + row * stride; }
  void clear_row(int64_t row) { std::fill_n((*this)[row], stride, 0.0f); }
  void add(const Matrix& other) {
    for (size_t i = 0; i < data_.size(); i += kLanes) store(&data_[i], load(&data_[i]) + load(&other.data_[i]));
  }

  int stride = 0;

 private:
  std::vector<float, CacheAligned<float>> data_;
};
