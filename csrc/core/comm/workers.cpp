#include "core/comm/workers.h"

#include <pthread.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <csignal>
#include <deque>
#include <mutex>
#include <thread>

#include "cann/visible_devices.h"
#include "core/context.h"

namespace npu::core::comm {
namespace {

class Worker {
 public:
  // Never destroyed, since its thread is never joined: the process may exit at any time.
  static Worker& of(int device) {
    static std::mutex mutex;
    static std::array<Worker*, cann::kMaxDevices> workers{};
    const std::scoped_lock lock(mutex);
    if (workers.at(device) == nullptr) {
      auto worker = std::make_unique<Worker>();
      std::thread(&Worker::work, worker.get()).detach();
      workers.at(device) = worker.release();
    }
    return *workers.at(device);
  }

  void submit(std::function<void()> job) {
    {
      const std::scoped_lock lock(mutex_);
      jobs_.push_back(std::move(job));
    }
    added_.notify_one();
  }

  std::atomic<bool> on_its_device = false;

 private:
  [[noreturn]] void work() {
    pthread_setname_np(pthread_self(), "npu-comm");
    // Ctrl-C belongs to the application's threads.
    sigset_t interrupts;
    sigemptyset(&interrupts);
    sigaddset(&interrupts, SIGINT);
    sigaddset(&interrupts, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &interrupts, nullptr);
    while (true) {
      std::unique_lock lock(mutex_);
      added_.wait(lock, [this] { return !jobs_.empty(); });
      const auto job = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      job();
    }
  }

  std::mutex mutex_;
  std::condition_variable added_;
  std::deque<std::function<void()>> jobs_;
};

}  // namespace

struct Round::State {
  std::function<void(size_t)> job;
  std::mutex mutex;
  std::condition_variable changed;
  size_t running = 0;
  std::exception_ptr failure;

  void run(size_t place) {
    std::exception_ptr thrown;
    try {
      job(place);
    } catch (...) {
      thrown = std::current_exception();
    }
    const std::scoped_lock lock(mutex);
    if (!failure) {
      failure.swap(thrown);
    }
    if (--running == 0 || failure) {
      changed.notify_all();
    }
  }
};

void Round::prepare(const std::vector<int>& devices) {
  for (const int device : devices) {
    if (Worker& worker = Worker::of(device); !worker.on_its_device) {
      Round binding({device}, [device](size_t) { bind_thread(device); });
      if (const std::exception_ptr failure = binding.first_failure()) {
        std::rethrow_exception(failure);
      }
      worker.on_its_device = true;
    }
  }
}

Round::Round(const std::vector<int>& devices, std::function<void(size_t)> job)
    : state_(std::make_shared<State>()) {
  state_->job = std::move(job);
  state_->running = devices.size();
  for (size_t place = 0; place < devices.size(); ++place) {
    Worker::of(devices[place]).submit([state = state_, place] { state->run(place); });
  }
}

Round::~Round() {
  std::unique_lock lock(state_->mutex);
  state_->changed.wait(lock, [this] { return state_->running == 0; });
  state_->failure = nullptr;  // so that no worker shares the exception with the caller
}

std::exception_ptr Round::first_failure() {
  std::unique_lock lock(state_->mutex);
  state_->changed.wait(lock, [this] { return state_->running == 0 || state_->failure; });
  return state_->failure;
}

bool Round::ends_within(std::chrono::milliseconds patience) {
  std::unique_lock lock(state_->mutex);
  return state_->changed.wait_for(lock, patience, [this] { return state_->running == 0; });
}

}  // namespace npu::core::comm
