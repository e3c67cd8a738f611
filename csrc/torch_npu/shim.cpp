// Puts the core's allocators under torch_npu, in place of its caching allocator.
//
// The interface differs between releases. This class has the methods of all that we support, and so
// marks none of them `override`; one that a new release adds makes it abstract, which fails the
// build.
#include <Python.h>
#include <c10/core/DeviceGuard.h>

#include <atomic>
#include <cstdlib>
#include <map>
#include <mutex>

#include "cann/visible_devices.h"
#include "torch_npu/conversions.h"

#pragma GCC diagnostic ignored "-Woverloaded-virtual"

namespace npu::device {
namespace {

namespace memory = core::memory;
using c10_npu::MempoolId_t;
using c10_npu::NPUStream;

constexpr c10::DeviceType kNpu = c10::DeviceType::PrivateUse1;

// Draining the task queue gives up the GIL and takes it back. With the allocator locked, that would
// deadlock against a thread that took the GIL meanwhile and now wants the allocator.
class WithoutGil {
 public:
  WithoutGil()
      : state_(Py_IsInitialized() != 0 && PyGILState_Check() != 0 ? PyEval_SaveThread() : nullptr) {
  }
  ~WithoutGil() {
    if (state_ != nullptr) {
      PyEval_RestoreThread(state_);
    }
  }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* state_;
};

// The core knows a stream by its handle; its task queue is reached through torch_npu's object.
class KnownStreams {
 public:
  core::Stream add(NPUStream stream) {
    const core::Stream result{stream.device_index(), stream.stream(false)};
    const std::scoped_lock lock(mutex_);
    streams_.try_emplace(result.handle, stream);
    return result;
  }

  NPUStream find(const core::Stream& stream) {
    const std::scoped_lock lock(mutex_);
    const auto found = streams_.find(stream.handle);
    // One that came as a bare handle shares the device's queue.
    return found != streams_.end()
               ? found->second
               : c10_npu::getCurrentNPUStream(static_cast<c10::DeviceIndex>(stream.device));
  }

 private:
  std::mutex mutex_;
  std::map<cann::StreamHandle, NPUStream> streams_;
};

KnownStreams& known_streams() {
  static auto* instance = new KnownStreams;
  return *instance;
}

void flush_task_queue(const core::Stream& stream) {
  const NPUStream theirs = known_streams().find(stream);
  // It is the current device's queue that is drained, whichever stream is asked.
  const c10::DeviceGuard guard(theirs.device());
  TORCH_CHECK(theirs.stream() != nullptr, "torch_npu could not empty its task queue.");
}

template <int... Device>
constexpr auto make_deleters(std::integer_sequence<int, Device...> /*devices*/) {
  return std::array<c10::DeleterFnPtr, sizeof...(Device)>{
      [](void* address) { memory::free(Device, address); }...};
}

constexpr auto kDeleters = make_deleters(std::make_integer_sequence<int, cann::kMaxDevices>());

std::atomic<vendor::CreateContextFn> gather_context = nullptr;

[[noreturn]] void refuse(const char* feature) {
  C10_THROW_ERROR(NotImplementedError,
                  c10::str(feature, " needs allocator kind 'caching', and ", "the allocator is '",
                           memory::backend_name(), "'."));
}

// NOLINTBEGIN(modernize-use-override, clang-diagnostic-inconsistent-missing-override)
class Shim final : public vendor::NPUAllocator {
 public:
  explicit Shim(vendor::NPUAllocator& theirs) : theirs_(theirs) {}
  // Never destroyed. Saying so keeps the base class's own methods out of the library: they call
  // functions that torch_npu does not export, and it would not load.
  ~Shim() override { std::abort(); }

  c10::DataPtr allocate(size_t bytes) {
    const core::Stream stream = known_streams().add(c10_npu::getCurrentNPUStream());
    void* address = allocate_on(bytes, stream);
    return {address, address, kDeleters.at(stream.device),
            c10::Device(kNpu, static_cast<c10::DeviceIndex>(stream.device))};
  }
  void* raw_alloc(size_t bytes) {
    return allocate_on(bytes, known_streams().add(c10_npu::getCurrentNPUStream()));
  }
  void* raw_alloc_with_stream(size_t bytes, aclrtStream stream) {
    return allocate_on(bytes, {c10_npu::getCurrentNPUStream().device_index(), stream});
  }
  void raw_delete(void* address) {
    try {
      memory::checked_free(address);
    } catch (const std::runtime_error& error) {
      TORCH_CHECK(false, error.what());
    }
  }
  void copy_data(void* to, const void* from, size_t bytes) const {
    const NPUStream stream = c10_npu::getCurrentNPUStream();
    core::Stream{stream.device_index(), stream.stream()}.copy_blocking(to, from, bytes,
                                                                       cann::kDeviceToDevice);
  }

