// Drives the core and the simulator from many threads, under the sanitizers and on aarch64.
// Usage: npu_stress caching|direct|arena|plugin ROUNDS
#include <algorithm>
#include <array>
#include <cstdio>
#include <future>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "cann/table.h"
#include "core/comm/batch.h"
#include "core/comm/communicators.h"
#include "core/context.h"
#include "core/event.h"
#include "core/memory/control.h"
#include "core/memory/pinned.h"
#include "sim/cann/control.h"

namespace npu::stress {
namespace {

namespace comm = core::comm;
namespace memory = core::memory;

constexpr int kDevices = 4;
constexpr int kThreads = 6;
constexpr size_t kCount = 256;
constexpr size_t kBytes = kCount * sizeof(int32_t);

void expect(bool condition, const std::string& complaint) {
  if (!condition) {
    throw std::runtime_error(complaint);
  }
}

// Device memory that is freed while its work may still be queued.
struct Buffer {
  Buffer(const core::Stream& stream, size_t bytes)
      : device(stream.device), address(static_cast<std::byte*>(memory::allocate(bytes, stream))) {}
  ~Buffer() { memory::free(device, address); }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  int device;
  std::byte* address;
};

void upload(const core::Stream& stream, void* to, int32_t value) {
  auto* host = static_cast<int32_t*>(core::pinned::allocate(kBytes, stream.device));
  std::fill_n(host, kCount, value);
  stream.copy(to, host, kBytes, cann::kHostToDevice);
  core::pinned::record_stream(host, stream);
  core::pinned::free(host);
}

void expect_on(const core::Stream& stream, const void* address, int32_t value) {
  std::vector<int32_t> host(kCount);
  stream.copy_blocking(host.data(), address, kBytes, cann::kDeviceToHost);
  expect(std::ranges::count(host, value) == kCount,
         "expected " + std::to_string(value) + ", found " + std::to_string(host.front()));
}

// One thread's share. It has two streams of its own on each device.
class Driver {
 public:
  explicit Driver(int index) : index_(index), random_(index) {
    for (int device = 0; device < kDevices; ++device) {
      streams_.push_back({core::Stream::create(device), core::Stream::create(device)});
    }
  }

