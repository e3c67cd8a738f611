#pragma once

#include <iomanip>
#include <sstream>
#include <string>

namespace npu::core::memory {

// A size for an error message.
inline std::string readable(size_t bytes) {
  if (bytes < 1024) {
    return std::to_string(bytes) + " bytes";
  }
  auto amount = static_cast<double>(bytes) / 1024;
  const char* unit = "KMG";
  for (; amount >= 1024 && unit[1] != '\0'; ++unit) {
    amount /= 1024;
  }
  std::ostringstream text;
  text << std::fixed << std::setprecision(2) << amount << ' ' << *unit << "iB";
  return text.str();
}

}  // namespace npu::core::memory
