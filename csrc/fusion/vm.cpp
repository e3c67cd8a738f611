// The tile virtual machine's C interface: runs one fused stage on host memory.

#include <algorithm>
#include <atomic>
#include <new>
#include <span>

#include "fusion/chain.h"
#include "fusion/layout.h"
#include "fusion/operations.h"
#include "fusion/pool.h"
#include "fusion/prefetch.h"
#include "fusion/program.h"
#include "fusion/simd.h"
#include "fusion/tile.h"

namespace npu::fusion {
namespace {

// GOMP_parallel. Borrowing torch's OpenMP threads avoids a second pool that competes with them.
using RunOnThreads = void (*)(void (*body)(void*), void* argument, unsigned threads,
                              unsigned flags);

// Elements. A few registers and the lines being prefetched fit a 32 KiB first-level cache.
constexpr int64_t kTileSize = 1024;
// A stage that is one chain keeps no tile in cache, so its tiles need only outlast their set-up.
constexpr int64_t kChainTileSize = 8192;
constexpr int64_t kChainPrefetchDistance = 256;
// Keeps registers from falling on the same cache sets.
constexpr int64_t kRegisterSkew = 5 * kCacheLine;
// An output this large, with its inputs, will have left the cache before anything reads it.
constexpr int64_t kStreamedBytes = int64_t{8} * 1024 * 1024;

constexpr int64_t kElementsPerThread = 32768;
constexpr int64_t kBatchesPerThread = 8;
// Long reductions are cut into parts by their shape alone, so no result depends on the threads.
constexpr int64_t kPartsWanted = 64;
constexpr int64_t kMinTilesPerPart = 32;
constexpr int64_t kWidestElement = 8;

const Operations& operations() {
  static const Operations* const table = [] {
    auto* result = new Operations;
    add_memory_operations(*result);
    add_elementwise_operations(*result);
    add_reductions(*result);
    return result;
  }();
  return *table;
}

int64_t whole_lines(int64_t bytes) { return ceil_div(bytes, kCacheLine) * kCacheLine; }

bool is_one_chain(const Program& program) {
  return program.header.mode == Mode::kPointwise &&
         std::ranges::all_of(program.code.subspan(program.header.numbers), [](const auto& step) {
           return operations()[step.opcode].chaining != Chaining::kNone;
         });
}

void choose_streamed_outputs(const Header& header, Layout& layout) {
  const auto inputs = std::span(layout.tensors).first(header.inputs);
  for (Tensor& output : std::span(layout.tensors).subspan(header.inputs, header.full_outputs)) {
    const bool in_place = std::ranges::find(inputs, output.data, &Tensor::data) != inputs.end();
    const int64_t bytes = layout.rows.count * layout.columns.count * output.item_size;
    output.streamed = simd::kCanStream && bytes >= kStreamedBytes && !in_place;
  }
}

// One thread's state.
struct Worker {
  Tile tile;
  const Instruction* code;
  Prefetcher prefetcher{};
  Chain chain{tile, code, prefetcher};
};

// The tiles form a grid. Accumulating stages sweep along one of its axes for each position on the
// other, and a job is one part of one sweep. In other stages a job is a tile.
class Launch {
 public:
  Launch(const void* bytecode, const int64_t* words, const std::byte* numbers)
      : program_(bytecode),
        one_chain_(is_one_chain(program_)),
        layout_(program_.header, words, one_chain_ ? kChainTileSize : kTileSize),
        numbers_(numbers) {
    const Header& header = program_.header;
    choose_streamed_outputs(header, layout_);
    if (header.mode == Mode::kAccumulate) {
      sweeps_ = layout_.reduces_rows ? layout_.column_blocks : layout_.row_blocks;
      sweep_length_ = layout_.reduces_rows ? layout_.row_blocks : layout_.column_blocks;
      parts_ = std::max<int64_t>(1, std::min(kPartsWanted / std::max<int64_t>(sweeps_, 1),
                                             sweep_length_ / kMinTilesPerPart));
    } else {
      sweeps_ = layout_.row_blocks * layout_.column_blocks;
    }
    register_bytes_ =
        whole_lines(layout_.tile_rows * layout_.tile_columns * kWidestElement) + kRegisterSkew;
    accumulator_bytes_ =
        whole_lines((layout_.reduces_rows ? layout_.tile_columns : 1) * kWidestElement);
    part_bytes_ = header.accumulators * accumulator_bytes_;
    view_bytes_ = whole_lines(header.instructions * static_cast<int64_t>(sizeof(View)));
    thread_bytes_ = view_bytes_ + part_bytes_ + (header.slots * register_bytes_);
  }

