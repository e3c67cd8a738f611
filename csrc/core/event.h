// Every kind of event that ACL has, and waits that can time out.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <mutex>

#include "core/stream.h"

namespace npu::core {

// Thread-safe.
class NPU_API Event {
 public:
  enum class Kind : uint8_t {
    kPlain,
    kTimed,
    // Any process may record it, and a stream of any device may wait for it.
    kInterprocess,
    // A flag that one stream sets and one waits for, in either order, until it is reset.
    kExternal,
  };

  static bool interprocess_supported(int device);

  explicit Event(int device, Kind kind = Kind::kPlain);
  // Opens another process's event, which must still exist there.
  Event(int device, const cann::IpcEventHandle& exported);
  ~Event();
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  int device() const { return device_; }
  cann::EventHandle handle() const { return handle_; }
  cann::IpcEventHandle exported() const;

  void record(const Stream& stream);
  // Orders the stream's later work after the latest record. A stream of another device can wait
  // only for an interprocess event; for a plain or timed one, the host waits instead.
  void block(const Stream& stream);
  void reset(const Stream& stream);

  bool done() const;
  void synchronize() const;
  // Returns false if the time runs out.
  bool synchronize_for(std::chrono::milliseconds timeout) const;
  // These two first wait for completion.
  float milliseconds_until(const Event& end) const;
  uint64_t timestamp_us() const;

 private:
  void require_own(const Stream& stream, const char* action) const;

  const int device_;
  const Kind kind_;
  cann::EventHandle handle_ = nullptr;
  // Whether there may be a record to wait for. Another process can make one at any time.
  std::atomic<bool> recorded_;
  std::mutex external_mutex_;
  bool awaited_ = false;
};

// For a bare handle, on the thread's device.
NPU_API bool is_complete(cann::EventHandle event);
// CANN's own wait for an interprocess event sleeps in steps of 100 ms, so this polls first.
void synchronize_interprocess(cann::EventHandle event);
// Before 26.0, the driver has interprocess events only on hosts with pages of 4 KiB.
NPU_API bool driver_shares_events(long page_size);

// From now on events are left for the process's exit to free, since torch_npu finalises CANN first.
NPU_API void abandon_events();

}  // namespace npu::core
