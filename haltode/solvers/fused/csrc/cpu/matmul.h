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

// `kPanels` of the tallest panels times a few lanes, with the rows along the vectors. Each sum is
// taken in the same order as in `multiply_panel`, so the result has the same bits.
template <int kPanels, int kLanes>
HALTODE_INLINE void multiply_lanes(const Real* w, Entries x, Entries out, int columns,
                                   const int* lanes) {
  constexpr int kHeight = kTallestPanel / kWidth, kSums = kPanels * kHeight;
  const Vec* column = reinterpret_cast<const Vec*>(w);
  const ptrdiff_t panel = kHeight * (columns + ptrdiff_t{1});
  auto place = [panel](int s) { return s / kHeight * panel + s % kHeight; };
  Vec sums[kLanes][kSums];
#pragma GCC unroll 16
  for (int s = 0; s < kLanes * kSums; ++s) sums[s / kSums][s % kSums] = column[place(s % kSums)];
  for (int k = 0; k < columns; ++k) {
    column += kHeight;
#pragma GCC unroll 16
    for (int s = 0; s < kLanes * kSums; ++s) {
      sums[s / kSums][s % kSums] += column[place(s % kSums)] * x(k, lanes[s / kSums]);
    }
  }
  Real results[kLanes][kSums * kWidth];
#pragma GCC unroll 16
  for (int s = 0; s < kLanes * kSums; ++s)
    store_unaligned(results[0] + s * kWidth, sums[s / kSums][s % kSums]);
  for (int i = 0; i < kLanes; ++i) out.read_in(lanes[i], results[i], kSums * kWidth);
}

// All the tallest panels times some lanes, two at a time so that enough sums are in flight.
HALTODE_NOINLINE inline void multiply_by_lane(const Real* w, Entries x, Entries out, int panels,
                                              int columns, Lanes wanted) {
  constexpr int kPanels = std::max(4 * kWidth / kTallestPanel, 1);
  const ptrdiff_t panel = kTallestPanel * (columns + ptrdiff_t{1});
  int lanes[kMostLanes], count = 0;
  for (int lane : each(wanted)) lanes[count++] = lane;
  auto each_panel = [&](auto few, const int* own) __attribute__((always_inline)) {
    int p = 0;
    for (; p + kPanels <= panels; p += kPanels) {
      multiply_lanes<kPanels, few()>(w + p * panel, x, out.from(p * kTallestPanel), columns, own);
    }
    for (; p < panels; ++p)
      multiply_lanes<1, few()>(w + p * panel, x, out.from(p * kTallestPanel), columns, own);
  };
  for (int i = 0; i + 1 < count; i += 2) each_panel(std::integral_constant<int, 2>{}, lanes + i);
  if (count % 2) each_panel(std::integral_constant<int, 1>{}, lanes + count - 1);
}

// Only the results of the `lanes` are sure to be written.
template <int kRows = kTallestPanel>
HALTODE_NOINLINE void multiply(const Real* w, Entries x, Entries out, int rows, int columns,
                               Lanes lanes) {
  const int panels = rows / kRows;
  const ptrdiff_t panel = kRows * (columns + ptrdiff_t{1});
  // So many of a vector's lanes are quicker one by one.
  const int few = kRows < kTallestPanel          ? 0
                  : panels >= 4 && columns >= 32 ? kWidth * 5 / 8
                  : columns >= 16                ? kWidth / 4
                                                 : kWidth / 8;
  auto count = [&](int v) { return v < x.stride ? how_many(in_vector(lanes, v)) : 0; };
  Lanes by_lane = 0;
  for (int v = 0; panels > 0 && v < x.stride; ++v) {
    if (count(v) <= few) {
      by_lane |= in_vector(lanes, v) << v * kWidth;
    } else if (kRows == kTallestPanel && count(v + 1) > few) {
      for (int p = 0; p < panels; ++p)
        multiply_pair(w + p * panel, x.data + v, out[p * kRows] + v, columns, x.stride);
      ++v;
    } else {
      for (int p = 0; p < panels; ++p)
        multiply_panel<kRows>(w + p * panel, x.data + v, out[p * kRows] + v, columns, x.stride);
    }
  }
  if (by_lane) multiply_by_lane(w, x, out, panels, columns, by_lane);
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
