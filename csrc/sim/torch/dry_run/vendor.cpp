// Most of a file's compile time is torch's headers, so the files that need ATen are built as one.
// NOLINTBEGIN(bugprone-suspicious-include)
// clang-format off
#include "sim/torch/dry_run/hooks.cpp"  // It includes Python.h, which must come first.
#include "sim/torch/dry_run/front_end.cpp"
// clang-format on
// NOLINTEND(bugprone-suspicious-include)
