// Most of a file's compile time is torch's headers, so the files that need ATen are built as one.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "sim/torch/builtin/allocators.cpp"
#include "sim/torch/builtin/generator.cpp"
#include "sim/torch/builtin/guard.cpp"
#include "sim/torch/builtin/lane.cpp"
#include "sim/torch/builtin/operators.cpp"
// NOLINTEND(bugprone-suspicious-include)
