// Most of a file's compile time is torch's headers, so the files that need ATen are built as one.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "device/kernel/aliases.cpp"
#include "device/kernel/copy.cpp"
#include "device/kernel/entry.cpp"
#include "device/kernel/kernel.cpp"
// NOLINTEND(bugprone-suspicious-include)
