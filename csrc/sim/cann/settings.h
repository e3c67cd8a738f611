// The machine that is simulated, read from NPU_SIM_* variables so that child processes inherit it.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace npu::sim {

enum class ChipFamily : uint8_t { k910, kA2, kA3, k950 };

struct Settings {
  int installed_devices;
  uint64_t memory_per_device;
  std::string chip;
  ChipFamily family;
  std::chrono::milliseconds kernel_timeout;

  static Settings from_environment();
};

// Fails unless the variable is unset, or a whole number in [lowest, highest].
uint64_t environment_number(const char* name, uint64_t fallback, uint64_t lowest, uint64_t highest);

}  // namespace npu::sim
