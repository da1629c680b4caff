// The entry points: packing the block, and sharing its rows among threads.
#include "api.h"

#include <memory>
#include <system_error>
#include <thread>

#include "backward.h"
#include "forward.h"

namespace {

// Calls work(0), ..., work(count - 1) in parallel, and throws bad_alloc if any of them did.
template <class Work>
void in_parallel(int count, Work work) {
  std::atomic<bool> exhausted{false};
  auto guarded = [&](int worker) {
    try {
      work(worker);
    } catch (const std::bad_alloc&) {
      exhausted = true;
    }
  };
#ifdef _OPENMP
  // These are torch's own threads, which spin between its operations. Threads of ours would have
  // to fight them for the cores.
#pragma omp parallel for num_threads(count) schedule(static, 1)
  for (int worker = 0; worker < count; ++worker) guarded(worker);
#else
  std::vector<std::thread> threads;
  threads.reserve(count);
  for (int worker = 1; worker < count; ++worker) {
    try {
      threads.emplace_back(guarded, worker);
    } catch (const std::system_error&) {
      guarded(worker);
    }
  }
  guarded(0);
  for (std::thread& thread : threads) thread.join();
#endif
  if (exhausted) throw std::bad_alloc();
}

// A thread is worth waking for a few rows.
int workers_for(int64_t rows, int threads) { return std::clamp<int64_t>(rows / 4, 1, std::max(threads, 1)); }

bool has_gradient(const Stops& upstream, int64_t row, int dim) {
  auto any = [&](const float* v) { return std::any_of(v, v + dim, [](float x) { return x != 0; }); };
  return upstream.time[row] != 0 || any(upstream.x + row * dim) || any(upstream.mean_field + row * dim);
}

bool any_failed(const int64_t* status, int64_t batch) {
  return std::any_of(status, status + batch, [](int64_t s) { return s > kEvent; });
}

// Gives the longest path to the least loaded worker, and so on down. A fixed split, unlike a
// shared queue, keeps the order of the gradient's sum the same from run to run.
std::vector<std::vector<int64_t>> share_out(const Block& block, std::vector<int64_t> rows, int workers) {
  auto steps = [&](int64_t row) { return block.paths[row].steps.size(); };
  std::stable_sort(rows.begin(), rows.end(), [&](int64_t a, int64_t b) { return steps(a) > steps(b); });
  std::vector<std::vector<int64_t>> shares(workers);
  std::vector<int64_t> loads(workers);
  for (int64_t row : rows) {
    const auto least = std::min_element(loads.begin(), loads.end());
    *least += steps(row);
    shares[least - loads.begin()].push_back(row);
  }
  return shares;
}

}  // namespace

int haltode_forward(const NetSpec* field, const NetSpec* halting, const MethodSpec* method,
                    const Options* options, const float* x0, int64_t batch, const Stops* stops,
                    int64_t* counts, int threads, void** tape) try {
  std::minstd_rand random;
  const int dim = field->layers[field->depth - 1].outputs;
  const int workers = workers_for(batch, threads);
  std::unique_ptr<Block> block(new Block{pack(*field, random), pack(*halting, random), Method(*method),
                                         *options, dim, padded(dim), std::vector<Path>(tape ? batch : 0), std::vector<Arena>(workers)});
  const int capacity = std::clamp<int64_t>((batch + workers - 1) / workers, 1, kTile);
  std::atomic<int64_t> next{0};
  in_parallel(workers, [&](int worker) { ForwardTile(*block, block->arenas[worker], x0, batch, *stops, counts).run(next, capacity); });
  if (tape) *tape = block.release();
  return any_failed(counts, batch);
} catch (const std::bad_alloc&) {
  return -1;
}

int haltode_backward(const void* tape, const Stops* upstream, float* grad_x0, float* grad_weights,
                     int64_t* status, int threads) try {
  const Block& block = *static_cast<const Block*>(tape);
  std::vector<int64_t> rows;
  for (size_t row = 0; row < block.paths.size(); ++row) {
    if (block.paths[row].status <= kEvent && has_gradient(*upstream, row, block.dim)) rows.push_back(row);
  }
  const auto shares = share_out(block, rows, workers_for(rows.size(), threads));
  std::vector<std::unique_ptr<BackwardTile>> tiles(shares.size());
  in_parallel(shares.size(), [&](int worker) {
    tiles[worker] = std::make_unique<BackwardTile>(block, *upstream, grad_x0, status);
    tiles[worker]->run(shares[worker]);
  });
  for (const auto& tile : tiles) {
    tile->halting_gradient.add_to(block.halting, tile->field_gradient.add_to(block.field, grad_weights));
  }
  return any_failed(status, block.paths.size());
} catch (const std::bad_alloc&) {
  return -1;
}

void haltode_free(void* tape) { delete static_cast<Block*>(tape); }
