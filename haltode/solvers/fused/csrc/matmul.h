// C = init + A B for small matrices that are already in cache.
//
// Each entry sums over k in the same order whichever tile holds it, so a row's result does not
// depend on how many other rows there are.
#pragma once

#include "simd.h"

struct Product {
  const float* a;  // A[r][k] = a[r * a_row + k * a_depth], so A may be a transpose
  ptrdiff_t a_row, a_depth;
  const float* b;  // (depth, columns)
  ptrdiff_t b_stride;
  const float* init;  // null for zeros, one row if init_stride is 0, or C itself
  ptrdiff_t init_stride;
  float* c;
  ptrdiff_t c_stride;
  int depth;
};

// A tile of kRows x kVectors sums stays in registers while k runs.
template <int kRows, int kVectors>
HALTODE_INLINE void multiply_tile(const Product& p, int row, int column) {
  Vec sums[kRows][kVectors] = {};
  const float* a = p.a + row * p.a_row;
  const float* b = p.b + column;
  for (int k = 0; k < p.depth; ++k, a += p.a_depth, b += p.b_stride) {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) sums[r][v] += a[r * p.a_row] * load(b + v * kLanes);
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      const int at = column + v * kLanes;
      const Vec init = p.init ? load(p.init + (row + r) * p.init_stride + at) : Vec{};
      store(p.c + (row + r) * p.c_stride + at, sums[r][v] + init);
    }
  }
}

// Rows [begin, end), a multiple of kRows, in the widest tiles that fit the columns that are left.
template <int kRows, int kVectors>
void multiply_rows(const Product p, int begin, int end, int column, int columns) {
  for (; column + kVectors * kLanes <= columns; column += kVectors * kLanes) {
    for (int row = begin; row < end; row += kRows) multiply_tile<kRows, kVectors>(p, row, column);
  }
  if constexpr (kVectors > 1) {
    if (column < columns) multiply_rows<kRows, kVectors / 2>(p, begin, end, column, columns);
  }
}

// With a depth of one to three, the tiles would spend their time on loading and storing sums.
template <int kDepth>
void multiply_shallow(const Product p, int rows, int columns) {
  for (int r = 0; r < rows; ++r) {
    Vec a[kDepth];
    for (int k = 0; k < kDepth; ++k) a[k] = splat(p.a[r * p.a_row + k * p.a_depth]);
    const float* init = p.init ? p.init + r * p.init_stride : nullptr;
    float* c = p.c + r * p.c_stride;
    for (int at = 0; at < columns; at += kLanes) {
      Vec total = init ? load(init + at) : Vec{};
      for (int k = 0; k < kDepth; ++k) total += a[k] * load(p.b + k * p.b_stride + at);
      store(c + at, total);
    }
  }
}

// With one to three columns, the tiles would spend their time on padding. This takes dot products
// with the rows of B's transpose instead. The rows of A must be contiguous and padded.
template <int kColumns>
void multiply_narrow(const Product p, const Matrix& transpose, int rows) {
  const float* b = transpose[0];
  const int n = transpose.stride;
  for (int r = 0; r < rows; ++r) {
    Vec sums[kColumns] = {}, out{};
    for (int k = 0; k < n; k += kLanes) {
      for (int j = 0; j < kColumns; ++j) sums[j] += load(p.a + r * p.a_row + k) * load(b + j * n + k);
    }
    for (int j = 0; j < kColumns; ++j) out[j] = sum(sums[j]);
    store(p.c + r * p.c_stride, p.init ? out + load(p.init + r * p.init_stride) : out);
  }
}

// `transpose` is B transposed, or null if that is not at hand.
inline void multiply(const Product& p, const Matrix* transpose, int rows, int columns) {
  switch (transpose && p.depth > 3 ? columns : 0) {
    case 1: return multiply_narrow<1>(p, *transpose, rows);
    case 2: return multiply_narrow<2>(p, *transpose, rows);
    case 3: return multiply_narrow<3>(p, *transpose, rows);
  }
  columns = padded(columns);
  switch (p.depth) {
    case 1: return multiply_shallow<1>(p, rows, columns);
    case 2: return multiply_shallow<2>(p, rows, columns);
    case 3: return multiply_shallow<3>(p, rows, columns);
  }
  // AVX-512 has 32 registers and the others 16. Fewer rows take wider tiles, to keep enough
  // independent sums in flight.
  constexpr int kWide = kLanes == 16 ? 4 : 2;
  const int whole = rows - rows % 6;
  if (whole) multiply_rows<6, kWide>(p, 0, whole, 0, columns);
  switch (rows - whole) {
    case 5: return multiply_rows<5, kWide>(p, whole, rows, 0, columns);
    case 4: return multiply_rows<4, kWide>(p, whole, rows, 0, columns);
    case 3: return multiply_rows<3, 4>(p, whole, rows, 0, columns);
    case 2: return multiply_rows<2, 4>(p, whole, rows, 0, columns);
    case 1: return multiply_rows<1, 8>(p, whole, rows, 0, columns);
  }
}
