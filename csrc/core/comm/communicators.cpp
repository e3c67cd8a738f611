#include "core/comm/communicators.h"

#include <algorithm>
#include <list>
#include <map>
#include <set>

#include "cann/table.h"
#include "core/context.h"

namespace npu::core::comm {
namespace {

constexpr int kMostPerDevice = 2;

struct Communicator {
  std::vector<int> devices;  // ascending: rank i is devices[i]
  std::vector<cann::CommHandle> handles;

  bool has(int device) const { return std::ranges::binary_search(devices, device); }
};

struct CannotJoin : cann::Error {
  using cann::Error::Error;
};

struct Cache {
  // Held for a whole launch. It guards `tails`, and is needed to change the rest.
  std::mutex lease_mutex;
  std::map<int, Tail> tails;
  // Held briefly, so that a question does not wait behind a launch.
  std::mutex mutex;
  std::list<Communicator> communicators;  // most recently used first
  std::set<std::vector<int>> evicted;
  std::map<int, cann::Error> poisoned;
};

Cache& cache() {
  static auto* instance = new Cache;
  return *instance;
}

std::string names(const std::vector<int>& devices) {
  std::string text;
  for (const int device : devices) {
    text += (text.empty() ? "npu:" : ", npu:") + std::to_string(device);
  }
  return text;
}

// Returns false while the rank is busy.
bool destroy(int device, cann::CommHandle handle) {
  try {
    const DeviceGuard guard(device);
    NPU_CALL(HcclCommDestroy, handle);
  } catch (const cann::Error& error) {
    if (error.code() == cann::kHcclAgain) {
      return false;
    }
    log_ignored("destroying a communicator", error);
  }
  return true;
}

void evict(std::list<Communicator>::iterator entry) {
  for (const int device : entry->devices) {
    cache().tails.at(device).event.synchronize();
  }
  for (size_t rank = 0; rank < entry->devices.size(); ++rank) {
    destroy(entry->devices[rank], entry->handles[rank]);
  }
  const std::scoped_lock lock(cache().mutex);
  cache().evicted.insert(entry->devices);
  cache().communicators.erase(entry);
}

// The one that must go before the device can join another, or the end if there is room.
std::list<Communicator>::iterator in_the_way_on(int device) {
  int seen = 0;
  return std::ranges::find_if(cache().communicators, [&](const Communicator& entry) {
    return entry.has(device) && ++seen == kMostPerDevice;
  });
}

void make_room_on(int device) {
  if (const auto entry = in_the_way_on(device); entry != cache().communicators.end()) {
    evict(entry);
  }
}

Communicator create(std::vector<int> devices) {
  std::ranges::for_each(devices, make_room_on);
  std::vector<cann::CommHandle> handles(devices.size());
  const DeviceGuard guard(devices.front());
  try {
    NPU_CALL(HcclCommInitAll, static_cast<uint32_t>(devices.size()), devices.data(),
             handles.data());
  } catch (const cann::Error& error) {
    throw CannotJoin(error.code(),
                     "Cannot create an HCCL communicator for " + names(devices) + " (" +
                         error.what() +
                         "). It needs twice HCCL_BUFFSIZE, 400 MB by default, free on each "
                         "device, a network interface (HCCL_SOCKET_IFNAME), and ports that no "
                         "other job holds (HCCL_HOST_SOCKET_PORT_RANGE, "
                         "HCCL_NPU_SOCKET_PORT_RANGE). 'comm: {transport: copy}' needs none.");
  }
  return {std::move(devices), std::move(handles)};
}

}  // namespace

bool worth_a_communicator(std::vector<int> devices) {
  std::ranges::sort(devices);
  const std::scoped_lock lock(cache().mutex);
  const auto& all = cache().communicators;
  if (std::ranges::find(all, devices, &Communicator::devices) != all.end()) {
    return true;
  }
  const auto covers = [&](const Communicator& entry) {
    return std::ranges::includes(entry.devices, devices);
  };
  const auto yields = [&](int device) {
    const auto entry = in_the_way_on(device);
    return entry == all.end() || entry->devices.size() < devices.size();
  };
  return std::ranges::none_of(all, covers) &&
         (!cache().evicted.contains(devices) || std::ranges::all_of(devices, yields));
}

std::string try_to_join(std::vector<int> devices) {
  try {
    const Lease lease(std::move(devices));
    return "";
  } catch (const CannotJoin& error) {
    return error.what();
  }
}

std::vector<std::vector<int>> communicator_devices() {
  std::vector<std::vector<int>> sets;
  const std::scoped_lock lock(cache().mutex);
  for (const Communicator& entry : cache().communicators) {
    sets.push_back(entry.devices);
  }
  return sets;
}

void release_communicators() {
  if (!started()) {
    return;
  }
  const std::scoped_lock lock(cache().lease_mutex);
  while (!cache().communicators.empty()) {
    evict(cache().communicators.begin());
  }
  const std::scoped_lock brief(cache().mutex);
  cache().evicted.clear();
}

void check_healthy(const std::vector<int>& devices) {
  const std::scoped_lock lock(cache().mutex);
  for (const int device : devices) {
    if (const auto found = cache().poisoned.find(device); found != cache().poisoned.end()) {
      // A copy of the stored error would share its text between threads, so make a new one.
      throw cann::Error(found->second.code(), found->second.what());
    }
  }
}

Lease::Lease(std::vector<int> devices)
    : lock_(cache().lease_mutex), devices_(std::move(devices)), destroyed_(devices_.size()) {
  std::ranges::sort(devices_);
  check_healthy(devices_);
  for (const int device : devices_) {
    tails_.push_back(&cache().tails.try_emplace(device, device).first->second);
  }
  auto& all = cache().communicators;
  if (const auto found = std::ranges::find(all, devices_, &Communicator::devices);
      found != all.end()) {
    const std::scoped_lock lock(cache().mutex);
    all.splice(all.begin(), all, found);
  } else {
    Communicator created = create(devices_);
    const std::scoped_lock lock(cache().mutex);
    all.push_front(std::move(created));
  }
  handles_ = all.front().handles;
}

uint32_t Lease::rank(int device) const {
  return static_cast<uint32_t>(std::ranges::lower_bound(devices_, device) - devices_.begin());
}

cann::Error Lease::poison(const cann::Error& cause) {
  const std::string message = "A collective on " + names(devices_) + " failed after its launch (" +
                              cause.what() + "). The devices are out of step: restart the process.";
  const std::scoped_lock lock(cache().mutex);
  for (const int device : devices_) {
    cache().poisoned.try_emplace(device, cause.code(), message);
  }
  // Nobody may wait for the work of these devices again, so their communicators are forgotten.
  std::erase_if(cache().communicators, [this](const Communicator& entry) {
    return std::ranges::any_of(devices_, [&](int device) { return entry.has(device); });
  });
  return {cause.code(), message};
}

void Lease::abort() {
  for (size_t rank = 0; rank < devices_.size(); ++rank) {
    destroyed_[rank] = destroyed_[rank] || destroy(devices_[rank], handles_[rank]);
  }
}

}  // namespace npu::core::comm
