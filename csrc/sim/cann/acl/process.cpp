// Starting, ending, versions and error text.
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <iterator>
#include <utility>

#include "sim/cann/entry.h"

namespace npu::sim {
namespace {

thread_local std::string recent_error;

// Finds {"defaultDevice": {"default_device": "N"}}, the one setting that changes what we model.
int default_device_in(const char* config_path) {
  if (config_path == nullptr || *config_path == '\0') {
    return -1;
  }
  std::ifstream file(config_path);
  if (!file) {
    fail(kInvalidParam, "cannot read ", config_path);
  }
  const std::string json(std::istreambuf_iterator<char>(file), {});
  const size_t key = json.find("\"default_device\"");
  const size_t digit = json.find_first_of("0123456789", key);
  return digit == std::string::npos ? -1 : std::stoi(json.substr(digit));
}

void write_version(PackageVersion& version, int major, int minor, int release) {
  version = {};
  std::snprintf(version.version, sizeof version.version, "%d.%d.%d", major, minor, release);
  std::snprintf(version.major_version, sizeof version.major_version, "%d", major);
  std::snprintf(version.minor_version, sizeof version.minor_version, "%d", minor);
  std::snprintf(version.release_version, sizeof version.release_version, "%d", release);
}

}  // namespace

void remember_error(const char* function, const char* message) noexcept {
  try {
    recent_error = text("[simulator] ", function, ": ", message);
  } catch (const std::exception&) {
    recent_error.clear();
  }
}

const char* aclGetRecentErrMsg() {
  thread_local std::string reported;
  reported = std::exchange(recent_error, {});
  return reported.empty() ? nullptr : reported.c_str();
}

AclStatus aclInit(const char* config_path) {
  return acl_entry(__func__, [&](Runtime& runtime) {
    const int default_device = default_device_in(config_path);
    auto expected = Runtime::Phase::kFresh;
    if (!runtime.phase.compare_exchange_strong(expected, Runtime::Phase::kInitialized)) {
      fail(kRepeatInitialize, "already initialised");
    }
    runtime.default_device = default_device;
  });
}

NPU_SIM_EXPORT AclStatus aclFinalize() {
  return acl_entry(__func__, [](Runtime& runtime) {
    if (runtime.phase.exchange(Runtime::Phase::kFinalized) == Runtime::Phase::kFinalized) {
      fail(kRepeatFinalize, "already finalised");
    }
  });
}

// The version calls read files on a real machine, so they do not start the runtime.
AclStatus aclsysGetCANNVersion(Package package, PackageVersion* version) {
  return status_of(__func__, kRtInternalError, [&] {
    require_pointer(version, "version");
    if (package == kDriverPackage) {
      write_version(*version, 25, 5, 0);
    } else {
      // torch_npu starts in another way before 8.3.
      const auto minor = environment_number("NPU_SIM_CANN_MINOR", 5, 2, 5);
      write_version(*version, 8, static_cast<int>(minor), 0);
    }
  });
}

AclStatus aclrtGetVersion(int32_t* major, int32_t* minor, int32_t* patch) {
  return status_of(__func__, kRtInternalError, [&] {
    require_pointer(major, "majorVersion");
    require_pointer(minor, "minorVersion");
    require_pointer(patch, "patchVersion");
    *major = 1;
    *minor = 17;
    *patch = 0;
  });
}

NPU_SIM_EXPORT int drvGetDevNum(uint32_t* count) {
  return status_of(__func__, kRtInternalError, [&] {
    require_pointer(count, "count");
    *count = Settings::from_environment().installed_devices;
  });
}

AclStatus aclrtDeviceGetBareTgid(int32_t* pid) {
  return acl_entry(__func__, [&](Runtime&) {
    require_pointer(pid, "pid");
    *pid = getpid();
  });
}

// The failure that stopped this thread's device, if any.
NPU_SIM_EXPORT AclStatus aclrtPeekAtLastError(int /*level*/) {
  try {
    const Device& device = Runtime::get().current_device();
    return status_of(__func__, kRtInternalError, [&] { device.throw_if_stopped(); });
  } catch (const std::exception&) {
    return kSuccess;
  }
}

// CANN writes these to its own log files. The simulator keeps none.
// NOLINTNEXTLINE(modernize-avoid-variadic-functions)
NPU_SIM_EXPORT void aclAppLog(int /*level*/, const char* /*function*/, const char* /*file*/,
                              uint32_t /*line*/, const char* /*format*/, ...) {}

}  // namespace npu::sim
