#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "sim/cann/device.h"
#include "sim/cann/event.h"
#include "sim/cann/handles.h"
#include "sim/cann/memory.h"
#include "sim/cann/settings.h"
#include "sim/cann/stream.h"

namespace npu::sim {

// Everything that the process has of the simulated machine.
class Runtime {
 public:
  enum class Phase : uint8_t { kFresh, kInitialized, kFinalized };

  // The first call reads the settings and the device mask, once and for all. Fails in a child that
  // was forked after aclInit.
  static Runtime& get();
  static bool settings_read();

  const Settings settings;
  const Event::Clock::time_point start_time = Event::Clock::now();
  std::atomic<Phase> phase = Phase::kFresh;
  // From aclInit's configuration: the device of a thread that has chosen none, or -1.
  std::atomic<int> default_device = -1;
  AddressSpace memory;
  Handles<Stream> streams{"stream"};
  Handles<Event> events{"event"};

  // Fails if the mask hides every device.
  int device_count() const;
  Device& device(int index);
  Device& device_of(ContextHandle context);

  // The current device belongs to the thread.
  // A thread that has none takes the default device, if aclInit named one.
  Device& current_device();
  // The same, but it never takes the default device.
  Device& bound_device() const;
  // The index that current_device would give.
  int current_index() const;
  void bind_thread(Device& device);
  void drop_reference(Device& device);

  // Null names the current device's default stream.
  std::shared_ptr<Stream> stream(StreamHandle handle);
  // The same, but it must belong to the current device, as submitting work demands.
  std::shared_ptr<Stream> own_stream(StreamHandle handle);
  std::vector<std::pair<StreamHandle, std::shared_ptr<Stream>>> streams_of(const Device& device);

  // Fails unless a transfer between the two has the peer access that this chip needs.
  void require_path(const Device& first, const Device& second) const;

 private:
  Runtime();
  void require_initialized() const;

  std::deque<Device> devices_;
  std::mutex mutex_;
  std::vector<StreamHandle> default_streams_;
};

}  // namespace npu::sim
