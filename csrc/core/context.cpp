#include "core/context.h"

#include <pthread.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <mutex>
#include <string>

#include "cann/table.h"
#include "cann/visible_devices.h"

namespace npu::core {
namespace {

std::atomic<bool> is_started = false;
std::atomic<bool> is_forked = false;
std::atomic<int> started_device_count = 0;
std::array<std::atomic<cann::ContextHandle>, cann::kMaxDevices> contexts{};

int ask_runtime_for_count() {
  uint32_t count = 0;
  const int code = cann::table().aclrtGetDeviceCount(&count);
  if (code != cann::kSuccess && code != cann::kRtNoDevice) {
    cann::throw_failed("aclrtGetDeviceCount", code);
  }
  return code == cann::kSuccess ? static_cast<int>(count) : 0;
}

cann::ContextHandle current_context() {
  cann::ContextHandle context = nullptr;
  const int code = cann::table().aclrtGetCurrentContext(&context);
  if (code == cann::kRtContextNull) {
    cann::table().aclGetRecentErrMsg();  // or it would be blamed for the next failure
    return nullptr;
  }
  if (code != cann::kSuccess) {
    cann::throw_failed("aclrtGetCurrentContext", code);
  }
  return context;
}

// A thread with no context counts as being on aclInit's default device, and CANN cannot take a
// context away again. Null if there is no default, or if we have not opened it.
cann::ContextHandle default_context() {
  int32_t device = 0;
  if (cann::table().aclrtGetDevice(&device) != cann::kSuccess) {
    cann::table().aclGetRecentErrMsg();
    return nullptr;
  }
  return contexts.at(device);
}

}  // namespace

void start() {
  if (is_forked) {
    throw cann::Error(cann::kUninitialized,
                      "Cannot re-initialize NPU in forked subprocess: the parent had already "
                      "started the device. Use the 'spawn' start method.");
  }
  if (is_started) {
    return;
  }
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (is_started) {
    return;
  }
  const int code = cann::table().aclInit(nullptr);
  if (code == cann::kRepeatInitialize) {
    cann::table().aclGetRecentErrMsg();
  } else if (code != cann::kSuccess) {
    cann::throw_failed("aclInit", code);
  }
  started_device_count = ask_runtime_for_count();
  pthread_atfork(nullptr, nullptr, [] { is_forked = true; });
  is_started = true;
}

bool started() { return is_started && !is_forked; }

bool in_bad_fork() { return is_forked; }

int device_count() {
  if (is_started) {
    return started_device_count;
  }
  if (cann::table().drvGetDevNum == nullptr) {
    return ask_runtime_for_count();
  }
  uint32_t installed = 0;
  NPU_CALL(drvGetDevNum, &installed);
  return static_cast<int>(cann::visible_devices(static_cast<int>(installed)).size());
}

bool follows_mask() {
  start();
  uint32_t installed = cann::kMaxDevices;
  if (cann::table().drvGetDevNum != nullptr) {
    NPU_CALL(drvGetDevNum, &installed);
  }
  const std::vector<int> wanted = cann::visible_devices(static_cast<int>(installed));
  if (static_cast<int>(wanted.size()) != device_count()) {
    return false;
  }
  const auto id_of = cann::table().aclrtGetLogicDevIdByUserDevId;
  for (int device = 0; id_of != nullptr && device < device_count(); ++device) {
    int32_t id = 0;
    NPU_CALL(aclrtGetLogicDevIdByUserDevId, device, &id);
    if (id != wanted[device]) {
      return false;
    }
  }
  return true;
}

void check_device(int device) {
  if (const int count = device_count(); device < 0 || device >= count) {
    const std::string visible = count == 0
                                    ? "no NPU is visible; check ASCEND_RT_VISIBLE_DEVICES"
                                    : "this process sees npu:0 to npu:" + std::to_string(count - 1);
    throw cann::Error(cann::kRtInvalidDevice,
                      "There is no npu:" + std::to_string(device) + ": " + visible + ".");
  }
}

void bind_thread(int device) {
  start();
  check_device(device);
  if (const cann::ContextHandle known = contexts.at(device)) {
    NPU_CALL(aclrtSetCurrentContext, known);
    return;
  }
  // This takes a reference that we never drop, which keeps the remembered context alive.
  NPU_CALL(aclrtSetDevice, device);
  contexts.at(device) = current_context();
}

DeviceGuard::DeviceGuard(int device) {
  start();
  check_device(device);
  cann::ContextHandle current = current_context();
  if (current == nullptr) {
    current = default_context();
  } else if (current == contexts.at(device)) {
    return;
  }
  try {
    bind_thread(device);
  } catch (const cann::Error&) {
    if (current != nullptr) {
      cann::table().aclrtSetCurrentContext(current);
    }
    throw;
  }
  previous_ = current;
}

DeviceGuard::~DeviceGuard() {
  try {
    // torch_npu remembers the thread's device, so leaving it on ours is worth a second attempt.
    if (previous_ != nullptr && cann::table().aclrtSetCurrentContext(previous_) != cann::kSuccess) {
      NPU_CALL(aclrtSetCurrentContext, previous_);
    }
  } catch (const std::exception& error) {
    log_ignored("restoring the thread's device", error);
  }
}

void synchronize_device(int device) {
  const DeviceGuard guard(device);
  NPU_CALL(aclrtSynchronizeDevice);
}

void log_ignored(const char* activity, const std::exception& error) noexcept {
  std::fprintf(stderr, "npu_strategy: error while %s: %s\n", activity, error.what());
}

}  // namespace npu::core
