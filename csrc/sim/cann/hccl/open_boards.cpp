#include "sim/cann/hccl/open_boards.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <map>

namespace npu::sim::hccl {
namespace {

// Excludes the machine's other ranks. Any file that all of them can open would serve as the lock.
class MachineLock {
 public:
  MachineLock() : file_(open("/proc", O_RDONLY | O_CLOEXEC)) {
    if (TEMP_FAILURE_RETRY(flock(file_.descriptor(), LOCK_EX)) != 0) {
      fail(kHcclInternal, "cannot lock /proc, where the ranks of a table find each other");
    }
  }
  // Closing would not release the lock while a child that was forked meanwhile has the file open.
  ~MachineLock() { flock(file_.descriptor(), LOCK_UN); }
  MachineLock(const MachineLock&) = delete;
  MachineLock& operator=(const MachineLock&) = delete;

 private:
  File file_;
};

// A board that an earlier attempt has left open, in a loader's worker perhaps, waits for nobody.
bool waits_for(const Group& group, uint32_t rank) {
  const Board& board = group.board();
  for (uint32_t peer = 0; peer < board.ranks; ++peer) {
    if (board.seats[peer].presence == Presence::kLeft || group.process_ended(peer)) {
      return false;
    }
  }
  return board.seats[rank].process == 0 && !group.failure();
}

}  // namespace

void join_open_board(const std::string& identity, uint32_t rank,
                     const std::function<void(const std::shared_ptr<Group>&)>& take_seat) {
  const MachineLock lock;
  // A process opens each board only once, since closing a second copy would drop its marks of life.
  static auto* held = new std::map<uint64_t, std::weak_ptr<Group>>;
  std::erase_if(*held, [](const auto& entry) { return entry.second.expired(); });

  // A board's number is a hash of its identity, followed by a count that gives its age.
  const auto kind = static_cast<uint32_t>(std::hash<std::string>()(identity));
  uint64_t next = uint64_t{kind} << 32;
  for (const auto& [number, info] : Group::find_all(kind)) {
    next = number + 1;
    std::shared_ptr<Group> group = (*held)[number].lock();
    try {
      group = group ? group : std::make_shared<Group>(info);
    } catch (const Failure&) {
      continue;  // That holder has just closed it. The board may be listed again, with another.
    }
    if (waits_for(*group, rank)) {
      (*held)[number] = group;
      take_seat(group);
      return;
    }
  }
  const auto group = std::make_shared<Group>(next);
  (*held)[next] = group;
  take_seat(group);
}

}  // namespace npu::sim::hccl
