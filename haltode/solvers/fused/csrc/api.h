// The kernel's C interface. native.py mirrors these structs field for field.
#pragma once

#include <cstdint>

#define HALTODE_EXPORT extern "C" __attribute__((visibility("default")))

enum Activation : int32_t { kIdentity, kTanh, kSilu, kSoftplus, kRelu, kGelu, kElu, kSigmoid };

// The values of haltode.Status.
enum Status : int64_t { kReachedEnd = 0, kEvent = 1, kMaxSteps = 2, kNonfinite = 4, kStepTooSmall = 5 };

struct LayerSpec {
  const float* weight;  // (outputs, inputs)
  const float* bias;    // (outputs), or null
  int32_t inputs, outputs, activation;
};

struct NetSpec {
  const LayerSpec* layers;
  int32_t depth;
  int32_t time_column;  // which input of the first layer is t, or -1
};

// A Runge-Kutta method whose last stage is f(t + h, y1), and the Gauss rule that goes with it.
struct MethodSpec {
  const double* c;        // (stages)
  const double* a;        // (stages, stages)
  const double* error;    // (stages), or null for a fixed step
  const double* dense;    // (degree, stages)
  const double* nodes;    // (node_count), strictly inside (0, 1)
  const double* weights;  // (node_count)
  const double* check;    // (node_count + 2), for 0, the nodes and 1; null for a fixed step
  int32_t order, stages, degree, node_count;
};

struct Options {
  double t_max, threshold, h_min;
  double rtol, atol, adjoint_floor, integral_tolerance;
  double dt, dt_max;  // dt is 0 when the first step is to be chosen
  double adjoint_rtol;
  int64_t max_steps;
  int32_t detach_time;
};

// What a row has at its stop, or the gradients of the loss in those.
struct Stops {
  float* x;           // (batch, dim)
  float* mean_field;  // (batch, dim): mean + (1 - A) x
  float* time;        // (batch)
};

// Solves every row. `counts` is (4, batch): status, steps, rejected, evaluations. If `tape` is not
// null it receives what the backward pass needs, to be released by haltode_free.
// Both passes return 0, 1 if some row failed, or -1 if memory ran out.
HALTODE_EXPORT int haltode_forward(const NetSpec* field, const NetSpec* halting,
                                   const MethodSpec* method, const Options* options,
                                   const float* x0, int64_t batch, const Stops* stops,
                                   int64_t* counts, int threads, void** tape);

// The three outputs must hold zeros. `grad_weights` has each layer's weight and then its bias, the
// field first. `status` (batch) stays 0 unless a row's adjoint fails.
HALTODE_EXPORT int haltode_backward(const void* tape, const Stops* upstream, float* grad_x0,
                                    float* grad_weights, int64_t* status, int threads);

HALTODE_EXPORT void haltode_free(void* tape);
