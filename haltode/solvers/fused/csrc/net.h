// A stack of linear layers and activations: its packed weights, and sums of their gradient.
#pragma once

#include "api.h"
#include "matmul.h"

// Random signs, and sizes from 0.5 to 1.5: none vanishes, and no two cancel.
class Draws {
 public:
  float operator()() {
    state_ = state_ * 48271 % kModulus;  // The generator of Park and Miller.
    const float v = state_ * (2.0 / kModulus) - 1;
    return v + __builtin_copysignf(0.5f, v);
  }

 private:
  static constexpr int64_t kModulus = 2147483647;
  int64_t state_ = 1;
};

struct Layer {
  int inputs, outputs;  // without the time input, which acts as a second bias
  int32_t activation;
  int time_column;  // the first or the last of the user's, or -1
  Packed forward, backward;
  Matrix offsets;  // rows: the bias, and the weights of t

  // A fixed direction in this layer's parameters, of rank one: left (right, right_time, 1).
  Matrix left, right;
  float right_time = 0;

  HALTODE_NOINLINE Layer(const LayerSpec& spec, bool differentiable, Draws& draw)
      : inputs(spec.inputs - (spec.time_column >= 0)), outputs(spec.outputs), activation(spec.activation),
        time_column(spec.time_column), forward(spec.weight + first_column(), 1, spec.inputs, inputs, outputs),
        offsets(2, outputs) {
    if (spec.bias) std::copy_n(spec.bias, outputs, offsets[0]);
    for (int o = 0; timed() && o < outputs; ++o) offsets[1][o] = spec.weight[int64_t{o} * spec.inputs + time_column];
    if (!differentiable) return;
    backward = Packed(spec.weight + first_column(), spec.inputs, 1, outputs, inputs);
    left = Matrix(1, outputs), right = Matrix(1, inputs);
    for (int o = 0; o < outputs; ++o) left[0][o] = draw();
    for (int i = 0; i < inputs; ++i) right[0][i] = draw();
    if (timed()) right_time = draw();
  }

  bool timed() const { return time_column >= 0; }
  int first_column() const { return time_column == 0; }
};

using Net = std::vector<Layer>;

inline Net pack(const LayerSpec* specs, int depth, bool differentiable, Draws& draw) {
  Net net;
  net.reserve(depth);
  for (int l = 0; l < depth; ++l) net.emplace_back(specs[l], differentiable, draw);
  return net;
}

struct LayerGradient {
  bool transposed;  // whether `weight` is (inputs, outputs), which then wastes fewer lanes
  Matrix weight, offsets;

  explicit LayerGradient(const Layer& layer)
      : transposed(int64_t{layer.inputs} * padded(layer.outputs) < int64_t{layer.outputs} * padded(layer.inputs)),
        weight(transposed ? layer.inputs : layer.outputs, transposed ? layer.outputs : layer.inputs),
        offsets(2, layer.outputs) {}

  // In the user's layout.
  HALTODE_NOINLINE void write(const Layer& layer, float* grad_weight, float* grad_bias) const {
    for (int o = 0; o < layer.outputs; ++o, grad_weight += layer.inputs + layer.timed()) {
      float* row = grad_weight + layer.first_column();
      if (!transposed) std::copy_n(weight[o], layer.inputs, row);
      for (int i = 0; transposed && i < layer.inputs; ++i) row[i] = weight[i][o];
      if (layer.timed()) grad_weight[layer.time_column] = offsets[1][o];
    }
    std::copy_n(offsets[0], layer.outputs, grad_bias);
  }
};
