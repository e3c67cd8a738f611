#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "core/event.h"

namespace npu::core {

// The streams that have used a block. Once it is freed, it waits for what they held at that moment.
class PendingUses {
 public:
  void add(const Stream& stream) {
    if (std::ranges::find(streams_, stream) == streams_.end()) {
      streams_.push_back(stream);
    }
  }

  bool empty() const { return streams_.empty() && events_.empty(); }

  // Marks the end of the uses, the first time that it succeeds, and says whether they have ended.
  bool finished() {
    while (!streams_.empty()) {
      auto event = std::make_unique<Event>(streams_.back().device);
      event->record(streams_.back());
      events_.push_back(std::move(event));
      streams_.pop_back();
    }
    std::erase_if(events_, [](const auto& event) { return event->done(); });
    return events_.empty();
  }

  void wait() {
    finished();
    for (const auto& event : events_) {
      event->synchronize();
    }
    events_.clear();
  }

 private:
  std::vector<Stream> streams_;
  std::vector<std::unique_ptr<Event>> events_;
};

}  // namespace npu::core
