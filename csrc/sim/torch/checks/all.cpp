// Most of a file's compile time is torch's headers, so these are built as one.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "sim/torch/checks/checker.cpp"
#include "sim/torch/checks/history.cpp"
#include "sim/torch/checks/lines.cpp"
// NOLINTEND(bugprone-suspicious-include)
