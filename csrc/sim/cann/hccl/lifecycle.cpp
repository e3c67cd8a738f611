// Creating, inspecting and destroying communicators.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <list>
#include <span>

#include "sim/cann/hccl/communicator.h"
#include "sim/cann/hccl/open_boards.h"
#include "sim/cann/hccl/rank_table.h"

namespace npu::sim {
namespace {

using hccl::Communicator;
using hccl::communicators;
using hccl::Group;
using hccl::hccl_entry;

constexpr size_t kNameLength = 128;

// Boards from HcclGetRootInfo, held open until their ranks have met.
class Invitations {
 public:
  const RootInfo& issue() {
    const std::scoped_lock lock(mutex_);
    return groups_.emplace_back(std::make_shared<Group>())->root_info();
  }

  std::shared_ptr<Group> open(const RootInfo& info) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find_if(groups_, [&](const auto& group) {
      return std::ranges::equal(group->root_info().bytes, info.bytes);
    });
    return found == groups_.end() ? std::make_shared<Group>(info) : *found;
  }

  void withdraw(const std::shared_ptr<Group>& group) {
    const std::scoped_lock lock(mutex_);
    groups_.remove(group);
  }

 private:
  std::mutex mutex_;
  std::list<std::shared_ptr<Group>> groups_;
};

Invitations& invitations() {
  static auto* instance = new Invitations;
  return *instance;
}

std::atomic<int32_t> deterministic = 0;

void check_rank_count(uint32_t ranks) {
  if (ranks == 0 || ranks > hccl::kMaxRanks) {
    fail(kHcclBadParameter, "a simulated communicator has 1 to ", hccl::kMaxRanks, " ranks, not ",
         ranks);
  }
}

// A rank that is alone needs only its own seat, so its group can have any size.
bool runs_alone(uint32_t rank) { return keeps_shapes_only() && rank == 0; }

void check_rank(uint32_t rank, uint32_t ranks) {
  if (!runs_alone(rank)) {
    check_rank_count(ranks);
  }
  if (rank >= ranks) {
    fail(kHcclBadParameter, "there is no rank ", rank, " among ", ranks);
  }
}

CommConfig checked_config(const CommConfig* given) {
  require_pointer(given, "config", kHcclNullPointer);
  CommConfig config;
  if (given->magic != config.magic) {
    fail(kHcclBadParameter, "the config was not prepared by HcclCommConfigInit");
  }
  std::memcpy(&config, given, std::min(given->size, sizeof config));
  if (config.buffer_mib == 0) {
    fail(kHcclBadParameter, "hcclBufferSize must be at least 1");
  }
  return config;
}

void join(Runtime& runtime, uint32_t ranks, const RootInfo* info, uint32_t rank,
          const CommConfig& config, CommHandle* handle) {
  require_pointer(info, "rootInfo", kHcclNullPointer);
  require_pointer(static_cast<void*>(handle), "comm", kHcclNullPointer);
  check_rank(rank, ranks);
  Device& device = runtime.current_device();
  const auto group = invitations().open(*info);
  // After a failure the invitation stays, so that a late rank can still read the reason.
  const auto self = std::make_shared<Communicator>(runtime, device, group, rank, ranks, config);
  self->is_alone = runs_alone(rank);
  if (!self->is_alone) {
    self->meet();
  }
  invitations().withdraw(group);
  *handle = communicators().add(self);
}

// Makes a communicator whose ranks know each other already. As in HCCL, it waits for none of them.
std::shared_ptr<Communicator> join_without_root(Runtime& runtime, const std::string& identity,
                                                uint32_t ranks, uint32_t rank,
                                                const CommConfig& config) {
  check_rank(rank, ranks);
  std::shared_ptr<Communicator> self;
  const auto take_seat = [&](const std::shared_ptr<Group>& group) {
    self = std::make_shared<Communicator>(runtime, runtime.current_device(), group, rank, ranks,
                                          config);
  };
  if (runs_alone(rank)) {
    take_seat(std::make_shared<Group>());
    self->is_alone = true;
  } else {
    hccl::join_open_board(identity, rank, take_seat);
    self->meets_later = true;
  }
  return self;
}

void join_by_table(Runtime& runtime, const char* path, uint32_t rank, const CommConfig& config,
                   CommHandle* handle) {
  require_pointer(path, "clusterInfo", kHcclNullPointer);
  require_pointer(static_cast<void*>(handle), "comm", kHcclNullPointer);
  const auto table = hccl::RankTable::read(path);
  table.check(rank, runtime.current_device().physical_id);
  const auto ranks = static_cast<uint32_t>(table.entries.size());
  const auto self = join_without_root(runtime, table.identity(), ranks, rank, config);
  if (const std::string& server = table.entries[rank].server; !server.empty()) {
    self->seat(rank).server = std::hash<std::string>()(server);
  }
  *handle = communicators().add(self);
}

template <typename Read>
HcclStatus inspect(const char* function, CommHandle handle, const void* result, const Read& read) {
  return hccl_entry(function, [&](Runtime&) {
    require_pointer(handle, "comm", kHcclNullPointer);
    require_pointer(result, "the result", kHcclNullPointer);
    read(*communicators().get(handle));
  });
}

}  // namespace