  void run(int64_t threads, RunOnThreads run_on_threads) {
    const int64_t jobs = sweeps_ * parts_;
    const int64_t worthwhile = layout_.rows.count * layout_.columns.count / kElementsPerThread;
    const int64_t workers =
        run_on_threads == nullptr ? 1 : std::max<int64_t>(1, std::min({threads, jobs, worthwhile}));
    batch_ = std::max<int64_t>(1, jobs / (workers * kBatchesPerThread));
    const Lease lease((workers * thread_bytes_) + (parts_ > 1 ? jobs * part_bytes_ : 0));
    memory_ = lease.memory();
    partials_ = memory_ + (workers * thread_bytes_);
    workers_ = workers;
    if (workers == 1) {
      work();
    } else {
      // Always the whole team: OpenMP ends and restarts threads when its size changes.
      run_on_threads([](void* self) { static_cast<Launch*>(self)->work(); }, this, threads, 0);
    }
    if (parts_ > 1) {
      Tile tile = make_tile(0);
      for (int64_t sweep = 0; sweep < sweeps_; ++sweep) {
        finish(tile, sweep, {partials_ + (sweep * parts_ * part_bytes_), part_bytes_, parts_});
      }
    }
  }

 private:
  [[nodiscard]] Tile make_tile(int64_t worker) const {
    std::byte* memory = memory_ + (worker * thread_bytes_);
    return {.layout = &layout_,
            .numbers = numbers_,
            .values = reinterpret_cast<View*>(memory),
            .registers = memory + view_bytes_ + part_bytes_,
            .register_bytes = register_bytes_,
            .accumulators = memory + view_bytes_,
            .accumulator_bytes = accumulator_bytes_};
  }

  void work() {
    const int64_t index = next_worker_++;
    if (index >= workers_) {
      return;
    }
    Worker worker{make_tile(index), program_.code.data()};
    execute(worker, 0, program_.header.numbers);
    const int64_t jobs = sweeps_ * parts_;
    for (int64_t first = next_job_.fetch_add(batch_); first < jobs;
         first = next_job_.fetch_add(batch_)) {
      for (int64_t job = first; job < std::min(first + batch_, jobs); ++job) {
        if (program_.header.mode == Mode::kAccumulate) {
          accumulate(worker, job);
        } else {
          run_tile(worker, job / layout_.column_blocks, job % layout_.column_blocks);
        }
      }
    }
    simd::finish_streaming();
  }

  void accumulate(Worker& worker, int64_t job) const {
    Tile& tile = worker.tile;
    const int64_t sweep = job / parts_;
    const int64_t part = job % parts_;
    if (parts_ > 1) {
      tile.accumulators = partials_ + (job * part_bytes_);
    }
    const int64_t first = sweep_length_ * part / parts_;
    for (int64_t step = first; step < sweep_length_ * (part + 1) / parts_; ++step) {
      tile.starts_sweep = step == first;
      run_tile(worker, layout_.reduces_rows ? step : sweep, layout_.reduces_rows ? sweep : step);
    }
    if (parts_ == 1) {
      finish(tile, sweep, {tile.accumulators, 0, sweep_length_ == 0 ? 0 : 1});
    }
  }

