// One attempt at a step for every lane of a tile, in the forward pass or of the adjoint.
// The references are core/runge_kutta.py and core/radau.py, which give the reasons.
#pragma once

#include "lu.h"
#include "method.h"

// A stepper is given a right-hand side, which has these members:
//
//   Entries stage_state();
//     Where a stage's state is to be put. Only x is read.
//   void evaluate(Lanes lanes, double c, bool same_time, Entries out);
//     The derivative there, at the fraction `c` of the step. `same_time` if the last call had this `c` too.
//   void jacobian(Lanes lanes, Entries out);
//     Its Jacobian in x at the step's start, row by row.

// An entry may be off by atol[entry] * lane_atol[lane] + rtol * |y|.
struct Tolerance {
  const Real *atol, *weights;
  LaneValues lane_atol;
  Real rtol;
  int count;  // of the entries in the root mean square
};

// `Size` is the type of the number of entries that it solves for.
template <class Size>
class Stepper {
 public:
  HALTODE_NOINLINE Stepper(const Method& method, int size, int x_size, int vectors)
      : y(size, vectors), y1(size, vectors), method_(method), size_(size), x_size_(x_size), vectors_(vectors),
        k_(int64_t{method.stages} * size, vectors), spare_(method.implicit ? size : 0, vectors),
        jacobian_(method.implicit ? int64_t{size} * x_size : 0, vectors), at_nodes_(method.implicit ? 3 * size : 0, vectors),
        eigenbasis_(method.implicit ? 3 * size : 0) {
    for (int v = 0; method.implicit && v < vectors; ++v) real_.emplace_back(size, x_size), complex_.emplace_back(size, x_size);
  }

  Entries k(int stage) const { return k_.from(int64_t{stage} * size_); }
  Entries last_stage() const { return k(method_.stages - 1); }

  // From y and k(0), takes a step of h to y1. Sets `error`, and for an adaptive method `factor`.
  template <class RightHandSide>
  HALTODE_NOINLINE void attempt(RightHandSide& rhs, Lanes going) {
    const int last = method_.stages - 1;
    const Entries state = rhs.stage_state();
    if (method_.implicit) collocate(rhs, going);
    for (int stage = method_.implicit ? 4 : 1; stage <= last; ++stage) {
      if (stage == last) combine(y1, &y, method_.a[stage], 0, size_), state.assign(y1, x_size_);
      else combine(state, &y, method_.a[stage], 0, x_size_);
      rhs.evaluate(going, method_.c[stage], stage > 1 && method_.c[stage] == method_.c[stage - 1], k(stage));
    }
    estimate_error();
  }

  HALTODE_NOINLINE void estimate_error() {
    error = y1.nan_unless_finite(size_);
    if (!method_.adaptive()) {
      const LaneValues of_derivative = last_stage().nan_unless_finite(size_);
      for (int v = 0; v < vectors_; ++v) error.vectors[v] += of_derivative.vectors[v];
      return;
    }
    if (method_.implicit) {
      for (const StageWeights& defect : method_.defects) {
        combine(spare_, nullptr, defect, 0, size_);
        filter(spare_);
        for_each_vector(vectors_, error, [this](int v) { return with_error(v, mean_square(spare_, v)); });
      }
    } else {
      for_each_vector(vectors_, error, [this](int v) {
        return with_error(v, method_.stages == 4 ? squared_step_error<4>(v) : squared_step_error<kMostStages>(v));
      });
    }
    for (int v = 0; v < vectors_; ++v) {
      // An error of 10 halves the step.
      if (method_.implicit) error.vectors[v] = at_least(error.vectors[v], mask_of(converged_, v) ? Vec{} : splat(10));
      factor.vectors[v] = method_.step_factor(error.vectors[v]);
    }
  }

  Lanes within_tolerance() const {
    return lanes_where(vectors_ * kWidth, [&](size_t lane) { return error[lane] <= 1; });
  }

  // Moves these lanes to the end of their step.
  void advance(Lanes lanes) { y.assign(y1, size_, lanes), k(0).assign(last_stage(), size_, lanes); }

  // The attempt's polynomials, for the entries from `first` to short of `end`.
  HALTODE_NOINLINE void write_dense(const DenseOutput& dense, int first, int end) const {
    const Entries c = dense.coefficients;
    parallel_for(first, end, [this, c, terms = dense.terms](int first, int end) {
      for (int i = first; i < end; ++i) {
        for (int v = 0; v < vectors_; ++v) c[i * terms][v] = y[i][v] * Real(1);  // as in `Entries::assign`
      }
    });
    for (int j = 1; j < dense.terms; ++j) combine(c.from(j), nullptr, method_.dense[j - 1], first, end, dense.terms);
  }

