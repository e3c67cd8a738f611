#pragma once

#include <cstdint>

#include "core/stream.h"

namespace npu::core {

// An ACL event of one device. It can be recorded any number of times.
class NPU_API Event {
 public:
  explicit Event(int device, bool timing = false);
  ~Event();
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  int device() const { return device_; }
  cann::EventHandle handle() const { return handle_; }

  void record(const Stream& stream);
  // Orders the stream's later work after the latest record. A stream of another device cannot wait
  // for an ordinary event, so there the host waits instead.
  void block(const Stream& stream) const;
  bool done() const;
  void synchronize() const;
  // Both wait for completion first.
  float milliseconds_until(const Event& end) const;
  uint64_t timestamp_us() const;

 private:
  int device_;
  cann::EventHandle handle_ = nullptr;
  bool recorded_ = false;
};

}  // namespace npu::core
