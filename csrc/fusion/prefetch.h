// Fetches the next tile while this one is computed. The hardware's prefetcher falls behind here,
// because a stage touches each of its tensors in bursts.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

namespace npu::fusion {

class Prefetcher {
 public:
  // Sets a pace that spreads `elements` over as much work as the last tile took.
  void restart(int64_t elements) {
    passes_ = std::max<int64_t>(1, worked_ / std::max<int64_t>(1, elements_));
    elements_ = elements;
    worked_ = fetched_ = 0;
    count_ = 0;
  }

  void add(const std::byte* next_tile, int64_t item_size) {
    if (count_ < streams_.size()) {
      streams_[count_++] = {next_tile, item_size};
    }
  }

  // Call before a pass over this many elements.
  void advance(int64_t elements) {
    constexpr int64_t kStep = 32;  // elements: at least a line of every dtype but bool
    worked_ += elements;
    for (; fetched_ * passes_ < worked_ && fetched_ < elements_; fetched_ += kStep) {
      for (size_t i = 0; i < count_; ++i) {
        const std::byte* first = streams_[i].data + (fetched_ * streams_[i].item_size);
        __builtin_prefetch(first);
        __builtin_prefetch(first + (kStep / 2 * streams_[i].item_size));
      }
    }
  }

 private:
  struct Stream {
    const std::byte* data;
    int64_t item_size;
  };

  std::array<Stream, 16> streams_{};
  size_t count_ = 0;
  int64_t elements_ = 0;
  int64_t worked_ = 0;
  int64_t fetched_ = 0;
  int64_t passes_ = 1;
};

}  // namespace npu::fusion
