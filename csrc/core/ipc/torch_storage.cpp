#include "core/ipc/torch_storage.h"

#include <array>
#include <cstdint>
#include <stdexcept>
#include <utility>

namespace npu::core::ipc {
namespace {

// How c10::StorageImpl begins from torch 2.7 to 2.16 (c10/core/StorageImpl.h).
struct Fields {
  void* virtual_table;
  uint64_t reference_counts;
  void* data;
  std::array<void*, 2> deleter_and_context;
  std::array<int8_t, 2> device;
  uint64_t size;
  uint8_t size_is_symbolic;
  uint8_t resizable;
  uint8_t received_cuda;
  // These flags turn on torch's checks of an access. The one that refuses any access is the third
  // in torch 2.13 and the fourth in 2.16, and it is heeded before the others.
  std::array<uint8_t, 4> access_checks;
};

Fields& fields_of(const TorchStorage& storage) {
  Fields& fields = *static_cast<Fields*>(storage.impl);
  if (fields.data != storage.data || fields.size != storage.size || fields.size_is_symbolic != 0 ||
      fields.resizable != static_cast<uint8_t>(storage.resizable)) {
    throw std::runtime_error(
        "Cannot share NPU tensors with this build of torch, whose storages have an unknown "
        "layout. Send CPU tensors, or upgrade to torch 2.13.");
  }
  return fields;
}

}  // namespace

void swap_memory(const TorchStorage& first, const TorchStorage& second) {
  Fields& one = fields_of(first);
  Fields& other = fields_of(second);
  if (one.size != other.size || one.device != other.device) {
    throw std::invalid_argument("The two storages differ in their size or their device.");
  }
  std::swap(one.data, other.data);
  std::swap(one.deleter_and_context, other.deleter_and_context);
  std::swap(one.resizable, other.resizable);
}

void forbid_access(const TorchStorage& storage) { fields_of(storage).access_checks.fill(1); }

}  // namespace npu::core::ipc
