// Products of a shared matrix with each lane's vector, and the gradient of that matrix.
#pragma once

#include "../lanes.h"

// A matrix is stored in panels of rows, each with its biases and then its columns, in the order in
// which `multiply` reads them. AVX-512 has 32 registers, and the others 16.
constexpr int kTallestPanel = kVectorBytes == 64 ? 16 : 8;

constexpr int panel_height(int rows_left) {
  int height = kTallestPanel;
  while (height > rows_left) height /= 2;
  return height;
}

// Puts a matrix's biases and columns into that order.
template <class T>
void sort_into_panels(const T* by_column, T* out, int rows, int columns) {
  for (int first = 0, height; first < rows; first += height) {
    height = panel_height(rows - first);
    for (ptrdiff_t k = 0; k <= columns; ++k)
      out = std::copy_n(by_column + k * rows + first, height, out);
  }
}

// One panel times one vector of lanes. A short panel splits its sums by column, so that enough of
// them are in flight. `step` is the distance between entries.
template <int kRows>
HALTODE_INLINE void multiply_panel(const Real* w, const Vec* x, Vec* out, int columns,
                                   ptrdiff_t step) {
  constexpr int kSplit = std::max(1, 8 / kRows);
  Vec sums[kSplit][kRows] = {};
#pragma GCC unroll 16
  for (int r = 0; r < kRows; ++r) sums[0][r] = splat(w[r]);
  w += kRows;
  auto add_column = [&](Vec(&part)[kRows]) __attribute__((always_inline)) {
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r) part[r] += w[r] * *x;
    w += kRows;
    x += step;
  };
  for (; columns >= kSplit; columns -= kSplit) {
#pragma GCC unroll 8
    for (int s = 0; s < kSplit; ++s) add_column(sums[s]);
  }
  for (; kSplit > 1 && columns > 0; --columns) add_column(sums[0]);
#pragma GCC unroll 16
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int s = 1; s < kSplit; ++s) sums[0][r] += sums[s][r];
    *out = sums[0][r];
    out += step;
    asm("" : "+r"(out));  // Otherwise every row's address is worked out beforehand, and spilled.
  }
}

// One of the tallest panels times two vectors, half of its rows at a time. That takes fewer loads
// for each product, and the sums are in the same order as in `multiply_panel`.
HALTODE_INLINE void multiply_pair(const Real* panel, const Vec* x, Vec* out, int columns,
                                  ptrdiff_t step) {
  constexpr int kRows = kTallestPanel / 2;
  for (const Real* half = panel; half < panel + kTallestPanel; half += kRows) {
    Vec sums[kRows][2];
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) sums[r][0] = sums[r][1] = splat(half[r]);
    const Real *w = half + kTallestPanel, *end = w + ptrdiff_t{columns} * kTallestPanel;
#pragma GCC unroll 2
    for (const Vec* pair = x; w != end; w += kTallestPanel, pair += step) {
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        sums[r][0] += w[r] * pair[0];
        sums[r][1] += w[r] * pair[1];
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r, out += step) {
      out[0] = sums[r][0];
      out[1] = sums[r][1];
    }
  }
}

// `kPanels` of the tallest panels times one lane, with the rows along the vectors. Each sum is
// taken in the same order as in `multiply_panel`, so the result has the same bits.
template <int kPanels>
HALTODE_INLINE void multiply_lane(const Real* w, Entries x, Entries out, int columns, int lane) {
  constexpr int kHeight = kTallestPanel / kWidth, kSums = kPanels * kHeight;
  const Vec* column = reinterpret_cast<const Vec*>(w);
  auto place = [panel = kHeight * (columns + ptrdiff_t{1})](int s) {
    return s / kHeight * panel + s % kHeight;
  };
  Vec sums[kSums];
  for (int s = 0; s < kSums; ++s) sums[s] = column[place(s)];
  for (int k = 0; k < columns; ++k) {
    column += kHeight;
    for (int s = 0; s < kSums; ++s) sums[s] += column[place(s)] * x(k, lane);
  }
  Real results[kSums * kWidth];
  std::memcpy(results, sums, sizeof sums);
  out.read_in(lane, results, kSums * kWidth);
}