  void run(int rounds) {
    for (int round = 0; round < rounds; ++round) {
      value_ = (index_ * 100'000) + round;
      hand_over();
      broadcast_and_sum();
      look_after_the_allocator();
    }
  }

 private:
  size_t below(size_t end) { return random_() % end; }
  int any_device() { return static_cast<int>(below(kDevices)); }

  // With pages of 64 KiB, the driver has no interprocess events.
  core::Event::Kind any_event_kind(int device) {
    using Kind = core::Event::Kind;
    const auto kind = static_cast<Kind>(below(4));
    const bool missing =
        kind == Kind::kInterprocess && !core::Event::interprocess_supported(device);
    return missing ? Kind::kPlain : kind;
  }

  void hand_over() {
    const auto& [producer, consumer] = streams_[any_device()];
    const Buffer kept(consumer, kBytes);
    {
      const Buffer passing(producer, kBytes + (below(8) == 0 ? size_t{2} << 20 : below(9000)));
      upload(producer, passing.address, value_);
      core::Event event(producer.device, any_event_kind(producer.device));
      event.record(producer);
      event.block(consumer);
      consumer.copy(kept.address, passing.address, kBytes, cann::kDeviceToDevice);
      memory::record_stream(producer.device, passing.address, consumer);
    }
    upload(producer, Buffer(producer, kBytes).address, -1);
    expect_on(consumer, kept.address, value_);
  }

  void broadcast_and_sum() {
    std::vector<int> devices{0, 1, 2, 3};
    std::ranges::shuffle(devices, random_);
    devices.resize(below(10) == 0 ? 2 + below(2) : kDevices);
    std::vector<core::Stream> streams;
    std::vector<cann::StreamHandle> handles;
    std::vector<std::unique_ptr<Buffer>> buffers;
    std::vector<comm::Address> addresses;
    for (const int device : devices) {
      streams.push_back(streams_[device][below(2)]);
      handles.push_back(streams.back().handle);
      buffers.push_back(std::make_unique<Buffer>(streams.back(), kBytes));
      addresses.push_back(buffers.back()->address);
    }
    upload(streams[0], addresses[0], value_);
    comm::Batch batch(devices);
    batch.add(comm::Broadcast{0, addresses, kBytes});
    const bool forced = below(2) == 0;
    if (below(3) == 0 || !(forced || comm::worth_a_communicator(devices))) {
      batch.launch_as_copies(handles);
      expect_on(streams[1], addresses[1], value_);
      return;
    }
    batch.add(comm::Sum{1, addresses, addresses, kBytes, cann::kInt32});
    batch.add(comm::Transfer{1, addresses[1], 0, addresses[0], kBytes});
    batch.launch_on_hccl(handles);
    expect_on(streams[0], addresses[0], value_ * static_cast<int32_t>(devices.size()));
  }

  void look_after_the_allocator() {
    const int device = any_device();
    const memory::PoolId pool{1, index_};
    switch (below(8)) {
      case 0:
        memory::empty_cache(device);
        break;
      case 1:
        memory::set_trace(below(2) * 50, [] { return memory::Origin(std::make_shared<int>()); });
        memory::snapshot(device);
        break;
      case 2:
        memory::begin_pool(device, pool, [own = streams_[device][0].handle](auto* stream) {
          return stream == own;
        });
        upload(streams_[device][0], Buffer(streams_[device][0], kBytes).address, -1);
        memory::end_pool(device, pool);
        memory::release_pool(device, pool);
        break;
      default:
        memory::reset_peak_stats(device);
    }
  }

  int index_;
  std::mt19937 random_;
  std::vector<std::array<core::Stream, 2>> streams_;
  int32_t value_ = 0;
};

memory::Settings settings_for(const std::string& kind) {
  if (kind == "plugin") {
    const auto alloc = [](size_t bytes, int, cann::StreamHandle) {
      void* address = nullptr;
      NPU_CALL(aclrtMalloc, &address, bytes, cann::kHugeFirst);
      return address;
    };
    const auto free = [](void* address, size_t, int, cann::StreamHandle) {
      NPU_CALL(aclrtFree, address);
    };
    return {.kind = memory::Kind::kPlugin, .plugin = {.alloc = alloc, .free = free}};
  }
  const std::map<std::string, memory::Settings> others{
      {"caching", {}},
      {"direct", {.kind = memory::Kind::kDirect}},
      {"arena", {.kind = memory::Kind::kArena, .limit_bytes = size_t{48} << 20}}};
  return others.at(kind);
}

// Last, because it leaves the devices unusable.
void fail_a_collective() {
  const std::array streams{core::Stream::create(0), core::Stream::create(1)};
  const Buffer first(streams[0], kBytes);
  const Buffer second(streams[1], kBytes);
  comm::Batch batch({0, 1});
  batch.add(comm::Broadcast{0, {first.address, second.address}, kBytes});
  npusimSetFaults("HcclBroadcast:1:1:4:0");
  try {
    batch.launch_on_hccl({streams[0].handle, streams[1].handle});
  } catch (const cann::Error&) {
    return;
  }
  expect(false, "the injected fault went unnoticed");
}

void run(const std::string& kind, int rounds) {
  cann::load({"libnpusim.so", "libnpusim.so", "libnpusim.so"});
  memory::configure(settings_for(kind));
  core::start();
  npusimSetJitter(100, 1);
  std::vector<std::future<void>> threads;
  threads.reserve(kThreads);
  for (int index = 0; index < kThreads; ++index) {
    threads.push_back(std::async(std::launch::async, [=] { Driver(index).run(rounds); }));
  }
  for (auto& thread : threads) {
    thread.get();
  }
  comm::release_communicators();
  memory::empty_cache();
  core::pinned::empty_cache();
  NpusimCensus census{};
  npusimCensus(&census);
  expect(census.allocations == (kind == "arena" ? kDevices : 0),
         std::to_string(census.allocations) + " allocations are left");
  fail_a_collective();
}

}  // namespace
}  // namespace npu::stress

int main(int count, char** arguments) {
  try {
    npu::stress::expect(count == 3, "usage: npu_stress caching|direct|arena|plugin ROUNDS");
    npu::stress::run(arguments[1], std::stoi(arguments[2]));
    std::puts("clean");
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "npu_stress: %s\n", error.what());
    return 1;
  }
}
