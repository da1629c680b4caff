// LU factors of M - s J for each lane, where s is real or complex.
//
// The pattern is fixed, so all lanes run the same instructions. The sparse rows are eliminated on
// the diagonal, and the dense block that is left with partial pivoting. A pivot that is too small
// spoils Newton's method, and the step is halved, which brings the matrix nearer to M.
//
// The factors are the numbers of the matrix's entries, then a row of numbers to work in, then any
// imaginary parts of both, and then the block's pivots. The diagonal holds reciprocals.
#pragma once

#include "frame.h"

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

// Numbers in one of a tile's vectors. Any imaginary parts are so many `apart`.
template <bool kComplex>
struct Numbers {
  Vec* first;
  ptrdiff_t stride, apart;

  HALTODE_INLINE Numbers from(ptrdiff_t i) const { return {first + i * stride, stride, apart}; }
  HALTODE_INLINE auto operator[](ptrdiff_t i) const {
    if constexpr (kComplex) {
      return Complex{first[i * stride], first[(apart + i) * stride]};
    } else {
      return first[i * stride];
    }
  }
  HALTODE_INLINE void set(ptrdiff_t i, Vec x) const { first[i * stride] = x; }
  HALTODE_INLINE void set(ptrdiff_t i, Complex x) const {
    set(i, x.re);
    set(apart + i, x.im);
  }
  HALTODE_INLINE void swap_where(Mask mask, ptrdiff_t i, ptrdiff_t j) const {
    const auto a = (*this)[i], b = (*this)[j];
    set(i, select(mask, b, a));
    set(j, select(mask, a, b));
  }
};

