// Without torch_npu nothing can be run. Python looks the operator and its dtypes up in a record.
// NOLINTNEXTLINE(bugprone-suspicious-include): torch's headers are compiled once.
#include "sim/torch/dry_run/hooks.cpp"

namespace npu::dry_run {

void prepare_lane() {}

void predict(const Site& /*site*/, Arguments /*arguments*/, Prediction& prediction) {
  prediction.for_all_sizes = true;
}

void run_dry(const Site& site, c10::DispatchKeySet /*keys*/, torch::jit::Stack* /*stack*/) {
  TORCH_INTERNAL_ASSERT(false, "The built-in lane has no dry run of ", site.op.operator_name());
}

}  // namespace npu::dry_run
