// For each range of bytes, the last write and each stream's last read since.
#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include <map>
#include <optional>

#include "sim/torch/preflight/lifetimes.h"
#include "sim/torch/preflight/lines.h"
#include "sim/torch/preflight/order.h"

namespace npu::checks {

// The bytes from the first that a tensor or a buffer has to its last.
struct Extent {
  uintptr_t begin = 0;
  uintptr_t end = 0;

  bool covers(const Extent& other) const { return begin <= other.begin && other.end <= end; }
};

struct Access {
  const char* name;
  Place place;
  bool written;
  // Whether indices choose the elements that are touched. The detector does not read them.
  bool is_indexed;
  // If indices choose, all the bytes that they could. If not, this one run of bytes.
  Extent extent;
  size_t stream = 0;
  uint64_t tick = 0;
  // That of the tensor's block, if a kernel made the access and the block is known.
  std::optional<Lifetime> lifetime{};
};

class History {
 public:
  // Visits the earlier accesses that conflict with a new one and that `clock` does not cover.
  void check(uintptr_t begin, uintptr_t end, bool written, const Clock& clock,
             c10::function_ref<void(const Access&)> visit) const;
  void add(uintptr_t begin, uintptr_t end, const Access& access);
  void forget(uintptr_t begin, uintptr_t end);

 private:
  struct Cell {
    uintptr_t end;
    c10::SmallVector<Access, 2> accesses;
  };
  using Cells = std::map<uintptr_t, Cell>;

  // Makes a boundary at the address, and gives the first cell from there on.
  Cells::iterator split(uintptr_t address);

  Cells cells_;
};

}  // namespace npu::checks
