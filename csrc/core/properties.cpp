#include "core/properties.h"

#include "cann/table.h"
#include "core/context.h"

namespace npu::core {

Properties properties(int device) {
  start();
  check_device(device);
  const char* name = cann::table().aclrtGetSocName();
  if (name == nullptr) {
    cann::throw_failed("aclrtGetSocName", cann::kRtInternalError);
  }
  Properties result{.name = name};
  const auto id = static_cast<uint32_t>(device);
  NPU_CALL(aclGetDeviceCapability, id, cann::kCubeCoreCount, &result.cube_cores);
  NPU_CALL(aclGetDeviceCapability, id, cann::kVectorCoreCount, &result.vector_cores);
  NPU_CALL(aclGetDeviceCapability, id, cann::kL2Size, &result.l2_size);
  return result;
}

bool can_access_peer(int device, int peer) {
  start();
  check_device(device);
  check_device(peer);
  int32_t can_access = 0;
  if (device != peer) {
    NPU_CALL(aclrtDeviceCanAccessPeer, &can_access, device, peer);
  }
  return can_access != 0;
}

}  // namespace npu::core