  void recordStream(const c10::DataPtr& block, NPUStream stream) {
    if (is_ours(block)) {
      memory::record_stream(block.device().index(), block.get(), known_streams().add(stream));
    } else {
      theirs_.recordStream(block, stream);
    }
  }
  void recordStream(const c10::DataPtr& block, c10::Stream stream) {
    recordStream(block, NPUStream(stream));
  }
  void eraseStream(const c10::DataPtr& block, NPUStream stream) {
    if (is_ours(block)) {
      memory::erase_stream(block.device().index(), block.get(), known_streams().add(stream));
    } else {
      theirs_.eraseStream(block, stream);
    }
  }
  // These let a process group erase a stream early. Not erasing it is safe.
  void* getBlockPtr(const c10::DataPtr& block) { return block.get(); }
  void recordHcclWorkForBlock(void* /*block*/, void* /*work*/) {}
  void eraseStreamWithBlockPtr(void* /*block*/, NPUStream /*stream*/, void* /*work*/) {}

  void emptyCache(bool check_error) {
    try {
      const WithoutGil without_gil;
      memory::empty_cache();
    } catch (const std::exception& error) {
      if (check_error) {
        throw;
      }
      core::log_ignored("emptying the cache", error);
    }
  }
  void emptyCache(MempoolId_t /*pool*/) { emptyCache(false); }
  void emptyCacheImpl(bool check_error, bool /*free_physical*/) { emptyCache(check_error); }
  void emptyVirtAddrCache(bool /*check_error*/) {}
  void FreeDeviceCachedMemory(int device) {
    const WithoutGil without_gil;
    memory::empty_cache(device);
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) {
    const auto [free, total] = memory::capacity(device);
    return {free, total};
  }
  double getMemoryFraction(int device) {
    const WithoutGil without_gil;
    return static_cast<double>(memory::limit(device)) / total_of(device);
  }
  void setMemoryFraction(double fraction, int device) {
    const WithoutGil without_gil;
    memory::set_limit(device, static_cast<size_t>(fraction * total_of(device)));
  }
  void* getBaseAllocation(void* address, size_t* size) {
    const WithoutGil without_gil;
    for (int device = 0; device < core::device_count(); ++device) {
      if (const auto segment = memory::segment_of(device, address)) {
        if (size != nullptr) {
          *size = segment->second;
        }
        return segment->first;
      }
    }
    return theirs_.getBaseAllocation(address, size);
  }

  vendor::DeviceStats getDeviceStats(int device) {
    const WithoutGil without_gil;
    return device_stats(device);
  }
  void resetPeakStats(int device) {
    const WithoutGil without_gil;
    memory::reset_peak_stats(device);
  }
  void resetAccumulatedStats(int device) { memory::reset_accumulated_stats(device); }
  vendor::DeviceStats getDeviceStats(c10::DeviceIndex device) { return getDeviceStats(+device); }
  void resetPeakStats(c10::DeviceIndex device) { resetPeakStats(+device); }
  void resetAccumulatedStats(c10::DeviceIndex device) { resetAccumulatedStats(+device); }
  void cacheInfo(int device, size_t* cached, size_t* largest) {
    for (const vendor::SegmentInfo& segment : snapshot().segments) {
      for (const vendor::BlockInfo& block : segment.blocks) {
        if (segment.device == device && !block.active) {
          *cached += block.size;
          *largest = std::max<size_t>(*largest, block.size);
        }
      }
    }
  }

  vendor::SnapshotInfo snapshot() { return snapshot({0, 0}); }
  vendor::SnapshotInfo snapshot(MempoolId_t pool) {
    const WithoutGil without_gil;
    return snapshot_info(pool);
  }
  bool isHistoryEnabled() { return memory::tracing(); }
  void recordHistory(bool enabled, vendor::CreateContextFn gather, size_t most_entries,
                     vendor::RecordContext when) {
    const bool stacks = gather != nullptr && when != vendor::RecordContext::NEVER;
    if (stacks) {
      gather_context = gather;
    }
    const memory::Recorder recorder = []() -> memory::Origin { return gather_context.load()(); };
    memory::set_trace(enabled ? std::max<size_t>(most_entries, 1) : 0, stacks ? recorder : nullptr);
  }
  void attachOutOfMemoryObserver(vendor::OutOfMemoryObserver observer) {
    const std::scoped_lock lock(observers_mutex_);
    observers_.push_back(std::move(observer));
  }

