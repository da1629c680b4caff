// What goes before a program's emitted routines on a CPU. The installed kernel runs them.
#pragma once

#include "../instructions.h"

#define HALTODE_ROUTINE static HALTODE_OUTLINED
#define HALTODE_ENTRIES frame.entries.data
#define HALTODE_EACH_VECTOR _Pragma("GCC unroll 1") for (int v = 0; v < kVectors; ++v)

using FrameArgument = const Frame&;

extern "C" __attribute__((visibility("default"))) const RunRoutine haltode_routines[];
