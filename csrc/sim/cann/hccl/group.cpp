#include "sim/cann/hccl/group.h"

#include <fcntl.h>
#include <glob.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cinttypes>
#include <climits>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <random>
#include <span>
#include <system_error>

#include "sim/cann/file_lock.h"

namespace npu::sim::hccl {
namespace {

using namespace std::chrono_literals;

constexpr uint64_t kMagic = 0x6e70'7573'696d'6863;
// A peer that is running arrives sooner than a sleeping thread wakes. Yielding, rather than
// spinning, gives the core to that peer when there are more ranks than cores.
constexpr auto kYieldFor = 100us;
constexpr timespec kSleepFor = {.tv_sec = 0, .tv_nsec = 50'000'000};

// What a RootInfo holds.
struct Address {
  uint64_t magic;
  uint64_t nonce;
  int32_t process;
  int32_t descriptor;

  std::string name() const { return text("npu-sim-hccl-", std::hex, nonce); }
};

Address address_in(const RootInfo& info) {
  Address address{};
  std::memcpy(&address, info.bytes, sizeof address);
  if (address.magic != kMagic) {
    fail(kHcclBadParameter, "the root info did not come from HcclGetRootInfo");
  }
  return address;
}

[[noreturn]] void fail_in_system(const char* what) {
  fail(kHcclInternal, what, ": ", std::generic_category().message(errno));
}

uint64_t random_nonce() {
  std::random_device entropy;
  return (uint64_t{entropy()} << 32) | entropy();
}

int create_board(RootInfo& info, uint64_t nonce) {
  Address address{kMagic, nonce, getpid(), -1};
  address.descriptor = memfd_create(address.name().c_str(), MFD_CLOEXEC);
  if (address.descriptor < 0) {
    fail_in_system("memfd_create");
  }
  if (ftruncate(address.descriptor, sizeof(Board)) != 0) {
    const File closed(address.descriptor);
    fail_in_system("ftruncate");
  }
  std::memcpy(info.bytes, &address, sizeof address);
  return address.descriptor;
}

}  // namespace

File::File(const std::string& owner, int process, int descriptor, const std::string& name,
           int flags) {
  const std::string path = text("/proc/", process, "/fd/", descriptor);
  std::error_code error;
  if (std::filesystem::read_symlink(path, error).string().starts_with("/memfd:" + name)) {
    descriptor_ = open(path.c_str(), flags | O_CLOEXEC);
  }
  if (descriptor_ < 0) {
    fail(kHcclUnavailable, "cannot reach ", owner, " (process ", process,
         "): it has ended or given up, or it runs on another host, in another container or as "
         "another user. The simulator's HCCL joins the processes of one host");
  }
}

File::~File() { close(descriptor_); }

Group::Group() : Group(random_nonce()) {}

Group::Group(uint64_t number)
    : file_(create_board(root_info_, number)),
      mapping_(sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, file_.descriptor()) {}

Group::Group(const RootInfo& info)
    : root_info_(info),
      file_("the root rank", address_in(info).process, address_in(info).descriptor, name(), O_RDWR),
      mapping_(sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, file_.descriptor()) {}

std::multimap<uint64_t, RootInfo> Group::find_all(uint32_t upper_half) {
  glob_t descriptors{};
  glob("/proc/[0-9]*/fd/*", GLOB_NOSORT, nullptr, &descriptors);
  const std::unique_ptr<glob_t, void (*)(glob_t*)> owner(&descriptors, globfree);
  std::multimap<uint64_t, RootInfo> found;
  for (const char* path : std::span(descriptors.gl_pathv, descriptors.gl_pathc)) {
    std::error_code closed;
    const std::string target = std::filesystem::read_symlink(path, closed);
    Address address{kMagic, 0, 0, 0};
    // NOLINTBEGIN(bugprone-unchecked-string-to-number-conversion): the kernel wrote these numbers
    if (std::sscanf(target.c_str(), "/memfd:npu-sim-hccl-%" SCNx64, &address.nonce) == 1 &&
        address.nonce >> 32 == upper_half &&
        std::sscanf(path, "/proc/%d/fd/%d", &address.process, &address.descriptor) == 2) {
      std::memcpy(found.emplace(address.nonce, RootInfo{})->second.bytes, &address, sizeof address);
    }
    // NOLINTEND(bugprone-unchecked-string-to-number-conversion)
  }
  return found;
}

uint64_t Group::number() const { return address_in(root_info_).nonce; }

std::string Group::name() const { return address_in(root_info_).name(); }

void Group::mark_alive(uint32_t rank) const {
  struct flock lock = lock_on(rank);
  if (fcntl(file_.descriptor(), F_SETLK, &lock) != 0) {
    fail_in_system("fcntl");
  }
}

bool Group::process_ended(uint32_t rank) const {
  const Seat& seat = board().seats[rank];
  struct flock lock = lock_on(rank);
  return seat.presence == Presence::kJoined && seat.process != getpid() &&
         fcntl(file_.descriptor(), F_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
}

void Group::announce() const {
  if (board().sleepers > 0) {
    ++board().changes;
    syscall(SYS_futex, &board().changes, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }
}

bool Group::await_briefly(const std::function<bool()>& ready) const {
  const auto start = std::chrono::steady_clock::now();
  do {
    if (ready()) {
      return true;
    }
    sched_yield();
  } while (std::chrono::steady_clock::now() - start < kYieldFor);
  ++board().sleepers;
  const uint32_t seen = board().changes;
  if (!ready() && board().first_failure == 0) {
    syscall(SYS_futex, &board().changes, FUTEX_WAIT, seen, &kSleepFor, nullptr, 0);
  }
  --board().sleepers;
  return ready();
}

Failure Group::record_failure(const Failure& own) const {
  if (const auto first = failure()) {
    return *first;
  }
  const uint32_t number = ++board().records_taken;
  if (number <= board().failure_records.size()) {
    FailureRecord& record = board().failure_records[number - 1];
    record.code = own.code();
    std::strncpy(record.text.data(), own.what(), record.text.size() - 1);
    uint32_t none = 0;
    board().first_failure.compare_exchange_strong(none, number);
    announce();
  }
  return failure().value_or(own);
}

std::optional<Failure> Group::failure() const {
  const uint32_t number = board().first_failure;
  if (number == 0) {
    return std::nullopt;
  }
  const FailureRecord& record = board().failure_records[number - 1];
  return Failure(record.code, record.text.data());
}

}  // namespace npu::sim::hccl
