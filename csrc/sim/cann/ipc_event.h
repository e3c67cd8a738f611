#pragma once

#include <memory>

#include "sim/cann/event.h"

namespace npu::sim {

// An event whose state lies in memory that other processes can map.
class IpcEvent final : public Event {
 public:
  explicit IpcEvent(Device& device);
  // Fails unless the exporter still has the event.
  IpcEvent(Device& device, const IpcEventHandle& handle);
  ~IpcEvent() override;

  // Fills in the first 8 bytes only, as CANN does.
  void export_to(IpcEventHandle& handle) const;

  void record(Stream& stream) override;
  void make_wait(Stream& stream) override;
  bool complete() override;
  bool synchronize(Timeout timeout) override;
  Clock::time_point time() override;

 private:
  struct Slot;
  class Table;

  // Fails if the process that made the record has ended without running it.
  bool has_run(uint64_t ticket) const;

  std::shared_ptr<Table> table_;
  Slot* slot_ = nullptr;
  uint64_t key_ = 0;
  const bool imported_;
};

}  // namespace npu::sim
