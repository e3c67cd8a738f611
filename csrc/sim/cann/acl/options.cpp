// Settings that tune Ascend's kernels. They are checked and remembered, and change nothing else:
// the simulator has the CPU's kernels.
#include <cstring>
#include <map>
#include <mutex>
#include <string>

#include "sim/cann/entry.h"

namespace npu::sim {
namespace {

template <typename Value>
class Options {
 public:
  void set(int option, Value value) {
    const std::scoped_lock lock(mutex_);
    values_[option] = std::move(value);
  }

  Value get(int option) {
    const std::scoped_lock lock(mutex_);
    return values_[option];
  }

  static Options& instance() {
    static auto* options = new Options;
    return *options;
  }

 private:
  std::mutex mutex_;
  std::map<int, Value> values_;
};

using CompileOptions = Options<std::string>;
using SystemOptions = Options<int64_t>;

constexpr int kJitCompileOption = 10;
constexpr int kOverflowModes = 2;

std::string compile_option(int option) {
  const std::string value = CompileOptions::instance().get(option);
  return value.empty() && option == kJitCompileOption ? "disable" : value;
}

// torch_npu sets options while it is imported, which must not fix the device mask.
template <typename Body>
AclStatus option_entry(const char* function, const Body& body) {
  return status_of(function, kRtInternalError, body);
}

}  // namespace

NPU_SIM_EXPORT AclStatus aclSetCompileopt(int option, const char* value) {
  return option_entry(__func__, [&] {
    require_pointer(value, "value");
    CompileOptions::instance().set(option, value);
  });
}

NPU_SIM_EXPORT size_t aclGetCompileoptSize(int option) {
  const std::string value = compile_option(option);
  return value.empty() ? 0 : value.size() + 1;
}

NPU_SIM_EXPORT AclStatus aclGetCompileopt(int option, char* value, size_t length) {
  return option_entry(__func__, [&] {
    require_pointer(value, "value");
    const std::string stored = compile_option(option);
    if (stored.empty() || stored.size() >= length) {
      fail(kInvalidParam, "option ", option, " is not set, or needs more than ", length, " bytes");
    }
    std::memcpy(value, stored.c_str(), stored.size() + 1);
  });
}

NPU_SIM_EXPORT AclStatus aclrtSetSysParamOpt(int option, int64_t value) {
  return option_entry(__func__, [&] { SystemOptions::instance().set(option, value); });
}

NPU_SIM_EXPORT AclStatus aclrtGetSysParamOpt(int option, int64_t* value) {
  return option_entry(__func__, [&] {
    require_pointer(value, "value");
    *value = SystemOptions::instance().get(option);
  });
}

NPU_SIM_EXPORT AclStatus aclrtCtxSetSysParamOpt(int option, int64_t value) {
  return acl_entry(__func__, [&](Runtime& runtime) {
    runtime.current_device();
    SystemOptions::instance().set(option, value);
  });
}

NPU_SIM_EXPORT AclStatus aclrtSetDeviceSatMode(int mode) {
  return acl_entry(__func__, [&](Runtime& runtime) {
    runtime.current_device();
    if (mode < 0 || mode >= kOverflowModes) {
      fail(kRtParamInvalid, "unknown overflow mode ", mode);
    }
  });
}

// torch_npu turns it on for chips that saturate. Like the mode above, it changes no result here.
NPU_SIM_EXPORT AclStatus aclrtSetStreamOverflowSwitch(StreamHandle stream, uint32_t flag) {
  return acl_entry(__func__, [&](Runtime& runtime) {
    runtime.own_stream(stream);
    if (flag > 1) {
      fail(kRtParamInvalid, "the overflow switch is 0 or 1, not ", flag);
    }
  });
}

NPU_SIM_EXPORT AclStatus aclrtSetOpExecuteTimeOut(uint32_t /*seconds*/) {
  return acl_entry(__func__, [](Runtime& runtime) { runtime.current_device(); });
}

// A setting of the process. torch_npu's process group makes it when it is created, which Accelerate
// does before it chooses a device.
NPU_SIM_EXPORT AclStatus aclrtSetOpWaitTimeout(uint32_t /*seconds*/) {
  return acl_entry(__func__, [](Runtime&) {});
}

}  // namespace npu::sim
