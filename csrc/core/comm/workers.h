// HCCL wants each device driven from its own thread. These threads last as long as the process.
#pragma once

#include <chrono>
#include <exception>
#include <functional>
#include <memory>
#include <vector>

namespace npu::core::comm {

// One job on the threads of several devices.
class Round {
 public:
  // Starts the threads that are missing, and puts each on its device. Call it before a round.
  static void prepare(const std::vector<int>& devices);

  // `job` gets the position of its device in `devices`.
  Round(const std::vector<int>& devices, std::function<void(size_t)> job);
  // Waits for every job.
  ~Round();
  Round(const Round&) = delete;
  Round& operator=(const Round&) = delete;

  // Returns as soon as a job has thrown, or with null when all have succeeded.
  std::exception_ptr first_failure();
  bool ends_within(std::chrono::milliseconds patience);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace npu::core::comm
