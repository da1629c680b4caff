// Adding up the gradient in the parameters and in the rows' data, from the terms of the pullbacks.
//
// A routine only sets a function's terms aside in the frame, because whether a lane's are wanted
// may be known only once all the nodes of its panel have been seen.
#pragma once

#include "frame.h"
#include "operations.h"

#ifdef HALTODE_CUDA
#include "cuda/products.h"
#else
#include "cpu/products.h"
#endif

struct Gradient {
  double* sums;  // this worker's own
  Products products;
  int unflushed = 0;

  // Adds what these lanes have set aside. That of the others may be NaN.
  HALTODE_NOINLINE void add(const Frame& frame, int function, Lanes lanes) {
    if (!lanes) return;
    const Terms& terms = terms_of(frame, function);
    const int count = terms.shared_count + terms.row_columns.count;
    frame.entries.from(terms.totals).add(frame.entries.from(terms.singles), count, lanes);
    // Lane by lane: two may have the same row, whose sums must be in the same order as if they had
    // come apart.
    for (int lane : each(terms.table_terms.count ? lanes : 0)) add_to_tables(frame, terms, lane);
    if (terms.products.count) products.add(frame, function, terms, lanes);
    // Long sums in float32 would lose their later terms.
    if (++unflushed == 512) flush(frame);
  }

  // Moves a lane's totals to its row.
  HALTODE_INLINE void flush_row(const Frame& frame, int function, int lane) const {
    const Terms& terms = terms_of(frame, function);
    const Items<int32_t> columns = frame.items(terms.row_columns);
    const Entries totals = frame.entries.from(terms.totals + terms.shared_count);
    Real* const row = row_gradient(frame, lane);
    for_entries(columns.count,
                [&](int i) { row[columns[i]] += std::exchange(totals.lanes(i)[lane], 0); });
  }

  // Moves all that is shared to the sums.
  HALTODE_NOINLINE void flush(const Frame& frame) {
    unflushed = 0;
    HALTODE_UNROLL
    for (int function = 0; function < frame.program().terms.count; ++function) {
      const Terms& terms = terms_of(frame, function);
      const Entries totals = frame.entries.from(terms.totals);
      for_entries(terms.shared_count, [&](int i) {
        double sum = 0;
        for (int lane = 0; lane < frame.lane_count(); ++lane)
          sum += std::exchange(totals.lanes(i)[lane], 0);
        sums[terms.first_sum + i] += sum;
      });
      products.flush(frame, terms, sums);
    }
  }

  static const Terms& terms_of(const Frame& frame, int function) {
    return frame.items<Terms>(frame.program().terms)[function];
  }

 private:
  static Real* row_gradient(const Frame& frame, int lane) {
    return frame.pass->row_gradients + frame.rows[lane] * frame.program().row_columns;
  }

  HALTODE_NOINLINE void add_to_tables(const Frame& frame, const Terms& terms, int lane) const {
    const Items<TableTerm> targets = frame.items<TableTerm>(terms.table_terms);
    for_entries(1, [&](int) {
      HALTODE_UNROLL
      for (int i = 0; i < targets.count * terms.points; ++i) {
        const LookupTable& table = targets[i / terms.points].table;
        const Real value = frame.entries(terms.of_tables + 2 * i, lane);
        const Real item = frame.entries(terms.of_tables + 2 * i + 1, lane);
        if (!(item >= 0 && item < table.length)) continue;
        const int64_t index =
            table.offset + int64_t(item) * table.stride + targets[i / terms.points].element;
        if (table.per_row) {
          row_gradient(frame, lane)[index] += value;
        } else {
          sums[index] += value;
        }
      }
    });
  }
};
