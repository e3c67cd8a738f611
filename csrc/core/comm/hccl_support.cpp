// What HCCL's documentation allows on each family of chips.
#include <algorithm>
#include <string_view>

#include "cann/table.h"
#include "cann/visible_devices.h"
#include "core/comm/communicators.h"

namespace npu::core::comm {
namespace {

std::string_view chip() {
  // If the query throws, nothing is cached, and the next call asks again.
  static const auto* name = [] {
    const char* answer = cann::table().aclrtGetSocName();
    if (answer == nullptr) {
      cann::throw_failed("aclrtGetSocName", cann::kRtInternalError);
    }
    return new std::string(answer);
  }();
  return *name;
}

bool first_generation() {
  return chip() == "Ascend910B" || chip() == "Ascend910A" || chip().starts_with("Ascend910Pr");
}

// A first-generation host has eight devices, wired as two groups of four.
bool suits_first_generation(const std::vector<int>& devices) {
  const std::vector<int> physical = cann::visible_devices(cann::kMaxDevices);
  const auto group = [&](int device) { return physical.at(device) / 4; };
  const bool one_group =
      std::ranges::all_of(devices, [&](int device) { return group(device) == group(devices[0]); });
  return devices.size() == 8 || (devices.size() != 3 && one_group);
}

}  // namespace

std::string hccl_obstacle(const std::vector<int>& devices) {
  for (const char* function : {"HcclCommInitAll", "HcclCommDestroy", "HcclBroadcast", "HcclReduce",
                               "HcclAllGather", "HcclReduceScatter", "HcclSend", "HcclRecv"}) {
    if (!cann::has(function)) {
      return std::string("this CANN has no ") + function;
    }
  }
  if (chip().starts_with("Ascend310")) {
    return "HCCL has no broadcast on " + std::string(chip());
  }
  if (first_generation() && !suits_first_generation(devices)) {
    return "on " + std::string(chip()) + ", HCCL joins 8 devices, or 2 or 4 within 0-3 or 4-7";
  }
  return "";
}

bool hccl_can_sum(cann::DataType type) {
  switch (type) {
    case cann::kInt8:
    case cann::kInt32:
    case cann::kInt64:
    case cann::kFloat16:
    case cann::kFloat32:
      return true;
    case cann::kInt16:
    case cann::kBFloat16:
      return !first_generation();
    case cann::kUInt64:
    case cann::kFloat64:
      return chip().starts_with("Ascend950");
    default:
      return false;
  }
}

}  // namespace npu::core::comm
