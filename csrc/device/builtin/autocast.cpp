// Autocast with CUDA's policy for each operator, from which torch_npu's lists are derived.
#include <ATen/autocast_mode.h>

#include "device/builtin/operators.h"
#include "device/kernel/kernel.h"

namespace npu::device {
namespace {

void refuse_under_autocast(const c10::OperatorHandle& /*op*/, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK(
      false,
      "binary_cross_entropy and BCELoss are unsafe to autocast. Use "
      "binary_cross_entropy_with_logits or BCEWithLogitsLoss, or leave the autocast region.");
}

}  // namespace

void register_autocast() {
  using namespace at;  // NOLINT(google-build-using-namespace): torch's lists name its types bare
  new_library("_", c10::DispatchKey::AutocastPrivateUse1)
      .fallback(torch::CppFunction::makeFallthrough());
  // torch's macros register on a library named `m`.
  torch::Library& m = new_library("aten", c10::DispatchKey::AutocastPrivateUse1);
#define NPU_LOWER(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define NPU_FP32(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define NPU_FP32_RESULT(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define NPU_WIDEST(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)
  AT_FORALL_LOWER_PRECISION_FP(NPU_LOWER)
  AT_FORALL_FP32(NPU_FP32)
  AT_FORALL_FP32_SET_OPT_DTYPE(NPU_FP32_RESULT)
  AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(KERNEL_DIFFERENT_REDISPATCH_SIGNATURE_PRIVATEUSEONE)
  AT_FORALL_PROMOTE(NPU_WIDEST)
  m.impl("binary_cross_entropy",
         torch::CppFunction::makeFromBoxedFunction<refuse_under_autocast>());
}

}  // namespace npu::device
