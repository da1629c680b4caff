// The entry points on a GPU, for one pass: HALTODE_TILE is its class. device.py launches them.
//
// A launch gives each worker a bounded number of turns, so that the host can answer Ctrl-C and no
// display's watchdog ends it. A worker that has more to do is suspended, and the next launch
// resumes it.
#pragma once

#include "../continuous.h"
#include "../discrete.h"
#include "../forward.h"
#include "../tangent.h"

// A worker between launches. The lasting part of its frame follows, after kSuspendedBytes.
struct Suspended {
  int64_t turns;  // that it has had, or -1 once it has finished
  HALTODE_TILE tile;
};
static_assert(sizeof(Suspended) <= kSuspendedBytes);

HALTODE_INLINE void begin(Tile&, const Launch&, int64_t) {}

HALTODE_INLINE void begin(BackwardTile& tile, const Launch& launch, int64_t worker) {
  const int64_t rows = launch.arguments->solve.settings.batch - worker;
  tile.share = {launch.order + worker, (rows + launch.workers - 1) / launch.workers,
                launch.workers};
  tile.gradient.sums = launch.sums + worker * launch.sum_count;
}

template <class Kind>
HALTODE_INLINE void take_turn(Kind& tile, const Launch& launch, int64_t worker, int64_t turn) {
  if constexpr (__is_base_of(BackwardTile, Kind)) {
    const int64_t in_round = turn - (launch.turns - launch.round);
    tile.gradient.products = {launch.factors, in_round * launch.workers + worker};
    tile.take_turn();
  } else {
    tile.take_turn(&launch.report->next_row);
  }
}

// Gives the tile its frame, with the lasting entries of an earlier launch if there was one.
HALTODE_INLINE void set_up(Frame& frame, Vec* memory, const Launch& launch, const Real* lasting) {
  frame.entries = {memory, 1};
  frame.pass = launch.arguments;
  frame.entries.fill(frame.program().frame_size, 0);
  frame.set_up();
  if (!launch.resuming) return;
  frame.bind(0, frame.rows[0]);
  frame.entries.read_in(0, lasting, frame.program().lasting);
}

// That a processor is to hold. A lone thread may have all the registers that a thread can.
constexpr int kLeastBlocks = kWorkerThreads == 1 ? 1 : 16;

extern "C" __global__ void __launch_bounds__(HALTODE_BLOCK_THREADS, kLeastBlocks)
    haltode_pass(const Launch launch) {
  const int64_t worker = (int64_t(blockIdx.x) * blockDim.x + threadIdx.x) / kWorkerThreads;
  if (worker >= launch.workers) return;
  char* const place = launch.suspended + worker * launch.suspended_bytes;
  Suspended& suspended = *reinterpret_cast<Suspended*>(place);
  Real* const lasting = reinterpret_cast<Real*>(place + kSuspendedBytes);
  int64_t turn = launch.resuming ? suspended.turns : 0;
  if (turn < 0) return;

  HALTODE_TILE tile{};
  if (launch.resuming) {
    tile = suspended.tile;
  } else {
    begin(tile, launch, worker);
  }
#if HALTODE_WORKER_THREADS == 1
  Vec memory[HALTODE_FRAME_SIZE];
#else
  Vec* const memory = shared_frame;
#endif
  set_up(tile.frame, memory, launch, lasting);

  const int64_t bytes = tile.bytes_in_a_turn();
  for (; !tile.finished() && turn < launch.turns; ++turn) {
    if (!tile.arena.reserve(launch, bytes)) break;
    take_turn(tile, launch, worker, turn);
  }
  if (thread_of_worker() == 0) atomicMax((long long*)&launch.report->most_turns, (long long)turn);
  put(suspended.turns, tile.finished() ? -1 : turn);
  if (tile.finished()) return;
  put(launch.report->unfinished, 1);
  tile.frame.entries.write_out(0, lasting, tile.frame.program().lasting);
  tile.frame.entries.data = nullptr;  // Storing a local array's address would keep it in memory.
  put(suspended.tile, tile);
}

// A thread for each row.
extern "C" __global__ void haltode_resets(const ResetsLaunch launch) {
  const int64_t row = int64_t(blockIdx.x) * blockDim.x + threadIdx.x, first = row * launch.most;
  if (row < launch.batch)
    write_resets(launch.paths[row], launch.most, launch.times + first, launch.events + first);
}
