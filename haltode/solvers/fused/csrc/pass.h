// One evaluation of a net on several rows, and its derivatives.
#pragma once

#include "activations.h"
#include "net.h"

// The most rows in one evaluation.
constexpr int kPoints = 72;

class Pass {
 public:
  HALTODE_NOINLINE Pass(const Net& net, int capacity, bool differentiable) : net_(net), buffers_(net.size()) {
    for (size_t l = 0; l < net.size(); ++l) {
      buffers_[l].values = Matrix(capacity, net[l].outputs);
      if (!differentiable) continue;
      if (net[l].activation != kIdentity) buffers_[l].slopes = Matrix(capacity, net[l].outputs);
      buffers_[l].deltas = Matrix(capacity, net[l].outputs);
    }
  }

  // `x` and `t` must stay in place for as long as this evaluation is being differentiated. No
  // derivative needs the result of a last layer that is linear, so it is computed only if `wanted`.
  HALTODE_NOINLINE void forward(const float* x, int x_stride, const float* t, int rows, bool wanted) {
    x_ = x, x_stride_ = x_stride, t_ = t, rows_ = rows;
    for (size_t l = 0; l < net_.size(); ++l) {
      const Layer& layer = net_[l];
      const bool last = l + 1 == net_.size(), linear = layer.activation == kIdentity;
      if (last && linear && !wanted) return;
      Matrix& out = buffers_[l].values;
      layer.forward.multiply({input(l), input_stride(l), 1, out[0], out.stride, layer.offsets[0], 0, nullptr,
                              layer.timed() ? t : nullptr, layer.offsets[1]},
                             rows);
      if (linear) continue;
      if (layer.outputs == 1) {
        activate_column(l);
        continue;
      }
      activate_all(layer.activation, out[0], slopes(l), rows * out.stride);
      if (last) clear_padding();
    }
  }

  const float* output(int row) const { return buffers_.back().values[row]; }

  // Where to put the gradient in each row's output. `backward` may change it.
  Matrix& cotangent() { return buffers_.back().deltas; }

  // Finds the gradient before each activation. If `grad_x` is given, it receives the gradient in x,
  // or has that added to it.
  HALTODE_NOINLINE void backward(float* grad_x = nullptr, bool add = false) {
    if (const float* slope = slopes(net_.size() - 1)) {
      float* delta = cotangent()[0];
      const int n = rows_ * cotangent().stride;
      for (int i = 0; i < n; i += kLanes) store(delta + i, load(delta + i) * load(slope + i));
    }
    for (size_t l = net_.size() - 1; l > 0; --l) {
      Matrix &delta = buffers_[l].deltas, &out = buffers_[l - 1].deltas;
      net_[l].backward.multiply({delta[0], delta.stride, 1, out[0], out.stride, nullptr, 0, slopes(l - 1)}, rows_);
    }
    if (!grad_x) return;
    const Matrix& delta = buffers_[0].deltas;
    Product product{delta[0], delta.stride, 1, grad_x, x_stride_};
    if (add) product.init = grad_x, product.init_stride = x_stride_;
    net_[0].backward.multiply(product, rows_);
  }

  // After `backward`: adds each row's parameter gradient along the net's fixed direction to `out`.
  // A layer's gradient is the outer product of delta and input, so that takes two dot products.
  // `out` and `t` have room for whole fours.
  HALTODE_NOINLINE void add_along_direction(float* out) const {
    for (size_t l = 0; l < net_.size(); ++l) {
      const Layer& layer = net_[l];
      const Matrix& delta = buffers_[l].deltas;
      for (int first = 0; first < rows_; first += 4) {
        Quad left, right, t, total;
        four_dots<1>(delta[0], delta.stride, first, rows_, layer.left, &left);
        four_dots<1>(input(l), input_stride(l), first, rows_, layer.right, &right);
        std::memcpy(&t, t_ + first, sizeof t);
        std::memcpy(&total, out + first, sizeof total);
        total += left * (right + layer.right_time * t + 1.0f);
        std::memcpy(out + first, &total, sizeof total);
      }
    }
  }

  // Copies what `add_gradient` reads of some rows over others.
  HALTODE_NOINLINE void move(int from, int to, int rows) {
    for (Buffers& each : buffers_) {
      copy(each.values[to], each.values[from], rows * each.values.stride);
      copy(each.deltas[to], each.deltas[from], rows * each.deltas.stride);
    }
  }

  // After `backward`: adds the parameter gradients of the first `rows` rows.
  HALTODE_NOINLINE void add_gradient(int rows, LayerGradient* gradients) const {
    float ones_and_times[2][kPoints];
    for (int r = 0; r < rows; ++r) ones_and_times[0][r] = 1, ones_and_times[1][r] = t_[r];
    for (size_t l = 0; l < net_.size(); ++l) {
      const Layer& layer = net_[l];
      const Factor deltas{buffers_[l].deltas[0], buffers_[l].deltas.stride, kPanel, rows};
      const Factor inputs{input(l), input_stride(l), kPanel, rows};
      Matrix &weight = gradients[l].weight, &offsets = gradients[l].offsets;
      const bool transposed = gradients[l].transposed;
      const Factor& a = transposed ? inputs : deltas;
      multiply({a.b, 1, a.stride, weight[0], weight.stride, weight[0], weight.stride}, transposed ? deltas : inputs,
               transposed ? layer.inputs : layer.outputs, weight.stride);
      multiply({ones_and_times[0], kPoints, 1, offsets[0], offsets.stride, offsets[0], offsets.stride}, deltas,
               1 + layer.timed(), offsets.stride);
    }
  }

 private:
  struct Buffers {
    Matrix values, slopes, deltas;  // each (capacity, outputs), or empty if it is not needed
  };

  const float* input(size_t l) const { return l ? buffers_[l - 1].values[0] : x_; }
  int input_stride(size_t l) const { return l ? buffers_[l - 1].values.stride : x_stride_; }
  float* slopes(size_t l) { return buffers_[l].slopes.stride ? buffers_[l].slopes[0] : nullptr; }

  // A layer with one output, such as the rate, fills the lanes with its rows.
  void activate_column(size_t l) {
    float values[padded(kPoints)], derivatives[padded(kPoints)];
    float *out = buffers_[l].values[0], *slope = slopes(l);
    store(values + padded(rows_) - kLanes, Vec{});
    for (int r = 0; r < rows_; ++r) values[r] = out[r * kLanes];
    activate_all(net_[l].activation, values, slope ? derivatives : nullptr, padded(rows_));
    for (int r = 0; r < rows_; ++r) store(out + r * kLanes, Vec{values[r]});
    for (int r = 0; slope && r < rows_; ++r) store(slope + r * kLanes, Vec{derivatives[r]});
  }

  // The output's padding must stay zero, but not every activation maps zero to zero.
  void clear_padding() {
    Matrix& out = buffers_.back().values;
    const int last = out.stride - kLanes;
    Vec keep{};
    for (int lane = 0; lane < net_.back().outputs - last; ++lane) keep[lane] = 1;
    for (int r = 0; r < rows_; ++r) store(out[r] + last, load(out[r] + last) * keep);
  }

  const Net& net_;
  std::vector<Buffers> buffers_;
  const float *x_ = nullptr, *t_ = nullptr;
  int x_stride_ = 0, rows_ = 0;
};
