#include <array>
#include <chrono>

#include "sim/torch/process_group/transport.h"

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
  GlooTransport(c10::intrusive_ptr<c10d::Backend> gloo, uint32_t timeout_s)
      : gloo_(std::move(gloo)), timeout_(timeout_s) {}

  void broadcast(const at::Tensor& tensor, int root) override {
    std::vector host{bytes_of(tensor).cpu()};
    run("a broadcast",
        [&] { gloo_->broadcast(host, {.rootRank = root, .timeout = timeout_})->wait(); });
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
    run("an all-gather", [&] { gloo_->_allgather_base(all, own, {.timeout = timeout_})->wait(); });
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
    run("an all-to-all", [&] {
      gloo_->alltoall_base(incoming, outgoing, bytes_received, bytes_sent, {.timeout = timeout_})
          ->wait();
    });
    bytes_of(out).copy_(incoming);
  }

  void pass(const Message& message) override { exchange({message}); }

  void exchange(const std::vector<Message>& messages) override {
    run("a send or a receive", [&] { transfer(messages); });
  }

  void close() override { gloo_->shutdown(); }

 private:
  // Gloo's errors name an address, or nothing.
  template <typename Call>
  void run(const char* what, const Call& call) {
    const auto start = std::chrono::steady_clock::now();
    try {
      call();
    } catch (const std::exception& error) {
      const bool late = std::chrono::steady_clock::now() - start >= timeout_;
      const std::string cause = late ? c10::str("a rank did not arrive within ", timeout_.count(),
                                                " s (HCCL_EXEC_TIMEOUT, or the group's timeout)")
                                     : lost_ranks();
      TORCH_CHECK_WITH(DistBackendError, false, "Between hosts, ", cause, " while rank ",
                       gloo_->getRank(), " waited in ", what, ". Gloo said: ", error.what());
    }
  }

  // A send on a closed connection throws at once. On an open one, nobody receives this tag.
  std::string lost_ranks() {
    constexpr int kProbeTag = 1;
    std::vector probe{at::zeros({1}, at::kByte)};
    std::string lost;
    for (int peer = 0; peer < gloo_->getSize(); ++peer) {
      try {
        if (peer != gloo_->getRank()) {
          gloo_->send(probe, peer, kProbeTag);
        }
      } catch (const std::exception&) {
        lost += c10::str(lost.empty() ? "rank " : ", rank ", peer);
      }
    }
    return lost.empty() ? "the transfer failed" : lost + " ended or lost its connection";
  }

  void transfer(const std::vector<Message>& messages) {
    std::vector<std::pair<at::Tensor, c10::intrusive_ptr<c10d::Work>>> started;
    for (const auto& [tensor, peer, direction] : messages) {
      const bool sends = direction == cann::kSend;
      std::vector host{sends ? bytes_of(tensor).cpu() : host_buffer_for(tensor)};
      started.emplace_back(host[0],
                           sends ? gloo_->send(host, peer, 0) : gloo_->recv(host, peer, 0));
    }
    for (size_t i = 0; i < messages.size(); ++i) {
      started[i].second->wait(timeout_);
      if (messages[i].direction == cann::kReceive) {
        bytes_of(messages[i].tensor).copy_(started[i].first);
      }
    }
  }

  at::Tensor reduced(const at::Tensor& tensor, cann::ReduceOp op) {
    const bool known_to_gloo = tensor.scalar_type() != at::kShort;
    std::vector host{known_to_gloo ? tensor.cpu() : tensor.cpu().to(at::kInt)};
    run("a reduction",
        [&] { gloo_->allreduce(host, {.reduceOp = gloo_op(op), .timeout = timeout_})->wait(); });
    return host[0];
  }

  const c10::intrusive_ptr<c10d::Backend> gloo_;
  const std::chrono::seconds timeout_;
};

}  // namespace

std::unique_ptr<Transport> gloo_transport(c10::intrusive_ptr<c10d::Backend> gloo,
                                          uint32_t timeout_s) {
  return std::make_unique<GlooTransport>(std::move(gloo), timeout_s);
}

}  // namespace npu::device
