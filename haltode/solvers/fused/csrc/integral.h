// The parameter gradient of a tile's rows, by quadrature over the dense output of a and x. A panel
// whose integral is inaccurate is halved. The twin is integral.py, which gives the reasons.
#pragma once

#include "points.h"

// An accepted backward step.
struct Piece : Stretch {
  const Step* source;    // the forward step that it lies in
  float s_start, s_end;  // the integrand along the fixed direction
};

class Integral {
 public:
  Integral(const Problem& problem, Points& points, const Constants* constants)
      : problem_(problem), rule_(problem.rule), points_(points), constants_(constants),
        floats_((problem.method.degree + 1) * problem.width) {}

  // Keeps a row's step, and returns the place for its powers of a.
  HALTODE_NOINLINE float* keep(int row, const Piece& piece) {
    Track& track = tracks_[row];
    const size_t index = track.pieces.size();
    // Starting from a few steps to a panel shows the rule every feature that the solver met. A stiff
    // adjoint's steps differ in length by decades, so each has its own.
    if (!track.open || index - track.panels.back().first == kStepsInAPanel || problem_.method.implicit) {
      track.panels.push_back({piece, row, index, index, piece.s_start, 0, 0});
    }
    Panel& panel = track.panels.back();
    panel.last = index, panel.end = piece.end, panel.s_end = piece.s_end, track.open = true;
    track.pieces.push_back(piece);
    if (track.powers.size() < (index + 1) * floats_) track.powers.resize((index + 1) * floats_);
    return &track.powers[index * floats_];
  }

  // No panel may span a jump in a.
  void cut(int row) { tracks_[row].open = false; }

  // Has the next `integrate` take the steps that a row has kept.
  HALTODE_NOINLINE void submit(int row) {
    for (Panel& panel : tracks_[row].panels) panel.row = row, queue_.push_back(panel);
    tracks_[row].panels.clear();
    cut(row);
  }

  HALTODE_NOINLINE void integrate() {
    for (size_t next = 0; next < queue_.size();) {
      const int count = std::min<size_t>(queue_.size() - next, kPoints / rule_.count);
      add_panels(next, count);
      next += count;
    }
    for (const Panel& panel : queue_) tracks_[panel.row].pieces.clear();
    queue_.clear();
  }

  // kReachedEnd, unless the row's integral has failed.
  Status status(int row) const { return tracks_[row].status; }

  // Forgets `row`, and gives its place to `last`.
  HALTODE_NOINLINE void replace(int row, int last) {
    Track& track = tracks_[row];
    track.pieces.clear(), track.panels.clear();
    track.open = false, track.sums = {}, track.splits = 0, track.status = kReachedEnd;
    if (row != last) std::swap(track, tracks_[last]);
  }

 private:
  static constexpr size_t kStepsInAPanel = 8;

  struct Panel : Stretch {
    int row;
    size_t first, last;  // the row's pieces that it lies in
    float s_start, s_end;
    // Its half of its parent's integral of |s|, which stands in for its own until its turn. Judged
    // against itself alone, a panel whose integrand is mostly rounding would be halved for ever.
    float size;
  };

  struct Track {
    std::vector<Piece> pieces;
    std::vector<float, CacheAligned<float>> powers;
    std::vector<Panel> panels;
    bool open = false;  // whether the next piece may join the last panel
    Sums sums;
    int64_t splits = 0;
    Status status = kReachedEnd;
  };

  // One pass through the nets for all the nodes of `count` panels in the queue.
  void add_panels(size_t first, int count) {
    const int nodes = rule_.count;
    for (int i = 0; i < count; ++i) place(queue_[first + i], i * nodes);
    points_.evaluate(count * nodes);
    points_.differentiate();
    if (rule_.check_count > 0) {
      const float* terms = points_.along_direction();
      bool accurate[kPoints];
      for (int i = 0; i < count; ++i) accurate[i] = judge(queue_[first + i], terms + i * nodes);
      for (int i = count - 1; i >= 0; --i) {
        if (!accurate[i]) points_.move(--count * nodes, i * nodes, nodes);
      }
    }
    if (count > 0) points_.add_gradient(count * nodes);
  }

  void place(const Panel& panel, int point) {
    const Track& track = tracks_[panel.row];
    const double width = panel.start - panel.end;
    size_t i = panel.first;
    for (int n = 0; n < rule_.count; ++n, ++point) {
      const double t = panel.start - rule_.nodes[n] * width;
      while (i < panel.last && (track.pieces[i].end - t) * width > 0) ++i;
      points_.place(point, *track.pieces[i].source, t);
      const float* powers = &track.powers[i * floats_];
      track.pieces[i].read(points_.adjoint(point), powers, problem_.method.degree, problem_.width, t);
      points_.weigh(point, constants_[panel.row], width * rule_.weights[n]);
    }
  }

  // Whether the panel is accurate. If not, its halves join the queue, until its row fails.
  bool judge(Panel panel, const float* terms) {
    Track& track = tracks_[panel.row];
    const double width = panel.start - panel.end;
    Sums& sums = track.sums;
    sums.size = std::max(sums.size - panel.size, 0.0f);
    Sums with = sums;
    const float tolerance = problem_.task.integral_tolerance;
    const float error = rule_.error(terms, width * panel.s_start, width * panel.s_end, tolerance, with);
    if (std::isnan(error)) track.status = kNonfinite;
    if (track.status != kReachedEnd) return false;
    // The clock can place a jump no better than its shortest step.
    if (error <= 1 || std::abs(width) <= shortest_step(panel.start)) {
      sums = with;
      return true;
    }
    if (++track.splits > problem_.task.max_steps) track.status = kMaxSteps;

    panel.size = (with.size - sums.size) / 2, sums.size = with.size;
    Panel other = panel;
    const int middle = rule_.count / 2;  // A rule with checks has a node there.
    panel.end = other.start = (panel.start + panel.end) / 2;
    panel.s_end = other.s_start = terms[middle] / (width * rule_.weights[middle]);
    queue_.push_back(panel), queue_.push_back(other);
    return false;
  }

  const Problem& problem_;
  const Rule& rule_;
  Points& points_;
  const Constants* constants_;  // of each row
  const size_t floats_;         // in a piece's powers

  Track tracks_[kTile];
  std::vector<Panel> queue_;
};
