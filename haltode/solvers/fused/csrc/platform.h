// The arithmetic of a step is a program, which Python builds (see ../steps). These headers are the
// control flow around it, in one text for CPUs and for CUDA.
//
// A worker runs that control flow. It is one thread, or on a GPU it may be a warp. All the threads
// of a warp run it alike, each with its own copy of the worker's variables. What they share is the
// frame and the global memory, so they write those only through `put` and `for_entries`.
#pragma once

using Real = HALTODE_REAL;

#ifdef HALTODE_CUDA
#include "cuda/vectors.h"
#else
#include "cpu/vectors.h"
#endif

#include "interface.h"

// Calls body(0), ..., body(count - 1), of which none may read what another writes.
template <class Body>
HALTODE_INLINE void for_entries(int count, Body body) {
  sync_worker();
  HALTODE_UNROLL
  for (int i = thread_of_worker(); i < count; i += kWorkerThreads) body(i);
  sync_worker();
}

template <class T, class Value>
HALTODE_INLINE void put(T& place, Value value) {
  sync_worker();
  if (thread_of_worker() == 0) place = value;
  sync_worker();
}
