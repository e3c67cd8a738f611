#include "sim/cann/hccl/call.h"

#include <algorithm>
#include <array>

namespace npu::sim::hccl {
namespace {

// Each family can do all that the ones before it can.
enum class Since : uint8_t { k910, kA2, k950, kNever };

struct TypeInfo {
  int type;
  const char* name;
  size_t size;
  Since moved;
  Since reduced;
};

constexpr auto kTypes = std::to_array<TypeInfo>({
    {kInt8, "int8", 1, Since::k910, Since::k910},
    {kInt16, "int16", 2, Since::k910, Since::kA2},
    {kInt32, "int32", 4, Since::k910, Since::k910},
    {kInt64, "int64", 8, Since::k910, Since::k910},
    {kUInt8, "uint8", 1, Since::k910, Since::kNever},
    {kUInt16, "uint16", 2, Since::k910, Since::kNever},
    {kUInt32, "uint32", 4, Since::k910, Since::kNever},
    {kUInt64, "uint64", 8, Since::k910, Since::k950},
    {kFloat16, "float16", 2, Since::k910, Since::k910},
    {kBFloat16, "bfloat16", 2, Since::kA2, Since::kA2},
    {kFloat32, "float32", 4, Since::k910, Since::k910},
    {kFloat64, "float64", 8, Since::k910, Since::k950},
    {14, "hifloat8", 1, Since::k950, Since::kNever},
    {15, "float8_e4m3", 1, Since::k950, Since::kNever},
    {16, "float8_e5m2", 1, Since::k950, Since::kNever},
    {17, "float8_e8m0", 1, Since::k950, Since::kNever},
});

constexpr std::array kFunctions = {
    "HcclAllGather",     "HcclAllReduce", "HcclAlltoAll", "HcclAlltoAllV",
    "HcclBarrier",       "HcclBroadcast", "HcclRecv",     "HcclReduce",
    "HcclReduceScatter", "HcclScatter",   "HcclSend",
};
constexpr std::array kOperations = {"sum", "product", "max", "min"};

const TypeInfo& info_of(DataType type) {
  const auto* found = std::ranges::find(kTypes, static_cast<int>(type), &TypeInfo::type);
  if (found == kTypes.end()) {
    fail(kHcclNotSupported, static_cast<int>(type), " is not a data type that HCCL supports");
  }
  return *found;
}

Since generation_of(ChipFamily family) {
  if (family == ChipFamily::k910) {
    return Since::k910;
  }
  return family == ChipFamily::k950 ? Since::k950 : Since::kA2;
}

}  // namespace

size_t size_of(DataType type) { return info_of(type).size; }

bool Call::reduces() const {
  return kind == Operator::kAllReduce || kind == Operator::kReduce ||
         kind == Operator::kReduceScatter;
}

size_t Call::bytes() const { return count * size_of(type); }

const char* Call::function() const { return kFunctions.at(static_cast<size_t>(kind)); }

std::string Call::describe() const {
  if (kind == Operator::kBarrier) {
    return text(function(), "()");
  }
  std::string arguments = info_of(type).name;
  if (kind != Operator::kAllToAllV) {
    arguments = text(count, " x ", arguments);
  }
  if (reduces()) {
    arguments += text(", ", kOperations.at(op));
  }
  if (kind == Operator::kBroadcast || kind == Operator::kReduce || kind == Operator::kScatter) {
    arguments += text(", root ", root);
  } else if (kind == Operator::kSend || kind == Operator::kReceive) {
    arguments += text(kind == Operator::kSend ? ", to rank " : ", from rank ", root);
  }
  return text(function(), "(", arguments, ")");
}

void Call::check(ChipFamily family, uint32_t ranks) const {
  if (count > kHcclMaxCount) {
    fail(kHcclBadParameter, "the count ", count, " exceeds ", kHcclMaxCount);
  }
  if (root >= ranks) {
    fail(kHcclBadParameter, "there is no rank ", root, " among ", ranks);
  }
  const TypeInfo& info = info_of(type);
  if (generation_of(family) < (reduces() ? info.reduced : info.moved)) {
    fail(kHcclNotSupported, "this chip cannot ", reduces() ? "reduce " : "transfer ", info.name);
  }
  if (op < kSum || op > kMin) {
    fail(kHcclNotSupported, static_cast<int>(op), " is not a reduction that HCCL supports");
  }
  if (op == kProduct && (type == kInt16 || type == kBFloat16)) {
    fail(kHcclNotSupported, "HCCL has no product of ", info.name);
  }
}

}  // namespace npu::sim::hccl
