// One thread's sums of outer products, which are the gradients of the matrices.
#pragma once

#include <map>

#include "../frame.h"
#include "matmul.h"
#include "resources.h"

class Products {
 public:
  HALTODE_NOINLINE void add(const Frame& frame, int, const Terms& terms, Lanes lanes) {
    const Items<Product> products = frame.items<Product>(terms.products);
    const int tile = frame.lane_count();
    for (int i = 0; i < products.count; ++i) {
      const Shape shape(products[i]);
      const ptrdiff_t width = shape.width * kWidth;
      const size_t needed = size_t(terms.points) * tile * shape.width;
      if (transposed_.size() < needed) transposed_ = Buffer(needed);
      const Entries factors = frame.entries.from(terms.factors);
      for (int point = 0; point < terms.points; ++point) {
        Real* const first = transposed_.numbers() + point * tile * width;
        const Entries right = factors.from(point * terms.factor_size + shape.right);
        scatter(right, shape.columns, lanes, [=](int lane) { return first + lane * width; });
      }
      Buffer& sums =
          sums_.try_emplace(products[i].first_sum, size_t(shape.rows) * shape.width).first->second;
      OuterSum{sums.data(),
               factors.lanes(shape.left),
               transposed_.data(),
               shape.rows,
               shape.width,
               tile,
               terms.points,
               terms.factor_size,
               lanes}
          .add();
    }
  }

  // Moves them to `out`, where each matrix is row by row.
  HALTODE_NOINLINE void flush(const Frame& frame, const Terms& terms, double* out) {
    const Items<Product> products = frame.items<Product>(terms.products);
    for (int i = 0; i < products.count; ++i) {
      const Product product = products[i];
      const auto found = sums_.find(product.first_sum);
      if (found == sums_.end()) continue;
      const Shape shape(product);
      const ptrdiff_t wide = shape.width * kWidth;
      for (ptrdiff_t r = 0; r < product.rows; ++r) {
        double* const row = out + product.first_sum + r * product.columns;
        Real* const sums = found->second.numbers() + (shape.transposed ? r : r * wide);
        if (shape.transposed) {
          for (int k = 0; k < product.columns; ++k) row[k] += std::exchange(sums[k * wide], 0);
        } else {
          for (int k = 0; k < product.columns; ++k) row[k] += std::exchange(sums[k], 0);
        }
      }
    }
  }

 private:
  // A matrix's gradient has vectors along whichever of its sides wastes fewer lanes, or else
  // along the shorter, since that factor has to be transposed.
  struct Shape {
    bool transposed;
    int rows, columns, left, right;  // as stored
    int width;                       // in vectors

    explicit Shape(const Product& p)
        : transposed(std::pair(int64_t{p.columns} * padded(p.rows), p.rows) <
                     std::pair(int64_t{p.rows} * padded(p.columns), p.columns)),
          rows(transposed ? p.columns : p.rows),
          columns(transposed ? p.rows : p.columns),
          left(transposed ? p.right : p.left),
          right(transposed ? p.left : p.right),
          width(padded(columns) / kWidth) {}
  };

  std::map<int, Buffer> sums_;  // by the first of the gradient's sums that each belongs to
  Buffer transposed_;
};
