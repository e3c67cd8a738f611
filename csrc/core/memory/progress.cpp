#include "core/memory/progress.h"

#include <atomic>

#include "core/memory/control.h"

namespace npu::core::memory {
namespace {

std::atomic<void (*)(const Stream&)> queue_flush = nullptr;

void flush_queue(const Stream& stream) {
  if (const auto flush = queue_flush.load()) {
    flush(stream);
  }
}

}  // namespace

void set_queue_flush(void (*flush)(const Stream&)) { queue_flush = flush; }

bool has_host_queue() { return queue_flush != nullptr; }

void wait_for_all_work(const Stream& stream) {
  flush_queue(stream);
  stream.synchronize();
}

uint64_t Progress::mark() {
  flush_queue(stream_);
  if (stream_.idle()) {
    return passed_;
  }
  auto event = std::make_unique<Event>(stream_.device);
  event->record(stream_);
  ahead_.push_back(std::move(event));
  return passed_ + ahead_.size();
}

void Progress::update() {
  for (; !ahead_.empty() && ahead_.front()->done(); ++passed_) {
    ahead_.pop_front();
  }
}

void Progress::wait() {
  for (; !ahead_.empty(); ++passed_) {
    ahead_.front()->synchronize();
    ahead_.pop_front();
  }
}

}  // namespace npu::core::memory
