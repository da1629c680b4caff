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

// `columns` is a multiple of kLanes.
inline void multiply(const Product& p, int rows, int columns) {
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
