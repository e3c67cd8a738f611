// Reads the arguments of a boxed call.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

namespace npu::dry_run {

using Arguments = c10::ArrayRef<c10::IValue>;

template <typename Visit>
void for_each_tensor(Arguments values, const Visit& visit) {
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) {
      visit(value.toTensor());
    } else if (value.isList()) {
      for_each_tensor(value.toListRef(), visit);
    }
  }
}

}  // namespace npu::dry_run
