// Keeps what npu_strategy/_sim/preflight/ranks.py needs to know of a process's collectives.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "sim/cann/rank_observer.h"
#include "sim/torch/preflight/lines.h"

namespace npu::checks {

class Ranks final : public sim::RankObserver {
 public:
  // After a failure streams drop their work and their waits, so their order means nothing.
  std::atomic<bool> has_failed = false;

  Origin origin() override { return latest_place(); }

  void wait_begins(Origin origin, const std::string& call) override {
    const std::scoped_lock lock(mutex_);
    waits_[std::this_thread::get_id()] = {origin, call};
    ++waits_begun_;
  }

  void wait_ends() override {
    const std::scoped_lock lock(mutex_);
    waits_.erase(std::this_thread::get_id());
  }

  bool is_waiting() override {
    const std::scoped_lock lock(mutex_);
    return !waits_.empty();
  }

  void count_blocked(int change) override { blocked_ += change; }

  // It holds the failure back until Python has saved it. Once the failure is out, torch_npu's
  // watchdog or the job's launcher may kill this process at any moment. Only the first failure is
  // saved, but a later one on another thread must wait for that too.
  void failed(Origin origin, sim::Breakdown cause, const std::string& details) override {
    std::unique_lock lock(mutex_);
    if (!has_failed.exchange(true) && cause != sim::Breakdown::kOther) {
      unsaved_ = {origin, details, cause};
    }
    saved_.wait_for(lock, kLongestSave, [&] { return !unsaved_ || !is_watched_; });
  }

  // Tells this that a thread of Python's asks for the state, and has saved what it has been given.
  void watch() {
    const std::scoped_lock lock(mutex_);
    is_watched_ = true;
    unsaved_.reset();
    saved_.notify_all();
  }

  // Returns the fields of `_State` in ranks.py. The caller must hold the GIL.
  PyObject* state(uint64_t operators) {
    std::unique_lock lock(mutex_);
    const bool is_blocked = blocked_ > 0 && !waits_.empty();
    const Event wait = is_blocked ? waits_.begin()->second : Event();
    const Event failure = unsaved_.value_or(Event());
    const uint64_t progress = operators + waits_begun_;
    // Making Python objects can start the collector, and so destroy a communicator.
    lock.unlock();
    return Py_BuildValue("KsIsIi", progress, wait.text.c_str(), wait.origin, failure.text.c_str(),
                         failure.origin, static_cast<int>(failure.cause));
  }

 private:
  struct Event {
    Origin origin = 0;
    std::string text;
    sim::Breakdown cause = sim::Breakdown::kOther;
  };

  static constexpr std::chrono::seconds kLongestSave{5};

  std::mutex mutex_;
  std::condition_variable saved_;
  std::map<std::thread::id, Event> waits_;
  std::optional<Event> unsaved_;
  uint64_t waits_begun_ = 0;
  bool is_watched_ = false;
  std::atomic<int> blocked_ = 0;
};

}  // namespace npu::checks
