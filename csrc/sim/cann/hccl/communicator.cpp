#include "sim/cann/hccl/communicator.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <limits>
#include <optional>
#include <ranges>
#include <string>
#include <string_view>
#include <utility>

namespace npu::sim::hccl {
namespace {

using Clock = std::chrono::steady_clock;
constexpr uint64_t kLargest = std::numeric_limits<int32_t>::max();
constexpr AclStatus kRtWaitTimeout = 107019;  // ACL_ERROR_RT_WAIT_TIMEOUT

Timeout connect_timeout() {
  // HCCL's shortest is two minutes, which is too long for a test to sit through.
  const uint64_t seconds = environment_number("HCCL_CONNECT_TIMEOUT", 120, 120, 7200);
  return std::chrono::milliseconds(
      environment_number("NPU_SIM_CONNECT_TIMEOUT_MS", seconds * 1000, 1, kLargest));
}

uint64_t setting(uint32_t configured, const char* variable, uint64_t fallback, uint64_t lowest) {
  return configured == CommConfig::kNotSet
             ? environment_number(variable, fallback, lowest, kLargest)
             : configured;
}

Timeout exec_timeout(const CommConfig& config) {
  const uint64_t seconds = setting(config.exec_timeout_s, "HCCL_EXEC_TIMEOUT", 1836, 0);
  return seconds == 0 ? Timeout() : std::chrono::seconds(seconds);
}

// HCCL reads HCCL_DETERMINISTIC until it has once accepted it, and ignores later changes.
void check_deterministic(ChipFamily family) {
  static std::atomic<bool> accepted = false;
  const char* variable = std::getenv("HCCL_DETERMINISTIC");
  if (!accepted && variable != nullptr) {
    std::string mode(variable);
    std::ranges::transform(mode, mode.begin(),
                           [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
    if (mode != "true" && mode != "false" && mode != "strict") {
      fail(kHcclBadParameter, "HCCL_DETERMINISTIC=", variable, " is not true, false or strict");
    }
    if (mode == "strict" && family == ChipFamily::k910) {
      fail(kHcclNotSupported, "a first-generation 910 has no HCCL_DETERMINISTIC=strict");
    }
  }
  accepted = true;
}

// A launcher's nodes count as hosts, so that a job of several can be tried on one machine.
uint64_t launchers_node() {
  for (const char* name : {"GROUP_RANK", "NODE_RANK", "SLURM_NODEID"}) {
    const char* node = std::getenv(name);
    if (node != nullptr && *node != '\0') {
      return std::hash<std::string_view>()(node);
    }
  }
  return std::hash<std::string_view>()("0");
}

int hccl_code(int code) {
  if (code <= kHcclOutOfMemory) {
    return code;
  }
  if (code == kRtOutOfMemory) {
    return kHcclOutOfMemory;
  }
  return code == kInvalidParam || code == kRtParamInvalid ? kHcclBadParameter : kHcclRuntimeError;
}

// Returns the token by which the observer, if there is one, knows this thread's call.
RankObserver::Origin origin_of_this_call() {
  return observer() == nullptr ? 0 : observer()->ranks().origin();
}

void report_failure(RankObserver::Origin origin, Breakdown cause, const std::string& details) {
  if (Observer* checker = observer()) {
    checker->ranks().failed(origin, cause, details);
  }
}

// Reports a wait for another process, for as long as the object lasts.
class WaitForRank {
 public:
  WaitForRank(RankObserver& observer, RankObserver::Origin origin, const std::string& call)
      : observer_(observer) {
    observer.wait_begins(origin, call);
  }
  ~WaitForRank() { observer_.wait_ends(); }
  WaitForRank(const WaitForRank&) = delete;
  WaitForRank& operator=(const WaitForRank&) = delete;

 private:
  RankObserver& observer_;
};

}  // namespace

Communicator::Communicator(Runtime& runtime, Device& device, std::shared_ptr<Group> shared,
                           uint32_t rank, uint32_t ranks, const CommConfig& config)
    : runtime(runtime), device(device), group(std::move(shared)), rank(rank), ranks(ranks) {
  try {
    check_deterministic(runtime.settings.family);
    connect_timeout_ = connect_timeout();
    exec_timeout_ = exec_timeout(config);
    uint32_t agreed = 0;
    if (!group->board().ranks.compare_exchange_strong(agreed, ranks) && agreed != ranks) {
      fail(kHcclBadParameter, "it expects ", ranks, " ranks, but another expects ", agreed);
    }
    int32_t holder = 0;
    if (!seat(rank).process.compare_exchange_strong(holder, getpid())) {
      fail(kHcclBadParameter, "process ", holder, " already has that rank");
    }
    group->mark_alive(rank);
    charged_ = 2 * (setting(config.buffer_mib, "HCCL_BUFFSIZE", 200, 1) << 20);
    device.charge(charged_);
  } catch (const Failure& failure) {
    break_with({failure.code(), text("rank ", rank, " cannot join: ", failure.what())});
  }
  seat(rank).memory_file = runtime.memory.file();
  seat(rank).physical_device = device.physical_id;
  seat(rank).node = launchers_node();
  seat(rank).network = network_namespace();
  seat(rank).presence = Presence::kJoined;
  group->announce();
}

void Communicator::meet() {
  const auto what = [] { return "the creation of a communicator"; };
  wait(what, nullptr, [&](uint32_t peer) { return seat(peer).presence != Presence::kAbsent; });
  std::optional<Listener> listener;
  try {
    check_devices();
    if (!meets_later) {
      reach_root(listener);
    }
    for (uint32_t peer = 0; peer < ranks; ++peer) {
      peers_.emplace_back(runtime.memory, seat(peer), peer);
    }
  } catch (const Failure& failure) {
    break_with(failure);
  }
  seat(rank).barriers_reached = 1;
  group->announce();
  // No process may end before the others have opened its memory.
  wait(what, nullptr, [&](uint32_t peer) {
    return seat(peer).process == getpid() || seat(peer).barriers_reached > 0;
  });
  check_servers();
  if (Observer* checker = observer()) {
    uint64_t devices = 0;
    for (uint32_t peer = 0; peer < ranks; ++peer) {
      devices |= uint64_t{1} << (seat(peer).physical_device % 64);
    }
    checker->joined(this, devices, charged_);
  }
}

bool Communicator::share_a_host(uint32_t first, uint32_t second) const {
  return seat(first).node == seat(second).node && seat(first).network == seat(second).network;
}

void Communicator::reach_root(std::optional<Listener>& listener) const {
  picked_endpoint();  // The first communicator fixes the address, even if it needs none.
  bool spans_hosts = false;
  bool spans_networks = false;
  for (uint32_t peer = 1; peer < ranks; ++peer) {
    spans_hosts |= !share_a_host(0, peer);
    spans_networks |= seat(peer).network != seat(0).network;
  }
  // A job for one host may name an interface of the machine that this one stands in for.
  if (!spans_hosts) {
    return;
  }
  const Endpoint own = required_endpoint();
  Board& board = group->board();
  if (rank == 0 && spans_networks) {
    board.root = listener.emplace(own).endpoint();
    board.root_listens = true;
    group->announce();
  } else if (seat(rank).network != seat(0).network) {
    wait([] { return "the creation of a communicator"; }, nullptr,
         [&](uint32_t peer) { return peer != 0 || board.root_listens; });
    require_route(rank, own, board.root);
  }
}

void Communicator::check_servers() const {
  for (uint32_t first = 0; first < ranks; ++first) {
    const uint64_t server = seat(first).server;
    for (uint32_t second = first + 1; second < ranks; ++second) {
      if (server != 0 && seat(second).server == server && !share_a_host(first, second)) {
        break_with({kHcclBadParameter, text("the rank table puts ranks ", first, " and ", second,
                                            " on one server, but they run on different hosts")});
      }
    }
  }
}

void Communicator::check_devices() const {
  for (uint32_t first = 0; first < ranks; ++first) {
    uint32_t on_host = 0;
    for (uint32_t peer = 0; peer < ranks; ++peer) {
      on_host += share_a_host(first, peer) ? 1 : 0;
    }
    for (uint32_t second = first + 1; second < ranks; ++second) {
      if (!share_a_host(first, second)) {
        continue;
      }
      const int a = seat(first).physical_device;
      const int b = seat(second).physical_device;
      if (a == b) {
        fail(kHcclBadParameter, "ranks ", first, " and ", second, " both use physical device ", a,
             "; give each rank its own device before it makes a collective call");
      }
      const bool wired = std::has_single_bit(on_host) && (on_host == 8 || a / 4 == b / 4);
      if (runtime.settings.family == ChipFamily::k910 && !wired) {
        fail(kHcclBadParameter, "this chip joins 8 devices, or 2 or 4 among 0-3 or among 4-7");
      }
    }
  }
}

void Communicator::destroy() {
  if (state_ == State::kBusy) {
    fail(kHcclAgain, "another thread is in a call on this communicator");
  }
  leave();
}

void Communicator::leave() {
  if (!left_.exchange(true)) {
    device.refund(charged_);
    if (Observer* checker = observer()) {
      checker->destroyed(this);
    }
    seat(rank).presence = Presence::kLeft;
    group->announce();
  }
}

Communicator::Use::Use(Communicator& communicator) : communicator_(communicator) {
  if (const Device& current = communicator.runtime.current_device();
      &current != &communicator.device) {
    fail(kHcclBadParameter, "the communicator belongs to device ", communicator.device.index,
         ", but this thread's device is ", current.index);
  }
  if (const auto failure = communicator.group->failure()) {
    fail(failure->code(), "the communicator has failed: ", failure->what());
  }
  auto idle = State::kIdle;
  if (!communicator.state_.compare_exchange_strong(idle, State::kBusy)) {
    fail(kHcclUnavailable, "two threads are calling one communicator at once");
  }
}

Span Communicator::buffer(const void* address, size_t size, const char* name) const {
  if (size == 0) {
    return {};
  }
  require_pointer(address, name, kHcclNullPointer);
  Span span = runtime.memory.resolve_device(address, size, name);
  if (span.device() != &device) {
    fail(kHcclBadParameter, name, " is on device ", span.device()->index,
         ", but the communicator belongs to device ", device.index);
  }
  return span;
}

void Communicator::connect(const Call& call, const Arrived& arrived) {
  state_ = State::kConnecting;
  if (meets_later && peers_.empty()) {
    meet();
  }
  wait([&] { return "the first " + call.describe(); }, nullptr, arrived);
  state_ = State::kBusy;
}

void Communicator::connect_collective(const Call& call) {
  const uint64_t number = ++seat(rank).collectives_called;
  group->announce();
  const uint32_t kind = 1U << static_cast<unsigned>(call.kind);
  if ((connected_kinds_ & kind) == 0) {
    // Any collective will do: if it is the wrong one, the queued work shows both.
    connect(call, [&](uint32_t peer) { return seat(peer).collectives_called >= number; });
    connected_kinds_ |= kind;
  }
}

void Communicator::submit(Stream& stream, const Call& call,
                          std::function<void(const Stream&)> work) {
  const auto self = shared_from_this();
  const auto run = [self, call, turn = submitted_, origin = origin_of_this_call(),
                    work = std::move(work)](const Stream& on) {
    try {
      self->await(call, on,
                  [&](uint32_t peer) { return peer != self->rank || self->finished_ == turn; });
      if (self->left_) {
        fail(kHcclInternal, "its communicator was destroyed while that was queued");
      }
      self->running_origin_ = origin;
      work(on);
    } catch (const Failure& failure) {
      report_failure(origin, Breakdown::kOther, failure.what());
      const Failure first = self->group->record_failure(
          {hccl_code(failure.code()),
           text("rank ", self->rank, " failed in ", call.describe(), ": ", failure.what())});
      // torch_npu reports only the code of a failed task. On hardware the reason is in CANN's log.
      std::fprintf(stderr, "[simulator] HCCL, rank %u: %s\n", self->rank, first.what());
      fail(first.code() == kHcclTimeout ? kRtWaitTimeout : kRtInternalError, first.what());
    }
    ++self->finished_;
    self->group->announce();
  };
  const auto abandon = [self, call] {
    self->group->record_failure(
        {kHcclRemoteError, text("rank ", self->rank, " abandoned ", call.describe(),
                                ": its stream was destroyed, or stopped by an earlier failure")});
  };
  stream.submit({run, abandon});
  ++submitted_;
}

void Communicator::await(const Call& call, const Stream& stream, const Arrived& arrived) const {
  wait([&] { return call.describe(); }, &stream, arrived);
}

void Communicator::barrier(const Call& call, const Stream& stream) {
  const uint64_t number = ++seat(rank).barriers_reached;
  group->announce();
  try {
    await(call, stream, [&](uint32_t peer) { return seat(peer).barriers_reached >= number; });
  } catch (const Failure&) {
    // Our buffers are about to be reused, so a peer that is still reading them must fail too.
    --seat(rank).barriers_reached;
    throw;
  }
}

void Communicator::disagree(const Call& call, const std::string& theirs) const {
  report_failure(running_origin_, Breakdown::kDisagreement,
                 text(call.describe(), " here, but ", theirs));
  fail(kHcclBadParameter, "the ranks disagree: ", theirs);
}

void Communicator::wait(const std::function<std::string()>& what, const Stream* stream,
                        const Arrived& arrived) const {
  const auto everyone = is_alone ? std::views::iota(rank, rank + 1) : std::views::iota(0U, ranks);
  const auto ready = [&] { return std::ranges::all_of(everyone, std::cref(arrived)); };
  const Timeout timeout = stream == nullptr ? connect_timeout_ : exec_timeout_;
  const auto start = Clock::now();
  const auto origin = stream == nullptr ? origin_of_this_call() : running_origin_.load();
  const Blocked blocked(stream == nullptr);
  std::optional<WaitForRank> reported;
  while (!group->await_briefly(ready)) {
    const auto give_up = [&](int code, const auto&... reason) {
      break_with({code, text(reason..., " while rank ", rank, " waited in ", what())});
    };
    if (const auto failure = group->failure(); failure && !ready()) {
      throw Failure(*failure);
    }
    if (left_) {
      give_up(kHcclInternal, "the communicator was destroyed");
    }
    if (stream != nullptr && stream->cancelled()) {
      give_up(kHcclRemoteError, "the stream was destroyed, or stopped by another failure,");
    }
    std::string missing;
    for (const uint32_t peer : everyone) {
      // In this order, because a rank may arrive and then go.
      const bool ended = group->process_ended(peer);
      const bool left = seat(peer).presence == Presence::kLeft;
      if (arrived(peer)) {
        continue;
      }
      if (ended || left) {
        report_failure(origin, Breakdown::kRankGone,
                       text(what(), " here, but rank ", peer,
                            left ? " has destroyed its communicator" : " has ended"));
        give_up(kHcclRemoteError, "rank ", peer, " (process ", seat(peer).process.load(), ") ",
                left ? "destroyed its communicator" : "ended");
      }
      if (!reported && observer() != nullptr && seat(peer).process != getpid()) {
        reported.emplace(observer()->ranks(), origin, what());
      }
      missing += text(missing.empty() ? "rank " : ", rank ", peer);
    }
    if (timeout && !missing.empty() && Clock::now() - start > *timeout) {
      report_failure(origin, Breakdown::kTimeout,
                     text(what(), " here, but ", missing, " did not come in time"));
      give_up(
          kHcclTimeout, missing, " did not arrive within ",
          std::chrono::duration<double>(*timeout).count(), " s (",
          stream == nullptr ? "HCCL_CONNECT_TIMEOUT" : "HCCL_EXEC_TIMEOUT, or the group's timeout",
          ")");
    }
  }
}

void Communicator::break_with(const Failure& failure) const {
  throw group->record_failure({hccl_code(failure.code()), failure.what()});
}

Handles<Communicator>& communicators() {
  static auto* instance = new Handles<Communicator>("communicator", kHcclBadParameter);
  return *instance;
}

HcclStatus hccl_entry(const char* function, const std::function<void(Runtime&)>& body) noexcept {
  bool injected = false;
  const int code = status_of(function, kHcclInternal, [&] {
    Runtime& runtime = Runtime::get();
    injected = true;
    const faults::CallScope scope(function);
    injected = false;
    body(runtime);
  });
  return static_cast<HcclStatus>(injected ? code : hccl_code(code));
}

HcclStatus queueing_entry(const char* function, CommHandle communicator, StreamHandle stream,
                          const std::function<void(Communicator&, Stream&)>& body) noexcept {
  return hccl_entry(function, [&](Runtime& runtime) {
    require_pointer(communicator, "comm", kHcclNullPointer);
    require_pointer(stream, "stream", kHcclNullPointer);
    const auto self = communicators().get(communicator);
    const Communicator::Use use(*self);
    body(*self, *runtime.own_stream(stream));
  });
}

}  // namespace npu::sim::hccl