  // Applies (I - gamma h J)^-1, which leaves slow components alone and damps stiff ones.
  HALTODE_NOINLINE void filter(Entries x) {
    Vec* __restrict column = eigenbasis_.data();
    with_sizes(size_, x_size_, [&](auto size, auto x_size) {
      for (int v = 0; v < x.vectors; ++v) {
        for (int i = 0; i < size; ++i) column[i] = x[i][v];
        real_[v].solve(size, x_size, column);
        for (int i = 0; i < size; ++i) x[i][v] = column[i];
      }
    });
  }

  const Array y, y1;
  LaneValues h, error, factor;  // The error is in tolerances, or NaN.
  Tolerance tolerance;
  int iterations[kMostLanes] = {};  // of Newton's method

 private:
  // out = base + h * the weighted sum of the stages. A null `base` is zero. The results are `stride` entries apart.
  HALTODE_NOINLINE void combine(Entries out, const Entries* base, const StageWeights& weights, int first, int end, int stride = 1) const {
    switch (weights.count) {
      case 1: return combine_of<1>(out, base, weights, first, end, stride);
      case 2: return combine_of<2>(out, base, weights, first, end, stride);
      case 3: return combine_of<3>(out, base, weights, first, end, stride);
      case 4: return combine_of<4>(out, base, weights, first, end, stride);
      case 5: return combine_of<5>(out, base, weights, first, end, stride);
      case 6: return combine_of<6>(out, base, weights, first, end, stride);
      default: return combine_of<7>(out, base, weights, first, end, stride);
    }
  }

  template <int kCount>
  HALTODE_INLINE void combine_of(Entries out, const Entries* base, const StageWeights& weights, int first, int end, int stride) const {
    parallel_for(first, end, [this, out, from = base ? base->data : nullptr, &weights, stride](int first, int end) {
      const Vec* stages[kCount];
      Vec weight[kCount];
      for (int s = 0; s < kCount; ++s) stages[s] = k(weights.stages[s]).data, weight[s] = splat(weights.weights[s]);
      const ptrdiff_t vectors = vectors_, gap = (stride - 1) * vectors;
      Vec* to = out[first * stride];
      for (ptrdiff_t at = first * vectors, v = 0; at < end * vectors; ++at, ++to) {
        Vec total = weight[0] * stages[0][at];
        for (int s = 1; s < kCount; ++s) total += weight[s] * stages[s][at];
        *to = from ? from[at] + h.vectors[v] * total : h.vectors[v] * total;
        if (++v == vectors) v = 0, to += gap;
      }
    });
  }

  // The larger of the error so far and another, which is given as its square. A NaN in either stays.
  HALTODE_INLINE Vec with_error(int v, Vec square) const {
    const Vec size = square_root(square);
    return size != size ? size : at_least(error.vectors[v], size);
  }

  HALTODE_INLINE Vec in_tolerances(Vec x, int i, int v) const {
    const Vec scale = at_least(magnitude(y[i][v]), magnitude(y1[i][v]));
    return tolerance.weights[i] * x / (tolerance.atol[i] * tolerance.lane_atol.vectors[v] + tolerance.rtol * scale);
  }

  HALTODE_INLINE Vec mean_square(Entries x, int v) const {
    Vec sum{};
    for (int i = 0; i < size_; ++i) {
      const Vec scaled = in_tolerances(x[i][v], i, v);
      sum += scaled * scaled;
    }
    return sum * (Real(1) / tolerance.count);
  }

  // As `step_error` in core/stepper.py, in one pass over the stages.
  template <int kCount>
  HALTODE_INLINE Vec squared_step_error(int v) const {
    Vec embedded{}, null{}, change{};
    for (int i = 0; i < size_; ++i) {
      Vec sums[3] = {};
#pragma GCC unroll 7
      for (int s = 0; s < kCount; ++s) {
        const Vec stage = k(s)[i][v];
        for (int j = 0; j < 3; ++j) sums[j] += method_.error_weights[j][s] * stage;
      }
      // A tolerance can be so near to zero that this overflows, and zero times that must stay zero.
      const Vec unit = at_most(magnitude(in_tolerances(h.vectors[v], i, v)), splat(std::numeric_limits<Real>::max()));
      auto square = [unit](Vec sum) { return (sum * unit) * (sum * unit); };
      embedded += square(sums[0]);
      null += square(sums[1]) + square(sums[2]);
      change += square(k(kCount - 1)[i][v] - k(0)[i][v]);
    }
    const Vec extrapolated = null < change ? null * (null / change) : null;
    return at_least(embedded, extrapolated) * (Real(1) / tolerance.count);
  }

