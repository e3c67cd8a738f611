// The interprocess events that order a consumer after the producer's stream.
#pragma once

#include <deque>
#include <map>

#include "core/ipc/ledger.h"
#include "core/stream.h"

namespace npu::core::ipc {

// Recycles its events, so their number does not grow with the messages. Not thread-safe.
class Fences {
 public:
  // Marks the end of the stream's work in the slot. Where CANN has no interprocess events, it
  // waits for that work instead.
  void record(Slot& slot, const Stream& stream);
  // The event that a pending slot of this process names.
  cann::EventHandle event_of(const Slot& slot) const;
  // Call before a slot is reused.
  void forget(Slot& slot);
  // Takes back the events that their streams have reached.
  void recycle();

 private:
  struct Fence {
    int device;
    cann::EventHandle event;
    cann::IpcEventHandle exported;
    Slot* slot;
  };

  bool add_spare(int device);

  std::deque<Fence> pending_;
  std::map<int, std::deque<Fence>> spare_;
};

}  // namespace npu::core::ipc