template <bool kComplex>
HALTODE_INLINE void factor_dense(Numbers<kComplex> a, Numbers<false> pivots, int n) {
  HALTODE_UNROLL
  for (int j = 0; j < n; ++j) {
    Vec largest = magnitude(a[j * n + j]), pivot = splat(j);
    HALTODE_UNROLL
    for (int i = j + 1; i < n; ++i) {
      const Vec size = magnitude(a[i * n + j]);
      pivot = size > largest ? splat(i) : pivot;
      largest = at_least(largest, size);
    }
    for_entries(1, [&](int) { pivots.set(j, pivot); });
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

template <bool kComplex>
HALTODE_INLINE void solve_dense(Numbers<kComplex> x, Numbers<kComplex> a, Numbers<false> pivots,
                                int n) {
  auto eliminate = [&](int j, auto known, int first, int end) __attribute__((always_inline)) {
    for_entries(end - first,
                [&](int k) { x.set(first + k, x[first + k] - a[(first + k) * n + j] * known); });
  };
  HALTODE_UNROLL
  for (int j = 0; j < n; ++j) {
    if (j + 1 < n && any(pivots[j] != Real(j))) {
      for_entries(1, [&](int) {
        HALTODE_UNROLL
        for (int i = n - 1; i > j; --i) x.swap_where(pivots[j] == Real(i), j, i);
      });
    }
    eliminate(j, x[j], j + 1, n);
  }
  HALTODE_UNROLL
  for (int j = n - 1; j >= 0; --j) {
    const auto known = x[j] * a[j * n + j];
    for_entries(1, [&](int) { x.set(j, known); });
    eliminate(j, known, 0, j);
  }
}

template <bool kComplex, int kVectors>
class Factors {
 public:
  HALTODE_INLINE Factors(const Frame& frame, Vec* first, int place)
      : first_(first),
        rows_(frame.items<MatrixRow>(frame.items<Matrix>({place, 1})[0].rows)),
        entries_(frame.items<MatrixEntry>(frame.items<Matrix>({place, 1})[0].entries)),
        block_(frame.items<Matrix>({place, 1})[0].block) {}

  HALTODE_INLINE void factor(const Vec* jacobian, Vec* scale) const {
    for_entries(entries_.count, [&](int i) {
      const int source = entries_[i].source;
      for (int v = 0; v < kVectors; ++v) {
        // Newton's method needs only a rough Jacobian, but a finite one.
        const Vec slope = source < 0 ? Vec{} : jacobian[source * kVectors + v];
        const Vec finite = magnitude(slope) < kInfinity ? slope : Vec{};
        values(v).set(i, Numbers<kComplex>{scale + v, kVectors, 1}[0] * -finite);
      }
    });
    for_entries(rows_.count, [&](int i) {
      for (int v = 0; v < kVectors; ++v) {
        first_[rows_[i].diagonal * kVectors + v] += Real(rows_[i].mass);
      }
    });
    HALTODE_UNROLL
    for (int i = 0; i < rows_.count; ++i) {
      const MatrixRow row = rows_[i];
      if (row.lower.count > 0) reduce_row(row);
      if (i >= sparse_rows()) continue;
      for_entries(kVectors,
                  [&](int v) { values(v).set(row.diagonal, reciprocal(values(v)[row.diagonal])); });
    }
    with_block_size([&](int v, int n)
                        __attribute__((always_inline)) { factor_dense(block(v), pivots(v), n); });
  }

  // Replaces a vector by the solution.
  HALTODE_INLINE void solve(Vec* vector) const {
    auto x = [&](int v) { return Numbers<kComplex>{vector + v, kVectors, rows_.count}; };
    if (sparse_rows() == 0) {
      return with_block_size([&](int v, int n) __attribute__((always_inline)) {
        solve_dense(x(v), block(v), pivots(v), n);
      });
    }
    for_entries(1, [&](int) {
      HALTODE_UNROLL
      for (int i = 0; i < rows_.count; ++i) substitute<false>(x, rows_[i]);
    });
    with_block_size([&](int v, int n) __attribute__((always_inline)) {
      const MatrixRow* const rows = &rows_[sparse_rows()];
      for_entries(n, [&](int i) { work(v).set(i, x(v)[rows[i].unknown]); });
      solve_dense(work(v), block(v), pivots(v), n);
      for_entries(n, [&](int i) { x(v).set(rows[i].unknown, work(v)[i]); });
    });
    for_entries(1, [&](int) {
      HALTODE_UNROLL
      for (int i = sparse_rows() - 1; i >= 0; --i) substitute<true>(x, rows_[i]);
    });
  }

 private:
  using Number = std::conditional_t<kComplex, Complex, Vec>;

  int sparse_rows() const { return rows_.count - block_; }
  int numbers() const { return entries_.count + rows_.count; }
  Numbers<kComplex> values(int v) const { return {first_ + v, kVectors, numbers()}; }
  Numbers<kComplex> work(int v) const { return values(v).from(entries_.count); }
  Numbers<kComplex> block(int v) const { return values(v).from(entries_.count - block_ * block_); }
  Numbers<false> pivots(int v) const {
    return {first_ + ptrdiff_t{1 + kComplex} * numbers() * kVectors + v, kVectors, 0};
  }

  // Calls `body(v, n)`. A small block gets its size as a constant, which unrolls the loops. On a
  // GPU it is one already.
  template <class Body>
  HALTODE_INLINE void with_block_size(Body body) const {
#pragma GCC unroll 1
    for (int v = 0; v < kVectors; ++v) {
      if (kWidth > 1 && block_ == 2) {
        body(v, 2);
      } else if (kWidth > 1 && block_ == 3) {
        body(v, 3);
      } else {
        body(v, block_);
      }
    }
  }

  // Calls `body(entry, its column, v)` for each of some entries.
  template <class Body>
  HALTODE_INLINE void for_each(List list, Body body) const {
    for_entries(list.count, [&](int k) {
      const int column = entries_[list.first + k].column;
      for (int v = 0; v < kVectors; ++v) body(list.first + k, column, v);
    });
  }

  // Subtracts multiples of earlier rows from this one, which is spread out in `work` meanwhile.
  HALTODE_INLINE void reduce_row(const MatrixRow& row) const {
    auto spread = [&](int entry, int column, int v) { work(v).set(column, values(v)[entry]); };
    for_each(row.lower, spread);
    for_each(row.upper, spread);
    HALTODE_UNROLL
    for (int k = row.lower.first; k < row.lower.first + row.lower.count; ++k) {
      const MatrixRow& pivot = rows_[entries_[k].pivot];
      Number multiples[kVectors];
      for (int v = 0; v < kVectors; ++v) {
        multiples[v] = work(v)[pivot.unknown] * values(v)[pivot.diagonal];
      }
      for_entries(kVectors, [&](int v) { values(v).set(k, multiples[v]); });
      for_each(right_of_diagonal(pivot), [&](int entry, int column, int v) {
        work(v).set(column, work(v)[column] - multiples[v] * values(v)[entry]);
      });
    }
    for_each(row.upper,
             [&](int entry, int column, int v) { values(v).set(entry, work(v)[column]); });
  }

  static List right_of_diagonal(const MatrixRow& row) {
    return {row.upper.first + 1, row.upper.count - 1};
  }

  // One row of the forward substitution, or of the backward one.
  template <bool kBackward, class Vector>
  HALTODE_INLINE void substitute(Vector x, const MatrixRow& row) const {
    const List list = kBackward ? right_of_diagonal(row) : row.lower;
    Number sums[kVectors];
    for (int v = 0; v < kVectors; ++v) sums[v] = x(v)[row.unknown];
    HALTODE_UNROLL
    for (int k = list.first; k < list.first + list.count; ++k) {
      const int column = entries_[k].column;
      for (int v = 0; v < kVectors; ++v) sums[v] = sums[v] - values(v)[k] * x(v)[column];
    }
    for (int v = 0; v < kVectors; ++v) {
      x(v).set(row.unknown, kBackward ? sums[v] * values(v)[row.diagonal] : sums[v]);
    }
  }

  Vec* const first_;
  const Items<MatrixRow> rows_;
  const Items<MatrixEntry> entries_;
  const int block_;
};

// The factors go to `out`, from the Jacobian's values at a and from s at b. c.first is the
// `Matrix`.
template <bool kComplex, int kVectors>
HALTODE_OUTLINED void factor(const Frame& frame, Vec* e, const Instruction i) {
  auto at = [&](Run run) { return e + ptrdiff_t{run.first} * kVectors; };
  Factors<kComplex, kVectors>(frame, at(i.out), i.c.first).factor(at(i.a), at(i.b));
}

// Solves for the vector at `out`, with the factors at b.
template <bool kComplex, int kVectors>
HALTODE_OUTLINED void solve(const Frame& frame, Vec* e, const Instruction i) {
  auto at = [&](Run run) { return e + ptrdiff_t{run.first} * kVectors; };
  Factors<kComplex, kVectors>(frame, at(i.b), i.c.first).solve(at(i.out));
}
