#include "sim/torch/builtin/guard.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>
#include <mutex>

#include "cann/visible_devices.h"
#include "core/context.h"
#include "core/event.h"
#include "sim/torch/kernel/lane.h"

namespace npu::device {
namespace {

// Stream 0 is the default one. New streams come from the rest in turn, as on CUDA and torch_npu.
constexpr c10::StreamId kPooledStreams = 32;

struct DeviceStreams {
  std::array<std::atomic<cann::StreamHandle>, kPooledStreams + 1> handles{};
  std::atomic<c10::StreamId> handed_out = 0;
};

std::array<DeviceStreams, cann::kMaxDevices> streams;
thread_local c10::DeviceIndex thread_device = 0;
thread_local std::array<c10::StreamId, cann::kMaxDevices> thread_streams{};

core::Stream stream_by_id(c10::DeviceIndex device, c10::StreamId id) {
  core::start();
  TORCH_CHECK(id >= 0 && id <= kPooledStreams, "There is no NPU stream with id ", id);
  std::atomic<cann::StreamHandle>& handle = streams.at(device).handles[id];
  if (handle == nullptr) {
    static std::mutex mutex;
    const std::scoped_lock lock(mutex);
    if (handle == nullptr) {
      handle = core::Stream::create(device).handle;
    }
  }
  return {device, handle};
}

c10::DeviceIndex index_of(c10::Device device) {
  if (!device.has_index()) {
    return thread_device;
  }
  core::check_device(device.index());
  return device.index();
}

c10::Stream torch_stream(c10::DeviceIndex device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(kNpu, device), id);
}

core::Event& as_event(void* event) { return *static_cast<core::Event*>(event); }

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kNpu; }

  c10::DeviceIndex deviceCount() const noexcept override {
    try {
      return static_cast<c10::DeviceIndex>(core::device_count());
    } catch (const std::exception& error) {
      core::log_ignored("counting devices", error);
      return 0;
    }
  }

  c10::Device getDevice() const override { return {kNpu, thread_device}; }
  void setDevice(c10::Device device) const override { thread_device = index_of(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    thread_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kNpu, std::exchange(thread_device, index_of(device))};
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    core::synchronize_device(index_of({kNpu, device}));
  }

  c10::Stream getStream(c10::Device device) const override {
    const c10::DeviceIndex index = index_of(device);
    return torch_stream(index, thread_streams.at(index));
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return torch_stream(index_of(device), 0);
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    const c10::DeviceIndex index = index_of(device);
    return torch_stream(index, 1 + (streams.at(index).handed_out++ % kPooledStreams));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*high_priority*/) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::DeviceIndex index = index_of(stream.device());
    return torch_stream(index, std::exchange(thread_streams.at(index), stream.id()));
  }
  void* getStreamNativeHandle(c10::Stream stream) const override {
    return core_stream(stream).handle;
  }
  bool queryStream(const c10::Stream& stream) const override { return core_stream(stream).idle(); }
  void synchronizeStream(const c10::Stream& stream) const override {
    core_stream(stream).synchronize();
  }
  void recordDataPtrOnStream(const c10::DataPtr& block, const c10::Stream& stream) const override {
    c10::getDeviceAllocator(kNpu)->recordStream(block, stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*device*/,
              c10::EventFlag flag) const override {
    if (*event == nullptr) {
      using Kind = core::Event::Kind;
      const bool timed = flag == c10::EventFlag::BACKEND_DEFAULT;
      *event = new core::Event(stream.device_index(), timed ? Kind::kTimed : Kind::kPlain);
    }
    as_event(*event).record(core_stream(stream));
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr) {
      as_event(event).block(core_stream(stream));
    }
  }
  bool queryEvent(void* event) const override { return event == nullptr || as_event(event).done(); }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) {
      as_event(event).synchronize();
    }
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*device*/) const override {
    TORCH_CHECK(start != nullptr && end != nullptr, "Both events must be recorded first.");
    return as_event(start).milliseconds_until(as_event(end));
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<core::Event*>(event);
  }
};

}  // namespace

void register_guard() { c10::impl::registerDeviceGuard(kNpu, new Guard); }

c10::DeviceIndex current_device() { return thread_device; }

core::Stream current_stream(c10::DeviceIndex device) {
  return stream_by_id(device, thread_streams.at(device));
}

core::Stream core_stream(const c10::Stream& stream) {
  TORCH_CHECK(stream.device_type() == kNpu, "Expected a stream of an NPU, not of ",
              stream.device());
  return stream_by_id(index_of(stream.device()), stream.id());
}

}  // namespace npu::device
