// Samples along the lanes of vectors.
//
// A worker has a tile of a few vectors, with one sample in each lane. Each entry of a sample's
// state is then one or more whole vectors, whatever the state's size, and no sum runs across lanes,
// so a sample's result cannot depend on its neighbours. On a GPU a tile has one lane.
#pragma once

#include "platform.h"

constexpr int kMostVectors = kMostLanes / kWidth;
constexpr Real kEpsilon = std::numeric_limits<Real>::epsilon();
constexpr Real kTiny = std::numeric_limits<Real>::min();
constexpr Real kNan = std::numeric_limits<Real>::quiet_NaN();
constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
constexpr double kEndless = std::numeric_limits<double>::infinity();

constexpr int padded(int count) { return (count + kWidth - 1) / kWidth * kWidth; }

HALTODE_INLINE Vec splat(Real x) { return x - Vec{}; }
HALTODE_INLINE Times splat_time(double t) { return t - Times{}; }
HALTODE_INLINE Real sign_of(Real x) { return (x > 0) - (x < 0); }
HALTODE_INLINE bool any(Mask mask) { return lanes_of(mask) != 0; }
HALTODE_INLINE Vec truth(Mask mask) { return mask ? splat(1) : Vec{}; }

// A set of a tile's lanes, as bits. `for (int lane : each(lanes))` visits them in order.
using Lanes = uint64_t;
constexpr Lanes only(int lane) { return Lanes{1} << lane; }
constexpr Lanes first_lanes(int count) { return count == 64 ? ~Lanes{0} : only(count) - 1; }

struct each {
  Lanes lanes;
  explicit each(Lanes lanes) : lanes(lanes) {}
  each begin() const { return *this; }
  each end() const { return each(0); }
  bool operator!=(each) const { return lanes != 0; }
  int operator*() const { return lowest(lanes); }
  void operator++() { lanes &= kMostLanes == 1 ? 0 : lanes - 1; }
};

// Those of the `lanes` that are in the tile's vector `v`.
HALTODE_INLINE Mask mask_of(Lanes lanes, int v) { return mask_from<Mask>(lanes >> v * kWidth); }
HALTODE_INLINE Lanes in_vector(Lanes lanes, int v) {
  return lanes >> v * kWidth & first_lanes(kWidth);
}

// One number for each lane, outside the frame.
template <class Number, class Vector>
struct ForEachLane {
  alignas(Vector) Number numbers[kMostLanes] = {};

  Number& operator[](int lane) { return numbers[lane]; }
  Number operator[](int lane) const { return numbers[lane]; }
  // The vector that begins at a lane.
  Vector& from(int lane) { return *reinterpret_cast<Vector*>(numbers + lane); }
};
using LaneValues = ForEachLane<Real, Vec>;
using LaneTimes = ForEachLane<double, Times>;

// Some consecutive entries of a frame.
struct Entries {
  Vec* data;
  int stride;

  int vectors() const { return kMostVectors == 1 ? 1 : stride; }
  Vec* operator[](ptrdiff_t entry) const { return data + entry * vectors(); }
  Entries from(ptrdiff_t entry) const { return {(*this)[entry], stride}; }
  Real* lanes(ptrdiff_t entry = 0) const { return reinterpret_cast<Real*>((*this)[entry]); }

  Real operator()(ptrdiff_t entry, int lane) const { return lanes(entry)[lane]; }
  void set(ptrdiff_t entry, int lane, Real value) const { put(lanes(entry)[lane], value); }

  // One of the first `count` entries, by an index that the compiler cannot know.
  HALTODE_INLINE Real pick(int entry, int count, int lane) const {
    if (kWidth > 1 || kWorkerThreads > 1) return (*this)(entry, lane);
    Real found = 0;
    HALTODE_UNROLL
    for (int i = 0; i < count; ++i) found = i == entry ? (*this)(i, lane) : found;
    return found;
  }

  // Sets the first entries of one lane, each to `value(entry)`.
  template <class Value>
  HALTODE_INLINE void set_each(int lane, int count, Value value) const {
    for_entries(count, [&](int i) { lanes(i)[lane] = value(i); });
  }

  // Between one lane and a plain array.
  HALTODE_INLINE void read_in(int lane, const Real* values, int count) const {
    set_each(lane, count, [&](int i) { return values[i]; });
  }
  HALTODE_INLINE void write_out(int lane, Real* values, int count) const {
    for_entries(count, [&](int i) { values[i] = lanes(i)[lane]; });
  }

  // Sets the first entries of all lanes, each vector to `value(entry, v)`.
  template <class Value>
  HALTODE_INLINE void set_all(int count, Value value) const {
    for_entries(count, [&](int i) {
      for (int v = 0; v < vectors(); ++v) (*this)[i][v] = value(i, v);
    });
  }

  HALTODE_NOINLINE void fill(int count, Real value) const {
    set_all(count, [value](int, int) { return splat(value); });
  }

  HALTODE_NOINLINE void assign(Entries source, int count, Lanes lanes) const {
    for (int v = 0; v < vectors(); ++v) {
      if (!in_vector(lanes, v)) continue;
      const Mask mask = mask_of(lanes, v);
      for_entries(count, [&](int i) { (*this)[i][v] = mask ? source[i][v] : (*this)[i][v]; });
    }
  }

  HALTODE_NOINLINE void add(Entries terms, int count, Lanes lanes) const {
    for (int v = 0; v < vectors(); ++v) {
      const Mask mask = mask_of(lanes, v);
      for_entries(count, [&](int i) { (*this)[i][v] += mask ? terms[i][v] : Vec{}; });
    }
  }

  // The lanes whose first entry passes a test.
  template <class Test>
  HALTODE_INLINE Lanes where(Test test) const {
    Lanes found = 0;
    for (int v = 0; v < vectors(); ++v) found |= lanes_of(test(data[v])) << v * kWidth;
    return found;
  }
  HALTODE_INLINE Lanes nonzero() const {
    return where([](Vec x) { return x != Real(0); });
  }

  // The lanes whose first `count` entries are all finite.
  HALTODE_NOINLINE Lanes finite(int count) const {
    Lanes found = 0;
    for (int v = 0; v < vectors(); ++v) {
      Vec nan{};
      for_entries(count, [&](int i) { nan += (*this)[i][v] * Real(0); });
      nan = across_worker(nan, [](Vec a, Vec b) { return a + b; });
      found |= lanes_of(nan == Real(0)) << v * kWidth;
    }
    return found;
  }
};

// Writes `count` entries to `array(lane)`, padded to whole vectors. It writes every lane of a
// vector that has one of the `lanes`, since a branch for each would often be mispredicted.
template <class Array>
HALTODE_INLINE void scatter(Entries source, int count, Lanes lanes, Array array) {
  for (int v = 0; v < source.vectors(); ++v) {
    if (!in_vector(lanes, v)) continue;
    for_entries(padded(count) / kWidth, [&](int block) {
      const int first = block * kWidth;
      Vec square[kWidth];
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) square[i] = source[first + i][v];
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) store_unaligned(array(v * kWidth + i) + first, square[i]);
    });
  }
}

// The reverse. It writes the padding too, for which a frame has room after these slots.
template <class Array>
HALTODE_INLINE void gather(Entries target, int count, Lanes lanes, Array array) {
  for (int v = 0; v < target.vectors(); ++v) {
    if (!in_vector(lanes, v)) continue;
    for_entries(padded(count) / kWidth, [&](int block) {
      const int first = block * kWidth;
      Vec square[kWidth];
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) square[i] = load_unaligned(array(v * kWidth + i) + first);
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) target[first + i][v] = square[i];
    });
  }
}
