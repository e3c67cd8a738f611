// An allocator is a stack of resources, each of which takes its memory from the one below.
#pragma once

#include <cstddef>

#include "core/stream.h"

namespace npu::core::memory {

inline constexpr size_t kMiB = size_t{1} << 20;
// Every size is a multiple of this, so every block keeps the alignment of its segment.
inline constexpr size_t kGranule = 512;
inline constexpr size_t kLargestSmallBlock = kMiB;

inline size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

// A block or a segment. As a request it has no address.
struct Extent {
  std::byte* address = nullptr;
  size_t size = 0;
  cann::StreamHandle stream = nullptr;
  bool small = false;  // which of the statistics' two pools it counts in

  std::byte* end() const { return address + size; }
};

// Serves one device, and one thread at a time.
class Resource {
 public:
  Resource() = default;
  Resource(const Resource&) = delete;
  Resource& operator=(const Resource&) = delete;
  virtual ~Resource() = default;

  // At least the size asked for, or no address when memory has run out.
  virtual Extent allocate(const Extent& request) = 0;
  // Takes exactly what `allocate` returned.
  virtual void free(const Extent& extent) = 0;
  // Whether `free` may come while the extent's own stream still has work on it.
  virtual bool stream_ordered() const { return false; }
  // Gives up what is kept for reuse, here and below. It may wait for streams.
  virtual void release_cached() {}
};

// Passes everything on, for wrappers to override.
class Wrapper : public Resource {
 public:
  explicit Wrapper(Resource& upstream) : upstream_(upstream) {}

  Extent allocate(const Extent& request) override { return upstream_.allocate(request); }
  void free(const Extent& extent) override { upstream_.free(extent); }
  bool stream_ordered() const override { return upstream_.stream_ordered(); }
  void release_cached() override { upstream_.release_cached(); }

 private:
  Resource& upstream_;
};

}  // namespace npu::core::memory
