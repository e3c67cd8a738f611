#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "sim/cann/entry.h"
#include "sim/cann/hccl/group.h"
#include "sim/cann/hccl/network.h"
#include "sim/cann/hccl/peer_memory.h"

namespace npu::sim::hccl {

// One rank of a communicator.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  // Tells whether the wait for a rank is over.
  using Arrived = std::function<bool(uint32_t)>;

  // Takes the seat and the device memory. What `config` leaves out comes from the environment.
  Communicator(Runtime& runtime, Device& device, std::shared_ptr<Group> group, uint32_t rank,
               uint32_t ranks, const CommConfig& config = {});
  ~Communicator() { leave(); }
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  Runtime& runtime;
  Device& device;
  const std::shared_ptr<Group> group;
  const uint32_t rank;
  const uint32_t ranks;
  // Whether it stands for its peers, which do not run. Set it in place of calling `meet`.
  bool is_alone = false;
  // Whether it comes from a rank table or from another communicator. Its ranks then have no root
  // to reach, and meet at their first call. Set it in place of calling `meet`.
  bool meets_later = false;

  Seat& seat(uint32_t of) const { return group->board().seats[of]; }
  // Waits until every rank has its seat, and opens their memory.
  void meet();
  // Fails with kHcclAgain while another thread is in a call, unless that is waiting to connect.
  void destroy();

  // For the calling thread.

  // Spans a call: fails unless the communicator is sound and idle and its device is current.
  class Use {
   public:
    explicit Use(Communicator& communicator);
    ~Use() { communicator_.state_ = State::kIdle; }
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;

   private:
    Communicator& communicator_;
  };
  Span buffer(const void* address, size_t size, const char* name) const;
  // Blocks, as HCCL does while it builds the links that a call is the first to need.
  void connect(const Call& call, const Arrived& arrived);
  // Counts a collective, and connects if it is the first of its kind.
  void connect_collective(const Call& call);
  // Queues `work`. If it fails or is abandoned, so does every rank's.
  void submit(Stream& stream, const Call& call, std::function<void(const Stream&)> work);

  // For the queued work, which runs one piece at a time in the order of submission.

  void await(const Call& call, const Stream& stream, const Arrived& arrived) const;
  void barrier(const Call& call, const Stream& stream);
  // Fails because a peer has made another call than this rank. `theirs` says what it did.
  [[noreturn]] void disagree(const Call& call, const std::string& theirs) const;
  size_t next_post() { return collectives_run_++ % 2; }
  View view(uint32_t of, const Location& location) { return peers_[of].view(location); }

 private:
  enum class State : uint8_t { kIdle, kBusy, kConnecting };

  void wait(const std::function<std::string()>& what, const Stream* stream,
            const Arrived& arrived) const;
  bool share_a_host(uint32_t first, uint32_t second) const;
  void check_devices() const;
  void check_servers() const;
  // Fails unless this rank can reach rank 0, which must keep `listener` until all have tried.
  void reach_root(std::optional<Listener>& listener) const;
  // Records the failure for all ranks, and throws the one that came first.
  [[noreturn]] void break_with(const Failure& failure) const;
  void leave();

  Timeout connect_timeout_;
  Timeout exec_timeout_;
  uint64_t charged_ = 0;
  std::deque<PeerMemory> peers_;
  std::atomic<State> state_ = State::kIdle;
  std::atomic<bool> left_ = false;
  uint32_t connected_kinds_ = 0;
  uint64_t submitted_ = 0;
  // Where the program made the call whose queued work is running.
  std::atomic<RankObserver::Origin> running_origin_ = 0;
  std::atomic<uint64_t> finished_ = 0;
  uint64_t collectives_run_ = 0;
};

Handles<Communicator>& communicators();

// The whole of an HCCL function. What the runtime below refuses gets one of HCCL's own codes.
HcclStatus hccl_entry(const char* function, const std::function<void(Runtime&)>& body) noexcept;
// The same, for a function that queues work.
HcclStatus queueing_entry(const char* function, CommHandle communicator, StreamHandle stream,
                          const std::function<void(Communicator&, Stream&)>& body) noexcept;

}  // namespace npu::sim::hccl
