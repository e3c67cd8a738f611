#include "sim/torch/builtin/generator.h"

#include <ATen/EmptyTensor.h>

#include <array>
#include <cstring>

#include "cann/visible_devices.h"
#include "core/context.h"
#include "sim/torch/builtin/guard.h"
#include "sim/torch/kernel/lane.h"

namespace npu::device {
namespace {

// A seed and an offset. The state has torch_npu's 16 bytes, so checkpoints load in either lane.
class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::DeviceIndex device)
      : GeneratorImpl({kNpu, device}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  uint64_t current_seed() const override { return state_.seed; }
  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t get_offset() const override { return state_.offset; }

  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    state_.offset = offset;
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state_.seed;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof state_}, c10::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state_, sizeof state_);
    return bytes.getIntrusivePtr();
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state_, "RNG state is wrong size: an NPU's has ",
                sizeof state_, " bytes, not ", bytes.numel());
    std::memcpy(&state_, bytes.data(), sizeof state_);
  }

 private:
  struct State {
    uint64_t seed = c10::default_rng_seed_val;
    uint64_t offset = 0;
  };

  GeneratorImpl* clone_impl() const override {
    auto* copy = new Generator(device().index());
    copy->state_ = state_;
    return copy;
  }

  State state_;
};

}  // namespace

at::Generator new_generator(c10::DeviceIndex device) {
  return at::make_generator<Generator>(device < 0 ? current_device() : device);
}

const at::Generator& default_generator(c10::DeviceIndex device) {
  static const auto* generators = [] {
    auto* all = new std::array<at::Generator, cann::kMaxDevices>;
    for (size_t index = 0; index < all->size(); ++index) {
      (*all)[index] = new_generator(static_cast<c10::DeviceIndex>(index));
      (*all)[index].seed();
    }
    return all;
  }();
  const c10::DeviceIndex index = device < 0 ? current_device() : device;
  core::check_device(index);
  return (*generators)[index];
}

}  // namespace npu::device
