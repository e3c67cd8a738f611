// Logs what the allocators do, with the place that asked for each block. Python takes the log from
// time to time and replays it, in npu_strategy/_sim/preflight/holders.py.
#include "sim/torch/preflight/blocks.h"

#include <pthread.h>

#include <mutex>
#include <utility>

#include "cann/visible_devices.h"
#include "core/memory/tracker.h"
#include "sim/torch/preflight/lifetimes.h"
#include "sim/torch/preflight/lines.h"

namespace npu::checks {
namespace {

// `_BLOCK_EVENT` in npu_strategy/_sim/preflight/native.py has the same layout.
struct BlockEvent {
  uint64_t address;
  uint64_t size;
  Place place;
  uint16_t physical_device;
  BlockAction action;
  Pass pass;
};

class BlockLog {
 public:
  void add(const BlockEvent& event) {
    const std::scoped_lock lock(mutex_);
    events_.push_back(event);
  }

  std::vector<BlockEvent> take() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(events_, {});
  }

 private:
  std::mutex mutex_;
  std::vector<BlockEvent> events_;
};

// None of these is ever destroyed, since tensors are still being freed while the process exits.
BlockLog* block_log = nullptr;
LiveBlocks* blocks_in_use = new LiveBlocks;
const std::vector<int>* physical_devices = nullptr;
PyObject* on_out_of_memory = nullptr;

// The blocks that this thread has allocated since its last operator ended.
thread_local std::vector<BlockEvent> unplaced;

void place_blocks(Place place) {
  for (BlockEvent& event : std::exchange(unplaced, {})) {
    event.action = BlockAction::kPlaced;
    event.place = place;
    block_log->add(event);
  }
}

int tell_of_out_of_memory(void* /*unused*/) {
  PyObject* result = PyObject_CallNoArgs(on_out_of_memory);
  Py_XDECREF(result);
  return result == nullptr ? -1 : 0;
}

// The allocator is locked, so this must not take the GIL.
void track(int device, BlockAction action, uintptr_t address, size_t size) {
  const auto physical = static_cast<uint16_t>(physical_devices->at(device));
  const BlockEvent event{address, size, latest_place(), physical, action, current_pass()};
  block_log->add(event);
  if (action == BlockAction::kAllocated) {
    blocks_in_use->add(address, size);
  } else if (action == BlockAction::kFreed) {
    blocks_in_use->remove(address);
  }
  if (action == BlockAction::kAllocated && current_operator() == nullptr) {
    // A storage is being resized, as FSDP does to gather weights. The next operator fills it.
    unplaced.push_back(event);
    at_next_operator(&place_blocks);
  } else if (action == BlockAction::kOutOfMemory && Py_IsInitialized() != 0) {
    // Python runs this before the program's handlers, which may move the model off the device.
    Py_AddPendingCall(&tell_of_out_of_memory, nullptr);
  }
}

void track_core(int device, core::memory::Action action, uintptr_t address, size_t size) {
  using core::memory::Action;
  switch (action) {
    case Action::kAlloc:
      return track(device, BlockAction::kAllocated, address, size);
    case Action::kFreeRequested:
      return track(device, BlockAction::kFreed, address, size);
    case Action::kSegmentAlloc:
      return track(device, BlockAction::kReserved, address, size);
    case Action::kSegmentFree:
      return track(device, BlockAction::kReleased, address, size);
    case Action::kOutOfMemory:
      return track(device, BlockAction::kOutOfMemory, address, size);
    case Action::kFreeCompleted:
      return;
  }
}

}  // namespace

LiveBlocks& live_blocks() { return *blocks_in_use; }

// Python calls these with the GIL held.
#pragma GCC visibility push(default)
extern "C" {

// Follows the core's allocators, and returns the tracker for any other. Call it once, when the
// device starts.
BlockTracker npu_checks_follow_blocks(PyObject* out_of_memory) {
  on_out_of_memory = Py_NewRef(out_of_memory);
  physical_devices = new std::vector<int>(cann::visible_devices(cann::kMaxDevices));
  block_log = new BlockLog;
  // Another thread may hold their locks at a fork.
  pthread_atfork(nullptr, nullptr, [] {
    block_log = new BlockLog;
    blocks_in_use = new LiveBlocks;
  });
  core::memory::set_tracker(&track_core);
  return &track;
}

// Returns the events since the last call, as bytes.
PyObject* npu_checks_take_blocks() {
  const auto events = block_log == nullptr ? std::vector<BlockEvent>() : block_log->take();
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(events.data()),
                                   static_cast<Py_ssize_t>(events.size() * sizeof(BlockEvent)));
}
}
#pragma GCC visibility pop

}  // namespace npu::checks
