// The memory that the ranks of a communicator share. It starts as zeros and holds no pointers that
// another process follows. Ranks say here where their data lies; each writes only its own buffers.
#pragma once

#include <net/if.h>
#include <sys/socket.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "sim/cann/contents.h"
#include "sim/cann/hccl/call.h"

namespace npu::sim::hccl {

inline constexpr uint32_t kMaxRanks = 64;
// Data up to this size is copied to the board, so that its owner need not wait for the readers.
inline constexpr size_t kStagedBytes = 16384;

// A range of one rank's device memory.
struct Location {
  const void* address;
  uint64_t size;
  uint64_t file_offset;
  uint64_t allocation_offset;
  uint64_t allocation_size;
};

struct Part {
  uint64_t offset;
  uint64_t size;
};

// One rank's side of one collective.
struct Post {
  Call call;
  Location input;
  Location output;
  Contents contents;                  // of the input
  std::array<Part, kMaxRanks> parts;  // of an all-to-all's input, by receiver
  alignas(64) std::array<std::byte, kStagedBytes> staged;
};

// The sends from one rank to another, one at a time.
struct Channel {
  std::atomic<bool> linked;
  std::atomic<uint64_t> offered;
  std::atomic<uint64_t> taken;
  Call call;
  Location data;
  Contents contents;
};

// An address of a host, with the name of its interface.
struct Endpoint {
  std::array<char, IFNAMSIZ> interface;
  sockaddr_storage address;
};

enum class Presence : uint8_t { kAbsent, kJoined, kLeft };

struct Seat {
  std::atomic<int32_t> process;
  std::atomic<Presence> presence;
  int32_t memory_file;
  int32_t physical_device;
  uint64_t node;     // equal for the ranks of one launcher's node
  uint64_t network;  // equal for the ranks of one network namespace
  uint64_t server;   // equal for the ranks of one server in a rank table, and else zero
  std::atomic<uint64_t> collectives_called;
  alignas(64) std::atomic<uint64_t> barriers_reached;
  // Used in turn: a rank is never more than one collective ahead of another.
  std::array<Post, 2> posts;
  std::array<Channel, kMaxRanks> channels;  // by receiver
};

// A failure, as one thread has written it down for the other ranks.
struct FailureRecord {
  int32_t code;
  std::array<char, 1024> text;
};

struct Board {
  std::atomic<uint32_t> ranks;
  std::atomic<uint32_t> changes;  // a futex
  std::atomic<uint32_t> sleepers;
  // Ranks often fail at the same moment. Each thread fills a record of its own, and only then
  // offers it as the first, so that a thread that loses the race can read the winner's at once.
  std::atomic<uint32_t> records_taken;
  std::atomic<uint32_t> first_failure;  // the number of its record, from 1; zero if none has failed
  std::array<FailureRecord, size_t{4} * kMaxRanks> failure_records;
  std::atomic<bool> root_listens;
  Endpoint root;
  std::array<Seat, kMaxRanks> seats;
};

static_assert(std::atomic<uint64_t>::is_always_lock_free);

}  // namespace npu::sim::hccl
