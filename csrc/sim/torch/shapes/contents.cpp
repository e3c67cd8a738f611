#include "sim/torch/shapes/contents.h"

#include <c10/core/DeviceGuard.h>

#include "sim/cann/control.h"
#include "sim/torch/kernel/drain.h"
#include "sim/torch/shapes/lane.h"

namespace npu::shapes {
namespace {

// An expanded tensor may have few bytes, and still take too long to read.
constexpr int64_t kMostElements = int64_t{1} << 26;

bool has_elements(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() && !tensor.is_meta() && tensor.numel() > 0 &&
         !tensor._is_zerotensor();
}

size_t most_bytes(const at::Tensor& tensor) {
  if (tensor.is_floating_point() || tensor.is_complex()) {
    return sim::kMostFloatBytes;
  }
  return tensor.itemsize() == 1 ? sim::kMostMaskBytes : sim::kMostIntegerBytes;
}

// The bytes from its first element to the end of its last.
size_t span_of(const at::Tensor& tensor) {
  int64_t last = 0;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    last += (tensor.size(axis) - 1) * tensor.stride(axis);
  }
  return (last + 1) * tensor.itemsize();
}

// Unlike `data_ptr`, this does not throw for a storage that FSDP has freed.
const void* start_of(const at::Tensor& tensor) {
  const auto* bytes = static_cast<const std::byte*>(tensor.storage().data());
  return bytes == nullptr ? nullptr : bytes + (tensor.storage_offset() * tensor.itemsize());
}

c10::StorageImpl& storage_of(const at::Tensor& tensor) {
  return *tensor.storage().unsafeGetStorageImpl();
}

// A mark covers a span of the device's memory, or a whole storage of the host's.
bool has_its_own_mark(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() &&
         (!tensor.is_cpu() || tensor.nbytes() == tensor.storage().nbytes());
}

Contents stored_mark(const at::Tensor& tensor) {
  return tensor.is_cpu() ? host_contents(storage_of(tensor))
                         : npusimContents(start_of(tensor), span_of(tensor));
}

c10::impl::LocalDispatchKeySet plain_keys() {
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  keys.included_ = c10::default_included_set;
  keys.excluded_ = c10::default_excluded_set | c10::autocast_dispatch_keyset |
                   c10::autograd_dispatch_keyset_with_ADInplaceOrView;
  return keys;
}

}  // namespace

bool is_large(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == c10::kStrided && tensor.numel() > 0 &&
         (tensor.numel() > kMostElements ||
          std::min(tensor.nbytes(), span_of(tensor)) > most_bytes(tensor));
}

void drain(c10::Device device) {
  if (!device.is_privateuseone()) {
    return;
  }
  const c10::DeviceGuard guard(device);
  device::drain_stream(current_stream());
}

Contents contents_of(const at::Tensor& tensor) {
  if (!has_elements(tensor)) {
    return Contents::kKnown;
  }
  const Contents stored = stored_mark(tensor);
  // The host's large tensors are the job's data, and stay real unless they are marked.
  return !tensor.is_cpu() && !is_hollow(stored) && is_large(tensor) ? Contents::kHollow : stored;
}

bool can_hold_values(const at::Tensor& tensor) {
  if (!has_elements(tensor)) {
    return true;
  }
  if (is_large(tensor)) {
    return tensor.is_cpu() && !is_hollow(stored_mark(tensor));
  }
  return has_its_own_mark(tensor) || !is_hollow(stored_mark(tensor));
}

void mark(const at::Tensor& tensor, Contents contents) {
  if (!has_elements(tensor)) {
    return;
  }
  if (!has_its_own_mark(tensor)) {
    contents = std::max(contents, stored_mark(tensor));
  }
  if (tensor.is_cpu()) {
    mark_host(storage_of(tensor), contents);
  } else {
    npusimSetContents(start_of(tensor), span_of(tensor), contents);
  }
}

at::Tensor on_host(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_privateuseone()) {
    return tensor;
  }
  const c10::Storage& storage = tensor.storage();
  void* bytes = nullptr;
  if (has_elements(tensor)) {
    bytes = npusimHostAddress(storage.data(), storage.nbytes());
    TORCH_CHECK(bytes != nullptr, npusimLastError());
  }
  constexpr c10::DispatchKeySet kLazyOperations(
      {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative, c10::DispatchKey::ZeroTensor});
  at::Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(), {bytes, c10::kCPU}),
      c10::DispatchKeySet(c10::DispatchKey::CPU) | (tensor.key_set() & kLazyOperations),
      tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  return alias;
}

Unseen::Unseen()
    : keys_(plain_keys()),
      functions_(at::impl::PythonTorchFunctionTLS::get_disabled_state()),
      was_direct_(std::exchange(thread_state.is_direct, true)) {
  at::impl::PythonTorchFunctionTLS::set_disabled_state(at::impl::ALL_DISABLED);
}

Unseen::~Unseen() {
  at::impl::PythonTorchFunctionTLS::set_disabled_state(functions_);
  thread_state.is_direct = was_direct_;
}

}  // namespace npu::shapes
