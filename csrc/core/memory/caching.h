#pragma once

#include <map>
#include <set>
#include <vector>

#include "core/memory/ledger.h"

namespace npu::core::memory {

// Splits large segments into blocks, and keeps freed ones for the stream that they came from, whose
// order makes reuse safe without waiting. The sizes are those of torch_npu's allocator.
class Caching final : public Resource {
 public:
  Caching(int device, Resource& upstream, Statistics& statistics)
      : device_(device), upstream_(upstream), statistics_(statistics) {}

  Extent allocate(const Extent& request) override;
  void free(const Extent& extent) override;
  bool stream_ordered() const override { return true; }
  void release_cached() override;

  std::vector<Extent> segments() const;

 private:
  struct Block {
    Extent extent;
    Extent segment;
    bool cached = false;

    bool whole_segment() const { return extent.size == segment.size; }
  };
  using Blocks = std::map<std::byte*, Block>;

  struct BestFit {
    bool operator()(const Extent& left, const Extent& right) const;
  };

  Block* take_cached(const Extent& request);
  Block* add_segment(const Extent& request);
  void trim(Block& block, size_t size);
  void set_cached(Block& block, bool cached);

  const int device_;
  Resource& upstream_;
  Statistics& statistics_;
  Blocks blocks_;
  std::set<Extent, BestFit> cached_;
};

}  // namespace npu::core::memory
