// Adding up the gradient in the parameters and in the rows' data, from the terms of a pullback.
#pragma once

#include "frame.h"

// Random sizes from 0.5 to 1.5: none vanishes, and no two cancel. The signs alternate, so that a
// switch from one entry of a tensor to the next is a large jump.
inline std::vector<Real> random_direction(size_t count) {
  std::vector<Real> direction(count);
  uint64_t state = 0;
  Real sign = 1;
  for (Real& entry : direction) {
    state = state * 6364136223846793005u + 1442695040888963407u;  // Knuth's linear congruential generator
    sign = -sign;
    entry = sign * (Real(0.5) + uint32_t(state >> 32) * Real(0x1p-32));
  }
  return direction;
}

// The same for the items of a table, which may be very many. Here the sizes come from a hash.
HALTODE_INLINE Vec direction_of_item(Vec item) {
  const Bits index = bits_of(item + kRounder);
  Bits hash = index * Unsigned(0x9E3779B97F4A7C15);
  hash = (hash ^ hash >> 4 * sizeof(Real)) * Unsigned(0xBF58476D1CE4E5B9);
  const Vec size = from_bits(bits_of(splat(1)) | hash >> (8 * sizeof(Real) - kMantissaBits)) - Real(0.5);
  return from_bits(bits_of(size) | index << (8 * sizeof(Real) - 1));
}

// The scalar s by which the error of the parameter integral is judged: one point's gradient, along
// a fixed direction. In a matrix the direction has rank one, so that s takes two dot products.
class Projection {
 public:
  Projection(const Frame& frame, const Program& program)
      : frame_(frame), program_(program), direction_(random_direction(frame.routine.terms.size())) {
    const Routine& routine = frame.routine;
    single_terms_ = routine.shared_terms.size() + routine.row_terms.size();
  }

  // After the frame has run kTerms.
  HALTODE_NOINLINE void compute(LaneValues& s) const {
    for_each_vector(frame_.entries.vectors, s, [this](int v) {
      Vec total = dot(0, single_terms_, v);
      int next = single_terms_;
      // A term of a table is a value and the index of its item, and the direction depends on both.
      const int32_t* terms = frame_.routine.terms.data();
      for (size_t i = 0; i < frame_.routine.table_terms.size(); ++i, next += 2) {
        total += direction_[next] * frame_.entries[terms[next]][v] * direction_of_item(frame_.entries[terms[next + 1]][v]);
      }
      for (int index : frame_.routine.outer_terms) {
        const Matrix& matrix = program_.matrices[index];
        total += dot(next, matrix.rows, v) * dot(next + matrix.rows, matrix.columns, v);
        next += matrix.rows + matrix.columns;
      }
      return total;
    });
  }

 private:
  HALTODE_INLINE Vec dot(int first, int count, int v) const {
    const int32_t* terms = frame_.routine.terms.data() + first;
    const Real* direction = direction_.data() + first;
    Vec sums[4] = {};
    int k = 0;
    for (; k + 4 <= count; k += 4) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) sums[i] += direction[k + i] * frame_.entries[terms[k + i]][v];
    }
    for (; k < count; ++k) sums[0] += direction[k] * frame_.entries[terms[k]][v];
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  const Frame& frame_;
  const Program& program_;
  std::vector<Real> direction_;
  int single_terms_;
};

// One thread's sum of a pullback's terms. The terms of a few points are set aside first, because
// whether a lane's are wanted is known only once all the nodes of its panel have been seen.
class TermSum {
 public:
  // `shared` is the thread's total in the shared numbers, and `row_data` the gradient of all rows.
  HALTODE_NOINLINE TermSum(const Frame& frame, const Program& program, int points, double* shared, Real* row_data)
      : frame_(frame), routine_(frame.routine), program_(program), shared_(shared), row_data_(row_data), points_(points),
        vectors_(frame.entries.vectors), single_terms_(routine_.shared_terms.size() + routine_.row_terms.size()),
        singles_(single_terms_, vectors_), shared_sums_(routine_.shared_terms.size()),
        of_tables_(2 * points * routine_.table_terms.size(), vectors_), matrices_(program.matrices.size()) {
    if (!Model::kMatrices) return;
    for (int index : routine_.outer_terms) {
      const Shape shape(program.matrices[index]);
      factors_.push_back({shape, Array(points * shape.rows, vectors_), Buffer(size_t(points) * vectors_ * kWidth * shape.width)});
    }
    // These are large and seldom used, so on a GPU they are the last to ask for the fast memory.
    for (int index : routine_.outer_terms) {
      const Shape shape(program.matrices[index]);
      if (!matrices_[index].size()) matrices_[index] = Buffer(size_t(shape.rows) * shape.width);
    }
  }

  // After the frame has run kTerms for these lanes. The points must come in order.
  HALTODE_NOINLINE void set_aside(int point, const LaneValues& weights, Lanes lanes) {
    const Entries frame = frame_.entries;
    const int32_t* terms = routine_.terms.data();
    if (point == 0) weigh<false>(singles_, terms, single_terms_, weights);
    else weigh<true>(singles_, terms, single_terms_, weights);
    terms += single_terms_;
    for (size_t i = 0; i < routine_.table_terms.size(); ++i, terms += 2) {
      const Entries pair = of_tables_.from(2 * (i * points_ + point));
      weigh<false>(pair, terms, 1, weights), pair.from(1).assign(frame.from(terms[1]), 1);
    }
    if (!Model::kMatrices) return;
    for (auto& [shape, left, right] : factors_) {
      const int32_t *of_rows = terms + shape.transposed * shape.columns, *of_columns = terms + !shape.transposed * shape.rows;
      const ptrdiff_t width = shape.width * kWidth;
      Real* first = right.numbers() + point * vectors_ * kWidth * width;
      weigh<false>(left.from(point * shape.rows), of_rows, shape.rows, weights);
      scatter_from(lanes, shape.columns, [=](int i) { return frame[of_columns[i]]; }, [=](int lane) { return first + lane * width; });
      terms += shape.rows + shape.columns;
    }
  }

