// A frame is the memory that a program works in, for one tile.
#pragma once

#include "lanes.h"

// The items of a `List`.
template <class T>
struct Items {
  const T* first;
  int count;

  const T& operator[](int i) const { return first[i]; }
};

struct Frame;
using RunRoutine = void (*)(const Frame& frame, int routine, Lanes lanes);

struct Frame {
  Entries entries;
  const Pass* pass;
  int64_t rows[kMostLanes] = {};  // of the batch, whose data the lanes have
#ifndef HALTODE_CUDA
  const RunRoutine* routines;  // for each, the interpreter or its own compiled code
  // Through this, compiled routines use the installed kernel's matrix products.
  void (*multiply)(const Real* weights, Entries x, Entries out, int rows, int columns, Lanes lanes);
#endif

#ifdef HALTODE_CONSTANT_PROGRAM  // The compiler then knows every size and every place.
  static const int32_t* integers() { return kProgram; }
#else
  const int32_t* integers() const { return pass->code.program; }
#endif
  const Program& program() const { return *reinterpret_cast<const Program*>(integers()); }

  template <class T = int32_t>
  Items<T> items(List list) const {
    return {reinterpret_cast<const T*>(integers() + list.first), list.count};
  }

  int lane_count() const { return entries.vectors() * kWidth; }
  Entries operator[](Slot slot) const { return entries.from(program().slots[slot]); }

  // Runs a routine. The other lanes may be left with anything, except where it heeds kMask.
  HALTODE_INLINE void run(int routine, Lanes lanes) const;

  HALTODE_INLINE void run_masked(int routine, Lanes lanes) const {
    set_flags(kMask, lanes);
    run(routine, lanes);
  }

  HALTODE_INLINE void set_flags(Slot slot, Lanes lanes) const {
    (*this)[slot].set_all(1, [lanes](int, int v) { return truth(mask_of(lanes, v)); });
  }

  // Gives the frame all that depends on no row.
  HALTODE_NOINLINE void set_up() const {
    const Solve& solve = pass->solve;
    bind_all(program().shared_bindings, solve.shared);
    bind_all(program().constant_bindings, pass->code.constants);
    (*this)[kRtol].fill(1, solve.settings.rtol);
    (*this)[kAdjointRtol].fill(1, solve.settings.adjoint_rtol);
    (*this)[kAdjointFloor].fill(1, solve.settings.adjoint_floor);
    (*this)[kIntegralTolerance].fill(1, solve.settings.integral_tolerance);
    (*this)[kAtol].set_all(program().atol_count, [&](int i, int) { return splat(solve.atol[i]); });
    run(kSetUp, first_lanes(lane_count()));
  }

  // Gives a lane the data of this row of the batch.
  HALTODE_INLINE void bind(int lane, int64_t row) {
    rows[lane] = row;
    const Items<Binding> bindings = items<Binding>(program().row_bindings);
    for_entries(bindings.count, [&](int i) {
      entries.lanes(bindings[i].entry)[lane] = row_data(row)[bindings[i].index];
    });
  }

  const Real* row_data(int64_t row) const {
    return pass->solve.row_data + row * program().row_columns;
  }

  const Real* table(LookupTable table, int lane) const {
    return (table.per_row ? row_data(rows[lane]) : pass->solve.shared) + table.offset;
  }

 private:
  HALTODE_INLINE void bind_all(List list, const Real* numbers) const {
    const Items<Binding> bindings = items<Binding>(list);
    for_entries(bindings.count, [&](int i) {
      for (int v = 0; v < entries.vectors(); ++v) {
        entries[bindings[i].entry][v] = splat(numbers[bindings[i].index]);
      }
    });
  }
};
