// Autocast with CUDA's policy for each operator, from which torch_npu's lists are derived.
#include <ATen/autocast_mode.h>

#include <string_view>

#include "sim/torch/builtin/operators.h"
#include "sim/torch/kernel/kernel.h"

namespace npu::device {
namespace {

void refuse_under_autocast(const c10::OperatorHandle& /*op*/, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK(
      false,
      "binary_cross_entropy and BCELoss are unsafe to autocast. Use "
      "binary_cross_entropy_with_logits or BCEWithLogitsLoss, or leave the autocast region.");
}

// Those on CUDA's lists that torch_npu's lack.
bool is_left_alone(std::string_view name) {
  return name.find("upsample_") != std::string_view::npos || name == "rms_norm" || name == "vdot" ||
         name == "linalg_vecdot";
}

}  // namespace

void register_autocast() {
  using namespace at;  // NOLINT(google-build-using-namespace): torch's lists name its types bare
  new_library("_", c10::DispatchKey::AutocastPrivateUse1)
      .fallback(torch::CppFunction::makeFallthrough());
  // torch's macros register on a library named `m`.
  torch::Library& m = new_library("aten", c10::DispatchKey::AutocastPrivateUse1);
#define NPU_CAST(POLICY, ...)                 \
  if (!is_left_alone(#__VA_ARGS__)) {         \
    KERNEL_PRIVATEUSEONE(__VA_ARGS__, POLICY) \
  }
#define NPU_LOWER(...) NPU_CAST(lower_precision_fp, __VA_ARGS__)
#define NPU_FP32(...) NPU_CAST(fp32, __VA_ARGS__)
#define NPU_FP32_RESULT(...) NPU_CAST(fp32_set_opt_dtype, __VA_ARGS__)
#define NPU_WIDEST(...) NPU_CAST(promote, __VA_ARGS__)
  AT_FORALL_LOWER_PRECISION_FP(NPU_LOWER)
  AT_FORALL_FP32(NPU_FP32)
  AT_FORALL_FP32_SET_OPT_DTYPE(NPU_FP32_RESULT)
  AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(KERNEL_DIFFERENT_REDISPATCH_SIGNATURE_PRIVATEUSEONE)
  AT_FORALL_PROMOTE(NPU_WIDEST)
  m.impl("binary_cross_entropy",
         torch::CppFunction::makeFromBoxedFunction<refuse_under_autocast>());
}

}  // namespace npu::device
