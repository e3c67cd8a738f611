#include "sim/cann/stream.h"

#include <pthread.h>

#include <csignal>
#include <thread>
#include <utility>

namespace npu::sim {
namespace {

thread_local bool is_worker = false;

void become_worker() {
  is_worker = true;
  pthread_setname_np(pthread_self(), "npu-sim-stream");
  // Ctrl-C belongs to the application's threads.
  sigset_t interrupts;
  sigemptyset(&interrupts);
  sigaddset(&interrupts, SIGINT);
  sigaddset(&interrupts, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &interrupts, nullptr);
}

// What comes soon comes sooner than a sleeping thread wakes.
template <typename Predicate>
void yield_briefly_until(const Predicate& ready) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (!ready() && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::yield();
  }
}

}  // namespace

bool on_stream_worker() { return is_worker; }

Timeout timeout_from(int32_t milliseconds) {
  if (milliseconds == -1) {
    return std::nullopt;
  }
  if (milliseconds <= 0) {
    fail(kRtParamInvalid, "a timeout must be -1 or positive, not ", milliseconds);
  }
  return std::chrono::milliseconds(milliseconds);
}

void Stream::submit(Task task) {
  const faults::Delay delay = faults::take_task_delay();
  {
    const std::scoped_lock lock(mutex_);
    if (closed_) {
      fail(kRtInvalidHandle, "the stream has been destroyed");
    }
    if (task.instant && idle() && delay == faults::Delay::zero() && !cancelled()) {
      task.run(*this);
      return;
    }
    if (!has_worker_) {
      // Detached, because a process may exit at any time with its streams alive.
      std::thread([self = shared_from_this()] { self->work(); }).detach();
      has_worker_ = true;
    }
    queue_.emplace_back(std::move(task), delay);
    ++submitted_;
  }
  task_added_.notify_one();
}

bool Stream::synchronize(Timeout timeout) {
  const uint64_t target = submitted_;
  if (completed_ < target) {
    yield_briefly_until([&] { return completed_ >= target; });
  }
  if (completed_ < target || failed_) {
    std::unique_lock lock(mutex_);
    if (!wait_for(task_done_, lock, timeout, [&] { return completed_ >= target; })) {
      return false;
    }
    failed_ = false;
    if (const auto failure = std::exchange(failure_, std::nullopt)) {
      throw Failure(*failure);
    }
  }
  device.throw_if_stopped();
  return true;
}

void Stream::set_failure_mode(bool stop_on_failure) {
  const std::scoped_lock lock(mutex_);
  if (stop_on_failure_) {
    fail(kRtParamInvalid, "a stream's failure mode can be set only once");
  }
  stop_on_failure_ = stop_on_failure;
}

void Stream::close() {
  {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
  }
  task_added_.notify_one();
}

void Stream::work() {
  become_worker();
  std::unique_lock lock(mutex_);
  while (true) {
    task_added_.wait(lock, [this] { return closed_ || !queue_.empty(); });
    if (queue_.empty()) {
      return;
    }
    {
      const auto [task, delay] = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      execute(task, delay);
    }
    lock.lock();
    ++completed_;
    task_done_.notify_all();
    if (queue_.empty()) {
      lock.unlock();
      yield_briefly_until([this] { return !idle(); });
      lock.lock();
    }
  }
}

void Stream::execute(const Task& task, faults::Delay delay) {
  std::optional<Failure> failure;
  try {
    std::this_thread::sleep_for(delay);
    if (!cancelled()) {
      task.run(*this);
    } else if (task.abandon) {
      task.abandon();
    }
    return;
  } catch (const Failure& error) {
    failure = error;
  } catch (const std::exception& error) {
    failure = Failure(kRtInternalError, error.what());
  }
  const std::scoped_lock lock(mutex_);
  if (stop_on_failure_.value_or(false)) {
    device.stop(*failure);
  } else if (!failure_) {
    failure_ = std::move(failure);
    failed_ = true;
  }
}

}  // namespace npu::sim
