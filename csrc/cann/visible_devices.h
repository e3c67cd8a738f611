// How CANN reads ASCEND_RT_VISIBLE_DEVICES.
#pragma once

#include <cctype>
#include <cstdlib>
#include <numeric>
#include <vector>

namespace npu::cann {

inline constexpr int kMaxDevices = 32;

// The physical ids that the process sees, out of `installed`. Reading stops silently at a stray
// character or an absent id, and ids out of ascending order hide every device.
inline std::vector<int> visible_devices(int installed) {
  const char* cursor = std::getenv("ASCEND_RT_VISIBLE_DEVICES");
  std::vector<int> ids;
  if (cursor == nullptr) {
    ids.resize(installed);
    std::iota(ids.begin(), ids.end(), 0);
    return ids;
  }
  while (std::isdigit(static_cast<unsigned char>(*cursor)) != 0) {
    char* end = nullptr;
    const long id = std::strtol(cursor, &end, 10);
    if (id >= installed) {
      break;
    }
    if (!ids.empty() && id <= ids.back()) {
      return {};
    }
    ids.push_back(static_cast<int>(id));
    if (*end != ',') {
      break;
    }
    cursor = end + 1;
  }
  return ids;
}

}  // namespace npu::cann
