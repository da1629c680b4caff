// A stack of linear layers and activations: its packed weights, and one evaluation of it.
#pragma once

#include <random>

#include "activations.h"
#include "api.h"
#include "matmul.h"

struct Layer {
  int inputs, outputs;  // without the time input, which acts as a second bias
  int32_t activation;
  int time_column;
  Matrix by_input;   // (inputs, outputs), for the forward product
  Matrix by_output;  // (outputs, inputs), for the backward product
  Matrix offsets;    // rows: the bias, and the weights of t

  // A fixed direction in this layer's parameters, of rank one: left (right, right_time, 1).
  Matrix left, right;
  float right_time;

  Layer(const LayerSpec& spec, int time_column, std::minstd_rand& random)
      : inputs(spec.inputs - (time_column >= 0)), outputs(spec.outputs),
        activation(spec.activation), time_column(time_column), by_input(inputs, outputs),
        by_output(outputs, inputs), offsets(2, outputs), left(1, outputs), right(1, inputs) {
    for (int o = 0; o < outputs; ++o) {
      const float* row = spec.weight + int64_t{o} * spec.inputs;
      for (int i = 0; i < inputs; ++i) by_input[i][o] = by_output[o][i] = row[column(i)];
      if (spec.bias) offsets[0][o] = spec.bias[o];
      if (time_column >= 0) offsets[1][o] = row[time_column];
    }
    // Random signs, and sizes from 0.5 to 1.5: none vanishes, and no two cancel.
    auto draw = [&] {
      const float v = 2.0 * random() / std::minstd_rand::modulus - 1;
      return v + (v < 0 ? -0.5f : 0.5f);
    };
    std::generate_n(left[0], outputs, draw);
    std::generate_n(right[0], inputs, draw);
    right_time = time_column >= 0 ? draw() : 0;
  }

  // Where input i is in the user's weight matrix.
  int column(int i) const { return i + (time_column >= 0 && i >= time_column); }
};

using Net = std::vector<Layer>;

inline Net pack(const NetSpec& spec, std::minstd_rand& random) {
  Net net;
  for (int l = 0; l < spec.depth; ++l) net.emplace_back(spec.layers[l], l ? -1 : spec.time_column, random);
  return net;
}

// One thread's share of the gradient in a net's parameters, in the layout of Layer.
struct NetGradient {
  std::vector<Matrix> by_output, offsets;

  explicit NetGradient(const Net& net) {
    for (const Layer& layer : net) {
      by_output.emplace_back(layer.outputs, layer.inputs);
      offsets.emplace_back(2, layer.outputs);
    }
  }

  // Adds to `out` in the user's layout, and returns the end of what it wrote.
  float* add_to(const Net& net, float* out) const {
    for (size_t l = 0; l < net.size(); ++l) {
      const Layer& layer = net[l];
      for (int o = 0; o < layer.outputs; ++o) {
        for (int i = 0; i < layer.inputs; ++i) out[layer.column(i)] += by_output[l][o][i];
        if (layer.time_column >= 0) out[layer.time_column] += offsets[l][1][o];
        out += layer.inputs + (layer.time_column >= 0);
      }
      for (int o = 0; o < layer.outputs; ++o) *out++ += offsets[l][0][o];
    }
    return out;
  }
};

// The buffers for evaluating a net on up to `capacity` rows, and for differentiating that.
class Pass {
 public:
  Pass(const Net& net, int capacity, bool differentiable) : net_(net) {
    for (const Layer& layer : net) {
      values_.emplace_back(capacity, layer.outputs);
      if (!differentiable) continue;
      slopes_.emplace_back(capacity, layer.outputs);
      deltas_.emplace_back(capacity, layer.outputs);
    }
  }

