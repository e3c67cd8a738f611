#include "sim/cann/event.h"

#include <bit>

namespace npu::sim {
namespace {

// Set by aclrtCreateEvent. It has no public name.
constexpr uint32_t kInternalSync = 0x4;
constexpr uint32_t kExclusiveFlags = kEventDeviceUseOnly | kEventExternal | kEventIpc;
constexpr uint32_t kKnownFlags =
    kEventSync | kEventProgress | kInternalSync | kEventTimeLine | kExclusiveFlags;
constexpr std::chrono::milliseconds kCancellationPoll{20};

}  // namespace

Event::Event(Device& device, Kind kind, uint32_t flags)
    : device(device), kind_(kind), flags_(flags) {
  const uint32_t refused =
      kind == Kind::kReusable ? kEventDeviceUseOnly | kEventExternal : kEventIpc;
  const bool combined = (flags & kExclusiveFlags) != 0 && !std::has_single_bit(flags);
  if (flags == 0 || combined || (flags & (refused | ~kKnownFlags)) != 0) {
    fail(kRtParamInvalid, "this call cannot create an event with flags 0x", std::hex, flags);
  }
}

void Event::record(Stream& stream) {
  require_own(stream, "record");
  auto record = std::make_shared<Record::element_type>();
  const auto finish = [self = shared_from_this(), record] {
    const std::scoped_lock lock(self->mutex_);
    *record = Clock::now();
    self->signalled_ = true;
    self->changed_.notify_all();
  };
  stream.submit({[finish](const Stream&) { finish(); }, finish, /*instant=*/true});
  const std::scoped_lock lock(mutex_);
  latest_ = std::move(record);
}

void Event::make_wait(Stream& stream) {
  require_waitable();
  // CANN reports success for another device's event, which autograd on torch_npu depends on, but
  // only some chips then wait. This is one of the others, so code that relies on it reads stale
  // data.
  if (&stream.device != &device) {
    return;
  }
  if (kind_ == Kind::kResettable && (flags_ & kInternalSync) == 0) {
    submit_wait(stream, [this] { return signalled_; });
    return;
  }
  std::unique_lock lock(mutex_);
  Record record = latest_;
  const bool passed = record && record->has_value();
  lock.unlock();
  if (passed) {
    stream.submit({[](const Stream&) {}, nullptr, /*instant=*/true});
  } else if (record) {
    submit_wait(stream, [record] { return record->has_value(); });
  } else if (kind_ == Kind::kResettable) {
    fail(kRtParamInvalid, "the event has not been recorded");
  }
}

template <typename Predicate>
void Event::submit_wait(Stream& stream, const Predicate& ready) {
  stream.submit({[self = shared_from_this(), ready](const Stream& waiting) {
    std::unique_lock lock(self->mutex_);
    while (!waiting.cancelled() && !self->changed_.wait_for(lock, kCancellationPoll, ready)) {
    }
  }});
}

void Event::reset(Stream& stream) {
  if (kind_ == Kind::kReusable) {
    fail(kRtNotSupported, "an event from aclrtCreateEventExWithFlag cannot be reset");
  }
  require_waitable();
  require_own(stream, "reset");
  stream.submit({[self = shared_from_this()](const Stream&) {
    const std::scoped_lock lock(self->mutex_);
    self->signalled_ = false;
  }});
}

bool Event::complete() {
  require_host_visible();
  const std::scoped_lock lock(mutex_);
  return latest_ ? latest_->has_value() : kind_ == Kind::kReusable;
}

bool Event::synchronize(Timeout timeout) {
  require_host_visible();
  std::unique_lock lock(mutex_);
  const Record record = latest_;
  if (record && !wait_for(changed_, lock, timeout, [&] { return record->has_value(); })) {
    return false;
  }
  device.throw_if_stopped();
  return true;
}

Event::Clock::time_point Event::time() {
  require_host_visible();
  const std::scoped_lock lock(mutex_);
  if (!latest_) {
    fail(kRtInternalError, "the event has not been recorded");
  }
  if ((flags_ & kEventTimeLine) == 0) {
    fail(kRtTimestampInvalid, "the event was created without ACL_EVENT_TIME_LINE");
  }
  const std::optional<Clock::time_point> time = *latest_;
  if (!time) {
    fail(kRtTimestampInvalid, "the event has not completed");
  }
  return *time;
}

void Event::require_own(const Stream& stream, const char* action) const {
  if (&stream.device != &device) {
    fail(kRtStreamContext, "a stream of device ", stream.device.index, " cannot ", action,
         " an event of device ", device.index);
  }
}

void Event::require_waitable() const {
  if ((flags_ & (kEventSync | kInternalSync | kExclusiveFlags)) == 0) {
    fail(kRtNotSupported, "the event was created without ACL_EVENT_SYNC");
  }
}

void Event::require_host_visible() const {
  if ((flags_ & (kEventExternal | kEventDeviceUseOnly)) != 0) {
    fail(kRtNotSupported, "the host cannot observe an external or device-only event");
  }
}

}  // namespace npu::sim
