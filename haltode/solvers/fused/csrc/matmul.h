// C = (A B + init + t drift) * gate, for matrices that are mostly in cache.
//
// Each entry sums over k in the same order whichever tile holds it, so a row's result does not
// depend on how many other rows there are.
#pragma once

#include "simd.h"

// Vectors across the main tile. AVX-512 has 32 registers and the others 16.
constexpr int kWide = kLanes == 16 ? 4 : 2, kPanel = kWide * kLanes;

struct Product {
  const float* a;  // A[r][k] = a[r * a_row + k * a_depth], so A may be a transpose
  ptrdiff_t a_row, a_depth;
  float* c;
  ptrdiff_t c_stride;
  const float* init = nullptr;  // one row if init_stride is 0, or C itself
  ptrdiff_t init_stride = 0;
  const float* gate = nullptr;                 // laid out as C is
  const float *t = nullptr, *drift = nullptr;  // a column and a row
};

// B, in panels of kPanel columns that are `panel` apart. In a plain matrix they are side by side.
struct Factor {
  const float* b;
  ptrdiff_t stride, panel;
  int depth;

  const float* column(int j) const { return b + j / kPanel * panel + j % kPanel; }
};

// A tile of kRows x kVectors sums stays in registers while k runs.
template <int kRows, int kVectors>
HALTODE_INLINE void multiply_tile(const Product& p, const Factor& f, int row, int column) {
  Vec sums[kRows][kVectors] = {};
  auto each = [&](auto work) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) work(sums[r][v], r, v);
    }
  };
  const float *a = p.a + row * p.a_row, *b = f.column(column);
  const ptrdiff_t a_row = p.a_row, a_depth = p.a_depth, b_stride = f.stride, panel = f.panel;
  int k = f.depth;
  do {
    each([&](Vec& s, int r, int v) { s += a[r * a_row] * load(b + v / kWide * panel + v % kWide * kLanes); });
    a += a_depth, b += b_stride;
  } while (--k);

  const ptrdiff_t stride = p.c_stride, corner = row * stride + column;
  if (p.init) {
    const float* init = p.init + row * p.init_stride + column;
    each([&](Vec& s, int r, int v) { s += load(init + r * p.init_stride + v * kLanes); });
  }
  if (p.t) each([&](Vec& s, int r, int v) { s += p.t[row + r] * load(p.drift + column + v * kLanes); });
  if (p.gate) each([&](Vec& s, int r, int v) { s *= load(p.gate + corner + r * stride + v * kLanes); });
  float* c = p.c + corner;
  each([&](Vec& s, int r, int v) { store(c + r * stride + v * kLanes, s); });
}

// Rows [begin, end), a multiple of kRows, in the widest tiles that fit the columns that are left.
template <int kRows, int kVectors>
HALTODE_NOINLINE void multiply_rows(const Product& p, const Factor& f, int begin, int end, int column, int columns) {
  for (; column + kVectors * kLanes <= columns; column += kVectors * kLanes) {
    for (int row = begin; row < end; row += kRows) multiply_tile<kRows, kVectors>(p, f, row, column);
  }
  if constexpr (kVectors > 1) {
    if (column < columns) multiply_rows<kRows, kVectors / 2>(p, f, begin, end, column, columns);
  }
}

// `columns` is padded, and the depth is not zero. Fewer rows take wider tiles, to keep enough
// independent sums in flight.
inline void multiply(const Product& p, const Factor& f, int rows, int columns) {
  const int whole = rows - rows % 6;
  if (whole) multiply_rows<6, kWide>(p, f, 0, whole, 0, columns);
  switch (rows - whole) {
    case 5: return multiply_rows<5, kWide>(p, f, whole, rows, 0, columns);
    case 4: return multiply_rows<4, kWide>(p, f, whole, rows, 0, columns);
    case 3: return multiply_rows<3, 4>(p, f, whole, rows, 0, columns);
    case 2: return multiply_rows<2, 4>(p, f, whole, rows, 0, columns);
    case 1: return multiply_rows<1, 8>(p, f, whole, rows, 0, columns);
  }
}

