#include "sim/torch/process_group/backend.h"

#include <algorithm>
#include <numeric>

#include "core/context.h"
#include "core/stream.h"
#include "sim/torch/process_group/work.h"

namespace npu::device {
namespace {

using Tensors = HcclBackend::Tensors;
using WorkPtr = HcclBackend::WorkPtr;

const c10::impl::DeviceGuardImplInterface& npu_guard() {
  return *c10::impl::getDeviceGuardImpl(c10::kPrivateUse1);
}

template <typename T>
const T& only(const std::vector<T>& items) {
  TORCH_CHECK_VALUE(items.size() == 1, "HCCL takes one tensor or list per rank, not ",
                    items.size());
  return items.front();
}

at::Tensor dense(const at::Tensor& tensor) {
  TORCH_CHECK(!tensor.is_sparse(), "HCCL cannot transfer sparse tensors.");
  TORCH_CHECK(tensor.is_contiguous(), "Tensors must be contiguous for HCCL.");
  return tensor;
}

// Unlike copy_, it need not wait on the host for the stream.
void queue_copy(const at::Tensor& to, const at::Tensor& from) {
  if (to.numel() > 0 && to.is_contiguous() && from.is_contiguous()) {
    const core::Stream stream{static_cast<int>(to.get_device()), current_stream_of(to)};
    stream.copy(to.data_ptr(), from.const_data_ptr(), to.nbytes(), cann::kDeviceToDevice);
  } else {
    to.copy_(from.reshape(to.sizes()));
  }
}

// A list of tensors laid end to end.
struct Packed {
  Counts counts;
  at::Tensor flat;

  Packed(const Tensors& list, const at::Tensor& like) {
    for (const at::Tensor& tensor : list) {
      counts.push_back(tensor.defined() ? tensor.numel() : 0);
    }
    flat = at::empty({std::reduce(counts.begin(), counts.end())}, like.options());
  }

  void fill_from(const Tensors& list) const {
    for_each(list, [](auto& part, auto& tensor) { queue_copy(part, tensor); });
  }
  void copy_to(const Tensors& list) const {
    for_each(list, [](auto& part, auto& tensor) { queue_copy(tensor, part); });
  }
  bool even() const { return std::ranges::count(counts, counts.front()) == std::ssize(counts); }

 private:
  template <typename Visit>
  void for_each(const Tensors& list, const Visit& visit) const {
    const Tensors parts = flat.split_with_sizes(counts);
    for (size_t i = 0; i < list.size(); ++i) {
      if (counts[i] > 0) {
        visit(parts[i], list[i]);
      }
    }
  }
};

// HCCL has no average, and reduces neither bool nor uint8.
class Reduction {
 public:
  Reduction(const c10d::ReduceOp& requested, const at::Tensor& tensor, int ranks)
      : op(op_for(requested)),
        divisor_(requested == c10d::ReduceOp::AVG ? ranks : 0),
        widens_(tensor.scalar_type() == at::kBool || tensor.scalar_type() == at::kByte) {
    TORCH_CHECK(tensor.scalar_type() != at::kDouble, "HCCL cannot reduce float64. Use float32.");
    TORCH_CHECK(divisor_ == 0 || tensor.is_floating_point(), "HCCL cannot average ",
                tensor.scalar_type(), " tensors. Sum them, and then divide.");
  }

  const cann::ReduceOp op;

  at::Tensor operand(const at::Tensor& tensor) const {
    return widens_ ? tensor.to(at::kInt) : tensor;
  }

  void finish(const at::Tensor& out, const at::Tensor& operand) const {
    if (widens_) {
      out.copy_(operand);
    } else if (divisor_ > 1) {
      out.div_(divisor_);
    }
  }

 private:
  static cann::ReduceOp op_for(const c10d::ReduceOp& requested) {
    switch (requested.op_) {
      case c10d::ReduceOp::SUM:
      case c10d::ReduceOp::AVG:
        return cann::kSum;
      case c10d::ReduceOp::PRODUCT:
        return cann::kProduct;
      case c10d::ReduceOp::MAX:
        return cann::kMax;
      case c10d::ReduceOp::MIN:
        return cann::kMin;
      default:
        TORCH_CHECK(false, "HCCL reduces with SUM, AVG, PRODUCT, MAX and MIN only.");
    }
  }

