// Carries a batch by device-to-device copies. No stream may wait for another device's event, so the
// host does the waiting: for a source before it is read, and for its readers before it is written.
#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "core/comm/transports.h"
#include "core/context.h"
#include "core/memory/pinned.h"
#include "core/properties.h"

namespace npu::core::comm {
namespace {

constexpr size_t kHostBufferBytes = size_t{16} << 20;

bool open_one_way(int device, int peer) {
  try {
    if (!can_access_peer(device, peer)) {
      return false;
    }
    const DeviceGuard guard(device);
    NPU_CALL(aclrtDeviceEnablePeerAccess, peer, 0U);
    return true;
  } catch (const cann::Error& error) {
    // A device may have a limit on its peers, as torch_npu assumes, whose error code is unknown.
    // The host's path needs none, and reports a failed device too.
    if (error.code() != cann::kRtNotSupported) {
      log_ignored("enabling peer access, so copies go through the host", error);
    }
    return false;
  }
}

bool has_direct_path(int first, int second) {
  static std::mutex mutex;
  static auto* known = new std::map<std::pair<int, int>, bool>;
  const std::pair<int, int> pair = std::minmax(first, second);
  const std::scoped_lock lock(mutex);
  if (!known->contains(pair)) {
    known->emplace(pair, open_one_way(first, second) && open_one_way(second, first));
  }
  return known->at(pair);
}

void copy_through_host(const Stream& source, const Stream& target, const Transfer& step) {
  const std::unique_ptr<void, decltype(&pinned::free)> buffer(
      pinned::allocate(std::min(step.bytes, kHostBufferBytes), source.device), &pinned::free);
  for (size_t done = 0; done < step.bytes; done += kHostBufferBytes) {
    const size_t bytes = std::min(step.bytes - done, kHostBufferBytes);
    source.copy_blocking(buffer.get(), step.from + done, bytes, cann::kDeviceToHost);
    target.copy_blocking(step.to + done, buffer.get(), bytes, cann::kHostToDevice);
  }
}

class Copier {
 public:
  explicit Copier(const std::vector<Stream>& streams)
      : streams_(streams), busy_(streams.size(), true), readers_(streams.size()) {}

  void operator()(const LocalCopy& step) {
    prepare_to_write(step.place);
    const DeviceGuard guard(streams_[step.place].device);
    enqueue(step, streams_[step.place].handle);
  }

  void operator()(const Transfer& step) {
    if (step.source == step.target) {
      (*this)(LocalCopy{step.target, step.to, step.from, step.bytes});
      return;
    }
    const Stream& target = streams_[step.target];
    settle(step.source);
    prepare_to_write(step.target);
    if (has_direct_path(streams_[step.source].device, target.device)) {
      readers_[step.source].insert(step.target);
      target.copy(step.to, step.from, step.bytes, cann::kDeviceToDevice);
    } else {
      copy_through_host(streams_[step.source], target, step);
    }
  }

  void operator()(const Broadcast& step) {
    for (size_t place = 0; place < streams_.size(); ++place) {
      if (place != step.root) {
        (*this)(
            Transfer{step.root, step.buffers[step.root], place, step.buffers[place], step.bytes});
      }
    }
  }

  void operator()(const Scatter& step) {
    for (size_t place = 0; place < streams_.size(); ++place) {
      (*this)(Transfer{step.root, step.from + (place * step.bytes_each), place, step.pieces[place],
                       step.bytes_each});
    }
  }

  void operator()(const Sum& /*refused by Batch*/) {}
  void operator()(const AllGather& /*refused by Batch*/) {}
  void operator()(const ReduceScatter& /*refused by Batch*/) {}

  // Afterwards the caller may overwrite or free any source.
  void finish() {
    for (size_t place = 0; place < streams_.size(); ++place) {
      wait_for_readers_of(place);
    }
  }

 private:
  void settle(size_t place) {
    if (busy_[place]) {
      streams_[place].synchronize();
      busy_[place] = false;
    }
  }

  void wait_for_readers_of(size_t place) {
    for (const size_t reader : readers_[place]) {
      settle(reader);
    }
    readers_[place].clear();
  }

  void prepare_to_write(size_t place) {
    wait_for_readers_of(place);
    busy_[place] = true;
  }

  const std::vector<Stream>& streams_;
  std::vector<bool> busy_;
  std::vector<std::set<size_t>> readers_;
};

}  // namespace

void run_as_copies(const Batch& batch, const std::vector<Stream>& streams) {
  Copier copier(streams);
  try {
    for (const Step& step : batch.steps()) {
      std::visit(copier, step);
    }
    copier.finish();
  } catch (const std::exception&) {
    try {
      copier.finish();
    } catch (const std::exception& error) {
      log_ignored("waiting for the copies of a failed transfer", error);
    }
    throw;
  }
}

}  // namespace npu::core::comm
