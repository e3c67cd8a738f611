// The process's HCCL communicators: one for each set of devices, and few of them, because each
// takes 400 MB of every member.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "cann/hccl.h"
#include "core/event.h"

namespace npu::core::comm {

// Why HCCL cannot join these devices, or an empty string if it can.
NPU_API std::string hccl_obstacle(const std::vector<int>& devices);
NPU_API bool hccl_can_sum(cann::DataType type);

// Whether the devices have a communicator, or should get one. A subset of another's is not worth
// the memory. A set that has lost its own comes back only in place of smaller ones, or sets that
// take turns would each pay for a new one at every call.
NPU_API bool worth_a_communicator(std::vector<int> devices);
// Gives the devices a communicator unless they have one. Returns why HCCL refused, if it did.
NPU_API std::string try_to_join(std::vector<int> devices);
// The sets that have one, most recently used first.
NPU_API std::vector<std::vector<int>> communicator_devices();
// Waits for their work, and destroys them.
NPU_API void release_communicators();
// Throws if a collective on any of the devices has failed after its launch.
NPU_API void check_healthy(const std::vector<int>& devices);

// The end of a device's latest collective.
struct Tail {
  explicit Tail(int device) : event(device) {}

  Event event;
  cann::StreamHandle stream = nullptr;
};

// The use of a communicator, which is created if need be. Leases exclude one another, so that every
// device sees all collectives in the same order.
class Lease {
 public:
  explicit Lease(std::vector<int> devices);

  uint32_t rank(int device) const;
  cann::CommHandle handle(int device) const { return handles_[rank(device)]; }
  Tail& tail(int device) const { return *tails_[rank(device)]; }

  // Makes every later batch on these devices fail. Returns the error that they will get.
  cann::Error poison(const cann::Error& cause);
  // Destroys the ranks that will let it, which frees the threads and streams that wait in them.
  void abort();

 private:
  std::unique_lock<std::mutex> lock_;
  std::vector<int> devices_;
  std::vector<cann::CommHandle> handles_;
  std::vector<Tail*> tails_;
  std::vector<bool> destroyed_;
};

}  // namespace npu::core::comm