  const int divisor_;
  const bool widens_;
};

}  // namespace

WorkPtr HcclBackend::launch(const Tensors& ins, const Tensors& outs, bool async,
                            const std::function<void()>& queue, int peer) {
  const std::scoped_lock lock(mutex_);
  TORCH_CHECK(!closed_, "This process group has been destroyed.");
  Tensors used = ins;
  used.insert(used.end(), outs.begin(), outs.end());
  const c10::Device device = device_.value_or(used.empty() ? default_device() : used[0].device());
  for (const at::Tensor& tensor : used) {
    TORCH_CHECK(tensor.device() == device, "Rank ", rank_, " of this process group is on ", device,
                ", but was given a tensor on ", tensor.device(), ".");
  }
  device_ = device;
  ++launched_;
  const at::NoGradGuard no_grad;
  const c10::Stream current = npu_guard().getStream(device);
  if (!async && !batch_) {
    const c10::StreamGuard guard(current);
    queue();
    return nullptr;
  }
  if (!streams_.contains(peer)) {
    streams_.emplace(peer, npu_guard().getNewStream(device));
  }
  const c10::Stream stream = streams_.at(peer);
  c10::Event produced(device.type());
  produced.record(current);
  produced.block(stream);
  for (const at::Tensor& tensor : used) {
    npu_guard().recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
  }
  const c10::StreamGuard guard(stream);
  queue();
  return c10::make_intrusive<StreamWork>(stream, outs);
}

WorkPtr HcclBackend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  const at::Tensor& tensor = dense(only(tensors));
  check_rank(options.rootRank);
  return launch({}, tensors, options.asyncOp,
                [&] { transport_->broadcast(tensor, static_cast<int>(options.rootRank)); });
}

WorkPtr HcclBackend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  only(tensors);
  return allreduce_coalesced(tensors, {options});
}

WorkPtr HcclBackend::allreduce_coalesced(Tensors& tensors,
                                         const c10d::AllreduceCoalescedOptions& options) {
  std::ranges::for_each(tensors, dense);
  return launch({}, tensors, options.asyncOp, [&] {
    for (const at::Tensor& tensor : tensors) {
      const Reduction reduction(options.reduceOp, tensor, size_);
      const at::Tensor operand = reduction.operand(tensor);
      transport_->all_reduce(operand, reduction.op);
      reduction.finish(tensor, operand);
    }
  });
}

WorkPtr HcclBackend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  const at::Tensor& tensor = dense(only(tensors));
  check_rank(options.rootRank);
  const Reduction reduction(options.reduceOp, tensor, size_);
  return launch({}, tensors, options.asyncOp, [&] {
    const at::Tensor operand = reduction.operand(tensor);
    transport_->reduce(operand, reduction.op, static_cast<int>(options.rootRank));
    if (rank_ == options.rootRank) {
      reduction.finish(tensor, operand);
    }
  });
}

WorkPtr HcclBackend::allgather(TensorLists& outs, Tensors& ins,
                               const c10d::AllgatherOptions& options) {
  const at::Tensor& in = dense(only(ins));
  const Tensors& list = only(outs);
  check_list(list, in);
  TORCH_CHECK_VALUE(list[rank_].numel() == in.numel(), "The input has ", in.numel(),
                    " elements, but its place in the list has ", list[rank_].numel(), ".");
  return launch(ins, list, options.asyncOp, [&] {
    const Packed all(list, in);
    if (all.even()) {
      transport_->all_gather(all.flat, in);
      all.copy_to(list);
    } else {
      exchange_lists(list, Tensors(size_, in), in);
    }
  });
}

WorkPtr HcclBackend::_allgather_base(at::Tensor& out, at::Tensor& in,
                                     const c10d::AllgatherOptions& options) {
  Tensors outs{out};
  Tensors ins{in};
  return allgather_into_tensor_coalesced(outs, ins, options);
}

