#pragma once

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <thread>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace npu::device {

// What has been queued on a stream so far. Waiting for it holds up the current stream, not the
// host.
class StreamWork final : public c10d::Work {
 public:
  StreamWork(c10::Stream stream, std::vector<at::Tensor> outputs)
      : stream_(stream), outputs_(std::move(outputs)) {
    done_.record(stream);
  }

  bool isCompleted() override { return done_.query(); }
  bool isSuccess() const override { return done_.query(); }
  std::vector<at::Tensor> result() override { return outputs_; }
  void blockCurrentStream() override { synchronize(); }

  void synchronize() override {
    done_.block(c10::impl::getDeviceGuardImpl(stream_.device_type())->getStream(stream_.device()));
    if (c10d::allow_inflight_collective_as_graph_input()) {
      c10d::unregister_work(c10::intrusive_ptr<Work>::unsafe_reclaim_from_nonowning(this));
    }
  }

  // With a timeout the host waits too, as under NCCL.
  bool wait(std::chrono::milliseconds timeout) override {
    const auto deadline = std::chrono::steady_clock::now() + timeout;
    while (timeout > kNoTimeout && !done_.query()) {
      TORCH_CHECK_WITH(DistBackendError, std::chrono::steady_clock::now() < deadline,
                       "The collective did not finish within ", timeout.count(), " ms.");
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    synchronize();
    return true;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    const std::scoped_lock lock(mutex_);
    if (!future_) {
      // A future that knows its device orders its consumers after the stream that completed it.
      const c10::StreamGuard guard(stream_);
      future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                         std::vector{stream_.device()});
      future_->markCompleted(outputs_);
    }
    return future_;
  }

 private:
  c10::Stream stream_;
  c10::Event done_{c10::kPrivateUse1};
  std::vector<at::Tensor> outputs_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

}  // namespace npu::device
