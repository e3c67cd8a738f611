// A process's hold on a board. The board is a memfd that peers open through /proc, so it has no
// name that two jobs could share or that a killed one could leave behind.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "sim/cann/hccl/board.h"
#include "sim/cann/memory.h"

namespace npu::sim::hccl {

class File {
 public:
  explicit File(int descriptor) : descriptor_(descriptor) {}
  // Opens what another process has open, provided that it is the memfd of that name.
  File(const std::string& owner, int process, int descriptor, const std::string& name, int flags);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  int descriptor() const { return descriptor_; }

 private:
  int descriptor_ = -1;
};

class Group {
 public:
  // A new board, and the RootInfo that leads others to it.
  Group();
  // A new board with a number of the caller's choice, by which `find_all` finds it.
  explicit Group(uint64_t number);
  // The board that another process made.
  explicit Group(const RootInfo& info);

  // Returns each way to a board that is open on this machine, and whose number has this upper half.
  static std::multimap<uint64_t, RootInfo> find_all(uint32_t upper_half);

  const RootInfo& root_info() const { return root_info_; }
  std::string name() const;
  uint64_t number() const;
  Board& board() const { return *reinterpret_cast<Board*>(mapping_.begin()); }

  // A rank holds a lock on one byte of the file, which the kernel drops when its process ends.
  void mark_alive(uint32_t rank) const;
  bool process_ended(uint32_t rank) const;

  // Call after changing anything that a rank may be waiting for.
  void announce() const;
  // Returns `ready()`, having waited a short while for it.
  bool await_briefly(const std::function<bool()>& ready) const;

  // The first failure ends the communicator for every rank. Returns that one, which may not be
  // `own`.
  Failure record_failure(const Failure& own) const;
  std::optional<Failure> failure() const;

 private:
  RootInfo root_info_{};
  File file_;
  Mapping mapping_;
};

}  // namespace npu::sim::hccl
