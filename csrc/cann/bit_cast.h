#pragma once

#include <cstring>
#include <type_traits>

namespace npu {

// std::bit_cast, which GCC 10 lacks. That is the compiler of openEuler 22.03.
template <typename To, typename From>
  requires(sizeof(To) == sizeof(From) && std::is_trivially_copyable_v<From>)
To bit_cast(const From& from) {
  To to;
  std::memcpy(&to, &from, sizeof(To));
  return to;
}

}  // namespace npu