  void createOrIncrefPool(c10::DeviceIndex device, MempoolId_t pool,
                          std::shared_ptr<vendor::NPUAllocator> source) {
    std::optional<memory::Plugin> plugin;
    if (source) {
      plugin = {.alloc =
                    [source](size_t bytes, int, cann::StreamHandle stream) {
                      return source->raw_alloc_with_stream(bytes, stream);
                    },
                .free = [source](void* address, size_t, int,
                                 cann::StreamHandle) { source->raw_delete(address); }};
    }
    const WithoutGil without_gil;
    memory::hold_pool(device, pool, std::move(plugin));
  }
  void beginAllocateToPool(c10::DeviceIndex device, MempoolId_t pool,
                           std::function<bool(aclrtStream)> applies) {
    const WithoutGil without_gil;
    memory::begin_pool(device, pool, std::move(applies));
  }
  void endAllocateToPool(c10::DeviceIndex device, MempoolId_t pool) {
    const WithoutGil without_gil;
    memory::end_pool(device, pool);
  }
  void releasePool(c10::DeviceIndex device, MempoolId_t pool) {
    const WithoutGil without_gil;
    memory::release_pool(device, pool);
  }
  int getPoolUseCount(c10::DeviceIndex device, MempoolId_t pool) {
    const WithoutGil without_gil;
    return memory::pool_holders(device, pool);
  }

  std::string name() { return memory::backend_name(); }
  void init(int device_count) { theirs_.init(device_count); }
  bool initialized() { return true; }
  void cleanEvent() { theirs_.cleanEvent(); }
  std::shared_ptr<void> getIpcDevPtr(std::string handle) {
    return theirs_.getIpcDevPtr(std::move(handle));
  }
  // Asked of every block, though only recovery from a memory fault makes one unsafe.
  bool checkBlockIsSafe(const c10::DataPtr& /*block*/) { return true; }
  void updateBlockToSafe(const c10::DataPtr& /*block*/) {}

  // NOLINTBEGIN(performance-unnecessary-value-param): the signatures are torch_npu's
  // clang-format off
  bool checkUceInMemPool(int) { refuse("Recovery from a memory fault"); }
  void markAllBlockUnsafe(int) { refuse("Recovery from a memory fault"); }
  c10::DataPtr allocate_with_aligned(size_t, size_t) const { refuse("base_addr_aligned_kb"); }
  vendor::ShareableHandle shareIpcHandle(void*) { refuse("torch_npu's own tensor sharing"); }
  void setUseOnOOM(c10::DeviceIndex, MempoolId_t, bool wanted) { if (wanted) { refuse("use_on_oom"); } }
  void setNoSplit(c10::DeviceIndex, MempoolId_t) { refuse("no_split"); }
  void markCaptureBegin(c10::DeviceIndex) { refuse("Graph capture"); }
  bool checkPoolLiveAllocations(c10::DeviceIndex, MempoolId_t, const std::unordered_set<void*>&) {
    refuse("Graph capture");
  }
  std::shared_ptr<vendor::AllocatorState> getCheckpointState(c10::DeviceIndex, MempoolId_t) {
    refuse("A pool checkpoint");
  }
  vendor::CheckpointDelta setCheckpointPoolState(c10::DeviceIndex, std::shared_ptr<vendor::AllocatorState>) {
    refuse("A pool checkpoint");
  }
  void attachOomRejectionObserver(std::function<void(int64_t, size_t, size_t, size_t)>) {
    refuse("throw_on_npumalloc_oom");
  }
  void attachAllocatorTraceTracker(std::function<void(const vendor::TraceEntry&)>) {
    refuse("An allocator trace tracker");
  }
  // clang-format on
  // NOLINTEND(performance-unnecessary-value-param)

 private:
  static double total_of(int device) { return static_cast<double>(memory::capacity(device).total); }

  static bool is_ours(const c10::DataPtr& block) {
    return std::ranges::find(kDeleters, block.get_deleter()) != kDeleters.end();
  }

  void* allocate_on(size_t bytes, const core::Stream& stream) {
    try {
      const WithoutGil without_gil;
      return memory::allocate(bytes, stream);
    } catch (const memory::OutOfMemory& error) {
      std::unique_lock lock(observers_mutex_);
      const auto observers = observers_;
      lock.unlock();
      const auto [free, total] = memory::capacity(stream.device);
      for (const vendor::OutOfMemoryObserver& observer : observers) {
        observer(stream.device, static_cast<int64_t>(bytes), static_cast<int64_t>(total),
                 static_cast<int64_t>(free));
      }
      C10_THROW_ERROR(OutOfMemoryError, error.what());
    }
  }

  // It keeps what it allocated before the change, and what other processes share.
  vendor::NPUAllocator& theirs_;
  std::mutex observers_mutex_;
  std::vector<vendor::OutOfMemoryObserver> observers_;
};
// NOLINTEND(modernize-use-override, clang-diagnostic-inconsistent-missing-override)

}  // namespace
}  // namespace npu::device

// Call it once, when torch_npu has started.
extern "C" NPU_API void npu_strategy_install_allocator() {
  using namespace npu::device;  // NOLINT(google-build-using-namespace)
  auto* shim = new Shim(*vendor::get());
  memory::set_queue_flush(&flush_task_queue);
  vendor::allocator.store(shim);
  c10::SetAllocator(kNpu, shim, std::numeric_limits<uint8_t>::max());
}
