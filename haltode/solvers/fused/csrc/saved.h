// Between a step's polynomials and the states at all of its saved times, and the transpose of that.
//
// Rows have different numbers of saved times in a step, and each saved state lies together in
// memory. So here a lane's times come one after another, and vectors run along the entries.
#pragma once

#include "lanes.h"

// Some consecutive saved times of one row.
struct SavedRange {
  const double* keys;
  const int64_t* columns;
  Real* states;  // the row's, or their gradients: (saved times, state)
  int64_t count;
  double origin, length;

  // Where a time lies in the step.
  Real place(int64_t i) const { return (keys[i] - origin) / length; }
};

// Calls `body(v, first, count)` for each run of entries that a vector holds, in each of the tile's
// vectors that has one of the `lanes`.
template <class Body>
HALTODE_INLINE void for_squares(Entries entries, int size, Lanes lanes, Body body) {
  for (int v = 0; v < entries.vectors(); ++v) {
    if (!in_vector(lanes, v)) continue;
    for_entries(padded(size) / kWidth, [&](int block) {
      body(v, block * kWidth, std::min(size - block * kWidth, int{kWidth}));
    });
  }
}

// Writes the states of `range_of(lane)`, from polynomials that are laid out as kDense is.
template <int kTerms, class RangeOf>
HALTODE_INLINE void interpolate_saved(Entries dense, int terms, int size, Lanes lanes,
                                      RangeOf range_of) {
  for_squares(dense, size, lanes, [&](int v, int first, int count) {
    Vec squares[kTerms][kWidth];
    HALTODE_UNROLL
    for (int power = 0; power < kTerms; ++power) {
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) {
        squares[power][i] =
            i < count && power < terms ? dense[(first + i) * terms + power][v] : Vec{};
      }
      transpose(squares[power]);
    }
    for (int lane : each(in_vector(lanes, v))) {
      const SavedRange range = range_of(v * kWidth + lane);
      for (int64_t i = 0; i < range.count; ++i) {
        const Real theta = range.place(i);
        Vec y = squares[kTerms - 1][lane];
#pragma GCC unroll 8
        for (int power = kTerms - 2; power >= 0; --power) y = y * theta + squares[power][lane];
        store_first(range.states + range.columns[i] * size + first, y, count);
      }
    }
  });
}

// Sets kMoments from the gradients of `range_of(lane)`, whose places are at least `least`. The
// other lanes of a vector that has one of the `lanes` get zeros.
template <int kTerms, class RangeOf>
HALTODE_INLINE void take_moments(Entries moments, int size, Real least, Lanes lanes,
                                 RangeOf range_of) {
  for_squares(moments, size, lanes, [&](int v, int first, int count) {
    Vec squares[kTerms + 1][kWidth];
    for (int lane = 0; lane < kWidth; ++lane) {
      Vec sums[kTerms] = {}, largest{};
      const SavedRange range =
          lanes & only(v * kWidth + lane) ? range_of(v * kWidth + lane) : SavedRange{};
      for (int64_t i = range.count - 1; i >= 0; --i) {
        const Vec x = at_least(splat(range.place(i)), splat(least));
        const Real* const gradient = range.states + range.columns[i] * size + first;
        // The processor does not read ahead of masked loads, but it does of these.
        prefetch(reinterpret_cast<uintptr_t>(gradient));
        Vec term = load_first(gradient, count);
#pragma GCC unroll 8
        for (int power = 0; power < kTerms; ++power) {
          sums[power] += term;
          term *= x;
        }
        largest = at_least(largest, magnitude(sums[0]));
      }
#pragma GCC unroll 8
      for (int power = 0; power < kTerms; ++power) squares[power][lane] = sums[power];
      squares[kTerms][lane] = largest;
    }
    HALTODE_UNROLL
    for (int power = 0; power <= kTerms; ++power) {
      transpose(squares[power]);
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) {
        if (i < count) moments[power * size + first + i][v] = squares[power][i];
      }
    }
  });
}