  // Adds what these lanes have set aside. That of the others may be NaN.
  HALTODE_NOINLINE void add(Lanes lanes) {
    if (!lanes) return;
    const int shared = routine_.shared_terms.size();
    parallel_for(0, shared, [this, lanes](int first, int end) {
      for (int v = 0; v < vectors_; ++v) {
        const Mask mask = mask_of(lanes, v);
        for (int i = first; i < end; ++i) shared_sums_.data()[i] += mask ? singles_[i][v] : Vec{};
      }
    });
    for (int i = shared; i < single_terms_; ++i) {
      for (int lane : each(lanes)) row(lane)[routine_.row_terms[i - shared]] += singles_(i, lane);
    }
    // Lane by lane: two may have the same row, whose sums must be in the same order as if they had come apart.
    for (int lane : each(routine_.table_terms.empty() ? 0 : lanes)) add_to_tables(lane);
    for (size_t i = 0; Model::kMatrices && i < factors_.size(); ++i) {
      auto& [shape, left, right] = factors_[i];
      Vec* sums = matrices_[routine_.outer_terms[i]].data();
      const OuterSum sum{sums, &left(0, 0), right.data(), shape.rows, shape.width, vectors_ * kWidth, points_, lanes};
      if constexpr (kHelpers > 0) sum.add_by_columns();
      else sum.add();
    }
    // Long sums in float32 would lose their later terms.
    if (++unflushed_ == 512) flush();
  }

  // Moves the sums to the thread's total.
  HALTODE_NOINLINE void flush() {
    if (std::exchange(unflushed_, 0) == 0) return;
    parallel_for(0, routine_.shared_terms.size(), [this](int first, int end) {
      for (int i = first; i < end; ++i) {
        double sum = 0;
        for (int lane = 0; lane < kWidth; ++lane) sum += std::exchange(shared_sums_.numbers()[i * kWidth + lane], 0);
        shared_[routine_.shared_terms[i]] += sum;
      }
    });
    for (size_t index = 0; Model::kMatrices && index < matrices_.size(); ++index) {
      if (matrices_[index].size()) flush_matrix(program_.matrices[index], matrices_[index].numbers());
    }
  }

 private:
  // A matrix's gradient has vectors along whichever of its sides wastes fewer lanes.
  struct Shape {
    bool transposed;
    int rows, columns, width;  // as stored; the width is in vectors

    explicit Shape(const Matrix& m)
        : transposed(int64_t{m.columns} * padded(m.rows) < int64_t{m.rows} * padded(m.columns)),
          rows(transposed ? m.columns : m.rows), columns(transposed ? m.rows : m.columns), width(padded(columns) / kWidth) {}
  };

  // Those of an outer product, as `OuterSum` reads them.
  struct OuterFactors {
    Shape shape;
    Array left;
    Buffer right;
  };

  void flush_matrix(const Matrix& matrix, Real* sums) {
    const Shape shape(matrix);
    const ptrdiff_t wide = shape.width * kWidth, row_step = shape.transposed ? 1 : wide, step = shape.transposed ? wide : 1;
    // Two threads must not add to the same number.
    const int together = matrix.repeats ? matrix.rows : 1;
    parallel_for(0, matrix.rows / together, [=, &matrix, shared = shared_](int first, int end) {
      for (int r = first * together; r < end * together; ++r) {
        const int32_t* weights = &matrix.weights[ptrdiff_t{r} * matrix.columns];
        for (int k = 0; k < matrix.columns; ++k) shared[weights[k]] += std::exchange(sums[r * row_step + k * step], 0);
      }
    });
  }

  Real* row(int lane) const { return row_data_ + frame_.rows[lane] * program_.row_columns; }

  template <bool kAdding>
  HALTODE_NOINLINE void weigh(Entries out, const int32_t* terms, int count, const LaneValues& weights) const {
    parallel_for(0, count, [out, terms, &weights, frame = Entries(frame_.entries)](int first, int end) {
      for (int v = 0; v < out.vectors; ++v) {
        const Vec weight = weights.vectors[v];
        for (int i = first; i < end; ++i) out[i][v] = kAdding ? out[i][v] + weight * frame[terms[i]][v] : weight * frame[terms[i]][v];
      }
    });
  }

  HALTODE_NOINLINE void add_to_tables(int lane) {
    Entries pair = of_tables_;  // a value, and the index of its item
    for (const TableTerm& term : routine_.table_terms) {
      const LookupTable& table = program_.tables[term.table];
      for (int point = 0; point < points_; ++point, pair = pair.from(2)) {
        const Real value = pair(0, lane), item = pair(1, lane);
        if (!(item >= 0 && item < table.length)) continue;
        const int64_t index = table.offset + int64_t(item) * table.stride + term.element;
        if (table.per_row) row(lane)[index] += value;
        else shared_[index] += value;
      }
    }
  }

  const Frame& frame_;
  const Routine& routine_;
  const Program& program_;
  double* const shared_;
  Real* const row_data_;
  const int points_;
  const Vectors vectors_;
  const int single_terms_;
  const Array singles_;
  Buffer shared_sums_;
  const Array of_tables_;
  std::vector<OuterFactors> factors_;
  std::vector<Buffer> matrices_;
  int unflushed_ = 0;
};
