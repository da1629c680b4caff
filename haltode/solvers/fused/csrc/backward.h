// What the two kinds of backward pass share. Each lane takes one row's adjoint from its stop back
// through all its segments. This file has the way across the stops between them, and
// continuous.h and discrete.h the way along a segment.
#pragma once

#include "following.h"
#include "terms.h"

// The rows of one worker. They are dealt out beforehand, which keeps the order of the gradient's
// sums the same from run to run.
struct RowShare {
  const int64_t* first;
  int64_t count, stride;
};

class BackwardTile : public FollowingTile {
 public:
  RowShare share;
  Gradient gradient;

 protected:
  struct Row {
    int64_t index;
    double direction;
    const Segment* segment;
    int64_t saves_left, resets_left;
    Real grad_t;  // dL/dT at the segment's stop, with the state there held fixed
  };

  bool rows_are_done() const { return share.count == 0 && !going_ && !at_stop_; }

  // Replaces finished rows, and takes others across their stops. Before the first it calls
  // `release(lanes)`, and after the second `enter_segment(lane)` for each that goes on.
  template <class Release, class Enter>
  HALTODE_INLINE void prepare_lanes(Release release, Enter enter_segment) {
    if (const Lanes idle = share.count ? lanes_to_refill(going_ | at_stop_, 1) : 0) {
      release(idle);
      admit(idle);
    }
    if (!at_stop_) return;
    for (int lane : each(cross_stops())) enter_segment(lane);
  }

  HALTODE_NOINLINE void admit(Lanes idle) {
    const Results& upstream = pass().results;
    for (int lane : each(idle)) {
      if (share.count == 0) return;
      const int64_t index = *std::exchange(share.first, share.first + share.stride);
      --share.count;
      const Path& path = solve().paths[index];
      prefetch_coming_rows();
      if (path.status > kEvent) continue;
      // A stretch that has to be split can cost a rejection and two steps.
      attempts_left_[lane] = settings().max_steps + 3 * (path.steps + solve().saved.count);
      Row& row = rows_[lane];
      row = {index,
             path.direction,
             path.last_segment,
             upstream.saved ? solve().saved.count : 0,
             path.resets,
             upstream.t ? upstream.t[index] : 0};
      for_parts([&](int first, int size, int part) {
        const Real* given = upstream.y[part];
        frame[kState].from(first).set_each(
            lane, size, [&](int i) { return given ? given[index * size + i] : 0; });
      });
      frame.bind(lane, index);
      if (program().spreads) frame[kSpreadIntegrals].set_each(lane, 2, [](int) { return 0; });
      // The times after the stop hold the state at the stop.
      while (row.saves_left > 0 && last_key(row) > row.segment->stop * row.direction)
        add_saved(lane);
      at_stop_ |= only(lane);
      new_rows_ |= only(lane);
      with_row_ |= only(lane);
    }
  }

  // Hands on what these lanes have added up for their rows. Returns those that had one.
  HALTODE_INLINE Lanes release(Lanes lanes) {
    lanes &= with_row_;
    with_row_ &= ~lanes;
    HALTODE_UNROLL
    for (int function = 0; function < program().terms.count; ++function) {
      if (Gradient::terms_of(frame, function).row_columns.count == 0) continue;
      for (int lane : each(lanes)) gradient.flush_row(frame, function, lane);
    }
    return lanes;
  }

  HALTODE_INLINE bool adjoint_is_zero(int lane) const {
    const Entries a = frame[kState];
    HALTODE_UNROLL
    for (int i = 0; i < size(); ++i) {
      if (a(i, lane) != 0) return false;
    }
    return true;
  }

  // The adjoint times one of the segment's velocities.
  HALTODE_INLINE double along(int lane, Segment::Detail velocity) const {
    if (adjoint_is_zero(lane)) return 0;
    const Real* f = detail(rows_[lane].segment, velocity);
    double sum = 0;
    HALTODE_UNROLL
    for (int i = 0; i < size(); ++i) sum += frame[kState](i, lane) * f[i];
    return sum;
  }

