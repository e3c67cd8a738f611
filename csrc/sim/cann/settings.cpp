#include "sim/cann/settings.h"

#include <charconv>
#include <cstdlib>
#include <limits>
#include <string_view>

#include "cann/visible_devices.h"
#include "sim/cann/failure.h"

namespace npu::sim {
namespace {

ChipFamily family_of(std::string_view chip) {
  if (chip.starts_with("Ascend950")) {
    return ChipFamily::k950;
  }
  if (chip.starts_with("Ascend910_93")) {
    return ChipFamily::kA3;
  }
  // The bare name Ascend910B is a first-generation part.
  if (chip.starts_with("Ascend910B") && chip != "Ascend910B") {
    return ChipFamily::kA2;
  }
  if (chip.starts_with("Ascend910")) {
    return ChipFamily::k910;
  }
  fail(kInvalidParam, "NPU_SIM_CHIP=", chip, " is not a training chip such as Ascend910B2");
}

}  // namespace

uint64_t environment_number(const char* name, uint64_t fallback, uint64_t lowest,
                            uint64_t highest) {
  const char* variable = std::getenv(name);
  if (variable == nullptr || *variable == '\0') {
    return fallback;
  }
  const std::string value(variable);
  const char* end = value.data() + value.size();
  uint64_t number = 0;
  const auto result = std::from_chars(value.data(), end, number);
  if (result.ec != std::errc{} || result.ptr != end || number < lowest || number > highest) {
    fail(kInvalidParam, name, "=", value, " is not a whole number from ", lowest, " to ", highest);
  }
  return number;
}

Settings Settings::from_environment() {
  constexpr uint64_t kGiB = uint64_t{1} << 30;
  const char* variable = std::getenv("NPU_SIM_CHIP");
  const std::string chip = variable == nullptr || *variable == '\0' ? "Ascend910B2" : variable;
  return {
      .installed_devices =
          static_cast<int>(environment_number("NPU_SIM_DEVICES", 4, 1, kMaxDevices)),
      .memory_per_device =
          environment_number("NPU_SIM_MEMORY", 8 * kGiB, 1, std::numeric_limits<int64_t>::max()),
      .chip = chip,
      .family = family_of(chip),
      .kernel_timeout = std::chrono::milliseconds(environment_number(
          "NPU_SIM_KERNEL_TIMEOUT_MS", 120'000, 1, std::numeric_limits<int32_t>::max())),
  };
}

}  // namespace npu::sim