HcclStatus HcclCommInitAll(uint32_t count, int32_t* devices, CommHandle* handles) {
  return hccl_entry(__func__, [&](Runtime& runtime) {
    runtime.current_device();
    check_rank_count(count);
    require_pointer(devices, "devices", kHcclNullPointer);
    require_pointer(static_cast<void*>(handles), "comms", kHcclNullPointer);
    const std::span indices(devices, count);
    for (const int32_t index : indices) {
      if (std::ranges::count(indices, index) > 1) {
        fail(kHcclBadParameter, "device ", index, " is listed twice");
      }
    }
    std::vector<std::shared_ptr<Communicator>> all;
    try {
      const auto group = std::make_shared<Group>();
      for (uint32_t rank = 0; rank < count; ++rank) {
        all.push_back(std::make_shared<Communicator>(runtime, runtime.device(indices[rank]), group,
                                                     rank, count));
      }
      std::ranges::for_each(all, &Communicator::meet);
    } catch (const Failure& failure) {
      fail(kHcclInternal, failure.what());
    }
    std::ranges::transform(all, handles, [](const auto& one) { return communicators().add(one); });
  });
}

HcclStatus HcclGetRootInfo(RootInfo* info) {
  return hccl_entry(__func__, [&](Runtime& runtime) {
    require_pointer(info, "rootInfo", kHcclNullPointer);
    runtime.current_device();
    *info = invitations().issue();
  });
}

HcclStatus HcclCommInitRootInfo(uint32_t ranks, const RootInfo* info, uint32_t rank,
                                CommHandle* handle) {
  return hccl_entry(__func__,
                    [&](Runtime& runtime) { join(runtime, ranks, info, rank, {}, handle); });
}

HcclStatus HcclCommInitRootInfoConfig(uint32_t ranks, const RootInfo* info, uint32_t rank,
                                      const CommConfig* given, CommHandle* handle) {
  return hccl_entry(__func__, [&](Runtime& runtime) {
    join(runtime, ranks, info, rank, checked_config(given), handle);
  });
}

NPU_SIM_EXPORT HcclStatus HcclCommInitClusterInfoConfig(const char* path, uint32_t rank,
                                                        const CommConfig* given,
                                                        CommHandle* handle) {
  return hccl_entry(__func__, [&](Runtime& runtime) {
    try {
      join_by_table(runtime, path, rank, checked_config(given), handle);
    } catch (const Failure& failure) {
      // torch_npu goes on without the table, and says nothing. On hardware CANN's log has the
      // reason.
      std::fprintf(stderr, "[simulator] HCCL, rank %u: %s\n", rank, failure.what());
      throw;
    }
  });
}

