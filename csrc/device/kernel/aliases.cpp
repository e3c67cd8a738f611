#include "device/kernel/aliases.h"

#include "device/kernel/host_memory.h"
#include "device/kernel/lane.h"

namespace npu::device {
namespace {

void copy_geometry(const at::Tensor& to, const at::Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                  from.storage_offset());
}

at::Tensor same_view_of(c10::Storage storage, c10::DispatchKey key, const at::Tensor& model) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), model.dtype());
  copy_geometry(tensor, model);
  if (model.is_conj() || model.is_neg() || model._is_zerotensor()) {
    tensor._set_conj(model.is_conj());
    tensor._set_neg(model.is_neg());
    tensor._set_zero(model._is_zerotensor());
  }
  return tensor;
}

c10::DataPtr borrowed(const c10::Storage& storage) {
  return {host_address(storage.data(), storage.nbytes()), c10::Device(c10::kCPU)};
}

}  // namespace

at::Tensor Aliases::to_host(const at::Tensor& tensor, bool written) {
  if (!tensor.defined() || !tensor.is_privateuseone()) {
    return tensor;
  }
  const c10::Storage& storage = host_storage(tensor.storage(), written);
  if (TensorPair* known = tensors_.find(tensor.unsafeGetTensorImpl())) {
    known->written |= written;
    return known->host;
  }
  lane().require_plain_layout(tensor);
  at::Tensor host = same_view_of(storage, c10::DispatchKey::CPU, tensor);
  // foreach kernels bump versions themselves, and would bump the alias's.
  if (written && !host.is_inference() && !tensor.is_inference()) {
    host.unsafeGetTensorImpl()->set_version_counter(
        tensor.unsafeGetTensorImpl()->version_counter());
  }
  return tensors_.add({tensor, std::move(host), written}).host;
}

const c10::Storage& Aliases::host_storage(const c10::Storage& storage, bool written) {
  const void* shared = storage.data();
  // Asking for mutable bytes gives a copy-on-write storage its own.
  const bool moved = written && storage.mutable_data() != shared;
  if (moved) {
    drain_current_stream();
  }
  if (StoragePair* known = storages_.find(storage.unsafeGetStorageImpl())) {
    if (moved) {
      known->host.set_data_ptr_noswap(borrowed(storage));
      known->aliased_bytes = known->host.data();
    }
    return known->host;
  }
  c10::Storage host(c10::Storage::use_byte_size_t(), storage.nbytes(), borrowed(storage),
                    redirecting_allocator(), storage.resizable());
  const void* bytes = host.data();
  return storages_.add({storage, std::move(host), bytes}).host;
}

const Aliases::StoragePair& Aliases::settle(const c10::Storage& host) {
  StoragePair* pair = storages_.find(host.unsafeGetStorageImpl());
  if (pair != nullptr && host.data() == pair->aliased_bytes) {
    return *pair;
  }
  c10::DataPtr block = move_to_device(host.mutable_data_ptr(), host.nbytes());
  if (pair == nullptr) {
    const c10::Device device = block.device();
    c10::Storage storage(c10::make_storage_impl(c10::StorageImpl::use_byte_size_t(),
                                                host.sym_nbytes(), std::move(block),
                                                lane().allocator(), /*resizable=*/true, device));
    return storages_.add({std::move(storage), host, host.data(), true});
  }
  pair->device.set_data_ptr_noswap(std::move(block));
  pair->device.set_nbytes(host.nbytes());
  pair->aliased_bytes = host.data();
  pair->replaced = true;
  return *pair;
}

void Aliases::write_back() {
  for (const auto& [device, host, written] : tensors_) {
    if (!written) {
      continue;
    }
    const StoragePair& storage = settle(host.storage());
    if (!storage.device.is_alias_of(device.storage())) {
      device.unsafeGetTensorImpl()->set_storage_keep_dtype(storage.device);
    }
    if (host.sizes() != device.sizes() || host.strides() != device.strides() ||
        host.storage_offset() != device.storage_offset()) {
      copy_geometry(device, host);
    }
    if (host.is_conj() != device.is_conj()) {
      device._set_conj(host.is_conj());
    }
    if (storage.replaced) {
      lane().storage_changed(device);
    }
  }
}

at::Tensor Aliases::to_device(const at::Tensor& result) {
  if (!result.defined()) {
    return result;
  }
  if (const TensorPair* known = tensors_.find(result.unsafeGetTensorImpl())) {
    return known->device;
  }
  TORCH_CHECK_NOT_IMPLEMENTED(
      result.layout() == c10::kStrided && !result.is_quantized() && !result.is_nested(),
      "The simulated NPU has dense tensors only, and this operator gives a sparse, quantized or "
      "nested one. Move its inputs to the CPU first.");
  const StoragePair& storage = settle(result.storage());
  at::Tensor tensor = same_view_of(storage.device, c10::DispatchKey::PrivateUse1, result);
  if (storage.replaced) {
    lane().storage_changed(tensor);
  }
  return tensor;
}

}  // namespace npu::device
