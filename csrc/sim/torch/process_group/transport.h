// How a process group's data travels. Tensors are contiguous and on the current device, and the
// work goes on its current stream.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "cann/hccl.h"

namespace npu::device {

struct Message {
  at::Tensor tensor;
  int peer;
  cann::Direction direction;
};

// Elements, by peer.
using Counts = std::vector<int64_t>;

class Transport {
 public:
  virtual ~Transport() = default;

  virtual void broadcast(const at::Tensor& tensor, int root) = 0;
  virtual void all_reduce(const at::Tensor& tensor, cann::ReduceOp op) = 0;
  virtual void reduce(const at::Tensor& tensor, cann::ReduceOp op, int root) = 0;
  virtual void all_gather(const at::Tensor& out, const at::Tensor& in) = 0;
  virtual void reduce_scatter(const at::Tensor& out, const at::Tensor& in, cann::ReduceOp op) = 0;
  virtual void all_to_all(const at::Tensor& out, const Counts& received, const at::Tensor& in,
                          const Counts& sent) = 0;
  // Only the two ranks take part.
  virtual void pass(const Message& message) = 0;
  // The messages advance together. All ranks take part if it is the group's first call.
  virtual void exchange(const std::vector<Message>& messages) = 0;
  // Fails whatever is still queued.
  virtual void close() = 0;
};

std::unique_ptr<Transport> hccl_transport(c10::intrusive_ptr<c10d::Store> store, int rank, int size,
                                          uint32_t timeout_s);
// Through host memory, for ranks on several hosts. Its calls block.
std::unique_ptr<Transport> gloo_transport(c10::intrusive_ptr<c10d::Backend> gloo,
                                          uint32_t timeout_s);

cann::StreamHandle current_stream_of(const at::Tensor& tensor);

}  // namespace npu::device