  static bool has_saves(const Row& row) { return row.saves_left > row.segment->first_save; }
  double last_key(const Row& row) const {
    return key_of(solve().saved, row.index, row.saves_left - 1);
  }
  int64_t last_place(const Row& row) const {
    return place_of(solve().saved, row.index, row.saves_left - 1) * size();
  }

  // The first of the segment's saved times that are still to come and whose key is at least this.
  HALTODE_INLINE int64_t first_save_from(const Row& row, double key) const {
    return first_from(solve().saved, row.index, key, row.segment->first_save, row.saves_left);
  }

  // The adjoint jumps by dL/dys at each saved time.
  HALTODE_INLINE void add_saved(int lane) {
    const Real* jump = pass().results.saved + last_place(rows_[lane]);
    const Entries a = frame[kState];
    a.set_each(lane, size(), [&](int i) { return a(i, lane) + jump[i]; });
    --rows_[lane].saves_left;
  }

  HALTODE_INLINE void skip_unused_saves(Row& row) const {
    for (; has_saves(row); --row.saves_left) {
      const Real* jump = pass().results.saved + last_place(row);
      for (int i = 0; i < size(); ++i) {
        if (jump[i] != 0) return;
      }
    }
  }

  // Takes rows back through the reset, the impulse, the event or the jump that ended their segment.
  // Returns those that are to go on along it.
  HALTODE_NOINLINE Lanes cross_stops() {
    Lanes lanes = std::exchange(at_stop_, 0), corrected = 0;
    undo_changes(lanes & ~std::exchange(new_rows_, 0));
    for (int lane : each(lanes)) {
      const Row& row = rows_[lane];
      const Segment& segment = *row.segment;
      if (segment.event < 0) {
        if (!solve().request.time_gradients) continue;
        // The discrete adjoint differentiates its last step instead of following the velocity.
        const bool by_step = program().discrete && segment.last_step;
        add_to_limit(row, row.grad_t + (by_step ? 0 : along(lane, Segment::kStopVelocity)));
      } else if (!settings().detach_time) {
        const Real dloss_dt = Real(along(lane, Segment::kStopVelocity)) + row.grad_t;
        if (dloss_dt == 0) continue;
        const Real mu = dloss_dt / segment.event_slope;
        if (std::isfinite(mu)) {
          corrected |= begin_correction(lane, mu);
        } else {
          fail(row.index, kGrazing);
          lanes &= ~only(lane);
        }
      }
    }
    if (program().events.count > 0 && corrected) {
      frame.run(kEventDerivative, corrected);
      gradient.add(frame, kEvents, corrected);
      frame[kState].add(frame[kResult], size(), corrected);
    }
    going_ |= lanes;
    return lanes;
  }

  void add_to_limit(const Row& row, double dloss_dt) const {
    const int64_t jump = row.segment->jump;
    double* const times = jump >= 0 ? pass().inputs.jumps : pass().inputs.t1;
    const int64_t place = jump >= 0 ? jump : row.index;
    if (times) put(times[place], times[place] + dloss_dt);
  }

  // Whether anything wants the derivative in the time at which a segment starts.
  bool start_moves(const Segment& segment) const {
    return solve().request.time_gradients || (segment.previous && segment.previous->event >= 0);
  }

  // For a row at its segment's start, where the path sets out at the segment's first velocity.
  HALTODE_INLINE void leave_along_velocity(int lane) {
    Row& row = rows_[lane];
    // A time just before a reset holds the state after it.
    while (row.segment->previous && has_saves(row)) add_saved(lane);
    leave_segment(lane, start_moves(*row.segment) ? -along(lane, Segment::kStartVelocity) : 0);
  }

