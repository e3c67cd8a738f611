#pragma once

#include <stdexcept>
#include <string>

#define NPU_API __attribute__((visibility("default")))

namespace npu::cann {

// A call into CANN failed, or could not be made.
class NPU_API Error : public std::runtime_error {
 public:
  Error(int code, const std::string& message) : std::runtime_error(message), code_(code) {}

  // An ACL or HCCL status. Decide by this, never by the text.
  int code() const { return code_; }

 private:
  int code_;
};

}  // namespace npu::cann
