// What both passes share: the kernel's own copy of a task, and the record of its solution.
#pragma once

#include "net.h"
#include "rule.h"
#include "stepping.h"
#include "tape.h"

struct Problem {
  TaskSpec task;  // whose pointers last only for the forward pass
  Method method;
  Rule rule;
  Net field, halting;
  int dim, width;                   // width is dim, padded
  std::vector<Path> paths;          // for each row, if a backward pass may follow
  std::vector<double> saved_times;  // likewise
  std::vector<Arena> arenas;        // for each thread

  Problem(const TaskSpec& task, const LayerSpec* layers, const MethodSpec& spec, bool recorded, int workers)
      : task(task), method(spec), rule(spec), dim(layers[task.field_depth - 1].outputs), width(padded(dim)),
        paths(recorded ? task.batch : 0),
        saved_times(task.saved_times, task.saved_times + paths.size() * task.saves), arenas(workers) {
    Draws draw;
    field = pack(layers, task.field_depth, recorded || method.implicit, draw);
    halting = pack(layers + task.field_depth, task.halting_depth, recorded, draw);
  }

  bool halts() const { return task.halting_depth > 0; }
  // Of the state, which is [x, mean, A] in a halting block.
  int entries() const { return halts() ? 2 * dim + 1 : dim; }
};

// One thread's share of the gradient in the parameters.
struct Gradient {
  std::vector<LayerGradient> layers;  // the field's, then the halting unit's

  Gradient() = default;
  explicit Gradient(const Problem& problem) {
    layers.reserve(problem.field.size() + problem.halting.size());
    for (const Net* net : {&problem.field, &problem.halting}) {
      for (const Layer& layer : *net) layers.emplace_back(layer);
    }
  }

  void add(const Gradient& other) {
    for (size_t l = 0; l < layers.size(); ++l) {
      layers[l].weight.add(other.layers[l].weight);
      layers[l].offsets.add(other.layers[l].offsets);
    }
  }

  void write(const Problem& problem, float* const* out) const {
    const LayerGradient* each = layers.data();
    for (const Net* net : {&problem.field, &problem.halting}) {
      for (const Layer& layer : *net) each++->write(layer, out[0], out[1]), out += 2;
    }
  }
};
