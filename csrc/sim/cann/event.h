#pragma once

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>

#include "sim/cann/stream.h"

namespace npu::sim {

// What an event can do depends on its flags, and on which call created it.
class Event : public std::enable_shared_from_this<Event> {
 public:
  using Clock = std::chrono::steady_clock;

  enum class Kind : uint8_t {
    kResettable,  // aclrtCreateEventWithFlag: a flag that record sets and reset clears
    kReusable,    // aclrtCreateEventExWithFlag: a wait follows the latest record
  };

  Event(Device& device, Kind kind, uint32_t flags);
  virtual ~Event() = default;

  Device& device;

  virtual void record(Stream& stream);
  virtual void make_wait(Stream& stream);
  void reset(Stream& stream);
  virtual bool complete();
  // Returns false at the timeout.
  virtual bool synchronize(Timeout timeout);
  // When the latest record ran. Does not wait for it.
  virtual Clock::time_point time();

 protected:
  void require_own(const Stream& stream, const char* action) const;

 private:
  // When one record ran; empty until it has.
  using Record = std::shared_ptr<std::optional<Clock::time_point>>;

  void require_waitable() const;
  void require_host_visible() const;
  template <typename Predicate>
  void submit_wait(Stream& stream, const Predicate& ready);

  const Kind kind_;
  const uint32_t flags_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Record latest_;
  bool signalled_ = false;
};

}  // namespace npu::sim
