// What the hooks need from a lane: torch_npu's front end, or the verdicts recorded from it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <string>

#include "sim/torch/dry_run/arguments.h"
#include "sim/torch/dry_run/trace.h"

namespace npu::dry_run {

// An operator at one dispatch key.
struct Site {
  c10::OperatorHandle op;
  c10::DispatchKey key;
  // What it had before the simulator registered its kernels.
  c10::KernelFunction theirs;
  // Whether that was the dispatcher's fallback.
  bool falls_back;

  // At the autograd key a call is checked whole, with its backward pass, since the simulator takes
  // it apart otherwise than torch_npu does.
  bool is_whole() const { return key == c10::DispatchKey::AutogradPrivateUse1; }
};

struct Prediction {
  Trace forward;
  Trace backward;
  // Whether it should stand for calls of every size.
  bool for_all_sizes = false;
};

// Each lane's library defines these three.
void prepare_lane();
void predict(const Site& site, Arguments arguments, Prediction& prediction);
// Serves a call that a dry run has made.
void run_dry(const Site& site, c10::DispatchKeySet keys, torch::jit::Stack* stack);

}  // namespace npu::dry_run
