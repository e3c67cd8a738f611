#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "cann/acl.h"
#include "cann/hccl.h"

namespace npu::sim {

using namespace cann;  // NOLINT(google-build-using-namespace): the simulator implements that ABI

// Why a call or a queued task is refused. It becomes a status code at the C boundary.
class Failure : public std::runtime_error {
 public:
  Failure(int code, const std::string& message) : std::runtime_error(message), code_(code) {}
  int code() const { return code_; }

 private:
  int code_;
};

template <typename... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

template <typename... Parts>
[[noreturn]] void fail(int code, const Parts&... parts) {
  throw Failure(code, text(parts...));
}

inline void require_pointer(const void* pointer, const char* name, int code = kInvalidParam) {
  if (pointer == nullptr) {
    fail(code, name, " is NULL");
  }
}

}  // namespace npu::sim
