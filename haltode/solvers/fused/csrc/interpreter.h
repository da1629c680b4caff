// Running a routine from its instructions. An instruction covers a run of entries in all of a
// tile's vectors, over which the cost of decoding it is spread.
#pragma once

#include "instructions.h"

// out = expression(a, b, c), for each of `count` entries.
template <Expression expression>
HALTODE_INLINE void apply(Vec* e, const Instruction& i, ptrdiff_t vectors) {
  auto at = [&](Run run) { return e + (run.first + thread_of_worker() * run.step) * vectors; };
  Vec* out = at(i.out);
  const Vec *a = at(i.a), *b = at(i.b), *c = at(i.c);
  int left = i.count - thread_of_worker();
  if (kWorkerThreads > 1 && left <= 0) return;
  // Most of a small model's instructions have one entry, and never need their steps.
  for (int v = 0; v < vectors; ++v) out[v] = expression(a[v], b[v], c[v]);
  const ptrdiff_t stride = vectors * kWorkerThreads;
  while ((left -= kWorkerThreads) > 0) {
    out += i.out.step * stride;
    a += i.a.step * stride;
    b += i.b.step * stride;
    c += i.c.step * stride;
    for (int v = 0; v < vectors; ++v) out[v] = expression(a[v], b[v], c[v]);
  }
}

template <Expression expression>
HALTODE_NOINLINE void apply_long(Entries entries, const Instruction i) {
  apply<expression>(entries.data, i, entries.vectors());
}

// out = a + b * (a sum of runs with constant weights), where b is one entry. The list c has, as a
// `Binding`, each run's first entry and the place of its weight.
template <int kVectors, int kEntries>
HALTODE_INLINE void combine(const Frame& frame, const Instruction& i, ptrdiff_t k) {
  constexpr int kSums = kVectors * kEntries;
  Vec* const e = frame.entries.data;
  const Items<Binding> terms = frame.items<Binding>({i.c.first, i.c.step});
  const Real* const weights = frame.pass->code.constants;
  Vec sums[kSums] = {};
  for (int term = 0; term < terms.count; ++term) {
    const Vec* run = e + (terms[term].entry + k) * kVectors;
    const Vec weight = splat(weights[terms[term].index]);
#pragma GCC unroll 8
    for (int s = 0; s < kSums; ++s) sums[s] += weight * run[s];
  }
  const Vec* const scale = e + ptrdiff_t{i.b.first} * kVectors;
#pragma GCC unroll 8
  for (int entry = 0; entry < kEntries; ++entry) {
    const Vec* base = e + (i.a.first + (k + entry) * i.a.step) * kVectors;
    Vec* out = e + (i.out.first + (k + entry) * i.out.step) * kVectors;
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) out[v] = scale[v] * sums[entry * kVectors + v] + base[v];
  }
}

// out = a polynomial at b, which is one entry. Its c.first coefficients lie together, from a on.
template <int kVectors, int kEntries>
HALTODE_INLINE void polynomial(const Frame& frame, const Instruction& i, ptrdiff_t k) {
  constexpr int kSums = kVectors * kEntries;
  Vec* const e = frame.entries.data;
  const ptrdiff_t step = ptrdiff_t{i.a.step} * kVectors;
  const Vec* const first = e + i.a.first * ptrdiff_t{kVectors} + k * step;
  const Vec* coefficient = first + (i.c.first - 1) * kVectors;
  Vec theta[kVectors], sums[kSums];
#pragma GCC unroll 8
  for (int v = 0; v < kVectors; ++v) theta[v] = e[i.b.first * ptrdiff_t{kVectors} + v];
#pragma GCC unroll 8
  for (int s = 0; s < kSums; ++s) sums[s] = coefficient[s / kVectors * step + s % kVectors];
  while (coefficient != first) {
    coefficient -= kVectors;
#pragma GCC unroll 8
    for (int s = 0; s < kSums; ++s) {
      sums[s] = sums[s] * theta[s % kVectors] + coefficient[s / kVectors * step + s % kVectors];
    }
  }
#pragma GCC unroll 8
  for (int s = 0; s < kSums; ++s) {
    e[(i.out.first + (k + s / kVectors) * i.out.step) * kVectors + s % kVectors] = sums[s];
  }
}

// So many entries have eight vectors, which is enough sums to keep the processor busy.
#define HALTODE_IN_BLOCKS(name)                                                                   \
  template <int kVectors>                                                                         \
  HALTODE_NOINLINE void name##_in_blocks(const Frame& frame, const Instruction i) {               \
    constexpr int kBlock = kWidth > 1 ? 8 / kVectors : 1;                                         \
    int k = thread_of_worker();                                                                   \
    for (; kBlock > 1 && k + kBlock <= i.count; k += kBlock) name<kVectors, kBlock>(frame, i, k); \
    for (; k < i.count; k += kWorkerThreads) name<kVectors, 1>(frame, i, k);                      \
  }
HALTODE_IN_BLOCKS(combine)
HALTODE_IN_BLOCKS(polynomial)

// Each operation ends with its own jump to the next, which the processor predicts far better than
// one jump for them all. It is static, or two libraries in a process might share its labels.
template <int kVectors>
static __attribute__((noinline)) void interpret(const Frame& frame, int routine, Lanes lanes) {
#define HALTODE_LABEL(name, expression) &&do_##name,
  static const void* const kLabels[] = {HALTODE_OPERATIONS(HALTODE_LABEL)};
  const List list = frame.items<List>(frame.program().routines)[routine];
  const Instruction* i = frame.items<Instruction>(list).first;
  const Instruction* const end = i + list.count;
  const Entries entries = frame.entries;
#define HALTODE_DISPATCH \
  sync_worker();         \
  if (i == end) return;  \
  goto* kLabels[i->operation];
#define HALTODE_CASE(name, ...) \
  do_##name : __VA_ARGS__;      \
  ++i;                          \
  HALTODE_DISPATCH
#define HALTODE_SHORT(name, expression) \
  HALTODE_CASE(name, apply<op_##name>(entries.data, *i, kVectors))
#define HALTODE_LONG(name, expression) HALTODE_CASE(name, apply_long<op_##name>(entries, *i))
#define HALTODE_REDUCTION(name, expression)                                     \
  HALTODE_CASE(name, reduce<kVectors, Operation::name, op_##name>(entries.data, \
                                                                  frame.pass->code.constants, *i))

  HALTODE_DISPATCH
  HALTODE_SHORT_OPERATIONS(HALTODE_SHORT)
  HALTODE_LONG_OPERATIONS(HALTODE_LONG)
  HALTODE_REDUCTIONS(HALTODE_REDUCTION)
  HALTODE_CASE(combine, combine_in_blocks<kVectors>(frame, *i))
  HALTODE_CASE(polynomial, polynomial_in_blocks<kVectors>(frame, *i))
  HALTODE_CASE(linear, linear(frame, entries, *i, lanes))
  HALTODE_CASE(lookup, lookup(frame, entries, *i, lanes))
  HALTODE_CASE(knot, knot(frame, entries, *i, lanes))
  HALTODE_CASE(factor, factor<false, kVectors>(frame, entries.data, *i))
  HALTODE_CASE(factor_complex, factor<true, kVectors>(frame, entries.data, *i))
  HALTODE_CASE(solve, solve<false, kVectors>(frame, entries.data, *i))
  HALTODE_CASE(solve_complex, solve<true, kVectors>(frame, entries.data, *i))
  HALTODE_CASE(call, interpret<kVectors>(frame, i->a.first, lanes))
}