WorkPtr HcclBackend::allgather_into_tensor_coalesced(Tensors& outs, Tensors& ins,
                                                     const c10d::AllgatherOptions& options) {
  for (size_t i = 0; i < ins.size(); ++i) {
    check_whole(outs.at(i), ins[i]);
  }
  return launch(ins, outs, options.asyncOp, [&] {
    for (size_t i = 0; i < ins.size(); ++i) {
      transport_->all_gather(outs[i], ins[i]);
    }
  });
}

WorkPtr HcclBackend::gather(TensorLists& outs, Tensors& ins, const c10d::GatherOptions& options) {
  const at::Tensor& in = dense(only(ins));
  check_rank(options.rootRank);
  const bool is_root = rank_ == options.rootRank;
  if (is_root) {
    check_list(only(outs), in);
  }
  Tensors sent(size_);
  sent[options.rootRank] = in;
  return launch(ins, is_root ? outs[0] : Tensors(), options.asyncOp,
                [&] { exchange_lists(is_root ? outs[0] : Tensors(size_), sent, in); });
}

WorkPtr HcclBackend::scatter(Tensors& outs, TensorLists& ins, const c10d::ScatterOptions& options) {
  const at::Tensor& out = dense(only(outs));
  check_rank(options.rootRank);
  const bool is_root = rank_ == options.rootRank;
  if (is_root) {
    check_list(only(ins), out);
  }
  Tensors received(size_);
  received[options.rootRank] = out;
  return launch(is_root ? ins[0] : Tensors(), outs, options.asyncOp,
                [&] { exchange_lists(received, is_root ? ins[0] : Tensors(size_), out); });
}

WorkPtr HcclBackend::reduce_scatter(Tensors& outs, TensorLists& ins,
                                    const c10d::ReduceScatterOptions& options) {
  const at::Tensor& out = dense(only(outs));
  const Tensors& list = only(ins);
  check_list(list, out);
  TORCH_CHECK_VALUE(list[rank_].numel() == out.numel(), "The output has ", out.numel(),
                    " elements, but its place in the list has ", list[rank_].numel(), ".");
  const Reduction reduction(options.reduceOp, out, size_);
  return launch(list, outs, options.asyncOp, [&] {
    // Reducing all of it also serves parts of different sizes.
    const Packed all(list, out);
    all.fill_from(list);
    const at::Tensor operand = reduction.operand(all.flat);
    transport_->all_reduce(operand, reduction.op);
    reduction.finish(all.flat, operand);
    queue_copy(out, all.flat.split_with_sizes(all.counts)[rank_]);
  });
}

WorkPtr HcclBackend::_reduce_scatter_base(at::Tensor& out, at::Tensor& in,
                                          const c10d::ReduceScatterOptions& options) {
  Tensors outs{out};
  Tensors ins{in};
  return reduce_scatter_tensor_coalesced(outs, ins, options);
}

WorkPtr HcclBackend::reduce_scatter_tensor_coalesced(Tensors& outs, Tensors& ins,
                                                     const c10d::ReduceScatterOptions& options) {
  for (size_t i = 0; i < ins.size(); ++i) {
    check_whole(ins[i], outs.at(i));
  }
  return launch(ins, outs, options.asyncOp, [&] {
    for (size_t i = 0; i < ins.size(); ++i) {
      const Reduction reduction(options.reduceOp, ins[i], size_);
      const at::Tensor operand = reduction.operand(outs[i]);
      transport_->reduce_scatter(operand, reduction.operand(ins[i]), reduction.op);
      reduction.finish(outs[i], operand);
    }
  });
}

WorkPtr HcclBackend::alltoall_base(at::Tensor& out, at::Tensor& in, Counts& out_rows,
                                   Counts& in_rows, const c10d::AllToAllOptions& options) {
  const Counts received = counts_of(dense(out), out_rows);
  const Counts sent = counts_of(dense(in), in_rows);
  return launch({in}, {out}, options.asyncOp,
                [&] { transport_->all_to_all(out, received, in, sent); });
}

WorkPtr HcclBackend::alltoall(Tensors& outs, Tensors& ins, const c10d::AllToAllOptions& options) {
  check_list(ins, ins.at(0));
  check_list(outs, ins[0]);
  return launch(ins, outs, options.asyncOp, [&] { exchange_lists(outs, ins, ins[0]); });
}

