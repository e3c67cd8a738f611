#include "core/memory/sources.h"

#include <sstream>

#include "cann/table.h"
#include "core/context.h"

namespace npu::core::memory {
namespace {

constexpr uintptr_t kAlignment = 64;

Extent at(void* address, Extent request) {
  request.address = static_cast<std::byte*>(address);
  return request;
}

bool overlaps(const Segments& taken, const Extent& extent) {
  const auto after = taken.lower_bound(extent.end());
  return after != taken.begin() && std::prev(after)->second.end() > extent.address;
}

[[noreturn]] void blame_plugin(const Extent& extent, const char* fault) {
  std::ostringstream message;
  message << "The allocator plug-in returned " << static_cast<void*>(extent.address) << " for "
          << extent.size << " bytes, which " << fault << ".";
  throw std::runtime_error(message.str());
}

}  // namespace

Extent RuntimeSource::allocate(const Extent& request) {
  const DeviceGuard guard(device_);
  void* address = nullptr;
  try {
    // Every block has its own tail, so the runtime need add none.
    if (cann::table().aclrtMallocAlign32 != nullptr) {
      NPU_CALL(aclrtMallocAlign32, &address, request.size, cann::kHugeFirst);
    } else {
      NPU_CALL(aclrtMalloc, &address, request.size, cann::kHugeFirst);
    }
  } catch (const cann::Error& error) {
    if (error.code() == cann::kRtOutOfMemory) {
      return {};
    }
    throw;
  }
  return at(address, request);
}

void RuntimeSource::free(const Extent& extent) {
  const DeviceGuard guard(device_);
  NPU_CALL(aclrtFree, static_cast<void*>(extent.address));
}

Extent PluginSource::allocate(const Extent& request) {
  const DeviceGuard guard(device_);
  const Extent extent = at(plugin_.alloc(request.size, device_, request.stream), request);
  if (extent.address == nullptr) {
    return {};
  }
  if (overlaps(taken_, extent)) {
    blame_plugin(extent, "overlaps a block that is still in use");
  }
  if (reinterpret_cast<uintptr_t>(extent.address) % kAlignment != 0) {
    free(extent);
    blame_plugin(extent, "is not 64-byte aligned, as CANN requires");
  }
  return extent;
}

void PluginSource::free(const Extent& extent) {
  const DeviceGuard guard(device_);
  plugin_.free(extent.address, extent.size, device_, extent.stream);
}

void PluginSource::release_cached() {
  if (plugin_.reset != nullptr) {
    const DeviceGuard guard(device_);
    plugin_.reset(true);
  }
}

}  // namespace npu::core::memory
