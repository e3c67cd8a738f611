// Devices, contexts and peer access.
#include <algorithm>
#include <array>
#include <string_view>

#include "sim/cann/entry.h"

namespace npu::sim {
namespace {

int64_t cube_cores(const Settings& settings) {
  if (settings.family == ChipFamily::k910) {
    return 32;
  }
  constexpr std::array<std::string_view, 4> kSmaller{"910B3", "910B4", "9362", "9372"};
  const auto is_this = [&](auto name) { return settings.chip.find(name) != std::string::npos; };
  return std::ranges::any_of(kSmaller, is_this) ? 20 : 24;
}

void synchronize_device(Runtime& runtime, Timeout timeout) {
  const Device& device = runtime.current_device();
  HostWait wait(/*blocking=*/true);
  for (const auto& [handle, stream] : runtime.streams_of(device)) {
    wait.about(stream.get());
    if (!wait.finished(stream->synchronize(timeout))) {
      fail(kRtStreamSyncTimeout, "device ", device.index, " is still busy");
    }
  }
}

}  // namespace

const char* aclrtGetSocName() {
  const char* name = nullptr;
  acl_entry(__func__, [&](Runtime& runtime) { name = runtime.settings.chip.c_str(); });
  return name;
}

AclStatus aclrtGetDeviceCount(uint32_t* count) {
  return acl_entry(__func__, [&](Runtime& runtime) {
    require_pointer(count, "count");
    *count = runtime.device_count();
  });
}

AclStatus aclrtGetDevice(int32_t* index) {
  return acl_entry(__func__, [&](Runtime& runtime) {
    require_pointer(index, "deviceId");
    *index = runtime.current_index();
  });
}

AclStatus aclrtSetDevice(int32_t index) {
  return acl_entry(__func__, [&](Runtime& runtime) {
    Device& device = runtime.device(index);
    runtime.bind_thread(device);
    ++device.references;
  });
}

NPU_SIM_EXPORT AclStatus aclrtResetDevice(int32_t index) {
  return acl_entry(__func__,
                   [&](Runtime& runtime) { runtime.drop_reference(runtime.device(index)); });
}

NPU_SIM_EXPORT AclStatus aclrtGetPrimaryCtxState(int32_t index, uint32_t* /*flags*/,
                                                 int32_t* active) {
  return acl_entry(__func__, [&](Runtime& runtime) {
    require_pointer(active, "active");
    *active = runtime.device(index).references > 0 ? 1 : 0;
  });
}

NPU_SIM_EXPORT AclStatus aclrtGetLogicDevIdByUserDevId(int32_t index, int32_t* physical_id) {
  return acl_entry(__func__, [&](Runtime& runtime) {
    require_pointer(physical_id, "logicDevId");
    *physical_id = runtime.device(index).physical_id;
  });
}

// An aclrtUuid is 16 bytes. A device has the same ones in every process, whatever the mask.
NPU_SIM_EXPORT AclStatus aclrtDeviceGetUuid(int32_t index, std::array<char, 16>* uuid) {
  return acl_entry(__func__, [&](Runtime& runtime) {
    require_pointer(uuid, "uuid");
    const int physical_id = runtime.device(index).physical_id;
    constexpr std::array<char, 16> kPrefix{{"simulated NPU"}};
    *uuid = kPrefix;
    uuid->back() = static_cast<char>(physical_id);
  });
}

AclStatus aclrtGetCurrentContext(ContextHandle* context) {
  return acl_entry(__func__, [&](Runtime& runtime) {
    require_pointer(static_cast<void*>(context), "context");
    *context = &runtime.bound_device();
  });
}

AclStatus aclrtSetCurrentContext(ContextHandle context) {
  return acl_entry(__func__, [&](Runtime& runtime) {
    require_pointer(context, "context");
    runtime.bind_thread(runtime.device_of(context));
  });
}

AclStatus aclrtSynchronizeDevice() {
  return acl_entry(__func__, [](Runtime& runtime) { synchronize_device(runtime, std::nullopt); });
}

AclStatus aclrtSynchronizeDeviceWithTimeout(int32_t timeout) {
  return acl_entry(__func__,
                   [&](Runtime& runtime) { synchronize_device(runtime, timeout_from(timeout)); });
}

AclStatus aclGetDeviceCapability(uint32_t index, DeviceInfo info, int64_t* value) {
  return acl_entry(__func__, [&](Runtime& runtime) {
    require_pointer(value, "value");
    runtime.device(static_cast<int>(index));
    const Settings& settings = runtime.settings;
    const bool first_generation = settings.family == ChipFamily::k910;
    if (info == kCubeCoreCount) {
      *value = cube_cores(settings);
    } else if (info == kVectorCoreCount) {
      *value = first_generation ? 0 : 2 * cube_cores(settings);
    } else if (info == kL2Size) {
      *value = 0;  // no cache is modelled
    } else {
      fail(kInvalidParam, "unknown device information ", static_cast<int>(info));
    }
  });
}

AclStatus aclrtDeviceCanAccessPeer(int32_t* can_access, int32_t index, int32_t peer) {
  return acl_entry(__func__, [&](Runtime& runtime) {
    require_pointer(can_access, "canAccessPeer");
    if (&runtime.device(index) == &runtime.device(peer)) {
      fail(kInvalidParam, "a device is not its own peer");
    }
    *can_access = 1;
  });
}

AclStatus aclrtDeviceEnablePeerAccess(int32_t peer, uint32_t flags) {
  return acl_entry(__func__, [&](Runtime& runtime) {
    if (flags != 0) {
      fail(kFeatureUnsupported, "flags must be 0");
    }
    Device& device = runtime.current_device();
    if (device.index == peer) {
      fail(kInvalidParam, "a device is not its own peer");
    }
    device.open_path_to(runtime.device(peer));
  });
}

}  // namespace npu::sim
