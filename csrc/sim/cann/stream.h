#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "sim/cann/device.h"
#include "sim/cann/faults.h"

namespace npu::sim {

// No value means for ever.
using Timeout = std::optional<std::chrono::milliseconds>;

// Reads ACL's convention: -1 or a positive number of milliseconds.
Timeout timeout_from(int32_t milliseconds);

template <typename Predicate>
bool wait_for(std::condition_variable& changed, std::unique_lock<std::mutex>& lock, Timeout timeout,
              const Predicate& ready) {
  if (timeout) {
    return changed.wait_for(lock, *timeout, ready);
  }
  changed.wait(lock, ready);
  return true;
}

// A first-in, first-out queue with its own worker thread, which starts with the first task.
class Stream : public std::enable_shared_from_this<Stream> {
 public:
  struct Task {
    // Throws Failure to fail. If it waits, it must give up once the stream is cancelled().
    std::function<void(const Stream&)> run;
    // Called instead of `run` on a cancelled stream, to release whoever waits for the task.
    std::function<void()> abandon = nullptr;
    // It neither waits nor fails, so an idle stream need not wake its worker for it.
    bool instant = false;
  };

  explicit Stream(Device& device) : device(device) {}

  Device& device;

  void submit(Task task);
  bool idle() const { return completed_ == submitted_; }
  bool ready() const { return idle() && !failed_ && !device.stopped(); }
  // Waits for what has been submitted so far. Returns false at the timeout, and throws the failure
  // of a task.
  bool synchronize(Timeout timeout);
  void set_failure_mode(bool stop_on_failure);
  // Ends the worker. Tasks that have not run are abandoned.
  void close();
  bool cancelled() const { return closed_ || device.stopped(); }

 private:
  void work();
  void execute(const Task& task, faults::Delay delay);

  std::mutex mutex_;
  std::condition_variable task_added_;
  std::condition_variable task_done_;
  std::deque<std::pair<Task, faults::Delay>> queue_;
  std::optional<Failure> failure_;
  std::optional<bool> stop_on_failure_;
  bool has_worker_ = false;
  std::atomic<bool> failed_ = false;
  std::atomic<bool> closed_ = false;
  std::atomic<uint64_t> submitted_ = 0;
  std::atomic<uint64_t> completed_ = 0;
};

// Whether the caller is a stream's worker, as a host function is.
bool on_stream_worker();

}  // namespace npu::sim
