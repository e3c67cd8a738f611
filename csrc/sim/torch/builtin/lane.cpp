// The built-in device, as torch and the CPU kernel see it.
#include "sim/torch/kernel/lane.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "core/context.h"
#include "core/memory/pinned.h"
#include "sim/torch/builtin/allocators.h"
#include "sim/torch/builtin/generator.h"
#include "sim/torch/builtin/guard.h"
#include "sim/torch/builtin/operators.h"
#include "sim/torch/kernel/kernel.h"

namespace npu::device {
namespace {

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return deviceCount() > 0; }
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return core::started(); }

  c10::DeviceIndex deviceCount() const override { return guard().deviceCount(); }
  c10::DeviceIndex getCurrentDevice() const override { return current_device(); }
  void setCurrentDevice(c10::DeviceIndex device) const override {
    guard().setDevice({kNpu, device});
  }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const override {
    return guard().exchangeDevice({kNpu, device}).index();
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const override {
    return exchangeDevice(device);
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(device);
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return new_generator(device);
  }

  bool isPinnedPtr(const void* address) const override { return core::pinned::contains(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }

 private:
  static const c10::impl::DeviceGuardImplInterface& guard() {
    return *c10::impl::getDeviceGuardImpl(kNpu);
  }
};

class BuiltInLane final : public Lane {
 public:
  void* submitted_stream() override { return current_stream(current_device()).handle; }
  c10::Allocator* allocator() override { return device_allocator(); }
  const at::Generator& generator(c10::DeviceIndex device) override {
    return default_generator(device);
  }

  void transfer(const at::Tensor& to, const at::Tensor& from, bool non_blocking) override {
    // Between devices torch_npu waits for both streams, too.
    if (!to.is_cpu() && !from.is_cpu()) {
      copy_on_host(to, from);
      return;
    }
    const core::Stream stream = current_stream((to.is_cpu() ? from : to).device().index());
    const cann::CopyKind kind = to.is_cpu() ? cann::kDeviceToHost : cann::kHostToDevice;
    void* target = to.mutable_data_ptr();
    const void* source = from.const_data_ptr();
    if (non_blocking && core::pinned::record_stream(to.is_cpu() ? target : source, stream)) {
      stream.copy(target, source, to.nbytes(), kind);
    } else {
      stream.copy_blocking(target, source, to.nbytes(), kind);
    }
  }
};

}  // namespace

Lane& lane() {
  static auto* instance = new BuiltInLane;
  return *instance;
}

void register_lane() {
  register_guard();
  register_allocators();
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  register_operators();
  register_autocast();
}

}  // namespace npu::device
