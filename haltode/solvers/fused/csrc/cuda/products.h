// The gradient of a matrix is a sum of outer products. A GPU worker only writes out their factors,
// and torch multiplies them. That needs no accumulator on the chip, and always has the same order.
#pragma once

#include "../frame.h"

struct Products {
  Real* const* factors;  // as in `Launch`
  int64_t place;         // of this turn and this worker, among those of the round

  HALTODE_INLINE void add(const Frame& frame, int function, const Terms& terms, Lanes) const {
    const int count = terms.points * terms.factor_size;
    frame.entries.from(terms.factors).write_out(0, factors[function] + place * count, count);
  }

  void flush(const Frame&, const Terms&, double*) const {}
};