  HALTODE_INLINE void leave_segment(int lane, double of_start) {
    Row& row = rows_[lane];
    going_ &= ~only(lane);
    row.grad_t = of_start;
    if (row.segment->previous) {
      row.segment = row.segment->previous;
      at_stop_ |= only(lane);
      return;
    }
    while (row.saves_left > 0) add_saved(lane);  // A time before t0 holds y0, whatever t0 is.
    const Inputs& gradients = pass().inputs;
    const Entries a = frame[kState];
    if (gradients.t0) put(gradients.t0[row.index], row.grad_t);
    if (gradients.y0) a.write_out(lane, gradients.y0 + row.index * given_size(), given_size());
    Real nan = 0;
    HALTODE_UNROLL
    for (int i = 0; i < given_size(); ++i) nan += a(i, lane) * 0;
    if (nan != 0) fail(row.index, kNonfinite);
  }

  HALTODE_INLINE void enter_step(int lane, const Step* step, double end) {
    FollowingTile::enter_step(lane, step, end);
    clocks_.limit[lane] = step->start;
    // The steps of a row lie far apart, where the processor would not look ahead.
    const uintptr_t previous = reinterpret_cast<uintptr_t>(step->previous);
    prefetch(previous);
    prefetch(previous + 64);
  }

  // A lane is going, or at the stop of a segment, or idle.
  Lanes going_ = 0, at_stop_ = 0;
  Row rows_[kMostLanes] = {};

 private:
  // A row's tape begins with a chain of three records, each of which would be waited for.
  HALTODE_INLINE void prefetch_coming_rows() const {
    if (kMostLanes == 1 || share.count <= 24) return;
    auto path = [&](int ahead) { return &solve().paths[share.first[ahead * share.stride]]; };
    prefetch(reinterpret_cast<uintptr_t>(path(24)));
    prefetch(reinterpret_cast<uintptr_t>(path(16)->last_segment));
    prefetch(reinterpret_cast<uintptr_t>(path(16)->last_segment) + 64);
    if (path(8)->status > kEvent) return;
    prefetch(reinterpret_cast<uintptr_t>(path(8)->last_segment->last_step));
    prefetch(reinterpret_cast<uintptr_t>(path(8)->last_segment->last_step) + 64);
  }

  // The event correction adds -mu dg/dy to the adjoint. Returns the lane if that takes a pullback.
  HALTODE_INLINE Lanes begin_correction(int lane, Real mu) const {
    const Segment* segment = rows_[lane].segment;
    if (const int column = program().threshold_column; column >= 0) {
      frame[kState].set(column, lane, frame[kState](column, lane) - mu);
      return 0;
    }
    if (program().events.count == 0) return 0;
    place_at_stop(lane, segment, Segment::kStopState, 0);
    frame[kCotangent].set_each(lane, program().events.count,
                               [&](int k) { return k == segment->event ? -mu : 0; });
    return only(lane);
  }

  // Applies the pullback of the reset or the impulse that follows each row's segment.
  HALTODE_INLINE void undo_changes(Lanes lanes) {
    const Results& upstream = pass().results;
    HALTODE_UNROLL
    for (int function = kFirstChange; function < program().functions; ++function) {
      Lanes own = 0;
      for (int lane : each(lanes)) {
        Row& row = rows_[lane];
        const Change change = change_after(*row.segment);
        if (change.function != function) continue;
        if (row.segment->event >= 0 && upstream.reset_times) {
          row.grad_t += upstream.reset_times[row.index * upstream.most_resets + --row.resets_left];
        }
        if (adjoint_is_zero(lane)) continue;
        place_at_stop(lane, row.segment, Segment::kStateBeforeChange, change.item);
        own |= only(lane);
      }
      if (!own) continue;
      frame[kCotangent].assign(frame[kState], size(), own);
      frame.run(change_routine(function), own);
      gradient.add(frame, function, own);
      frame[kState].assign(frame[kResult], size(), own);
      for (int lane : each(own)) rows_[lane].grad_t += frame[kResult](size(), lane);
    }
  }

  Lanes new_rows_ = 0, with_row_ = 0;
};