  // Finds the stages 1 to 3 of Radau IIA, k = f(y + hAk), by simplified Newton iteration from zero.
  template <class RightHandSide>
  HALTODE_NOINLINE void collocate(RightHandSide& rhs, Lanes going) {
    rhs.jacobian(going, jacobian_);
    // Newton's method needs only a rough Jacobian, but a finite one.
    for (Vec *j = jacobian_.data, *end = jacobian_[size_ * x_size_]; j < end; ++j) *j = magnitude(*j) < kInfinity ? *j : Vec{};
    const Real* eigenvalues = method_.eigenvalues;
    with_sizes(size_, x_size_, [&](auto size, auto x_size) {
      for (int v = 0; v < vectors_; ++v) {
        real_[v].factor(size, x_size, jacobian_, v, eigenvalues[0] * h.vectors[v]);
        complex_[v].factor(size, x_size, jacobian_, v, {eigenvalues[1] * h.vectors[v], eigenvalues[2] * h.vectors[v]});
      }
    });
    k(1).clear(3 * size_);
    LaneValues previous = LaneValues::all(kInfinity), update;
    converged_ = 0;
    for (int iteration = 1; iteration <= kMostIterations && going; ++iteration) {
      for (int node = 0; node < 3; ++node) {
        if (iteration == 1) rhs.stage_state().assign(y, x_size_);
        else combine(rhs.stage_state(), &y, method_.a[1 + node], 0, x_size_);
        rhs.evaluate(going, method_.c[1 + node], false, at_nodes_.from(node * size_));
      }
      with_sizes(size_, x_size_, [&](auto size, auto x_size) {
        for (int v = 0; v < vectors_; ++v) {
          if (in_vector(going, v)) update.vectors[v] = newton_step(size, x_size, v, mask_of(going, v));
        }
      });
      // These are squares, so an update that has doubled is four times the previous one.
      const Lanes small = lanes_where(vectors_ * kWidth, [&](size_t lane) { return update[lane] <= 1; });
      const Lanes promising = lanes_where(vectors_ * kWidth, [&](size_t lane) { return update[lane] < 4 * previous[lane]; });
      for (int lane : each(going)) iterations[lane] = iteration;
      converged_ |= going & small, going &= promising & ~small, previous = update;
    }
  }

  // Corrects k by the field `at_nodes_`, and returns the mean square of how far that moves the states
  // there, in Newton's own tolerances. In the eigenbasis of A, the three stages part into one real
  // system and one complex one.
  template <class Count>
  HALTODE_NOINLINE Vec newton_step(Count size, Count x_size, int v, Mask going) {
    Vec* __restrict real = eigenbasis_.data();
    Complex* __restrict complex = reinterpret_cast<Complex*>(eigenbasis_.data() + size);
    const Entries stages = k(1), field = at_nodes_;
    for (int i = 0; i < size; ++i) {
      Vec parts[3] = {};
      for (int node = 0; node < 3; ++node) {
        const Vec residual = field[node * size + i][v] - stages[node * size + i][v];
        for (int p = 0; p < 3; ++p) parts[p] += method_.to_eigenbasis[p][node] * residual;
      }
      real[i] = parts[0], complex[i] = {parts[1], parts[2]};
    }
    real_[v].solve(size, x_size, real), complex_[v].solve(size, x_size, complex);

    const auto& back = method_.from_eigenbasis;
    const Real share = std::min(Real(0.03), std::sqrt(tolerance.rtol)), rtol = share * tolerance.rtol + 10 * kEpsilon;
    const Vec length = h.vectors[v], atol = share * tolerance.lane_atol.vectors[v];
    auto step_to = [&](int node, const Vec(&slopes)[3]) {
      const Real* a = method_.a[1 + node].weights;
      return length * (a[0] * slopes[0] + a[1] * slopes[1] + a[2] * slopes[2]);
    };
    Vec sum{};
    for (int i = 0; i < size; ++i) {
      Vec change[3], corrected[3];
      for (int node = 0; node < 3; ++node) {
        change[node] = back[0][node] * real[i] + Real(2) * (back[1][node] * complex[i].re - back[2][node] * complex[i].im);
        Vec& stage = stages[node * size + i][v];
        stage = corrected[node] = going ? stage + change[node] : stage;
      }
      const Vec scale = at_least(magnitude(y[i][v]), magnitude(y[i][v] + step_to(2, corrected)));
      const Vec unit = tolerance.weights[i] / at_least(tolerance.atol[i] * atol + rtol * scale, splat(kTiny));
      for (int node = 0; node < 3; ++node) {
        const Vec moved = step_to(node, change) * unit;
        sum += moved * moved;
      }
    }
    return sum * (Real(1) / (3 * tolerance.count));
  }

  static constexpr int kMostIterations = 10;

  const Method& method_;
  const Size size_;
  const XSize x_size_;
  const Vectors vectors_;
  const Array k_, spare_, jacobian_, at_nodes_;
  Buffer eigenbasis_;
  std::vector<Factors<Vec>> real_;
  std::vector<Factors<Complex>> complex_;
  Lanes converged_ = 0;
};