NPU_SIM_EXPORT HcclStatus HcclCreateSubCommConfig(const CommHandle* whole, uint32_t ranks,
                                                  const uint32_t* members, uint64_t id,
                                                  uint32_t rank, const CommConfig* given,
                                                  CommHandle* handle) {
  return hccl_entry(__func__, [&](Runtime& runtime) {
    require_pointer(static_cast<const void*>(whole), "comm", kHcclNullPointer);
    require_pointer(members, "rankIds", kHcclNullPointer);
    require_pointer(static_cast<void*>(handle), "subComm", kHcclNullPointer);
    const auto parent = communicators().get(*whole);
    if (rank >= ranks || members[rank] != parent->rank) {
      fail(kHcclBadParameter, "rank ", parent->rank, " is not at place ", rank, " of rankIds");
    }
    // The upper half of the number is the same for ranks whose parents have not met, and never
    // will.
    std::string identity = text(parent->group->number() >> 32, ' ', id);
    for (const uint32_t member : std::span(members, ranks)) {
      if (member >= parent->ranks) {
        fail(kHcclBadParameter, "there is no rank ", member, " among ", parent->ranks);
      }
      identity += text(' ', member);
    }
    const auto self = join_without_root(runtime, identity, ranks, rank, checked_config(given));
    self->seat(rank).server = parent->seat(parent->rank).server;
    *handle = communicators().add(self);
  });
}

// The fields up to the execution timeout. Only it and the buffer size change anything here.
NPU_SIM_EXPORT uint32_t HcclGetCommConfigCapability() { return 9; }

HcclStatus HcclCommDestroy(CommHandle handle) {
  return hccl_entry(__func__, [&](Runtime&) {
    require_pointer(handle, "comm", kHcclNullPointer);
    communicators().get(handle)->destroy();
    communicators().remove(handle);
  });
}

HcclStatus HcclGetCommAsyncError(CommHandle handle, HcclStatus* error) {
  return inspect(__func__, handle, error, [&](const Communicator& self) {
    const auto failure = self.group->failure();
    *error = failure ? static_cast<HcclStatus>(failure->code()) : kHcclSuccess;
    if (failure) {
      remember_error("HCCL", failure->what());
    }
  });
}

NPU_SIM_EXPORT HcclStatus HcclGetRankSize(CommHandle handle, uint32_t* ranks) {
  return inspect(__func__, handle, ranks, [&](const Communicator& self) { *ranks = self.ranks; });
}

NPU_SIM_EXPORT HcclStatus HcclGetRankId(CommHandle handle, uint32_t* rank) {
  return inspect(__func__, handle, rank, [&](const Communicator& self) { *rank = self.rank; });
}

NPU_SIM_EXPORT HcclStatus HcclGetCommName(CommHandle handle, char* name) {
  return inspect(__func__, handle, name, [&](const Communicator& self) {
    name[self.group->name().copy(name, kNameLength - 1)] = '\0';
  });
}

// torch_npu calls this before it has a device. Option 0 is HCCL_DETERMINISTIC.
NPU_SIM_EXPORT HcclStatus HcclSetConfig(int option, int32_t value) {
  return hccl_entry(__func__, [&](Runtime&) {
    if (option != 0 || value < 0 || value > 2) {
      fail(kHcclBadParameter, "option ", option, " cannot be set to ", value);
    }
    deterministic = value;
  });
}

NPU_SIM_EXPORT HcclStatus HcclGetConfig(int option, int32_t* value) {
  return hccl_entry(__func__, [&](Runtime&) {
    require_pointer(value, "configValue", kHcclNullPointer);
    if (option != 0) {
      fail(kHcclBadParameter, "there is no option ", option);
    }
    *value = deterministic;
  });
}

}  // namespace npu::sim
