#include "fusion/pool.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <mutex>
#include <new>
#include <vector>

#include "fusion/layout.h"

namespace npu::fusion {
namespace {

struct alignas(kCacheLine) Line {
  std::array<std::byte, kCacheLine> bytes;
};

struct Executor {
  bool busy = false;
  std::vector<Line> memory;
};

struct Pool {
  std::mutex mutex;
  std::condition_variable returned;
  std::array<Executor, kMaxExecutors> executors;
};

Pool& pool() {
  // Never destroyed: a daemon thread may still be in a kernel when the process exits.
  static Pool* const instance = [] {
    // A forked child has none of the threads that hold the lock and the executors.
    pthread_atfork(nullptr, nullptr, [] { new (&pool()) Pool; });
    return new Pool;
  }();
  return *instance;
}

}  // namespace

Lease::Lease(int64_t bytes) {
  Pool& shared = pool();
  std::unique_lock lock(shared.mutex);
  shared.returned.wait(lock, [&] {
    const auto* idle = std::ranges::find(shared.executors, false, &Executor::busy);
    executor_ = static_cast<int>(idle - shared.executors.data());
    return executor_ < kMaxExecutors;
  });
  Executor& executor = shared.executors[executor_];
  const auto lines = static_cast<size_t>(ceil_div(bytes, kCacheLine));
  if (executor.memory.size() < lines) {
    try {
      executor.memory = std::vector<Line>(lines);
    } catch (const std::bad_alloc&) {
      shared.returned.notify_one();
      throw;
    }
  }
  executor.busy = true;
  memory_ = reinterpret_cast<std::byte*>(executor.memory.data());
}

Lease::~Lease() {
  Pool& shared = pool();
  const std::scoped_lock lock(shared.mutex);
  shared.executors[executor_].busy = false;
  shared.returned.notify_one();
}

int executors_made() {
  const std::scoped_lock lock(pool().mutex);
  return static_cast<int>(std::ranges::count_if(
      pool().executors, [](const Executor& executor) { return !executor.memory.empty(); }));
}

}  // namespace npu::fusion
