#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstring>
#include <map>
#include <mutex>
#include <numeric>

#include "cann/table.h"
#include "core/context.h"
#include "sim/torch/process_group/transport.h"

namespace npu::device {
namespace {

constexpr int kWholeGroup = -1;
constexpr uint32_t kPairBufferMiB = 20;  // torch_npu's default for P2P_HCCL_BUFFSIZE

cann::DataType type_of(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kBool:
    case at::kByte:
      return cann::kUInt8;
    case at::kChar:
      return cann::kInt8;
    case at::kShort:
      return cann::kInt16;
    case at::kInt:
      return cann::kInt32;
    case at::kLong:
      return cann::kInt64;
    case at::kHalf:
      return cann::kFloat16;
    case at::kBFloat16:
      return cann::kBFloat16;
    case at::kFloat:
      return cann::kFloat32;
    case at::kDouble:
      return cann::kFloat64;
    default:
      TORCH_CHECK_TYPE(false, "HCCL cannot transfer ", tensor.scalar_type(), " tensors.");
  }
}

uint64_t count_of(const at::Tensor& tensor) { return tensor.numel(); }

Counts starts_of(const Counts& counts) {
  Counts starts(counts.size());
  std::exclusive_scan(counts.begin(), counts.end(), starts.begin(), int64_t{0});
  return starts;
}

// Calls a function that ends in (communicator, stream), on the device of `tensor`.
#define NPU_HCCL_CALL(name, peer, tensor, ...)                                  \
  do {                                                                          \
    const core::DeviceGuard guard((tensor).get_device());                       \
    NPU_CALL(name, __VA_ARGS__, communicator(peer), current_stream_of(tensor)); \
  } while (false)

class HcclTransport final : public Transport {
 public:
  HcclTransport(c10::intrusive_ptr<c10d::Store> store, int rank, int size, uint32_t timeout_s)
      : store_(std::move(store)), rank_(rank), size_(size), timeout_s_(timeout_s) {}

  void broadcast(const at::Tensor& tensor, int root) override {
    NPU_HCCL_CALL(HcclBroadcast, kWholeGroup, tensor, tensor.data_ptr(), count_of(tensor),
                  type_of(tensor), root);
  }

  void all_reduce(const at::Tensor& tensor, cann::ReduceOp op) override {
    NPU_HCCL_CALL(HcclAllReduce, kWholeGroup, tensor, tensor.data_ptr(), tensor.data_ptr(),
                  count_of(tensor), type_of(tensor), op);
  }

  void reduce(const at::Tensor& tensor, cann::ReduceOp op, int root) override {
    NPU_HCCL_CALL(HcclReduce, kWholeGroup, tensor, tensor.data_ptr(), tensor.data_ptr(),
                  count_of(tensor), type_of(tensor), op, root);
  }

  void all_gather(const at::Tensor& out, const at::Tensor& in) override {
    NPU_HCCL_CALL(HcclAllGather, kWholeGroup, in, in.data_ptr(), out.data_ptr(), count_of(in),
                  type_of(in));
  }

  void reduce_scatter(const at::Tensor& out, const at::Tensor& in, cann::ReduceOp op) override {
    NPU_HCCL_CALL(HcclReduceScatter, kWholeGroup, in, in.data_ptr(), out.data_ptr(), count_of(out),
                  type_of(in), op);
  }

  void all_to_all(const at::Tensor& out, const Counts& received, const at::Tensor& in,
                  const Counts& sent) override {
    NPU_HCCL_CALL(HcclAlltoAllV, kWholeGroup, in, in.data_ptr(), sent.data(),
                  starts_of(sent).data(), type_of(in), out.data_ptr(), received.data(),
                  starts_of(received).data(), type_of(out));
  }

  void pass(const Message& message) override {
    const auto& [tensor, peer, direction] = message;
    const uint32_t other = peer < rank_ ? 0 : 1;
    if (direction == cann::kSend) {
      NPU_HCCL_CALL(HcclSend, peer, tensor, tensor.data_ptr(), count_of(tensor), type_of(tensor),
                    other);
    } else {
      NPU_HCCL_CALL(HcclRecv, peer, tensor, tensor.data_ptr(), count_of(tensor), type_of(tensor),
                    other);
    }
  }

  void exchange(const std::vector<Message>& messages) override {
    std::vector<cann::SendRecvItem> items;
    items.reserve(messages.size());
    for (const auto& [tensor, peer, direction] : messages) {
      items.push_back({direction, tensor.data_ptr(), count_of(tensor), type_of(tensor),
                       static_cast<uint32_t>(peer)});
    }
    NPU_HCCL_CALL(HcclBatchSendRecv, kWholeGroup, messages.front().tensor, items.data(),
                  static_cast<uint32_t>(items.size()));
  }

  void close() override {
    const std::scoped_lock lock(mutex_);
    for (const auto& [peer, handle] : std::exchange(communicators_, {})) {
      NPU_CALL(HcclCommDestroy, handle);
    }
  }

 private:
  // Made on first use, when the device is known: for the group, or for this rank and one peer.
  cann::CommHandle communicator(int peer) {
    {
      const std::scoped_lock lock(mutex_);
      if (const auto found = communicators_.find(peer); found != communicators_.end()) {
        return found->second;
      }
    }
    const bool pair = peer != kWholeGroup;
    const uint32_t rank = pair ? static_cast<int>(rank_ > peer) : rank_;
    const std::string key =
        pair ? c10::str("pair-", std::min(rank_, peer), "-", std::max(rank_, peer)) : "group";
    const cann::RootInfo info = share_root_info(key, rank == 0);
    const cann::CommConfig config{.buffer_mib = pair ? kPairBufferMiB : cann::CommConfig::kNotSet,
                                  .exec_timeout_s = timeout_s_};
    cann::CommHandle handle = nullptr;
    NPU_CALL(HcclCommInitRootInfoConfig, static_cast<uint32_t>(pair ? 2 : size_), &info, rank,
             &config, &handle);
    const std::scoped_lock lock(mutex_);
    return communicators_[peer] = handle;
  }

  cann::RootInfo share_root_info(const std::string& key, bool is_root) {
    cann::RootInfo info{};
    if (is_root) {
      NPU_CALL(HcclGetRootInfo, &info);
      store_->set(key, std::vector<uint8_t>(std::begin(info.bytes), std::end(info.bytes)));
    } else {
      const std::vector<uint8_t> bytes = store_->get(key);
      std::memcpy(info.bytes, bytes.data(), std::min(bytes.size(), sizeof info.bytes));
    }
    return info;
  }

  const c10::intrusive_ptr<c10d::Store> store_;
  const int rank_;
  const int size_;
  const uint32_t timeout_s_;
  std::mutex mutex_;
  std::map<int, cann::CommHandle> communicators_;
};

#undef NPU_HCCL_CALL

}  // namespace

cann::StreamHandle current_stream_of(const at::Tensor& tensor) {
  const auto* guard = c10::impl::getDeviceGuardImpl(c10::kPrivateUse1);
  return guard->getStreamNativeHandle(guard->getStream(tensor.device()));
}

std::unique_ptr<Transport> hccl_transport(c10::intrusive_ptr<c10d::Store> store, int rank, int size,
                                          uint32_t timeout_s) {
  return std::make_unique<HcclTransport>(std::move(store), rank, size, timeout_s);
}

}  // namespace npu::device
