// The record of the forward pass that the later passes read.
#pragma once

#include "lanes.h"

#ifdef HALTODE_CUDA
#include "cuda/resources.h"
#else
#include "cpu/resources.h"
#endif

// An accepted step, followed in memory by the numbers of kRecorded. It ends where the next starts.
// Rows that keep in step share one for each vector of lanes, and its numbers are whole vectors.
struct Step {
  const Step* previous;      // within its segment
  mutable const Step* next;  // which only a tangent pass fills in
  double start;
};

// A stretch of one row's path between resets, impulses or jumps.
struct Segment {
  const Segment* previous;
  mutable const Segment* next;  // which only a tangent pass fills in
  const Step* last_step;
  double start, stop;
  double last_end;        // of its last step, which may be past an event
  int64_t first_save;     // the first of the row's saved times that belongs to it
  int64_t jump;           // the place of the jump that is its limit, or -1 if that is t1
  Real earliest, latest;  // that the field may see
  Real event_slope;       // dg/dt along the path, at the stop
  int32_t event;          // that stopped it short of its limit, or -1
  char lane;              // of its numbers, in steps that it shares
  bool reaches_limit;     // with its last step

  // If the solve has events or impulses, or wants gradients in times, these follow it in memory.
  // Each has room for the state and the time.
  enum Detail {
    kStartVelocity,
    kStartOffset,
    kStopVelocity,
    kStopState,
    kStateBeforeChange,
    kDetails
  };
};

struct Reset {
  const Reset* previous;
  int64_t event;
  double t;
};

// The numbers that follow a record.
template <class Record>
HALTODE_INLINE Real* numbers_of(const Record* record) {
  return reinterpret_cast<Real*>(const_cast<Record*>(record) + 1);
}

// Where records go in an arena, each a T and then so many numbers, padded to whole vectors. The
// padding of fewer numbers than a vector holds may be the next record's T.
template <class T>
struct RecordSize {
  size_t alignment, bytes;

  explicit RecordSize(int numbers) : alignment(std::max(numbers >= kWidth ? kVectorBytes : 0, 8)) {
    const size_t own = numbers * sizeof(Real), padded_bytes = padded(numbers) * sizeof(Real);
    bytes = numbers < kWidth ? std::max(sizeof(T) + own, padded_bytes) : sizeof(T) + padded_bytes;
    bytes = (bytes + alignment - 1) & -alignment;
  }

  // The first of so many. There is room for one more, which will be overwritten.
  HALTODE_INLINE T* take(Arena& arena, int count = 1) const {
    return reinterpret_cast<T*>(arena.take(count * bytes, bytes + sizeof(T), sizeof(T), alignment));
  }

  // Writes a record for each of these lanes: `header(lane)`, and then its numbers.
  template <class Header>
  HALTODE_INLINE void write(Arena& arena, Entries source, int count, Lanes lanes,
                            Header header) const {
    char* next = reinterpret_cast<char*>(take(arena, how_many(lanes)));
    Real* numbers[kMostLanes];
    Real* const spare = numbers_of(reinterpret_cast<T*>(next + how_many(lanes) * bytes));
    for (int lane = 0; lane < source.vectors() * kWidth; ++lane) numbers[lane] = spare;
    for (int lane : each(lanes)) {
      prefetch(reinterpret_cast<uintptr_t>(next) + kMostLanes * bytes);
      if (bytes > 64) prefetch(reinterpret_cast<uintptr_t>(next) + kMostLanes * bytes + 64);
      numbers[lane] = numbers_of(reinterpret_cast<T*>(std::exchange(next, next + bytes)));
    }
    scatter(source, count, lanes, [&](int lane) { return numbers[lane]; });
    for (int lane : each(lanes)) header(lane, reinterpret_cast<T*>(numbers[lane]) - 1);
  }
};

// A row's resets, padded to `most`.
HALTODE_INLINE void write_resets(const Path& path, int64_t most, Real* times, int64_t* events) {
  const Reset* reset = path.last_reset;
  for (int64_t i = most - 1; i >= 0; --i) {
    const bool exists = i < path.resets;
    times[i] = exists ? Real(reset->t) : kNan;
    events[i] = exists ? reset->event : -1;
    if (exists) reset = reset->previous;
  }
}
