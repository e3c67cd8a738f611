// Choosing the allocator and looking inside it. All of it is thread-safe.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/memory/memory.h"

namespace npu::core::memory {

// A user's library, with torch_npu's C signatures. The hooks may be null.
struct Plugin {
  std::function<void*(size_t, int, cann::StreamHandle)> alloc;
  std::function<void(void*, size_t, int, cann::StreamHandle)> free;
  void (*init)(int device_count) = nullptr;
  void (*reset)(bool check_error) = nullptr;
  void (*memory_fraction)(double fraction, int device) = nullptr;
  void* (*base_alloc)(void* address, size_t* size) = nullptr;
  void (*reset_peak)(int8_t device) = nullptr;
};

enum class Kind : uint8_t { kCaching, kDirect, kArena, kPlugin };

// Applied to each device when it is first used, so that a process touches no other.
struct Settings {
  Kind kind = Kind::kCaching;
  // The limit is `bytes` unless that is 0, and then a share of the device.
  size_t limit_bytes = 0;
  double limit_fraction = 1;
  // What an arena must leave free.
  size_t headroom = 0;
  Plugin plugin{};
};

// Throws once any device's allocator is in use.
NPU_API void configure(Settings settings);
// As torch.npu.get_allocator_backend gives it.
NPU_API std::string backend_name();
NPU_API size_t limit(int device);

// For a framework that queues work on the host in front of its streams. `flush` submits it. It is
// never called by `free`, which may therefore come from that queue's own thread.
NPU_API void set_queue_flush(void (*flush)(const Stream&));

// Unlike `free`, these throw if the address is not that of a live block.
NPU_API void checked_free(void* address);
// Withdraws a record_stream, when the caller has ordered the streams itself.
NPU_API void erase_stream(int device, void* address, const Stream& stream);
NPU_API void empty_cache(int device);

// The whole allocation of the runtime's that holds an address, if it is ours.
NPU_API std::optional<std::pair<void*, size_t>> segment_of(int device, void* address);

// A pool keeps its own segments, apart from other allocations, while anybody holds it.
using PoolId = std::pair<uint64_t, uint64_t>;
// The first holder decides where its segments come from: a plug-in, or the device's allocator.
NPU_API void hold_pool(int device, PoolId pool, std::optional<Plugin> plugin = std::nullopt);
NPU_API void release_pool(int device, PoolId pool);
NPU_API int pool_holders(int device, PoolId pool);
// Holds the pool, and gives it the allocations that `applies` accepts, until `end_pool`.
NPU_API void begin_pool(int device, PoolId pool, std::function<bool(cann::StreamHandle)> applies);
NPU_API void end_pool(int device, PoolId pool);

// Where an allocation came from, in a form that only the recorder's owner knows.
using Origin = std::shared_ptr<void>;
// It is called with no lock held.
using Recorder = Origin (*)();

// Keeps each device's latest `most_entries` actions. 0 stops, and forgets them.
NPU_API void set_trace(size_t most_entries, Recorder recorder);
NPU_API bool tracing();

// In the order of torch's TraceEntry::Action.
enum class Action : uint8_t {
  kAlloc,
  kFreeRequested,
  kFreeCompleted,
  kSegmentAlloc,
  kSegmentFree,
  kOutOfMemory = 8,
};

struct TraceEntry {
  Action action;
  // For kOutOfMemory, the device's free bytes.
  uintptr_t address;
  size_t size;
  cann::StreamHandle stream;
  int64_t time_us;
  Origin origin;
};

struct BlockState {
  enum class Use : uint8_t { kAllocated, kAwaitingFree, kInactive };

  uintptr_t address;
  size_t size;
  size_t requested;
  Use use;
  Origin origin;
};

struct SegmentState {
  uintptr_t address;
  size_t size;
  cann::StreamHandle stream;
  bool small;
  PoolId pool;
  // They cover the segment, in order.
  std::vector<BlockState> blocks;
};

struct Snapshot {
  std::vector<SegmentState> segments;
  std::vector<TraceEntry> trace;
};

NPU_API Snapshot snapshot(int device);

}  // namespace npu::core::memory
