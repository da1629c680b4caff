// The factors of I - factor * J for each lane, real or complex, with partial pivoting.
#pragma once

#include "lanes.h"

struct Complex {
  Vec re, im;
};

HALTODE_INLINE Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
HALTODE_INLINE Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
HALTODE_INLINE Complex operator*(Complex a, Vec b) { return {a.re * b, a.im * b}; }
HALTODE_INLINE Complex operator*(Complex a, Complex b) { return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }
HALTODE_INLINE Vec magnitude(Complex a) { return magnitude(a.re) + magnitude(a.im); }
HALTODE_INLINE Vec reciprocal(Vec a) { return Real(1) / a; }
HALTODE_INLINE Complex reciprocal(Complex a) {
  const Vec scale = reciprocal(magnitude(a));  // Without it, the squares of a stiff problem would overflow.
  a = a * scale;
  return Complex{a.re, -a.im} * (scale / (a.re * a.re + a.im * a.im));
}

HALTODE_INLINE void swap_where(Mask mask, Vec& a, Vec& b) {
  const Vec old = a;
  a = mask ? b : a, b = mask ? old : b;
}
HALTODE_INLINE void swap_where(Mask mask, Complex& a, Complex& b) { swap_where(mask, a.re, b.re), swap_where(mask, a.im, b.im); }

// Calls `work(rows, n)`. A small square system gets its size as a constant, which unrolls the loops.
template <class Rows, class Work>
HALTODE_INLINE void with_sizes(Rows rows, XSize n, Work work) {
  if constexpr (Model::kEmitted && int(Rows{}) == Model::kXSize) {
    return work(n, n);
  } else if constexpr (Model::kEmitted) {
    return work(int(rows), int(n));
  } else {  // NVRTC 12 rejects a discarded `switch` that has no braces around it.
    switch (rows == n ? int(n) : 0) {
      case 2: return work(Constant<2>{}, Constant<2>{});
      case 3: return work(Constant<3>{}, Constant<3>{});
      case 4: return work(Constant<4>{}, Constant<4>{});
      default: return work(int(rows), int(n));
    }
  }
}

// For one vector of lanes. J has `rows` rows but only `n` columns, because no derivative reads the
// quadrature variables. A singular matrix gives NaN, and its step is rejected.
template <class Number>
class Factors {
 public:
  Factors(int rows, int n) : numbers_(size_t(rows) * n * sizeof(Number) / sizeof(Vec)), pivots_(n) {}

  // `jacobian` is row by row, and its vector `v` is the one to take.
  template <class Size>
  HALTODE_NOINLINE void factor(Size rows, Size n, Entries jacobian, int v, Number factor) {
    auto row = rows_of(n);
    for (int i = 0; i < rows; ++i) {
      for (int j = 0; j < n; ++j) row(i)[j] = factor * -jacobian[i * n + j][v];
      if (i < n) row(i)[i] = row(i)[i] + Number{splat(1)};
    }
    for (int j = 0; j < n; ++j) {
      Vec largest = magnitude(row(j)[j]), pivot = splat(j);
      for (int i = j + 1; i < n; ++i) {
        const Vec size = magnitude(row(i)[j]);
        pivot = size > largest ? splat(i) : pivot, largest = at_least(largest, size);
      }
      pivots_.data()[j] = pivot;
      for (int i = j + 1; i < n; ++i) {
        const Mask chosen = pivot == Real(i);
        if (n > 4 && !any(chosen)) continue;
        for (int k = j; k < n; ++k) swap_where(chosen, row(j)[k], row(i)[k]);
      }
      const Number inverse = row(j)[j] = reciprocal(row(j)[j]);
      for (int i = j + 1; i < n; ++i) {
        const Number multiple = row(i)[j] = row(i)[j] * inverse, *above = row(j);
        Number* below = row(i);
        for (int k = j + 1; k < n; ++k) below[k] = below[k] - multiple * above[k];
      }
    }
  }

  // Replaces the `rows` numbers of `x` by the solution.
  template <class Size>
  HALTODE_INLINE void solve(Size rows, Size n, Number* __restrict x) {
    auto row = rows_of(n);
    for (int j = 0; j < n; ++j) {
      Number top = x[j];
      for (int i = j + 1; i < n; ++i) swap_where(pivots_.data()[j] == Real(i), top, x[i]);
      for (int i = j + 1; i < n; ++i) x[i] = x[i] - row(i)[j] * top;
      x[j] = top;
    }
    auto remainder = [&](int i, int first) {
      Number sum = x[i];
      for (int j = first; j < n; ++j) sum = sum - row(i)[j] * x[j];
      return sum;
    };
    for (int i = n - 1; i >= 0; --i) x[i] = remainder(i, i + 1) * row(i)[i];
    for (int i = n; i < rows; ++i) x[i] = remainder(i, 0);
  }

 private:
  HALTODE_INLINE auto rows_of(ptrdiff_t n) {
    return [n, first = reinterpret_cast<Number*>(numbers_.data())](int i) { return first + i * n; };
  }

  Buffer numbers_, pivots_;
};
