// Most of a file's compile time is torch's headers, so the files that need ATen are built as one.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "device/builtin/allocators.cpp"
#include "device/builtin/generator.cpp"
#include "device/builtin/guard.cpp"
#include "device/builtin/lane.cpp"
#include "device/builtin/operators.cpp"
// NOLINTEND(bugprone-suspicious-include)