  void finish(Tile& tile, int64_t sweep, const Partials& partials) const {
    tile.rows = 1;
    tile.first_row = layout_.reduces_rows ? 0 : sweep;
    place_columns(tile, layout_.reduces_rows ? sweep : 0);
    for (const Instruction& instruction : program_.code) {
      if (const auto finish = table_[instruction.opcode].finish) {
        finish(tile, instruction, partials);
      }
    }
  }

  void place_columns(Tile& tile, int64_t block) const {
    tile.first_column = block * layout_.tile_columns;
    tile.columns = std::min(layout_.tile_columns, layout_.columns.count - tile.first_column);
  }

  void run_tile(Worker& worker, int64_t row_block, int64_t column_block) const {
    Tile& tile = worker.tile;
    const int64_t run = layout_.rows.sizes[0];
    const int64_t within_run = row_block % layout_.blocks_per_run * layout_.tile_rows;
    tile.first_row = (row_block / layout_.blocks_per_run * run) + within_run;
    tile.rows = std::min(layout_.tile_rows, run - within_run);
    place_columns(tile, column_block);
    aim_prefetcher(worker);
    execute(worker, program_.header.numbers, program_.header.instructions);
  }

  // Guesses that the next tile follows this one in memory, for tensors that are dense in it.
  void aim_prefetcher(Worker& worker) const {
    const Tile& tile = worker.tile;
    worker.prefetcher.restart(tile.rows * tile.columns);
    const bool moves_down = layout_.reduces_rows || layout_.column_blocks == 1;
    for (const Tensor& tensor : layout_.tensors) {
      const int64_t pitch = tensor.row_strides[0];
      const int64_t ahead = moves_down ? tile.rows * pitch : tile.columns;
      if (!tensor.streamed && tensor.has_dense_rows() && ahead != 0 &&
          (tile.rows == 1 || pitch == tile.columns)) {
        const int64_t start = offset_of(tile.first_row, layout_.rows, tensor.row_strides);
        const int64_t distance = one_chain_ ? kChainPrefetchDistance : ahead;
        worker.prefetcher.add(
            tensor.data + ((start + tile.first_column + distance) * tensor.item_size),
            tensor.item_size);
      }
    }
  }

  void execute(Worker& worker, int32_t first, int32_t last) const {
    for (int32_t i = first; i < last; ++i) {
      const Operation& operation = table_[program_.code[i].opcode];
      if (!worker.chain.append(i, operation)) {
        worker.chain.flush();
        worker.tile.values[i] = operation.run(worker.tile, program_.code[i]);
      }
    }
    worker.chain.flush();
  }

  const Operation* table_ = operations().data();
  Program program_;
  bool one_chain_;
  Layout layout_;
  const std::byte* numbers_;

  int64_t sweeps_ = 0;
  int64_t sweep_length_ = 1;
  int64_t parts_ = 1;
  int64_t batch_ = 1;
  int64_t workers_ = 1;

  int64_t register_bytes_ = 0;
  int64_t accumulator_bytes_ = 0;
  int64_t part_bytes_ = 0;
  int64_t view_bytes_ = 0;
  int64_t thread_bytes_ = 0;
  std::byte* memory_ = nullptr;
  std::byte* partials_ = nullptr;

  std::atomic<int64_t> next_worker_ = 0;
  std::atomic<int64_t> next_job_ = 0;
};

}  // namespace
}  // namespace npu::fusion

#pragma GCC visibility push(default)
extern "C" {

// Null beyond the last opcode.
const char* npu_fusion_operation_name(int opcode) {
  const auto& table = npu::fusion::operations();
  return static_cast<size_t>(opcode) < table.size() ? table[opcode].name.c_str() : nullptr;
}

int npu_fusion_executors_made() { return npu::fusion::executors_made(); }

// False, with nothing written, if there is no memory for an executor.
bool npu_fusion_run(const void* bytecode, const int64_t* words, const std::byte* numbers,
                    int threads, npu::fusion::RunOnThreads run_on_threads) {
  try {
    npu::fusion::Launch(bytecode, words, numbers).run(threads, run_on_threads);
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}
}
#pragma GCC visibility pop
