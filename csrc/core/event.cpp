#include "core/event.h"

#include <stdexcept>
#include <string>

#include "cann/table.h"
#include "core/context.h"

namespace npu::core {
namespace {

// What aclrtCreateEvent uses: timed, and reusable without a reset.
constexpr uint32_t kFlagsWithoutEx = 0xE;

}  // namespace

Event::Event(int device, bool timing) : device_(device) {
  const DeviceGuard guard(device);
  if (cann::table().aclrtCreateEventExWithFlag == nullptr) {
    NPU_CALL(aclrtCreateEventWithFlag, &handle_, kFlagsWithoutEx);
  } else {
    NPU_CALL(aclrtCreateEventExWithFlag, &handle_,
             cann::kEventSync | (timing ? cann::kEventTimeLine : 0));
  }
}

Event::~Event() {
  if (in_bad_fork()) {
    return;
  }
  try {
    const DeviceGuard guard(device_);
    NPU_CALL(aclrtDestroyEvent, handle_);
  } catch (const std::exception& error) {
    log_ignored("destroying an event", error);
  }
}

void Event::record(const Stream& stream) {
  if (stream.device != device_) {
    throw std::runtime_error("An event of npu:" + std::to_string(device_) +
                             " cannot be recorded on a stream of npu:" +
                             std::to_string(stream.device) + ". Use one event per device.");
  }
  const DeviceGuard guard(device_);
  NPU_CALL(aclrtRecordEvent, handle_, stream.handle);
  recorded_ = true;
}

void Event::block(const Stream& stream) const {
  if (stream.device != device_) {
    synchronize();
  } else if (recorded_) {
    const DeviceGuard guard(device_);
    NPU_CALL(aclrtStreamWaitEvent, stream.handle, handle_);
  }
}

bool Event::done() const {
  if (!recorded_) {
    return true;
  }
  const DeviceGuard guard(device_);
  cann::EventStatus status = cann::kEventNotReady;
  NPU_CALL(aclrtQueryEventStatus, handle_, &status);
  return status == cann::kEventComplete;
}

void Event::synchronize() const {
  if (recorded_) {
    const DeviceGuard guard(device_);
    NPU_CALL(aclrtSynchronizeEvent, handle_);
  }
}

float Event::milliseconds_until(const Event& end) const {
  synchronize();
  end.synchronize();
  const DeviceGuard guard(device_);
  float milliseconds = 0;
  NPU_CALL(aclrtEventElapsedTime, &milliseconds, handle_, end.handle_);
  return milliseconds;
}

uint64_t Event::timestamp_us() const {
  synchronize();
  const DeviceGuard guard(device_);
  uint64_t microseconds = 0;
  NPU_CALL(aclrtEventGetTimestamp, handle_, &microseconds);
  return microseconds;
}

}  // namespace npu::core
