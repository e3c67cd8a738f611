// Waiting for work that has been queued, whether on a stream or still in front of it.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>

#include "core/event.h"

namespace npu::core::memory {

// Whether somebody has called set_queue_flush.
bool has_host_queue();
void wait_for_all_work(const Stream& stream);

// Numbered marks in one stream's work.
class Progress {
 public:
  explicit Progress(const Stream& stream) : stream_(stream) {}

  // Marks the end of all that has been queued so far.
  uint64_t mark();
  // Asks the runtime how far the stream has come.
  void update();
  void wait();
  bool passed(uint64_t mark) const { return mark <= passed_; }

 private:
  Stream stream_;
  uint64_t passed_ = 0;
  // One for each mark after `passed_`.
  std::deque<std::unique_ptr<Event>> ahead_;
};

}  // namespace npu::core::memory
