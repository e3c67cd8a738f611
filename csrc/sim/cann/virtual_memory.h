// Reserved addresses, and physical memory that is mapped into them: torch_npu's expandable
// segments.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "sim/cann/runtime.h"

namespace npu::sim {

// A reservation owns one run of the memory file, so that a tensor which spans several physical
// blocks is contiguous for kernels and for HCCL. A block is only a charge on its device. Unlike on
// hardware, its bytes therefore do not outlast its mapping, and it has one mapping at a time.
class VirtualMemory {
 public:
  static VirtualMemory& of(Runtime& runtime);

  void* reserve(size_t size);
  void release(void* address);

  void* allocate(Device& device, size_t size);
  void free(void* handle);

  void map(void* address, size_t size, void* handle);
  void unmap(void* address);

  // A number that any process of this user can import.
  uint64_t share(void* handle);
  void* import(uint64_t shared, Device& device);

 private:
  struct Block;
  class Reservation;

  explicit VirtualMemory(Runtime& runtime) : runtime_(runtime) {}

  std::shared_ptr<Reservation> reservation_at(void* address) const;

  Runtime& runtime_;
  std::mutex mutex_;
  Handles<Block> blocks_{"physical memory handle"};
  std::map<const std::byte*, std::shared_ptr<Reservation>, std::greater<>> reservations_;
  // A memfd with a record of each block that has been shared.
  int records_ = -1;
  uint64_t record_count_ = 0;
};

}  // namespace npu::sim
