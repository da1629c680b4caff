// The kernel's C interface on a CPU, which native.py calls.
//
// The library is built once for each instruction set and each type of number, `Real`.
#pragma once

#include "../platform.h"

#define HALTODE_EXPORT extern "C" __attribute__((visibility("default")))

// A (batch, count) table whose rows are `stride` apart, which is 0 if they are all the same.
struct TimesSpec {
  const double* times;
  int64_t count, stride;
};

// The kernel copies all that this points to.
struct ProblemSpec {
  Settings settings;
  const Real* y0;              // (batch, the size of the first part of the state). Any others start at zero.
  const Real* const* tensors;  // those of `args`, (batch, size) each; and then those that the rows share
  const Real* each_atol;       // (state), or null to use `atol`
  const double* numbers;       // the Python numbers in the user's functions
  const double* method;        // as `Method` reads it
  const double *each_t0, *each_t1;  // (batch), or null to use `t0` or `t1`
  const Impulse* impulses;
  TimesSpec jumps;
  double t0, t1, atol;
};

// Some points at which to run one of a program's functions, and its pullback.
struct Points {
  int64_t count;
  const Real *shared, *row_data;  // as `Arguments` has them, with a row for each point
  const Real* inputs;             // (count, state + 2): the state, the item of an impulse, and the time
  const Real* cotangents;         // (count, results)
  Real* values;                   // (count, results)
  // The gradients of the sum of cotangents times values, shaped like their inputs. They must start as zeros.
  double* shared_gradient;
  Real *row_gradient, *input_gradient;
};

// A forward, backward or tangent pass, which works for a short while at each call of haltode_advance, so
// that Python can answer Ctrl-C in between.
class Pass;
enum Progress : int { kOutOfMemory = -1, kDone, kDoneWithFailures, kUnfinished };

// The names of the instructions, separated by spaces, in the order of their codes.
HALTODE_EXPORT const char* haltode_operations();

// Reads a program as encoding.py wrote it. This and the next four return null if memory runs out.
HALTODE_EXPORT void* haltode_load(const int32_t* code, const double* literals);

HALTODE_EXPORT void* haltode_problem(const void* program, const ProblemSpec* spec);

// `counts` is (7, batch): status, event, steps, rejected steps, evaluations, resets, and the bits of
// the double that is the step that each row would have tried next. The reset times come later.
HALTODE_EXPORT Pass* haltode_forward(const void* problem, const Request* request, const TimesSpec* saved,
                                     const Results* results, int64_t* counts, int threads);

// `tensors` are the gradients of the problem's. `status` (batch) is 0 except where a row's adjoint fails.
HALTODE_EXPORT Pass* haltode_backward(const Pass* forward, const Results* upstream, const Inputs* gradients,
                                      Real* const* tensors, int64_t* status, int threads);

// Forward mode. The tangents of the tensors came with the problem. `results` must start as zeros.
HALTODE_EXPORT Pass* haltode_tangent(const Pass* forward, const Results* results, const Inputs* tangents,
                                     int64_t* status, int threads);

HALTODE_EXPORT Progress haltode_advance(Pass* pass);

HALTODE_EXPORT Progress haltode_apply(const void* program, int function, const Points* points);

// After the forward pass: the most resets of any row, and then their times and events, padded.
HALTODE_EXPORT int64_t haltode_most_resets(const Pass* forward);
HALTODE_EXPORT void haltode_resets(const Pass* forward, Real* times, int64_t* events);

// How many vectors of rows each thread would work on at once.
HALTODE_EXPORT int haltode_tile_vectors(const void* program, int implicit, int64_t batch, int threads);

HALTODE_EXPORT void haltode_free_pass(Pass* pass);
HALTODE_EXPORT void haltode_free_problem(void* problem);
HALTODE_EXPORT void haltode_free_program(void* program);
