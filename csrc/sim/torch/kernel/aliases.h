// For the length of one operator, CPU tensors on the very bytes of its NPU arguments.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>
#include <c10/util/flat_hash_map.h>

#include <optional>

namespace npu::device {

// Pairs of a device object and its host twin, found by either. Most operators have a few arguments
// and foreach operators have thousands, so it scans until that gets slow.
template <typename Pair>
class Twins {
 public:
  Pair* find(const void* either) {
    if (index_) {
      const auto found = index_->find(either);
      return found == index_->end() ? nullptr : &pairs_[found->second];
    }
    for (Pair& pair : pairs_) {
      if (pair.device_key() == either || pair.host_key() == either) {
        return &pair;
      }
    }
    return nullptr;
  }

  Pair& add(Pair pair) {
    pairs_.push_back(std::move(pair));
    if (pairs_.size() > kMostScanned) {
      auto& index = index_ ? *index_ : index_.emplace();
      for (size_t next = index.size() / 2; next < pairs_.size(); ++next) {
        index.emplace(pairs_[next].device_key(), next);
        index.emplace(pairs_[next].host_key(), next);
      }
    }
    return pairs_.back();
  }

  auto begin() { return pairs_.begin(); }
  auto end() { return pairs_.end(); }

 private:
  static constexpr size_t kMostScanned = 32;
  c10::SmallVector<Pair, 8> pairs_;
  std::optional<ska::flat_hash_map<const void*, size_t>> index_;
};

class Aliases {
 public:
  // Tensors that are not on an NPU come back as they are.
  at::Tensor to_host(const at::Tensor& tensor, bool written);
  // Carries what the operator did to shapes and storages over to the NPU tensors.
  void write_back(bool bump_versions);
  // An argument's alias gives that argument. Anything else gives a new tensor on the current
  // device.
  at::Tensor to_device(const at::Tensor& result);

 private:
  struct TensorPair {
    at::Tensor device;
    at::Tensor host;
    bool written;

    const void* device_key() const { return device.unsafeGetTensorImpl(); }
    const void* host_key() const { return host.unsafeGetTensorImpl(); }
  };

  struct StoragePair {
    c10::Storage device;
    c10::Storage host;
    const void* aliased_bytes;
    bool replaced = false;

    const void* device_key() const { return device.unsafeGetStorageImpl(); }
    const void* host_key() const { return host.unsafeGetStorageImpl(); }
  };

  const c10::Storage& host_storage(const c10::Storage& storage, bool written);
  // Takes over the bytes, if the operator allocated them. Says whether it has.
  const StoragePair& settle(const c10::Storage& host);

  Twins<TensorPair> tensors_;
  // Overlap checks compare storages, so views of one storage must share one alias.
  Twins<StoragePair> storages_;
};

}  // namespace npu::device
