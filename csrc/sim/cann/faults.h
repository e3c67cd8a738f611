// Injected failures and delays.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace npu::sim::faults {

using Delay = std::chrono::microseconds;

// Replaces the rules and restarts their counts. They are comma-separated
// FUNCTION:NTH:COUNT:CODE:DELAY_US, where FUNCTION may be * and a COUNT of 0 means for ever.
void set_rules(const std::string& rules);
// Delays every queued task by a random time up to `longest`.
void set_jitter(Delay longest, uint64_t seed);
// Reads NPU_SIM_FAULTS, NPU_SIM_JITTER_US and NPU_SIM_SEED.
void set_from_environment();
// How many calls the present rules have hit.
uint64_t hits();
// How often a function that has a rule has been called since the rules were set.
uint64_t calls_seen(const std::string& function);

// Spans one call of the C ABI, and fails it if a rule says so. A rule's delay holds up the task
// that the call queues or, if it queues none, the caller.
class CallScope {
 public:
  explicit CallScope(const char* function);
  ~CallScope();
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;
};

// The delay for a task that this thread is queueing.
Delay take_task_delay();

}  // namespace npu::sim::faults