// With a depth of one to three, the tiles would spend their time on starting and finishing. This
// keeps B in registers instead, with t as one more term. `init` must be a single row.
template <int kTerms>
HALTODE_NOINLINE void multiply_shallow(const Product p, const Factor f, int rows, int columns) {
  const float* last = p.t ? p.t : p.a + (kTerms - 1) * p.a_depth;
  const ptrdiff_t last_stride = p.t ? 1 : p.a_row;
  for (int column = 0; column < columns; column += 2 * kLanes) {
    const int at[2] = {column, std::min(column + kLanes, columns - kLanes)};
    Vec b[kTerms][2], init[2];
    for (int v = 0; v < 2; ++v) {
      for (int k = 0; k < kTerms; ++k) b[k][v] = load(k < f.depth ? f.column(at[v]) + k * f.stride : p.drift + at[v]);
      init[v] = p.init ? load(p.init + at[v]) : Vec{};
    }
    for (int r = 0; r < rows; ++r) {
      Vec sums[2] = {init[0], init[1]};
      for (int k = 0; k < kTerms; ++k) {
        const float a = k < kTerms - 1 ? p.a[r * p.a_row + k * p.a_depth] : last[r * last_stride];
        for (int v = 0; v < 2; ++v) sums[v] += a * b[k][v];
      }
      for (int v = 0; v < 2; ++v) {
        const ptrdiff_t i = r * p.c_stride + at[v];
        store(p.c + i, p.gate ? sums[v] * load(p.gate + i) : sums[v]);
      }
    }
  }
}

// The dot products of rows `first` to `first` + 3 of A with each row of `b`. A's rows are padded,
// and its last stands in for those that it lacks.
template <int kColumns>
HALTODE_INLINE void four_dots(const float* a, ptrdiff_t a_row, int first, int rows, const Matrix& b, Quad* out) {
  const float* from[4];
  for (int r = 0; r < 4; ++r) from[r] = a + std::min(first + r, rows - 1) * a_row;
  Vec sums[kColumns][4] = {};
  int k = 0;
  do {
#pragma GCC unroll 4
    for (int r = 0; r < 4; ++r) {
#pragma GCC unroll 4
      for (int j = 0; j < kColumns; ++j) sums[j][r] += load(from[r] + k) * load(b[j] + k);
    }
  } while ((k += kLanes) < b.stride);
#pragma GCC unroll 4
  for (int j = 0; j < kColumns; ++j) out[j] = sums_of(sums[j]);
}

// With one to three columns, the tiles would spend their time on padding.
template <int kColumns>
HALTODE_NOINLINE void multiply_narrow(const Product p, const Matrix& transpose, int rows) {
  for (int first = 0; first < rows; first += 4) {
    Quad dots[kColumns];
    four_dots<kColumns>(p.a, p.a_row, first, rows, transpose, dots);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const int r = first + i;
      if (r == rows) return;
      Vec out{dots[0][i], kColumns > 1 ? dots[1 % kColumns][i] : 0, kColumns > 2 ? dots[2 % kColumns][i] : 0};
      if (p.init) out += load(p.init + r * p.init_stride);
      if (p.t) out += p.t[r] * load(p.drift);
      store(p.c + r * p.c_stride, p.gate ? out * load(p.gate + r * p.c_stride) : out);
    }
  }
}

// A constant B, stored as its product reads it.
class Packed {
 public:
  Packed() = default;

  // B[k][j] = source[k * k_stride + j * j_stride].
  HALTODE_NOINLINE Packed(const float* source, ptrdiff_t k_stride, ptrdiff_t j_stride, int depth, int columns)
      : depth_(depth), columns_(columns),
        data_(narrow() ? Matrix(columns, depth) : Matrix(int64_t{depth} * ((columns + kPanel - 1) / kPanel), kPanel)) {
    if (narrow()) {
      for (int j = 0; j < columns; ++j) {
        for (int k = 0; k < depth; ++k) data_[j][k] = source[k * k_stride + j * j_stride];
      }
      return;
    }
    float* out = data_[0];
    for (int first = 0; first < columns; first += kPanel) {
      const int count = std::min(kPanel, columns - first);
      for (int k = 0; k < depth; ++k, out += kPanel) {
        for (int j = 0; j < count; ++j) out[j] = source[k * k_stride + (first + j) * j_stride];
      }
    }
  }

  // The rows of A must be contiguous and padded.
  HALTODE_NOINLINE void multiply(const Product& p, int rows) const {
    switch (narrow() ? columns_ : 0) {
      case 1: return multiply_narrow<1>(p, data_, rows);
      case 2: return multiply_narrow<2>(p, data_, rows);
      case 3: return multiply_narrow<3>(p, data_, rows);
    }
    const Factor f{data_[0], kPanel, ptrdiff_t{depth_} * kPanel, depth_};
    switch (depth_ <= 3 && p.init_stride == 0 ? depth_ + (p.t != nullptr) : 0) {
      case 1: return multiply_shallow<1>(p, f, rows, padded(columns_));
      case 2: return multiply_shallow<2>(p, f, rows, padded(columns_));
      case 3: return multiply_shallow<3>(p, f, rows, padded(columns_));
      case 4: return multiply_shallow<4>(p, f, rows, padded(columns_));
    }
    ::multiply(p, f, rows, padded(columns_));
  }

 private:
  bool narrow() const { return columns_ <= 3 && depth_ > 3; }

  int depth_ = 0, columns_ = 0;
  Matrix data_;
};
