#include <array>

#include "device/process_group/transport.h"

namespace npu::device {
namespace {

c10d::ReduceOp gloo_op(cann::ReduceOp op) {
  constexpr std::array kOps = {c10d::ReduceOp::SUM, c10d::ReduceOp::PRODUCT, c10d::ReduceOp::MAX,
                               c10d::ReduceOp::MIN};
  return kOps.at(op);
}

// Gloo knows fewer types than HCCL, and needs to know none to move bytes.
at::Tensor bytes_of(const at::Tensor& tensor) { return tensor.view(-1).view(at::kByte); }

at::Tensor host_buffer_for(const at::Tensor& tensor) {
  return at::empty({static_cast<int64_t>(tensor.nbytes())}, at::kByte);
}

Counts in_bytes(Counts counts, const at::Tensor& tensor) {
  for (int64_t& count : counts) {
    count *= tensor.element_size();
  }
  return counts;
}

class GlooTransport final : public Transport {
 public:
  explicit GlooTransport(c10::intrusive_ptr<c10d::Backend> gloo) : gloo_(std::move(gloo)) {}

  void broadcast(const at::Tensor& tensor, int root) override {
    std::vector host{bytes_of(tensor).cpu()};
    gloo_->broadcast(host, {.rootRank = root})->wait();
    bytes_of(tensor).copy_(host[0]);
  }

  void all_reduce(const at::Tensor& tensor, cann::ReduceOp op) override {
    tensor.copy_(reduced(tensor, op));
  }

  void reduce(const at::Tensor& tensor, cann::ReduceOp op, int root) override {
    const at::Tensor total = reduced(tensor, op);
    if (gloo_->getRank() == root) {
      tensor.copy_(total);
    }
  }

  void all_gather(const at::Tensor& out, const at::Tensor& in) override {
    at::Tensor own = bytes_of(in).cpu();
    at::Tensor all = host_buffer_for(out);
    gloo_->_allgather_base(all, own)->wait();
    bytes_of(out).copy_(all);
  }

  void reduce_scatter(const at::Tensor& out, const at::Tensor& in, cann::ReduceOp op) override {
    out.view(-1).copy_(reduced(in, op).view({gloo_->getSize(), out.numel()})[gloo_->getRank()]);
  }

  void all_to_all(const at::Tensor& out, const Counts& received, const at::Tensor& in,
                  const Counts& sent) override {
    at::Tensor outgoing = bytes_of(in).cpu();
    at::Tensor incoming = host_buffer_for(out);
    Counts bytes_received = in_bytes(received, out);
    Counts bytes_sent = in_bytes(sent, in);
    gloo_->alltoall_base(incoming, outgoing, bytes_received, bytes_sent)->wait();
    bytes_of(out).copy_(incoming);
  }

  void pass(const Message& message) override { exchange({message}); }

  void exchange(const std::vector<Message>& messages) override {
    std::vector<std::pair<at::Tensor, c10::intrusive_ptr<c10d::Work>>> started;
    for (const auto& [tensor, peer, direction] : messages) {
      const bool sends = direction == cann::kSend;
      std::vector host{sends ? bytes_of(tensor).cpu() : host_buffer_for(tensor)};
      started.emplace_back(host[0],
                           sends ? gloo_->send(host, peer, 0) : gloo_->recv(host, peer, 0));
    }
    for (size_t i = 0; i < messages.size(); ++i) {
      started[i].second->wait();
      if (messages[i].direction == cann::kReceive) {
        bytes_of(messages[i].tensor).copy_(started[i].first);
      }
    }
  }

  void close() override { gloo_->shutdown(); }

 private:
  at::Tensor reduced(const at::Tensor& tensor, cann::ReduceOp op) {
    const bool known_to_gloo = tensor.scalar_type() != at::kShort;
    std::vector host{known_to_gloo ? tensor.cpu() : tensor.cpu().to(at::kInt)};
    gloo_->allreduce(host, {.reduceOp = gloo_op(op)})->wait();
    return host[0];
  }

  const c10::intrusive_ptr<c10d::Backend> gloo_;
};

}  // namespace

std::unique_ptr<Transport> gloo_transport(c10::intrusive_ptr<c10d::Backend> gloo) {
  return std::make_unique<GlooTransport>(std::move(gloo));
}

}  // namespace npu::device
