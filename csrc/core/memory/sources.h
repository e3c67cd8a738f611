// The bottom of a stack: where memory really comes from. Both free at once.
#pragma once

#include "core/memory/wrappers.h"

namespace npu::core::memory {

class RuntimeSource final : public Resource {
 public:
  explicit RuntimeSource(int device) : device_(device) {}

  Extent allocate(const Extent& request) override;
  void free(const Extent& extent) override;

 private:
  int device_;
};

class PluginSource final : public Resource {
 public:
  // What it returns is checked against `taken`.
  PluginSource(int device, Plugin plugin, const Segments& taken)
      : device_(device), plugin_(std::move(plugin)), taken_(taken) {}

  Extent allocate(const Extent& request) override;
  void free(const Extent& extent) override;
  void release_cached() override;

 private:
  int device_;
  Plugin plugin_;
  const Segments& taken_;
};

}  // namespace npu::core::memory
