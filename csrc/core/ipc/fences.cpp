#include "core/ipc/fences.h"

#include <algorithm>

#include "cann/table.h"
#include "core/context.h"
#include "core/event.h"

namespace npu::core::ipc {
namespace {

// A producer that is further ahead of its streams than this waits for them.
constexpr size_t kMostPending = 1024;

}  // namespace

void Fences::record(Slot& slot, const Stream& stream) {
  slot.pending = false;
  if (stream.idle()) {
    stream.synchronize();  // reports a failure of that work
    return;
  }
  recycle();
  const DeviceGuard guard(stream.device);
  std::deque<Fence>& spare = spare_[stream.device];
  if (pending_.size() >= kMostPending || (spare.empty() && !add_spare(stream.device))) {
    stream.synchronize();
    return;
  }
  NPU_CALL(aclrtRecordEvent, spare.front().event, stream.handle);
  Fence& fence = pending_.emplace_back(spare.front());
  spare.pop_front();
  fence.slot = &slot;
  slot.event = fence.exported;
  slot.pending = true;
}

cann::EventHandle Fences::event_of(const Slot& slot) const {
  const auto found = std::ranges::find(pending_, &slot, &Fence::slot);
  return found == pending_.end() ? nullptr : found->event;
}

void Fences::forget(Slot& slot) {
  if (slot.pending.exchange(false)) {
    std::ranges::find(pending_, &slot, &Fence::slot)->slot = nullptr;
  }
}

void Fences::recycle() {
  for (; !pending_.empty(); pending_.pop_front()) {
    const Fence& oldest = pending_.front();
    const DeviceGuard guard(oldest.device);
    if (!is_complete(oldest.event)) {
      return;
    }
    if (oldest.slot != nullptr) {
      oldest.slot->pending = false;
    }
    spare_[oldest.device].push_back(oldest);
  }
}

bool Fences::add_spare(int device) {
  const cann::Table& acl = cann::table();
  if (!Event::interprocess_supported(device)) {
    return false;
  }
  Fence fence{.device = device, .event = nullptr, .exported = {}, .slot = nullptr};
  if (acl.aclrtCreateEventExWithFlag(&fence.event, cann::kEventIpc) == cann::kSuccess) {
    if (acl.aclrtIpcGetEventHandle(fence.event, &fence.exported) == cann::kSuccess) {
      spare_[device].push_back(fence);
      return true;
    }
    acl.aclrtDestroyEvent(fence.event);
  }
  acl.aclGetRecentErrMsg();  // or it would be blamed for the next failure
  return false;
}

}  // namespace npu::core::ipc
