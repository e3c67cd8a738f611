// The operators that deal in storage rather than values. The CPU kernel has all the others.
#include "sim/torch/builtin/operators.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <set>

#include "sim/torch/builtin/allocators.h"
#include "sim/torch/builtin/generator.h"
#include "sim/torch/builtin/guard.h"
#include "sim/torch/kernel/kernel.h"
#include "sim/torch/kernel/lane.h"

namespace npu::device {
namespace {

constexpr c10::DispatchKeySet kNpuKeys(c10::DispatchKey::PrivateUse1);

c10::Device checked_target(std::optional<c10::Device> device, std::optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  return device.value_or(c10::Device(kNpu));
}

// As on torch_npu.
void refuse_channels_last(std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(
      format != c10::MemoryFormat::ChannelsLast && format != c10::MemoryFormat::ChannelsLast3d,
      "Only contiguous_format or preserve_format is supported on an NPU.");
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
                 std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
                 std::optional<bool> pinned, std::optional<c10::MemoryFormat> format) {
  refuse_channels_last(format);
  const c10::DeviceGuard guard(checked_target(device, pinned));
  return at::detail::empty_generic(sizes, device_allocator(), kNpuKeys,
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<c10::ScalarType> dtype,
                         std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
                         std::optional<bool> pinned) {
  const c10::DeviceGuard guard(checked_target(device, pinned));
  return at::detail::empty_strided_generic(sizes, strides, device_allocator(), kNpuKeys,
                                           c10::dtype_or_default(dtype));
}

at::Tensor to_copy(const at::Tensor& self, std::optional<c10::ScalarType> dtype,
                   std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                   std::optional<bool> pinned, bool non_blocking,
                   std::optional<c10::MemoryFormat> format) {
  refuse_channels_last(format);
  if (dtype == c10::kDouble && !layout && !device && self.scalar_type() != c10::kDouble) {
    TORCH_WARN_ONCE("An Ascend NPU does not cast to double: the result is float32.");
    dtype = c10::kFloat;
  }
  return at::native::_to_copy(self, dtype, layout, device, pinned, non_blocking, format);
}

at::Tensor& set_storage(at::Tensor& self, c10::Storage storage, int64_t offset,
                        c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  // The CPU's kernel would grow the storage with a memcpy.
  if (storage.device() == self.device() && offset >= 0) {
    const size_t needed =
        strides.data() == nullptr
            ? at::detail::computeStorageNbytesContiguous(sizes, self.itemsize(), offset)
            : at::detail::computeStorageNbytes(sizes, strides, self.itemsize(), offset);
    if (needed > storage.nbytes() && c10::multiply_integers(sizes) > 0) {
      resize_storage(storage, needed);
    }
  }
  return at::native::set_storage_cpu_(self, std::move(storage), offset, sizes, strides);
}

at::Tensor& set_empty(at::Tensor& self) {
  return self.set_(empty({0}, self.scalar_type(), {}, self.device(), {}, {}));
}

void record_stream(at::Tensor& self, c10::Stream stream) {
  c10::impl::getDeviceGuardImpl(kNpu)->recordDataPtrOnStream(self.storage().data_ptr(), stream);
}

at::Generator default_generator_of(int64_t device) {
  return default_generator(static_cast<c10::DeviceIndex>(device));
}

}  // namespace

void resize_storage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const c10::DeviceGuard guard(storage.device());
  c10::DataPtr block = device_allocator()->allocate(bytes);
  if (storage.data() != nullptr) {
    device_allocator()->copy_data(block.get(), storage.data(), std::min(bytes, storage.nbytes()));
  }
  storage.set_data_ptr_noswap(std::move(block));
  storage.set_nbytes(bytes);
}

void register_operators() {
  torch::Library& aten = new_library("aten", c10::DispatchKey::PrivateUse1);
  std::set<std::string> written_here;
  const auto implement = [&](const char* name, auto kernel) {
    aten.impl(name, std::move(kernel));
    written_here.insert(name);
  };
  implement("empty.memory_format", TORCH_FN(empty));
  implement("empty_strided", TORCH_FN(empty_strided));
  implement("_to_copy", TORCH_FN(to_copy));
  implement("set_", TORCH_FN(set_empty));
  implement("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  implement("record_stream", TORCH_FN(record_stream));
  implement("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  implement("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  implement("view", TORCH_FN(at::native::view));
  for (const char* name : {"is_set_to", "set_.source_Storage", "set_.source_Tensor", "unfold",
                           "view_as_complex", "view_as_real"}) {
    implement(name, torch::CppFunction::makeFromBoxedFunction<run_without_aliasing<>>());
  }
  // By name, because a composite kernel would win over the fallback and take the operator apart.
  for (const c10::OperatorHandle& op : operators_in("aten")) {
    if (runs_on_host(op) && !written_here.contains(short_name(op))) {
      register_boxed<run_on_host>(aten, op);
    }
  }
  new_library("_", c10::DispatchKey::PrivateUse1)
      .fallback(torch::CppFunction::makeFromBoxedFunction<run_on_host>());

  auto* own = new torch::Library(torch::Library::FRAGMENT, "npu_strategy", {}, __FILE__, __LINE__);
  own->def("default_generator(int device) -> Generator?", &default_generator_of);
}

}  // namespace npu::device
