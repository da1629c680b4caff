// LU factors for each lane, real or complex, with partial pivoting.
//
// A matrix has `rows` rows but only `n` columns, because no derivative reads the quadrature
// variables: it stands for a square one whose other columns are those of the identity. It is stored
// row by row, with any imaginary parts after the real ones, and then n entries for the pivots. A
// singular matrix gives NaN, and its step is rejected.
#pragma once

#include "lanes.h"

struct Complex {
  Vec re, im;
};

HALTODE_INLINE Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
HALTODE_INLINE Complex operator*(Complex a, Vec b) { return {a.re * b, a.im * b}; }
HALTODE_INLINE Complex operator*(Complex a, Complex b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}
HALTODE_INLINE Vec magnitude(Complex a) { return magnitude(a.re) + magnitude(a.im); }
HALTODE_INLINE Vec reciprocal(Vec a) { return Real(1) / a; }
HALTODE_INLINE Complex reciprocal(Complex a) {
  // Without this scale, the squares of a stiff problem would overflow.
  const Vec scale = reciprocal(magnitude(a));
  a = a * scale;
  return Complex{a.re, -a.im} * (scale / (a.re * a.re + a.im * a.im));
}
HALTODE_INLINE Vec select(Mask mask, Vec a, Vec b) { return mask ? a : b; }
HALTODE_INLINE Complex select(Mask mask, Complex a, Complex b) {
  return {mask ? a.re : b.re, mask ? a.im : b.im};
}

// `count` numbers in one of a tile's vectors.
template <bool kComplex>
struct Numbers {
  Vec* __restrict first;
  ptrdiff_t stride, count;

  HALTODE_INLINE auto operator[](ptrdiff_t i) const {
    if constexpr (kComplex) {
      return Complex{first[i * stride], first[(count + i) * stride]};
    } else {
      return first[i * stride];
    }
  }
  HALTODE_INLINE void set(ptrdiff_t i, Vec x) const { first[i * stride] = x; }
  HALTODE_INLINE void set(ptrdiff_t i, Complex x) const {
    set(i, x.re);
    set(count + i, x.im);
  }
  HALTODE_INLINE void swap_where(Mask mask, ptrdiff_t i, ptrdiff_t j) const {
    const auto a = (*this)[i], b = (*this)[j];
    set(i, select(mask, b, a));
    set(j, select(mask, a, b));
  }
  // One of the entries that follow the numbers.
  HALTODE_INLINE Vec& after(ptrdiff_t i) const {
    return first[((1 + kComplex) * count + i) * stride];
  }
};

template <bool kComplex>
HALTODE_INLINE void factor(Entries matrix, int rows, int n) {
  for (int v = 0; v < matrix.vectors(); ++v) {
    const Numbers<kComplex> a{matrix.data + v, matrix.vectors(), rows * n};
    HALTODE_UNROLL
    for (int j = 0; j < n; ++j) {
      Vec largest = magnitude(a[j * n + j]), pivot = splat(j);
      HALTODE_UNROLL
      for (int i = j + 1; i < n; ++i) {
        const Vec size = magnitude(a[i * n + j]);
        pivot = size > largest ? splat(i) : pivot;
        largest = at_least(largest, size);
      }
      put(a.after(j), pivot);
      HALTODE_UNROLL
      for (int i = j + 1; i < n; ++i) {
        const Mask chosen = pivot == Real(i);
        if (!any(chosen)) continue;
        for_entries(n - j, [&](int k) { a.swap_where(chosen, j * n + j + k, i * n + j + k); });
      }
      const auto inverse = reciprocal(a[j * n + j]);
      for_entries(n - j, [&](int below) {
        const int i = j + below;
        const auto multiple = below == 0 ? inverse : a[i * n + j] * inverse;
        a.set(i * n + j, multiple);
        if (below == 0) return;
        HALTODE_UNROLL
        for (int k = j + 1; k < n; ++k) a.set(i * n + k, a[i * n + k] - multiple * a[j * n + k]);
      });
    }
  }
}

// Replaces the `rows` numbers of `vector` by the solution.
template <bool kComplex>
HALTODE_INLINE void solve(Entries vector, Entries matrix, int rows, int n) {
  for (int v = 0; v < matrix.vectors(); ++v) {
    const Numbers<kComplex> a{matrix.data + v, matrix.vectors(), rows * n};
    const Numbers<kComplex> x{vector.data + v, matrix.vectors(), rows};
    auto eliminate = [&](int j, auto known, int first, int end) __attribute__((always_inline)) {
      for_entries(end - first,
                  [&](int k) { x.set(first + k, x[first + k] - a[(first + k) * n + j] * known); });
    };
    HALTODE_UNROLL
    for (int j = 0; j < n; ++j) {
      if (j + 1 < n && any(a.after(j) != Real(j))) {
        for_entries(1, [&](int) {
          HALTODE_UNROLL
          for (int i = j + 1; i < n; ++i) x.swap_where(a.after(j) == Real(i), j, i);
        });
      }
      eliminate(j, x[j], j + 1, n);
    }
    HALTODE_UNROLL
    for (int j = n - 1; j >= 0; --j) {
      const auto known = x[j] * a[j * n + j];
      for_entries(1, [&](int) { x.set(j, known); });
      eliminate(j, known, 0, j);
      eliminate(j, known, n, rows);
    }
  }
}
