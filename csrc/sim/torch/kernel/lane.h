// What the CPU kernel needs from whoever owns the `npu` device: our built-in one, or torch_npu.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Device.h>

namespace at {
class Tensor;
struct Generator;
}  // namespace at

namespace npu::device {

inline constexpr c10::DeviceType kNpu = c10::DeviceType::PrivateUse1;

class Lane {
 public:
  virtual ~Lane() = default;

  // The ACL stream that is current on the current device, once all earlier work has reached it.
  virtual void* submitted_stream() = 0;
  // Allocates for that stream.
  virtual c10::Allocator* allocator() = 0;
  virtual const at::Generator& generator(c10::DeviceIndex device) = 0;
  // Copies between contiguous tensors of one shape and dtype that are on different devices.
  virtual void transfer(const at::Tensor& to, const at::Tensor& from, bool non_blocking) = 0;
  // Throws unless the tensor's bytes are laid out as its strides say.
  virtual void require_plain_layout(const at::Tensor& /*tensor*/) {}
  // The kernel has given the tensor a new or resized storage.
  virtual void storage_changed(const at::Tensor& /*tensor*/) {}
};

// Each lane's library defines these two.
Lane& lane();
void register_lane();

}  // namespace npu::device
