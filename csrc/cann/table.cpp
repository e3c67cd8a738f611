#include "cann/table.h"

#include <dlfcn.h>

#include <atomic>
#include <map>
#include <memory>
#include <mutex>

namespace npu::cann {
namespace {

struct Entry {
  void** slot;
  void* address;
  bool required;
};

struct Loaded {
  Table table;
  std::map<std::string, Entry> entries;
};

// Never destroyed: tensors are still being freed while the process exits.
std::atomic<Loaded*> loaded{nullptr};

Loaded& require_loaded() {
  Loaded* state = loaded.load(std::memory_order_acquire);
  if (state == nullptr) {
    throw Error(kUninitialized, "No CANN runtime has been loaded in this process.");
  }
  return *state;
}

void* open_library(const std::string& path) {
  return path.empty() ? nullptr : dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
}

template <typename Function>
void resolve(Loaded& state, void* library, const char* name, Function*& slot, bool required) {
  void* address = library == nullptr ? nullptr : dlsym(library, name);
  slot = reinterpret_cast<Function*>(address);
  state.entries[name] = {reinterpret_cast<void**>(&slot), address, required};
}

}  // namespace

void load(const Libraries& libraries) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (loaded != nullptr) {
    return;
  }
  void* acl = open_library(libraries.acl);
  if (acl == nullptr) {
    const char* reason = dlerror();
    throw Error(kUninitialized,
                "Cannot load " + libraries.acl + ": " + (reason == nullptr ? "" : reason));
  }
  void* hccl = open_library(libraries.hccl);

  auto state = std::make_unique<Loaded>();
#define NPU_REQUIRED(result, name, parameters) resolve(*state, acl, #name, state->table.name, true);
#define NPU_OPTIONAL(result, name, parameters) \
  resolve(*state, acl, #name, state->table.name, false);
#define NPU_HCCL(result, name, parameters) resolve(*state, hccl, #name, state->table.name, false);
  NPU_ACL_REQUIRED_FUNCTIONS(NPU_REQUIRED)
  NPU_ACL_OPTIONAL_FUNCTIONS(NPU_OPTIONAL)
  NPU_ACL_IPC_FUNCTIONS(NPU_OPTIONAL)
  NPU_OPTIONAL(, aclrtGetLogicDevIdByUserDevId, )
  NPU_HCCL_FUNCTIONS(NPU_HCCL)
  resolve(*state, open_library(libraries.driver), "drvGetDevNum", state->table.drvGetDevNum, false);

  for (const auto& [name, entry] : state->entries) {
    if (entry.required && entry.address == nullptr) {
      throw Error(kFeatureUnsupported, "This CANN is too old: " + libraries.acl + " has no " +
                                           name + ". Install a newer CANN toolkit.");
    }
  }
  loaded.store(state.release(), std::memory_order_release);
}

const Table& table() { return require_loaded().table; }

bool has(const std::string& function) {
  const auto& entries = require_loaded().entries;
  const auto found = entries.find(function);
  return found != entries.end() && *found->second.slot != nullptr;
}

void set_hidden(const std::string& function, bool hidden) {
  const auto& entries = require_loaded().entries;
  const auto found = entries.find(function);
  if (found == entries.end() || found->second.required) {
    throw std::invalid_argument(function + " is not an optional function of the CANN table");
  }
  *found->second.slot = hidden ? nullptr : found->second.address;
}

void throw_failed(const char* function, int code) {
  std::string message = std::string(function) + " failed with code " + std::to_string(code);
  if (const char* detail = table().aclGetRecentErrMsg(); detail != nullptr && *detail != '\0') {
    message += std::string(": ") + detail;
  }
  throw Error(code, message);
}

void throw_missing(const char* function) {
  throw Error(kRtNotSupported,
              std::string("This CANN has no ") + function + ". Install a newer CANN toolkit.");
}

}  // namespace npu::cann
