#include "core/comm/batch.h"

#include <algorithm>
#include <set>
#include <stdexcept>

#include "core/comm/communicators.h"
#include "core/comm/transports.h"
#include "core/context.h"

namespace npu::core::comm {
namespace {

void require(bool condition, const char* complaint) {
  if (!condition) {
    throw std::invalid_argument(complaint);
  }
}

void check_address(Address address) {
  require(address != nullptr, "A tensor has elements but no memory. Was its storage freed?");
}

bool needs_hccl(const Step& step) {
  return std::holds_alternative<Sum>(step) || std::holds_alternative<AllGather>(step) ||
         std::holds_alternative<ReduceScatter>(step);
}

}  // namespace

size_t element_size(cann::DataType type) {
  switch (type) {
    case cann::kInt8:
    case cann::kUInt8:
      return 1;
    case cann::kInt16:
    case cann::kUInt16:
    case cann::kFloat16:
    case cann::kBFloat16:
      return 2;
    case cann::kInt32:
    case cann::kUInt32:
    case cann::kFloat32:
      return 4;
    case cann::kInt64:
    case cann::kUInt64:
    case cann::kFloat64:
      return 8;
  }
  throw std::invalid_argument("unknown HCCL data type");
}

Batch::Batch(std::vector<int> devices, size_t max_count)
    : devices_(std::move(devices)), max_count_(max_count) {
  start();
  std::ranges::for_each(devices_, check_device);
  require(std::set(devices_.begin(), devices_.end()).size() == devices_.size(),
          "a batch's devices must be distinct");
  require(max_count > 0 && max_count <= cann::kHcclMaxCount, "max_count is out of range");
}

void Batch::add(const LocalCopy& step) {
  check_place(step.place);
  if (step.bytes > 0) {
    check_address(step.to);
    steps_.emplace_back(step);
  }
}

void Batch::add(const Transfer& step) {
  check_place(step.source);
  check_place(step.target);
  if (step.bytes == 0) {
    return;
  }
  check_address(step.from);
  check_address(step.to);
  if (step.source != step.target) {
    steps_.emplace_back(step);
  } else if (step.from != step.to) {
    add(LocalCopy{step.target, step.to, step.from, step.bytes});
  }
}

void Batch::add(Broadcast step) {
  check_place(step.root);
  if (step.bytes > 0 && devices_.size() > 1) {
    check_one_each(step.buffers);
    steps_.emplace_back(std::move(step));
  }
}

void Batch::add(Scatter step) {
  check_place(step.root);
  if (step.bytes_each == 0) {
    return;
  }
  check_address(step.from);
  check_one_each(step.pieces);
  // HcclScatter deals pieces in rank order, and its source cannot be cut into shorter runs.
  if (devices_.size() > 1 && std::ranges::is_sorted(devices_) && step.bytes_each <= max_count_ &&
      cann::table().HcclScatter != nullptr) {
    steps_.emplace_back(std::move(step));
    return;
  }
  for (size_t place = 0; place < devices_.size(); ++place) {
    add(Transfer{step.root, step.from + (place * step.bytes_each), place, step.pieces[place],
                 step.bytes_each});
  }
}

void Batch::add(Sum step) {
  check_place(step.root);
  require(devices_.size() > 1, "a sum needs two devices");
  require(step.bytes % element_size(step.type) == 0, "a sum needs whole elements");
  if (step.bytes > 0) {
    check_one_each(step.inputs);
    check_one_each(step.outputs);
    steps_.emplace_back(std::move(step));
  }
}

void Batch::add(AllGather step) {
  require(devices_.size() > 1, "an all-gather needs two devices");
  require(step.bytes_each <= max_count_, "the parts of an all-gather are too long for one call");
  if (step.bytes_each > 0) {
    check_one_each(step.inputs);
    check_one_each(step.outputs);
    steps_.emplace_back(std::move(step));
  }
}

void Batch::add(ReduceScatter step) {
  const size_t element = element_size(step.type);
  require(devices_.size() > 1, "a sum needs two devices");
  require(step.bytes_each % element == 0, "a sum needs whole elements");
  require(step.bytes_each / element <= max_count_,
          "the parts of a reduce-scatter are too long for one call");
  if (step.bytes_each > 0) {
    check_one_each(step.inputs);
    check_one_each(step.outputs);
    steps_.emplace_back(std::move(step));
  }
}

void Batch::pack(size_t place, Address base, std::span<const size_t> offsets,
                 std::span<const size_t> sizes, std::span<const std::optional<Address>> sources) {
  require(offsets.size() == sources.size() && sizes.size() == sources.size(),
          "every source needs an offset and a size");
  for (size_t index = 0; index < sources.size(); ++index) {
    if (const std::optional<Address>& source = sources[index]) {
      add(Transfer{place, *source, place, base + offsets[index], sizes[index]});
    }
  }
}

bool Batch::crosses_devices() const {
  return !std::ranges::all_of(
      steps_, [](const Step& step) { return std::holds_alternative<LocalCopy>(step); });
}

void Batch::launch_on_hccl(const std::vector<cann::StreamHandle>& streams) const {
  if (crosses_devices()) {
    run_on_hccl(*this, checked_streams(streams));
  } else {
    launch_as_copies(streams);
  }
}

void Batch::launch_as_copies(const std::vector<cann::StreamHandle>& streams) const {
  require(std::ranges::none_of(steps_, needs_hccl), "copies cannot carry a sum or an all-gather");
  run_as_copies(*this, checked_streams(streams));
}

void Batch::check_place(size_t place) const {
  require(place < devices_.size(), "a step names a device that is not in its batch");
}

void Batch::check_one_each(const std::vector<Address>& addresses) const {
  require(addresses.size() == devices_.size(), "a collective needs one buffer on each device");
  std::ranges::for_each(addresses, check_address);
}

std::vector<Stream> Batch::checked_streams(const std::vector<cann::StreamHandle>& handles) const {
  require(handles.size() == devices_.size(), "a batch needs one stream on each device");
  check_healthy(devices_);
  std::vector<Stream> streams;
  for (size_t place = 0; place < handles.size(); ++place) {
    require(handles[place] != nullptr, "a stream's handle is null");
    streams.push_back({devices_[place], handles[place]});
  }
  return streams;
}

}  // namespace npu::core::comm
