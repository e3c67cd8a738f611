#include "sim/cann/runtime.h"

#include <pthread.h>

#include <cstdlib>
#include <utility>

#include "cann/visible_devices.h"

namespace npu::sim {
namespace {

std::atomic<Runtime*> exists = nullptr;
std::atomic<bool> forked = false;
thread_local Device* thread_device = nullptr;

}  // namespace

Runtime& Runtime::get() {
  if (forked) {
    fail(kRtInternalError,
         "the runtime cannot be used in a process forked after it started; use the 'spawn' start "
         "method");
  }
  if (on_stream_worker()) {
    fail(kRtInternalError, "a host function must not call the runtime");
  }
  // Never destroyed: its users' destructors run in any order at exit.
  static auto* instance = new Runtime;
  return *instance;
}

bool Runtime::settings_read() { return exists != nullptr; }

Runtime::Runtime() : settings(Settings::from_environment()) {
  faults::set_from_environment();
  for (const int physical_id : visible_devices(settings.installed_devices)) {
    devices_.emplace_back(static_cast<int>(devices_.size()), physical_id,
                          settings.memory_per_device);
  }
  default_streams_.resize(devices_.size());
  exists = this;
  pthread_atfork(nullptr, nullptr, [] {
    forked = exists.load()->phase != Phase::kFresh;
    if (!forked) {
      exists.load()->memory.leave_parents_file();
    }
  });
}

int Runtime::device_count() const {
  if (devices_.empty()) {
    fail(kRtNoDevice, "ASCEND_RT_VISIBLE_DEVICES leaves no device visible: it must list ids below ",
         settings.installed_devices, " in ascending order");
  }
  return static_cast<int>(devices_.size());
}

Device& Runtime::device(int index) {
  if (index < 0 || index >= device_count()) {
    fail(kRtInvalidDevice, "there is no device ", index, "; ", devices_.size(), " are visible");
  }
  return devices_[index];
}

Device& Runtime::device_of(ContextHandle context) {
  for (Device& device : devices_) {
    if (&device == context && device.references > 0) {
      return device;
    }
  }
  fail(kRtContextNull, context, " is not a live context");
}

Device& Runtime::current_device() {
  if (thread_device == nullptr && default_device >= 0) {
    thread_device = &device(default_device);
    ++thread_device->references;
  }
  return bound_device();
}

int Runtime::current_index() const {
  const bool has_default = phase == Phase::kInitialized && default_device >= 0;
  return thread_device == nullptr && has_default ? default_device.load() : bound_device().index;
}

Device& Runtime::bound_device() const {
  // Before aclInit the thread merely has no device. torch_npu asks then, and relies on that code.
  if (phase == Phase::kFinalized) {
    require_initialized();
  }
  if (thread_device == nullptr || thread_device->references <= 0) {
    fail(kRtContextNull, "this thread has no device; call aclrtSetDevice first");
  }
  return *thread_device;
}

void Runtime::bind_thread(Device& device) {
  require_initialized();
  thread_device = &device;
}

void Runtime::drop_reference(Device& device) {
  const int64_t before = device.references--;
  if (before <= 0) {
    ++device.references;
    fail(kRtContextNull, "device ", device.index, " is not in use");
  }
  if (before > 1) {
    return;
  }
  for (const auto& [handle, stream] : streams_of(device)) {
    try {
      stream->synchronize(std::nullopt);
    } catch (const Failure&) {  // NOLINT(bugprone-empty-catch): a reset is how failures are cleared
    }
    stream->close();
    streams.remove(handle);
  }
  device.reset();
  const std::scoped_lock lock(mutex_);
  default_streams_[device.index] = nullptr;
}

std::shared_ptr<Stream> Runtime::stream(StreamHandle handle) {
  if (handle != nullptr) {
    return streams.get(handle);
  }
  Device& device = current_device();
  const std::scoped_lock lock(mutex_);
  StreamHandle& slot = default_streams_[device.index];
  if (slot == nullptr) {
    slot = streams.add(std::make_shared<Stream>(device));
  }
  return streams.get(slot);
}

std::shared_ptr<Stream> Runtime::own_stream(StreamHandle handle) {
  const Device& current = current_device();
  auto found = stream(handle);
  if (&found->device != &current) {
    fail(kRtStreamContext, "the stream belongs to device ", found->device.index,
         ", but this thread's device is ", current.index);
  }
  return found;
}

std::vector<std::pair<StreamHandle, std::shared_ptr<Stream>>> Runtime::streams_of(
    const Device& device) {
  return streams.where([&](const Stream& stream) { return &stream.device == &device; });
}

void Runtime::require_path(const Device& first, const Device& second) const {
  const bool open = first.has_path_to(second) && second.has_path_to(first);
  if (&first != &second && settings.family != ChipFamily::kA3 && !open) {
    fail(kRtParamInvalid, "devices ", first.index, " and ", second.index,
         " need aclrtDeviceEnablePeerAccess, in both directions");
  }
}

void Runtime::require_initialized() const {
  if (phase != Phase::kInitialized) {
    fail(kUninitialized,
         phase == Phase::kFresh ? "aclInit has not been called" : "aclFinalize has been called");
  }
}

}  // namespace npu::sim
