#include "sim/cann/device.h"

#include "sim/cann/observer.h"

namespace npu::sim {

void Device::charge(uint64_t bytes) {
  uint64_t used = used_;
  do {
    if (bytes > capacity - used) {
      if (Observer* checker = observer()) {
        checker->memory_refused(bytes);
      }
      fail(kRtOutOfMemory, "device ", index, " is out of memory: ", bytes, " bytes wanted, ",
           capacity - used, " of ", capacity, " free");
    }
  } while (!used_.compare_exchange_weak(used, used + bytes));
  if (Observer* checker = observer()) {
    checker->memory_grew(physical_id, used + bytes);
  }
}

void Device::stop(const Failure& cause) {
  const std::scoped_lock lock(mutex_);
  if (!stop_cause_) {
    stop_cause_ = cause;
    stopped_ = true;
  }
}

void Device::throw_if_stopped() const {
  if (!stopped_) {
    return;
  }
  const std::scoped_lock lock(mutex_);
  if (stop_cause_) {
    fail(stop_cause_->code(), "device ", index, " stopped after a task failed, and the process ",
         "must be restarted: ", stop_cause_->what());
  }
}

void Device::reset() {
  const std::scoped_lock lock(mutex_);
  stop_cause_.reset();
  stopped_ = false;
  peers_ = 0;
}

}  // namespace npu::sim