// Only the results of the `lanes` are sure to be written.
template <int kRows = kTallestPanel>
HALTODE_NOINLINE void multiply(const Real* w, Entries x, Entries out, int rows, int columns,
                               Lanes lanes) {
  const int panels = rows / kRows;
  const ptrdiff_t panel = kRows * (columns + ptrdiff_t{1});
  const int few = panels >= 4 && columns >= 16
                      ? kWidth / 2
                      : kWidth / 8;  // So many lanes are quicker one by one.
  auto count = [&](int v) { return v < x.stride ? how_many(in_vector(lanes, v)) : 0; };
  for (int v = 0; panels > 0 && v < x.stride; ++v) {
    if (kRows == kTallestPanel && count(v) > few && count(v + 1) > few) {
      for (int p = 0; p < panels; ++p)
        multiply_pair(w + p * panel, x.data + v, out[p * kRows] + v, columns, x.stride);
      ++v;
    } else if (kRows == kTallestPanel && count(v) <= few) {
      for (int lane : each(in_vector(lanes, v) << v * kWidth)) {
        int p = 0;
        for (; p + 4 <= panels; p += 4)
          multiply_lane<4>(w + p * panel, x, out.from(p * kRows), columns, lane);
        for (; p < panels; ++p)
          multiply_lane<1>(w + p * panel, x, out.from(p * kRows), columns, lane);
      }
    } else if (count(v) > 0) {
      for (int p = 0; p < panels; ++p)
        multiply_panel<kRows>(w + p * panel, x.data + v, out[p * kRows] + v, columns, x.stride);
    }
  }
  if constexpr (kRows > 1) {
    if (rows % kRows)
      multiply<kRows / 2>(w + panels * panel, x, out.from(panels * kRows), rows % kRows, columns,
                          lanes);
  }
}

// A sum of outer products over points: C[r][j] += the sum over p of A[r][p] B[p][j].
struct OuterSum {
  Vec* c;         // (rows, width)
  const Real* a;  // (blocks, block_rows, lanes), of which each block has `rows` in use
  const Vec* b;   // (blocks, lanes, width)
  int rows, width, lanes, blocks, block_rows;
  Lanes wanted;  // A point is one of these lanes in some block.

  // A tile of kRows x kVectors sums stays in registers while the points go by.
  template <int kRows, int kVectors>
  HALTODE_INLINE void add_tile(int row, int column) const {
    Vec sums[kRows][kVectors] = {};
    auto each_sum = [&](auto work) __attribute__((always_inline)) {
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) work(sums[r][v], r, v);
      }
    };
    const ptrdiff_t stride = lanes, step = width;
    for (ptrdiff_t block = 0; block < blocks; ++block) {
      const Real* lefts = a + (block * block_rows + row) * stride;
      const Vec* rights = b + block * stride * step + column;
      for (int lane : each(wanted)) {
        const Real* left = lefts + lane;
        const Vec* right = rights + lane * step;
        each_sum([&](Vec& sum, int r, int v) { sum += left[r * stride] * right[v]; });
      }
    }
    Vec* corner = c + row * step + column;
    each_sum([&](Vec& sum, int r, int v) { corner[r * step + v] += sum; });
  }

  template <int kVectors = (kVectorBytes == 64 ? 4 : 2)>
  HALTODE_NOINLINE void add(int column = 0) const {
    constexpr int kRows = kVectors == 1 ? 8 : 6;
    for (; column + kVectors <= width; column += kVectors) {
      int row = 0;
      for (; row + kRows <= rows; row += kRows) add_tile<kRows, kVectors>(row, column);
      for (; row + 4 <= rows; row += 4) add_tile<4, kVectors>(row, column);
      for (; row + 2 <= rows; row += 2) add_tile<2, kVectors>(row, column);
      if (row < rows) add_tile<1, kVectors>(row, column);
    }
    if constexpr (kVectors > 1) add<kVectors / 2>(column);
  }
};
