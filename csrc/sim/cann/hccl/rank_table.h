// The file that places each rank of a job on a server and a device, in place of a root info.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace npu::sim::hccl {

struct RankTable {
  struct Entry {
    uint32_t rank;
    uint32_t device;
    // It is empty in the layout of the 950, which names no servers.
    std::string server;
  };

  // Reads a file of version 1.0, 1.2 or 2.0, and fails where HCCL would reject it.
  static RankTable read(const char* path);

  // Fails unless the table has that rank, and puts it on that physical device.
  void check(uint32_t rank, int device) const;
  // Returns text that is equal for the ranks of one job, so that they can find each other.
  std::string identity() const;

  // They are in the order of their ranks.
  std::vector<Entry> entries;
};

}  // namespace npu::sim::hccl
