// Stands in for CANN's operator library during a dry run. Outside one, torch_npu still gets only
// what the simulator has.
#pragma once

namespace npu::dry_run {

// The argument is any address within torch_npu's library.
void install_stubs(const void* torch_npu);

// Drops what this thread's dry run has kept about its tensors.
void forget_tensors();

}  // namespace npu::dry_run
