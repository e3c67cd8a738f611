// Each adds one concern to whichever resource lies below it.
#pragma once

#include <limits>
#include <map>

#include "core/memory/ledger.h"

namespace npu::core::memory {

// Several resources of one device can draw on the same budget.
struct Budget {
  size_t limit = std::numeric_limits<size_t>::max();
  size_t used = 0;
};

class Limited final : public Wrapper {
 public:
  Limited(Resource& upstream, Budget& budget) : Wrapper(upstream), budget_(budget) {}

  Extent allocate(const Extent& request) override {
    if (budget_.used + request.size > budget_.limit) {
      return {};
    }
    const Extent extent = Wrapper::allocate(request);
    budget_.used += extent.size;
    return extent;
  }

  void free(const Extent& extent) override {
    Wrapper::free(extent);
    budget_.used -= extent.size;
  }

 private:
  Budget& budget_;
};

using Segments = std::map<std::byte*, Extent>;

// Keeps the statistics and the list of what has been reserved.
class Counted final : public Wrapper {
 public:
  Counted(Resource& upstream, Statistics& statistics, Segments& segments)
      : Wrapper(upstream), statistics_(statistics), segments_(segments) {}

  Extent allocate(const Extent& request) override {
    const Extent extent = Wrapper::allocate(request);
    if (extent.address != nullptr) {
      segments_.emplace(extent.address, extent);
      count(extent, 1);
    }
    return extent;
  }

  void free(const Extent& extent) override {
    Wrapper::free(extent);
    segments_.erase(extent.address);
    count(extent, -1);
  }

 private:
  void count(const Extent& extent, int sign) {
    statistics_.update([&](MemoryStats& stats) {
      stats.segment.add(sign, extent.small);
      stats.reserved_bytes.add(sign * signed_size(extent.size), extent.small);
    });
  }

  Statistics& statistics_;
  Segments& segments_;
};

class Traced final : public Wrapper {
 public:
  Traced(Resource& upstream, Trace& trace) : Wrapper(upstream), trace_(trace) {}

  Extent allocate(const Extent& request) override {
    const Extent extent = Wrapper::allocate(request);
    if (extent.address != nullptr) {
      trace_.add(Action::kSegmentAlloc, extent);
    }
    return extent;
  }

  void free(const Extent& extent) override {
    Wrapper::free(extent);
    trace_.add(Action::kSegmentFree, extent);
  }

 private:
  Trace& trace_;
};

}  // namespace npu::core::memory
