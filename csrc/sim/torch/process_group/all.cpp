// One translation unit, because each that includes torch takes half a minute to compile.
#include <pybind11/pybind11.h>

#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

// NOLINTBEGIN(bugprone-suspicious-include)
#include "sim/torch/process_group/backend.cpp"
#include "sim/torch/process_group/gloo_transport.cpp"
#include "sim/torch/process_group/hccl_transport.cpp"
// NOLINTEND(bugprone-suspicious-include)

PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

namespace npu::device {
namespace {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

// For DistributedDataParallel's statistics. Simulated operators run on the host, in host time.
class HostTimer final : public c10d::Timer {
 public:
  explicit HostTimer(c10::Device /*device*/) {}

  std::optional<int64_t> measureDifference(Event start, Event end) override {
    const int64_t elapsed = getTimeRef(end) - getTimeRef(start);
    return elapsed < 0 ? std::nullopt : std::optional(elapsed);
  }
};

BackendPtr on_one_host(c10::intrusive_ptr<c10d::Store> store, int rank, int size,
                       uint32_t timeout_s) {
  return c10::make_intrusive<HcclBackend>(rank, size,
                                          hccl_transport(std::move(store), rank, size, timeout_s));
}

BackendPtr between_hosts(const BackendPtr& gloo, uint32_t timeout_s) {
  return c10::make_intrusive<HcclBackend>(gloo->getRank(), gloo->getSize(),
                                          gloo_transport(gloo, timeout_s));
}

}  // namespace

// Returns the two functions above. Call it once, with the GIL.
extern "C" NPU_API PyObject* npu_strategy_backend_factories() {
  c10d::TimerRegistry()->Register(
      c10::kPrivateUse1, [](c10::Device device) { return std::make_unique<HostTimer>(device); });
  return pybind11::make_tuple(pybind11::cpp_function(on_one_host),
                              pybind11::cpp_function(between_hosts))
      .release()
      .ptr();
}

}  // namespace npu::device
