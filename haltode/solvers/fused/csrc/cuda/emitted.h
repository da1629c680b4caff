// What goes before a program's emitted routines on a GPU.
#pragma once

#include "../instructions.h"

constexpr int kVectors = 1;
#define HALTODE_EACH_VECTOR if (constexpr int v = 0; true)

#define HALTODE_ROUTINE static HALTODE_OUTLINED

#if HALTODE_WORKER_THREADS == 1
// A lone thread's frame is a local array. With every routine inlined, that becomes registers.
#define HALTODE_ENTRIES frame.entries.data
#else
#ifdef __CUDACC_RTC__
extern __shared__ Real shared_frame[];  // Each launch says how large.
#endif
#define HALTODE_ENTRIES shared_frame
#endif

// A reference would force the whole tile out of the registers, to have an address.
using FrameArgument = const Frame;
