// torch_npu finds each aclnn function with dlsym, so answering that call serves every release with
// no list of names.
#include "sim/torch/dry_run/stubs.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdarg>
#include <cstdint>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "sim/torch/dry_run/patching.h"
#include "sim/torch/dry_run/trace.h"

namespace npu::dry_run {
namespace {

constexpr int kNotSupported = 207000;  // ACL_ERROR_RT_FEATURE_NOT_SUPPORT
constexpr std::string_view kFirstPhase = "GetWorkspaceSize";

struct Tensor {
  int dtype;
  std::vector<int64_t> sizes;
};

// By handle. A tensor is a list of one.
thread_local std::map<const void*, std::vector<Tensor>> handles;

using CreateTensor = void*(const int64_t*, uint64_t, int, const int64_t*, int64_t, int,
                           const int64_t*, uint64_t, void*);
using Destroy = int(const void*);
using TensorList = std::vector<const void*>;

template <typename Function>
Function* simulated(const char* name) {
  static void* const library = dlopen("libascendcl.so", RTLD_LAZY | RTLD_NOLOAD);
  return reinterpret_cast<Function*>(dlsym(library, name));
}

void* create_tensor(const int64_t* sizes, uint64_t rank, int dtype, const int64_t* strides,
                    int64_t offset, int format, const int64_t* storage_sizes, uint64_t storage_rank,
                    void* storage) {
  static auto* const create = simulated<CreateTensor>("aclCreateTensor");
  void* handle =
      create(sizes, rank, dtype, strides, offset, format, storage_sizes, storage_rank, storage);
  if (running != nullptr) {
    handles[handle] = {Tensor{dtype, {sizes, sizes + rank}}};
  }
  return handle;
}

void* create_tensor_list(const void* const* tensors, uint64_t count) {
  auto* list = new TensorList(tensors, tensors + count);
  if (running != nullptr) {
    std::vector<Tensor> members;
    for (const void* tensor : *list) {
      if (const auto found = handles.find(tensor); found != handles.end()) {
        members.insert(members.end(), found->second.begin(), found->second.end());
      }
    }
    handles[list] = std::move(members);
  }
  return list;
}

// A list owns its tensors.
int destroy_tensor_list(const TensorList* list) {
  static auto* const destroy = simulated<Destroy>("aclDestroyTensor");
  if (list != nullptr) {
    std::ranges::for_each(*list, destroy);
  }
  delete list;
  return 0;
}

// A result whose size depends on values keeps the size that torch_npu gave it, the largest.
int view_shape(const void* handle, int64_t** sizes, uint64_t* rank) {
  const auto found = handles.find(handle);
  if (running == nullptr || found == handles.end() || found->second.empty()) {
    return kNotSupported;
  }
  running->add("guessed");
  const std::vector<int64_t>& known = found->second.front().sizes;
  *rank = known.size();
  *sizes = new int64_t[known.size()];
  std::ranges::copy(known, *sizes);
  return 0;
}

// Both ABIs pass pointers and integers in order, and floats apart from them. No function takes a
// tensor later than this. What lies past a function's last argument is never believed: the table
// says which positions hold tensors.
using Words = std::array<void*, 32>;
// The simulator's own functions take no more than this.
using Simulated = int(void*, void*, void*, void*, void*, void*);

struct Function {
  std::string name;
  Simulated* simulated = nullptr;
};

// torch_npu 2.13 names about 900 functions, and a slot is taken only at a function's first use.
std::array<Function, 1280> functions;

// Each tensor is written as position:dtype:rank. CANN returns early for empty ones.
std::string describe(std::string_view name, const Words& words) {
  std::string text(name.substr(0, name.size() - kFirstPhase.size()));
  for (size_t position = 0; position < words.size(); ++position) {
    const auto found = handles.find(words[position]);
    if (found == handles.end()) {
      continue;
    }
    for (const Tensor& tensor : found->second) {
      const std::string word = " " + std::to_string(position) + ":" + std::to_string(tensor.dtype) +
                               ":" + std::to_string(tensor.sizes.size());
      if (std::ranges::count(tensor.sizes, 0) == 0 && !text.ends_with(word)) {
        text += word;
      }
    }
  }
  return text;
}

// torch_npu has zeroed the workspace size and the executor, so there is nothing to write.
[[gnu::noinline]] int serve(const Function& function, void* first, va_list rest) {
  Words words{first};
  std::generate(words.begin() + 1, words.end(), [&] { return va_arg(rest, void*); });
  if (running == nullptr) {
    return function.simulated == nullptr
               ? kNotSupported
               : function.simulated(words[0], words[1], words[2], words[3], words[4], words[5]);
  }
  if (function.name.ends_with(kFirstPhase)) {
    running->add("call", describe(function.name, words));
  }
  return 0;
}

template <size_t Slot>
int stub(void* first, ...) {
  va_list rest;
  va_start(rest, first);
  const int status = serve(functions[Slot], first, rest);
  va_end(rest);
  return status;
}

template <size_t... Slots>
constexpr auto make_stubs(std::index_sequence<Slots...> /*slots*/) {
  return std::array<int (*)(void*, ...), sizeof...(Slots)>{&stub<Slots>...};
}

int launch_nothing() { return running == nullptr ? kNotSupported : 0; }

void* stub_for(std::string_view name, void* simulated) {
  static constexpr auto kStubs = make_stubs(std::make_index_sequence<functions.size()>());
  static std::mutex mutex;
  if (simulated == nullptr && !name.ends_with(kFirstPhase)) {
    return reinterpret_cast<void*>(&launch_nothing);
  }
  const std::scoped_lock lock(mutex);
  for (size_t slot = 0; slot < functions.size(); ++slot) {
    if (functions[slot].name.empty()) {
      functions[slot] = {std::string(name), reinterpret_cast<Simulated*>(simulated)};
    }
    if (functions[slot].name == name) {
      return reinterpret_cast<void*>(kStubs[slot]);
    }
  }
  return simulated;
}

// torch_npu also calls the exceptions outside operators, and must not start to find them there.
bool is_operator(std::string_view name) {
  return (name.starts_with("aclnn") || name.starts_with("aclStft")) &&
         !name.starts_with("aclnnNpuFormatCast") && !name.starts_with("aclnnReselect") &&
         !name.starts_with("aclnnSilentCheck") && !name.starts_with("aclnnSleep");
}

void* find_symbol(void* library, const char* symbol) {
  const std::string_view name(symbol);
  if (name == "aclCreateTensor") {
    return reinterpret_cast<void*>(&create_tensor);
  }
  if (name == "aclCreateTensorList") {
    return reinterpret_cast<void*>(&create_tensor_list);
  }
  if (name == "aclDestroyTensorList") {
    return reinterpret_cast<void*>(&destroy_tensor_list);
  }
  if (name == "aclGetViewShape") {
    return reinterpret_cast<void*>(&view_shape);
  }
  void* found = dlsym(library, symbol);
  return is_operator(name) ? stub_for(name, found) : found;
}

// The first call that an operator of the graph engine makes. Later ones would start its compiler,
// which writes to the working directory.
void* describe_for_graph_engine(int dtype, int rank, const int64_t* sizes, int format) {
  if (running != nullptr) {
    stop_at("graph_engine");
  }
  static auto* const describe =
      simulated<void*(int, int, const int64_t*, int)>("aclCreateTensorDesc");
  return describe(dtype, rank, sizes, format);
}

// Some kernels copy past the dispatcher. The host reads zeros from tensors without memory.
int copy_nothing(void* to, size_t bytes, int kind) {
  constexpr int kToHost = 2;  // ACL_MEMCPY_DEVICE_TO_HOST
  if (kind == kToHost) {
    running->add("guessed");
    std::fill_n(static_cast<char*>(to), bytes, 0);
  }
  return 0;
}

int copy_now(void* to, size_t room, const void* from, size_t bytes, int kind) {
  static auto* const copy = simulated<decltype(copy_now)>("aclrtMemcpy");
  return running != nullptr ? copy_nothing(to, bytes, kind) : copy(to, room, from, bytes, kind);
}

int copy_later(void* to, size_t room, const void* from, size_t bytes, int kind, void* stream) {
  static auto* const copy = simulated<decltype(copy_later)>("aclrtMemcpyAsync");
  return running != nullptr ? copy_nothing(to, bytes, kind)
                            : copy(to, room, from, bytes, kind, stream);
}

}  // namespace

void install_stubs(const void* torch_npu) {
  redirect_import(torch_npu, "aclrtMemcpy", reinterpret_cast<void*>(&copy_now));
  redirect_import(torch_npu, "aclrtMemcpyAsync", reinterpret_cast<void*>(&copy_later));
  redirect_import(torch_npu, "aclCreateTensorDesc",
                  reinterpret_cast<void*>(&describe_for_graph_engine));
  redirect_import(torch_npu, "dlsym", reinterpret_cast<void*>(&find_symbol));
}

void forget_tensors() { handles.clear(); }

}  // namespace npu::dry_run