void HcclBackend::exchange_lists(const Tensors& outs, const Tensors& ins, const at::Tensor& like) {
  const Packed sent(ins, like);
  const Packed received(outs, like);
  sent.fill_from(ins);
  transport_->all_to_all(received.flat, received.counts, sent.flat, sent.counts);
  received.copy_to(outs);
}

WorkPtr HcclBackend::send(Tensors& tensors, int peer, int /*tag*/) {
  return pass(tensors, peer, cann::kSend);
}

WorkPtr HcclBackend::recv(Tensors& tensors, int peer, int /*tag*/) {
  return pass(tensors, peer, cann::kReceive);
}

WorkPtr HcclBackend::pass(const Tensors& tensors, int peer, cann::Direction direction) {
  check_rank(peer);
  const Message message{dense(only(tensors)), peer, direction};
  if (batch_) {
    batch_->push_back(message);
    return nullptr;
  }
  TORCH_CHECK_VALUE(peer != rank_, "Rank ", rank_, " cannot send to itself.");
  return launch({}, tensors, true, [&] { transport_->pass(message); }, peer);
}

WorkPtr HcclBackend::endCoalescing() {
  const auto messages = std::exchange(batch_, std::nullopt).value_or(std::vector<Message>());
  Tensors tensors;
  for (const Message& message : messages) {
    tensors.push_back(message.tensor);
  }
  return launch({}, tensors, true, [&] {
    if (!messages.empty()) {
      transport_->exchange(messages);
    }
  });
}

WorkPtr HcclBackend::barrier(const c10d::BarrierOptions& options) {
  const c10::Device device = default_device();
  Tensors token{at::empty({1}, at::TensorOptions(device).dtype(at::kInt))};
  allreduce(token, {.asyncOp = false});
  const c10::Stream stream = npu_guard().getStream(device);
  stream.synchronize();
  return options.asyncOp ? c10::make_intrusive<StreamWork>(stream, Tensors()) : nullptr;
}

void HcclBackend::abort() {
  closed_ = true;
  transport_->close();
}

void HcclBackend::shutdown() {
  try {
    if (device_ && !closed_) {
      npu_guard().synchronizeDevice(device_->index());
    }
  } catch (const std::exception& error) {
    core::log_ignored("destroying a process group", error);
  }
  abort();
}

c10::Device HcclBackend::default_device() const {
  return device_.value_or(bound_device_id_.value_or(npu_guard().getDevice()));
}

void HcclBackend::check_rank(int64_t rank) const {
  TORCH_CHECK_VALUE(rank >= 0 && rank < size_, "There is no rank ", rank, " among ", size_, ".");
}

void HcclBackend::check_list(const Tensors& list, const at::Tensor& like) const {
  TORCH_CHECK_VALUE(std::ssize(list) == size_, "The list must hold a tensor for each of ", size_,
                    " ranks, not ", list.size(), ".");
  for (const at::Tensor& tensor : list) {
    TORCH_CHECK_TYPE(tensor.dtype() == like.dtype(), "Expected tensors of ", like.dtype(), ", not ",
                     tensor.dtype(), ".");
  }
}

void HcclBackend::check_whole(const at::Tensor& whole, const at::Tensor& part) const {
  TORCH_CHECK_TYPE(whole.dtype() == part.dtype(), "Input and output must have the same dtype.");
  TORCH_CHECK_VALUE(dense(whole).numel() == size_ * dense(part).numel(), "A tensor of ",
                    whole.numel(), " elements does not hold ", size_, " parts of ", part.numel(),
                    ".");
}

Counts HcclBackend::counts_of(const at::Tensor& tensor, const Counts& rows) const {
  c10d::checkSplitSizes(rows, tensor, size_);
  Counts counts = rows.empty() ? Counts(size_, tensor.size(0) / size_) : rows;
  for (int64_t& count : counts) {
    count *= c10::multiply_integers(tensor.sizes().slice(1));
  }
  return counts;
}

}  // namespace npu::device
