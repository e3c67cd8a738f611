// Reads JSON, for rank tables. The simulator links no library but the standard one.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace npu::sim::hccl {

struct Json {
  // Fails unless `source` is one JSON value.
  static Json parse(std::string_view source);

  // Returns the member of an object, or null if there is none of that name.
  const Json* find(std::string_view name) const;
  // Returns the member of an object, and fails if there is none of that name.
  const Json& at(std::string_view name) const;

  // The value's name in the object that holds it.
  std::string key;
  // A number or a literal as it was written, or a string's contents with their escapes left in.
  std::string scalar;
  bool is_string = false;
  // The items of an array, or the members of an object.
  std::vector<Json> children;
};

}  // namespace npu::sim::hccl
