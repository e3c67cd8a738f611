// Redirects calls that a loaded library makes, in this process's memory only.
#pragma once

#include <string_view>

namespace npu::dry_run {

// Writes to a table of function pointers that the loader has made read-only.
void overwrite(void** slot, void* function);

// Sends the calls that the library holding `inside` makes to an imported function elsewhere.
// Throws if it imports no such function.
void redirect_import(const void* inside, std::string_view name, void* replacement);

}  // namespace npu::dry_run
