// The instructions that emitted code calls as the interpreter does. `kVectors` is a tile's width.
#pragma once

#include "frame.h"
#include "lu.h"
#include "operations.h"

using Expression = Vec (*)(const Vec&, const Vec&, const Vec&);

// out = c, with each of `count` pairs of a and b taken into it.
template <int kVectors, Operation kOperation, Expression take_in>
HALTODE_INLINE void reduce(Vec* e, const Real* constants, const Instruction& i) {
  auto with = [&](ptrdiff_t k, int v, Vec so_far) __attribute__((always_inline)) {
    const ptrdiff_t b = i.b.first + k * i.b.step;
    const Vec second = kOperation == Operation::project ? splat(constants[b]) : e[b * kVectors + v];
    return take_in(e[(i.a.first + k * i.a.step) * kVectors + v], second, so_far);
  };
  auto join = [](Vec a, Vec b) {
    return kOperation == Operation::largest ? at_least(a, b) : a + b;
  };
  Vec results[kVectors];
  for (int v = 0; v < kVectors; ++v) {
    results[v] = thread_of_worker() == 0 ? e[i.c.first * kVectors + v] : Vec{};
  }
  int k = thread_of_worker();
  // A long sum is taken in four parts, which are in flight together.
  if (kWidth > 1 && i.count >= 8) {
    k = i.count & -4;
    for (int v = 0; v < kVectors; ++v) {
      Vec parts[4] = {results[v]};
      for (int first = 0; first < k; first += 4) {
#pragma GCC unroll 4
        for (int p = 0; p < 4; ++p) parts[p] = with(first + p, v, parts[p]);
      }
      results[v] = join(join(parts[0], parts[1]), join(parts[2], parts[3]));
    }
  }
  HALTODE_UNROLL
  for (; k < i.count; k += kWorkerThreads) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) results[v] = with(k, v, results[v]);
  }
#pragma GCC unroll 8
  for (int v = 0; v < kVectors; ++v)
    put(e[i.out.first * kVectors + v], across_worker(results[v], join));
}

// One copy serves all of emitted code's long reductions, unless the frame is in registers.
template <int kVectors, Operation kOperation, Expression take_in>
HALTODE_OUTLINED void reduce_long(Vec* e, const Real* constants, const Instruction i) {
  reduce<kVectors, kOperation, take_in>(e, constants, i);
}

// The matrix at b.first among the weights, with b.step columns, times the entries from a.
HALTODE_INLINE void linear(const Frame& frame, Entries entries, const Instruction& i,
                           [[maybe_unused]] Lanes lanes) {
  const Real* weights = frame.pass->code.weights + i.b.first;
  const Entries x = entries.from(i.a.first), out = entries.from(i.out.first);
#ifdef HALTODE_CUDA
  // The biases come first, and then each column, so a warp reads consecutive numbers.
  for_entries(i.count, [&](int row) {
    Real sum = weights[row];
    HALTODE_UNROLL
    for (int k = 0; k < i.b.step; ++k) sum += weights[(k + 1) * i.count + row] * x(k, 0);
    *out[row] = sum;
  });
#else
  frame.multiply(weights, x, out, i.count, i.b.step, lanes);
#endif
}

// The element b of the item a in the table c; or NaN if there is no such item.
HALTODE_NOINLINE inline void lookup(const Frame& frame, Entries entries, const Instruction& i,
                                    Lanes lanes) {
  const LookupTable table = frame.items<LookupTable>({i.c.first, 1})[0];
  for (int lane : each(lanes)) {
    const Real* items = frame.table(table, lane) + i.b.first;
    entries.from(i.out.first).set_each(lane, i.count, [&](int k) {
      const Real item = entries(i.a.first + k * i.a.step, lane);
      const bool exists = item >= 0 && item < table.length;
      return exists ? items[int64_t(item) * table.stride + k * i.b.step] : kNan;
    });
  }
}

// The index of the last knot in the table c that is not after a. Of repeats at the end, the first.
HALTODE_NOINLINE inline void knot(const Frame& frame, Entries entries, const Instruction& i,
                                  Lanes lanes) {
  const LookupTable table = frame.items<LookupTable>({i.c.first, 1})[0];
  for (int lane : each(lanes)) {
    const Real* knots = frame.table(table, lane);
    const Real last = knots[table.length - 1];
    entries.from(i.out.first).set_each(lane, i.count, [&](int k) {
      const Real time = entries(i.a.first + k * i.a.step, lane);
      int found = 0;
      for (int left = table.length; left > 1; left -= left / 2) {
        const int probe = found + left / 2;
        found = (knots[probe] <= time) & (knots[probe - 1] < last) ? probe : found;
      }
      return found;
    });
  }
}