  // `x` and `t` must stay in place for as long as this evaluation is being differentiated.
  void forward(const float* x, int x_stride, const float* t, int rows) {
    x_ = x, x_stride_ = x_stride, t_ = t, rows_ = rows;
    for (size_t l = 0; l < net_.size(); ++l) {
      const Layer& layer = net_[l];
      Matrix& out = values_[l];
      Product p{input(l, 0), input_stride(l), 1, layer.by_input[0], out.stride,
                layer.offsets[0], 0, out[0], out.stride, layer.inputs};
      if (layer.time_column >= 0) {
        const float *bias = layer.offsets[0], *drift = layer.offsets[1];
        for (int r = 0, n = out.stride; r < rows; ++r) {
          float* row = out[r];
          const float time = t[r];
          for (int o = 0; o < n; o += kLanes) store(row + o, load(bias + o) + time * load(drift + o));
        }
        p.init = out[0], p.init_stride = out.stride;
      }
      multiply(p, &layer.by_output, rows, layer.outputs);
      activate_all(layer.activation, out[0], slopes_.empty() ? nullptr : slopes_[l][0], rows * out.stride);
    }
    // The padding must stay zero, but not every activation maps zero to zero.
    if (Matrix& out = values_.back(); net_.back().activation != kIdentity) {
      Vec keep{};
      const int last = out.stride - kLanes;
      for (int lane = 0; lane < net_.back().outputs - last; ++lane) keep[lane] = 1;
      for (int r = 0; r < rows; ++r) store(out[r] + last, load(out[r] + last) * keep);
    }
  }

  const float* output(int row) const { return values_.back()[row]; }

  // Where to put the gradient in a row's output, before calling `backward`.
  float* cotangent(int row) { return deltas_.back()[row]; }

  // Finds the gradient before each activation. If `grad_x` is given, the gradient in x is added to it.
  void backward(Matrix* grad_x) {
    for (int l = int(net_.size()) - 1; l >= 0; --l) {
      const Layer& layer = net_[l];
      float* delta = deltas_[l][0];
      if (layer.activation != kIdentity) {
        const float* slope = slopes_[l][0];
        for (int i = 0, n = rows_ * deltas_[l].stride; i < n; i += kLanes) {
          store(delta + i, load(delta + i) * load(slope + i));
        }
      }
      Matrix* out = l ? &deltas_[l - 1] : grad_x;
      if (!out) return;
      const float* init = l == 0 ? (*out)[0] : nullptr;
      multiply({delta, deltas_[l].stride, 1, layer.by_output[0], out->stride, init, out->stride,
                (*out)[0], out->stride, layer.outputs},
               &layer.by_input, rows_, layer.inputs);
    }
  }

  // After `backward`: a row's parameter gradient along the net's fixed direction. A layer's
  // gradient is the outer product of delta and input, so this costs two dot products a layer.
  float along_direction(int row) const {
    float total = 0;
    for (size_t l = 0; l < net_.size(); ++l) {
      const Layer& layer = net_[l];
      const float right = dot(input(l, row), layer.right[0], layer.right.stride) + layer.right_time * t_[row] + 1;
      total += dot(deltas_[l][row], layer.left[0], layer.left.stride) * right;
    }
    return total;
  }

  // After `backward`: adds each row's parameter gradient, times its weight. Uses up the deltas.
  void add_gradient(const float* weights, NetGradient& gradient) {
    for (size_t l = 0; l < net_.size(); ++l) {
      Matrix& delta = deltas_[l];
      for (int o = 0; o < delta.stride; o += kLanes) {
        Vec bias{}, drift{};
        for (int r = 0; r < rows_; ++r) {
          // A rejected step has weight zero, and its delta may not be finite.
          const Vec scaled = weights[r] == 0 ? Vec{} : load(delta[r] + o) * weights[r];
          store(delta[r] + o, scaled);
          bias += scaled, drift += scaled * t_[r];
        }
        Matrix& offsets = gradient.offsets[l];
        store(offsets[0] + o, load(offsets[0] + o) + bias);
        store(offsets[1] + o, load(offsets[1] + o) + drift);
      }
      Matrix& total = gradient.by_output[l];
      multiply({delta[0], 1, delta.stride, input(l, 0), input_stride(l), total[0], total.stride,
                total[0], total.stride, rows_},
               nullptr, net_[l].outputs, total.stride);
    }
  }

 private:
  const float* input(size_t l, int row) const { return l ? values_[l - 1][row] : x_ + ptrdiff_t{row} * x_stride_; }
  int input_stride(size_t l) const { return l ? values_[l - 1].stride : x_stride_; }

  const Net& net_;
  std::vector<Matrix> values_, slopes_, deltas_;  // for each layer, (capacity, outputs)
  const float *x_ = nullptr, *t_ = nullptr;
  int x_stride_ = 0, rows_ = 0;
};
