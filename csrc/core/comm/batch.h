// Transfers between the devices of one process, described first and then launched in one call.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "cann/hccl.h"
#include "core/stream.h"

namespace npu::core::comm {

// A device address. The host only ever adds to it.
using Address = std::byte*;

// Every step names devices by their position in Batch::devices(), and so do its lists.
struct LocalCopy {
  size_t place;
  Address to;
  Address from;  // null fills with zeros
  size_t bytes;
};

struct Transfer {
  size_t source;
  Address from;
  size_t target;
  Address to;
  size_t bytes;
};

struct Broadcast {
  size_t root;
  std::vector<Address> buffers;
  size_t bytes;
};

// Equal pieces that follow one another at `from`.
struct Scatter {
  size_t root;
  Address from;
  std::vector<Address> pieces;
  size_t bytes_each;
};

// The root's output gets the sum. HCCL may use the other outputs as scratch space.
struct Sum {
  size_t root;
  std::vector<Address> inputs;
  std::vector<Address> outputs;
  size_t bytes;
  cann::DataType type;
};

// Each output gets every input. They lie in the order of HCCL's ranks, which is that of the
// devices' indices and not that of their places.
struct AllGather {
  std::vector<Address> inputs;
  std::vector<Address> outputs;
  size_t bytes_each;
};

// Each input has a part for every device, in that same order. An output gets the sum of its parts.
struct ReduceScatter {
  std::vector<Address> inputs;
  std::vector<Address> outputs;
  size_t bytes_each;
  cann::DataType type;
};

using Step = std::variant<LocalCopy, Transfer, Broadcast, Scatter, Sum, AllGather, ReduceScatter>;

// Steps are checked as they are added, so a bad one is refused before any device has work.
class NPU_API Batch {
 public:
  // `max_count` is the most elements that one HCCL call may carry.
  explicit Batch(std::vector<int> devices, size_t max_count = cann::kHcclMaxCount);

  void add(const LocalCopy& step);
  void add(const Transfer& step);
  void add(Broadcast step);
  void add(Scatter step);
  void add(Sum step);
  // These two cannot be cut into shorter calls, so a part may have at most `max_count` elements.
  void add(AllGather step);
  void add(ReduceScatter step);
  // Copies each source to `base` plus its offset. An absent source is skipped.
  void pack(size_t place, Address base, std::span<const size_t> offsets,
            std::span<const size_t> sizes, std::span<const std::optional<Address>> sources);

  // Both take one stream for each device, and order the steps with those streams' other work.
  // HCCL only enqueues. Copies also make the host wait, and cannot carry a Sum, an AllGather or a
  // ReduceScatter.
  void launch_on_hccl(const std::vector<cann::StreamHandle>& streams) const;
  void launch_as_copies(const std::vector<cann::StreamHandle>& streams) const;

  const std::vector<int>& devices() const { return devices_; }
  const std::vector<Step>& steps() const { return steps_; }
  size_t max_count() const { return max_count_; }
  bool crosses_devices() const;

 private:
  void check_place(size_t place) const;
  void check_one_each(const std::vector<Address>& addresses) const;
  std::vector<Stream> checked_streams(const std::vector<cann::StreamHandle>& handles) const;

  std::vector<int> devices_;
  size_t max_count_;
  std::vector<Step> steps_;
};

size_t element_size(cann::DataType type);

}  // namespace npu::core::comm
