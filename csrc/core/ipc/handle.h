// What travels between processes: the name of one slot in a producer's ledger. The keys to the
// memory stay in the ledger, which only the same user can open.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

#include "cann/error.h"

namespace npu::core::ipc {

// A handle is damaged or stale, or its producer is out of reach.
class NPU_API HandleError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// How another process finds a ledger.
struct LedgerName {
  uint64_t nonce;
  int32_t process;
  int32_t descriptor;

  bool operator==(const LedgerName&) const = default;
};

struct NPU_API Handle {
  static constexpr uint32_t kSlots = 1 << 17;

  LedgerName ledger;
  uint32_t slot;
  int32_t physical_device;
  // Tells the slot's present use from its earlier ones.
  uint64_t serial;
  // The bytes within their exported segment.
  uint64_t offset;
  uint64_t size;

  std::string encode() const;
  static Handle parse(std::string_view bytes);

  bool operator==(const Handle&) const = default;
};

// Device numbers differ between processes with different masks. These ids do not.
NPU_API int physical_id(int device);
// -1 if this process does not see that device.
NPU_API int device_with_physical_id(int id);

}  // namespace npu::core::ipc
