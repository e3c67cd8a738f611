// torch.distributed's `hccl` backend for the built-in device. It accepts and refuses what
// torch_npu's ProcessGroupHCCL does, so that code which passes here has a chance on hardware.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>

#include "sim/torch/process_group/transport.h"

namespace npu::device {

class HcclBackend final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  HcclBackend(int rank, int size, std::unique_ptr<Transport> transport)
      : Backend(rank, size), transport_(std::move(transport)) {}

  // NOLINTNEXTLINE(readability-const-return-type): torch's signature
  const std::string getBackendName() const override { return "hccl"; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return launched_; }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  WorkPtr allgather(TensorLists& outs, Tensors& ins,
                    const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& out, at::Tensor& in,
                          const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outs, Tensors& ins,
                                          const c10d::AllgatherOptions& options) override;
  WorkPtr gather(TensorLists& outs, Tensors& ins, const c10d::GatherOptions& options) override;
  WorkPtr scatter(Tensors& outs, TensorLists& ins, const c10d::ScatterOptions& options) override;
  WorkPtr reduce_scatter(Tensors& outs, TensorLists& ins,
                         const c10d::ReduceScatterOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& out, at::Tensor& in,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outs, Tensors& ins,
                                          const c10d::ReduceScatterOptions& options) override;
  WorkPtr alltoall_base(at::Tensor& out, at::Tensor& in, Counts& out_rows, Counts& in_rows,
                        const c10d::AllToAllOptions& options) override;
  WorkPtr alltoall(Tensors& outs, Tensors& ins, const c10d::AllToAllOptions& options) override;
  WorkPtr send(Tensors& tensors, int peer, int tag) override;
  WorkPtr recv(Tensors& tensors, int peer, int tag) override;
  WorkPtr barrier(const c10d::BarrierOptions& options) override;

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { batch_.emplace(); }
  WorkPtr endCoalescing() override;

  void abort() override;
  void shutdown() override;

 private:
  static constexpr int kNoPeer = -1;

  // Runs `queue` with the stream for the work current: the caller's own unless `async`, in which
  // case it returns something to wait for.
  WorkPtr launch(const Tensors& ins, const Tensors& outs, bool async,
                 const std::function<void()>& queue, int peer = kNoPeer);
  WorkPtr pass(const Tensors& tensors, int peer, cann::Direction direction);
  // Sends ins[peer] and receives outs[peer]. An undefined tensor stands for nothing.
  void exchange_lists(const Tensors& outs, const Tensors& ins, const at::Tensor& like);
  void check_rank(int64_t rank) const;
  void check_list(const Tensors& list, const at::Tensor& like) const;
  void check_whole(const at::Tensor& whole, const at::Tensor& part) const;
  Counts counts_of(const at::Tensor& tensor, const Counts& rows) const;
  c10::Device default_device() const;

  const std::unique_ptr<Transport> transport_;
  std::mutex mutex_;
  std::optional<c10::Device> device_;
  std::map<int, c10::Stream> streams_;  // by peer
  std::optional<std::vector<Message>> batch_;
  std::atomic<uint64_t> launched_ = 0;
  std::atomic<bool> closed_ = false;
};

}  // namespace npu::device
