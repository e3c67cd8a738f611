#include "core/event.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <map>
#include <stdexcept>
#include <string>
#include <thread>

#include "cann/table.h"
#include "core/context.h"

namespace npu::core {
namespace {

// What aclrtCreateEvent uses: timed, and reusable without a reset.
constexpr uint32_t kFlagsWithoutEx = 0xE;
constexpr std::chrono::microseconds kPollInterval{200};

// Beyond this, CANN's own steps of 100 ms add little to a wait.
constexpr std::chrono::milliseconds kLongestPolling{1000};

std::atomic<bool> abandoned = false;

bool poll(cann::EventHandle event, std::chrono::milliseconds timeout) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (!is_complete(event)) {
    if (std::chrono::steady_clock::now() >= deadline) {
      return false;
    }
    std::this_thread::sleep_for(kPollInterval);
  }
  return true;
}

// Which error means "unsupported" depends on the chip, the runtime and the driver.
bool can_export_an_event(int device) {
  try {
    Event(device, Event::Kind::kInterprocess).exported();
    return true;
  } catch (const cann::Error&) {
    return false;
  }
}

}  // namespace

bool is_complete(cann::EventHandle event) {
  cann::EventStatus status = cann::kEventNotReady;
  NPU_CALL(aclrtQueryEventStatus, event, &status);
  return status == cann::kEventComplete;
}

void synchronize_interprocess(cann::EventHandle event) {
  poll(event, kLongestPolling);
  // Only this call reports a failed device.
  NPU_CALL(aclrtSynchronizeEvent, event);
}

bool driver_shares_events(long page_size) {
  cann::PackageVersion version{};
  const auto ask = cann::table().aclsysGetCANNVersion;
  return page_size == 4096 ||
         (ask != nullptr && ask(cann::kDriverPackage, &version) == cann::kSuccess &&
          std::strtol(version.version, nullptr, 10) >= 26);
}

void abandon_events() { abandoned = true; }

bool Event::interprocess_supported(int device) {
  const cann::Table& table = cann::table();
  if (table.aclrtCreateEventExWithFlag == nullptr || table.aclrtIpcGetEventHandle == nullptr ||
      table.aclrtIpcOpenEventHandle == nullptr) {
    return false;
  }
  static std::mutex mutex;
  static auto* known = new std::map<int, bool>;
  const DeviceGuard guard(device);
  const std::scoped_lock lock(mutex);
  if (!known->contains(device)) {
    known->emplace(device,
                   driver_shares_events(sysconf(_SC_PAGESIZE)) && can_export_an_event(device));
  }
  return known->at(device);
}

Event::Event(int device, Kind kind)
    : device_(device), kind_(kind), recorded_(kind == Kind::kInterprocess) {
  const DeviceGuard guard(device);
  if (kind == Kind::kExternal) {
    NPU_CALL(aclrtCreateEventWithFlag, &handle_, cann::kEventExternal);
  } else if (kind == Kind::kInterprocess) {
    NPU_CALL(aclrtCreateEventExWithFlag, &handle_, cann::kEventIpc);
  } else if (cann::table().aclrtCreateEventExWithFlag == nullptr) {
    NPU_CALL(aclrtCreateEventWithFlag, &handle_, kFlagsWithoutEx);
  } else {
    NPU_CALL(aclrtCreateEventExWithFlag, &handle_,
             cann::kEventSync | (kind == Kind::kTimed ? cann::kEventTimeLine : 0));
  }
}

Event::Event(int device, const cann::IpcEventHandle& exported)
    : device_(device), kind_(Kind::kInterprocess), recorded_(true) {
  const DeviceGuard guard(device);
  NPU_CALL(aclrtIpcOpenEventHandle, exported, &handle_);
}

Event::~Event() {
  if (in_bad_fork() || abandoned) {
    return;
  }
  try {
    // It needs no context, and a thread that has none must not be given one.
    NPU_CALL(aclrtDestroyEvent, handle_);
  } catch (const std::exception& error) {
    log_ignored("destroying an event", error);
  }
}

cann::IpcEventHandle Event::exported() const {
  const DeviceGuard guard(device_);
  cann::IpcEventHandle result{};  // the runtime fills only part of it
  NPU_CALL(aclrtIpcGetEventHandle, handle_, &result);
  return result;
}

void Event::record(const Stream& stream) {
  require_own(stream, "recorded");
  const DeviceGuard guard(device_);
  NPU_CALL(aclrtRecordEvent, handle_, stream.handle);
  recorded_ = true;
}

void Event::block(const Stream& stream) {
  if (kind_ == Kind::kExternal) {
    require_own(stream, "waited for");
  } else if (kind_ != Kind::kInterprocess && stream.device != device_) {
    synchronize();
    return;
  }
  const DeviceGuard guard(stream.device);
  if (kind_ == Kind::kExternal) {
    const std::scoped_lock lock(external_mutex_);
    if (awaited_) {
      throw std::runtime_error(
          "An external event can be waited for only once. Call reset() before using it again.");
    }
    NPU_CALL(aclrtStreamWaitEvent, stream.handle, handle_);
    awaited_ = true;
  } else if (recorded_) {
    NPU_CALL(aclrtStreamWaitEvent, stream.handle, handle_);
  }
}

void Event::reset(const Stream& stream) {
  require_own(stream, "reset");
  const DeviceGuard guard(device_);
  const std::scoped_lock lock(external_mutex_);
  NPU_CALL(aclrtResetEvent, handle_, stream.handle);
  awaited_ = false;
}

bool Event::done() const {
  if (!recorded_) {
    return true;
  }
  const DeviceGuard guard(device_);
  return is_complete(handle_);
}

void Event::synchronize() const {
  if (!recorded_) {
    return;
  }
  const DeviceGuard guard(device_);
  if (kind_ == Kind::kInterprocess) {
    synchronize_interprocess(handle_);
  } else {
    NPU_CALL(aclrtSynchronizeEvent, handle_);
  }
}

bool Event::synchronize_for(std::chrono::milliseconds timeout) const {
  if (!recorded_) {
    return true;
  }
  const DeviceGuard guard(device_);
  if (timeout.count() <= 0 || cann::table().aclrtSynchronizeEventWithTimeout == nullptr) {
    return poll(handle_, timeout);
  }
  if (kind_ == Kind::kInterprocess && !poll(handle_, timeout)) {
    return false;
  }
  const auto milliseconds = std::min<int64_t>(timeout.count(), std::numeric_limits<int32_t>::max());
  try {
    NPU_CALL(aclrtSynchronizeEventWithTimeout, handle_, static_cast<int32_t>(milliseconds));
    return true;
  } catch (const cann::Error& error) {
    if (error.code() == cann::kRtEventSyncTimeout) {
      return false;
    }
    throw;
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

void Event::require_own(const Stream& stream, const char* action) const {
  if (stream.device != device_) {
    throw std::runtime_error("An event of npu:" + std::to_string(device_) + " cannot be " + action +
                             " on a stream of npu:" + std::to_string(stream.device) +
                             ". Use one event per device.");
  }
}

}  // namespace npu::core
