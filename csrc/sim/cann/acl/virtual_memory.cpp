// Reserving addresses, and mapping physical memory into them.
#include "sim/cann/virtual_memory.h"

#include "sim/cann/entry.h"

namespace npu::sim {
namespace {

constexpr int32_t kOnDevice = 1;      // ACL_MEM_LOCATION_TYPE_DEVICE
constexpr uint64_t kAnyImporter = 1;  // ACL_RT_VMM_EXPORT_FLAG_DISABLE_PID_VALIDATION

}  // namespace

struct PhysicalProperties {  // aclrtPhysicalMemProp
  int32_t handle_type;
  int32_t allocation_type;
  int32_t attribute;
  uint32_t device;
  int32_t location;
  uint64_t reserved;
};

NPU_SIM_EXPORT AclStatus aclrtReserveMemAddress(void** address, size_t size, size_t alignment,
                                                void* wanted, uint64_t /*flags*/) {
  return acl_entry(__func__, [&](Runtime& runtime) {
    require_pointer(static_cast<void*>(address), "virPtr");
    if (size == 0 || alignment != 0 || wanted != nullptr) {
      fail(kRtParamInvalid, "size must be positive, alignment 0 and expectPtr NULL");
    }
    *address = VirtualMemory::of(runtime).reserve(size);
  });
}

NPU_SIM_EXPORT AclStatus aclrtReleaseMemAddress(void* address) {
  return acl_entry(__func__,
                   [&](Runtime& runtime) { VirtualMemory::of(runtime).release(address); });
}

NPU_SIM_EXPORT AclStatus aclrtMallocPhysical(void** handle, size_t size,
                                             const PhysicalProperties* properties,
                                             uint64_t /*flags*/) {
  return acl_entry(__func__, [&](Runtime& runtime) {
    require_pointer(static_cast<void*>(handle), "handle");
    require_pointer(properties, "prop");
    if (properties->location != kOnDevice) {
      fail(kRtNotSupported, "the simulator has physical memory only on devices");
    }
    Device& device = runtime.device(static_cast<int>(properties->device));
    *handle = VirtualMemory::of(runtime).allocate(device, size);
  });
}

NPU_SIM_EXPORT AclStatus aclrtFreePhysical(void* handle) {
  return acl_entry(__func__, [&](Runtime& runtime) { VirtualMemory::of(runtime).free(handle); });
}

NPU_SIM_EXPORT AclStatus aclrtMapMem(void* address, size_t size, size_t offset, void* handle,
                                     uint64_t flags) {
  return acl_entry(__func__, [&](Runtime& runtime) {
    if (offset != 0 || flags != 0) {
      fail(kRtParamInvalid, "offset and flags must be 0");
    }
    VirtualMemory::of(runtime).map(address, size, handle);
  });
}

NPU_SIM_EXPORT AclStatus aclrtUnmapMem(void* address) {
  return acl_entry(__func__, [&](Runtime& runtime) { VirtualMemory::of(runtime).unmap(address); });
}

NPU_SIM_EXPORT AclStatus aclrtMemExportToShareableHandle(void* handle, int32_t /*handle_type*/,
                                                         uint64_t flags, uint64_t* shared) {
  return acl_entry(__func__, [&](Runtime& runtime) {
    require_pointer(shared, "shareableHandle");
    if (flags != kAnyImporter) {
      fail(kRtNotSupported, "the simulator keeps no list of the processes that may import");
    }
    *shared = VirtualMemory::of(runtime).share(handle);
  });
}

NPU_SIM_EXPORT AclStatus aclrtMemImportFromShareableHandle(uint64_t shared, int32_t device,
                                                           void** handle) {
  return acl_entry(__func__, [&](Runtime& runtime) {
    require_pointer(static_cast<void*>(handle), "handle");
    *handle = VirtualMemory::of(runtime).import(shared, runtime.device(device));
  });
}

}  // namespace npu::sim
