#include "sim/torch/kernel/aliases.h"

#include <ATen/SparseTensorImpl.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors.h>

#include "sim/torch/kernel/host_memory.h"
#include "sim/torch/kernel/lane.h"
#include "sim/torch/kernel/observer.h"

namespace npu::device {
namespace {

void copy_geometry(const at::Tensor& to, const at::Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                  from.storage_offset());
}

at::Tensor same_view_of(c10::Storage storage, c10::DispatchKey key, const at::Tensor& model) {
  constexpr c10::DispatchKeySet kLazyOperations(
      {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative, c10::DispatchKey::ZeroTensor});
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key) | (model.key_set() & kLazyOperations),
      model.dtype());
  copy_geometry(tensor, model);
  return tensor;
}

at::SparseTensorImpl& coo(const at::Tensor& tensor) {
  return *static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

at::Tensor same_coo_of(const at::Tensor& indices, const at::Tensor& values,
                       const at::Tensor& model) {
  const at::SparseTensorImpl& form = coo(model);
  return at::_sparse_coo_tensor_with_dims_and_tensors(
      form.sparse_dim(), form.dense_dim(), model.sizes(), indices, values,
      values.options().layout(c10::kSparse), form.coalesced());
}

c10::DataPtr borrowed(const c10::Storage& storage) {
  return {host_address(storage.data(), storage.nbytes()), c10::Device(c10::kCPU)};
}

// A storage that grows is copied to its new block. A checker must hear of that read now, since the
// kernel's own uses are told once its tensors show the new block.
void report_copy_from(const c10::Storage& storage) {
  KernelObserver* observer = kernel_observer;
  if (observer == nullptr || storage.nbytes() == 0) {
    return;
  }
  const at::Tensor bytes = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(storage), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
      caffe2::TypeMeta::Make<uint8_t>());
  bytes.unsafeGetTensorImpl()->set_sizes_contiguous({static_cast<int64_t>(storage.nbytes())});
  observer->ran(lane().submitted_stream(), {{bytes, /*written=*/false}}, /*host_waits=*/false);
}

}  // namespace

at::Tensor Aliases::to_host(const at::Tensor& tensor, bool written) {
  if (!tensor.defined() || !tensor.is_privateuseone()) {
    return tensor;
  }
  const TensorPair* known = tensors_.find(tensor.unsafeGetTensorImpl());
  if (known != nullptr && (known->written || !written)) {
    return known->host;
  }
  at::Tensor host;
  if (tensor.is_sparse()) {
    const at::Tensor indices = to_host(coo(tensor).indices(), written);
    host = same_coo_of(indices, to_host(coo(tensor).values(), written), tensor);
  } else {
    lane().require_plain_layout(tensor);
    host = same_view_of(host_storage(tensor.storage(), written), c10::DispatchKey::CPU, tensor);
  }
  // It was read before, and is now written as well.
  if (known != nullptr) {
    TensorPair& pair = *tensors_.find(tensor.unsafeGetTensorImpl());
    pair.written = true;
    return pair.host;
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
  report_copy_from(pair->device);
  pair->device.set_data_ptr_noswap(std::move(block));
  pair->device.set_nbytes(host.nbytes());
  pair->aliased_bytes = host.data();
  pair->replaced = true;
  return *pair;
}

void Aliases::write_back(bool bump_versions) {
  for (const auto& [device, host, written] : tensors_) {
    if (!written) {
      continue;
    }
    if (bump_versions) {
      device.unsafeGetTensorImpl()->bump_version();
    }
    if (host.is_sparse()) {
      const at::SparseTensorImpl& result = coo(host);
      coo(device).raw_resize_(result.sparse_dim(), result.dense_dim(), host.sizes());
      coo(device).set_indices_and_values_unsafe(to_device(result.indices()),
                                                to_device(result.values()));
      coo(device).set_coalesced(result.coalesced());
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
  if (result.is_sparse()) {
    const at::Tensor indices = to_device(coo(result).indices());
    return same_coo_of(indices, to_device(coo(result).values()), result);
  }
  TORCH_CHECK_NOT_IMPLEMENTED(
      result.layout() == c10::kStrided && !result.is_quantized() && !result.is_nested(),
      "The simulated NPU has dense and sparse COO tensors only, and this operator gives a "
      "compressed, quantized or nested one. Move its inputs to the CPU first.");
  const StoragePair& storage = settle(result.storage());
  at::Tensor tensor = same_view_of(storage.device, c10::DispatchKey::PrivateUse1, result);
  if (storage.replaced) {
    lane().storage_changed(tensor);
  }
  return tensor;
}

}  // namespace npu::device
