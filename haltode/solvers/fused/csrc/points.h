// The derivatives that an adjoint needs, at some points on the tape.
//
// No derivative depends on A or on the mean, so their adjoints a_A and a_mean are constants, and
// only the adjoint a of x is solved. In reversed time, with rate = h(x) + h_min:
//
//     da/ds = a . df/dx + (a_A + a_mean . x) dh/dx + rate a_mean
//
// and the parameter gradient is the integral of a . df/dp + (a_A + a_mean . x) dh/dp. A plain ODE
// has only the terms in f.
#pragma once

#include "pass.h"
#include "problem.h"

// A row's a_A and a_mean.
struct Constants {
  float mass;
  const float* mean;
};

class Points {
 public:
  Points(const Problem& problem, Gradient& gradient)
      : problem_(problem), gradient_(gradient), halts_(problem.halts()), width_(problem.width), x_(kPoints, width_),
        field_(problem.field, kPoints, true), halting_(problem.halting, kPoints, true) {}

  void place(int point, const Step& step, double t) {
    step.read(x_[point], step.powers(), problem_.method.degree, width_, t);
    times_[point] = t;
  }

  // Runs the nets at the first `count` points. f itself is computed only if it is `wanted`.
  void evaluate(int count, bool wanted = false) {
    count_ = count;
    field_.forward(x_[0], width_, times_, count, wanted);
    if (halts_) halting_.forward(x_[0], width_, times_, count, true);
  }

  Pass& field() { return field_; }
  const float* x(int point) const { return x_[point]; }
  const float* velocity(int point) const { return field_.output(point); }
  float rate(int point) const { return halting_.output(point)[0] + float(problem_.task.h_min); }

  // Where to put a before calling `slopes` or `weigh`, which may change it.
  float* adjoint(int point) { return field_.cotangent()[point]; }

  // da/ds at each point, into the rows of `out`.
  HALTODE_NOINLINE void slopes(const Constants* constants, float* out) {
    if (halts_) {
      for (int point = 0; point < count_; ++point) {
        scale(out + ptrdiff_t{point} * width_, rate(point), constants[point].mean, width_);
        seed_halting(point, constants[point], 1);
      }
      halting_.backward(out, true);
    }
    field_.backward(out, halts_);
  }

  // Makes a point a node of a quadrature rule, for `differentiate`.
  void weigh(int point, const Constants& constants, float weight) {
    scale(adjoint(point), weight, adjoint(point), width_);
    if (halts_) seed_halting(point, constants, weight);
  }

  void differentiate() {
    field_.backward();
    if (halts_) halting_.backward();
  }

  // After `slopes` or `differentiate`: each point's term along a fixed direction in the parameters.
  const float* along_direction() {
    std::fill_n(along_, (count_ + 3) / 4 * 4, 0.0f);
    field_.add_along_direction(along_);
    halting_.add_along_direction(along_);
    return along_;
  }

  // After `differentiate`: puts some points in the place of others, whose terms are not wanted.
  void move(int from, int to, int count) {
    if (from == to) return;
    copy(x_[to], x_[from], count * width_);
    std::copy_n(times_ + from, count, times_ + to);
    field_.move(from, to, count), halting_.move(from, to, count);
  }

  // After `differentiate`: adds the terms of the first `count` points to the gradient.
  void add_gradient(int count) {
    field_.add_gradient(count, gradient_.layers.data());
    if (halts_) halting_.add_gradient(count, gradient_.layers.data() + problem_.field.size());
  }

 private:
  void seed_halting(int point, const Constants& constants, float weight) {
    store(halting_.cotangent()[point], Vec{weight * (constants.mass + dot(constants.mean, x_[point], width_))});
  }

  const Problem& problem_;
  Gradient& gradient_;
  const bool halts_;
  const int width_;

  int count_ = 0;
  float times_[kPoints] = {}, along_[kPoints];
  Matrix x_;
  Pass field_, halting_;
};
