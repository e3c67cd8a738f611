#include "sim/cann/faults.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <limits>
#include <mutex>
#include <random>
#include <sstream>
#include <thread>
#include <utility>
#include <vector>

#include "sim/cann/failure.h"
#include "sim/cann/settings.h"

namespace npu::sim::faults {
namespace {

struct Rule {
  std::string function;
  uint64_t first = 0;
  uint64_t count = 0;
  int code = 0;
  int64_t delay_us = 0;
  uint64_t calls_seen = 0;

  bool hit_by(const char* called) {
    if (function != "*" && function != called) {
      return false;
    }
    ++calls_seen;
    return calls_seen >= first && (count == 0 || calls_seen - first < count);
  }
};

struct State {  // NOLINT(bugprone-random-generator-seed): set_jitter seeds it
  std::mutex mutex;
  std::vector<Rule> rules;
  uint64_t hits = 0;
  std::mt19937_64 random;
  std::atomic<bool> has_rules = false;
  std::atomic<int64_t> jitter_us = 0;
};

State& state() {
  static auto* instance = new State;
  return *instance;
}

thread_local Delay pending_delay{0};

bool is_exported(const std::string& function) {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&is_exported), &self);
  void* library = dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  if (library == nullptr) {
    return false;
  }
  const bool found = dlsym(library, function.c_str()) != nullptr;
  dlclose(library);
  return found && (function.starts_with("acl") || function.starts_with("Hccl"));
}

Rule parse_rule(const std::string& written) {
  std::string spaced = written;
  std::ranges::replace(spaced, ':', ' ');
  std::istringstream fields(spaced);
  Rule rule;
  fields >> rule.function >> rule.first >> rule.count >> rule.code >> rule.delay_us;
  if (fields.fail() || !fields.eof() || rule.first == 0 || rule.delay_us < 0) {
    fail(kInvalidParam, "the fault '", written, "' is not FUNCTION:NTH:COUNT:CODE:DELAY_US");
  }
  if (rule.function != "*" && !is_exported(rule.function)) {
    fail(kInvalidParam, "cannot inject a fault into ", rule.function,
         ": the simulator has no such ACL or HCCL function");
  }
  return rule;
}

}  // namespace

void set_rules(const std::string& rules) {
  std::vector<Rule> parsed;
  std::istringstream list(rules);
  for (std::string rule; std::getline(list, rule, ',');) {
    parsed.push_back(parse_rule(rule));
  }
  const std::scoped_lock lock(state().mutex);
  state().has_rules = !parsed.empty();
  state().rules = std::move(parsed);
  state().hits = 0;
}

void set_jitter(Delay longest, uint64_t seed) {
  const std::scoped_lock lock(state().mutex);
  state().jitter_us = longest.count();
  state().random.seed(seed);
}

void set_from_environment() {
  constexpr uint64_t kAny = std::numeric_limits<uint64_t>::max();
  const char* rules = std::getenv("NPU_SIM_FAULTS");
  set_rules(rules == nullptr ? "" : rules);
  set_jitter(Delay(environment_number("NPU_SIM_JITTER_US", 0, 0, kAny / 2)),
             environment_number("NPU_SIM_SEED", 0, 0, kAny));
}

uint64_t hits() {
  const std::scoped_lock lock(state().mutex);
  return state().hits;
}

uint64_t calls_seen(const std::string& function) {
  const std::scoped_lock lock(state().mutex);
  const auto rule = std::ranges::find(state().rules, function, &Rule::function);
  return rule == state().rules.end() ? 0 : rule->calls_seen;
}

CallScope::CallScope(const char* function) {
  if (!state().has_rules) {
    return;
  }
  int code = 0;
  Delay delay{0};
  {
    const std::scoped_lock lock(state().mutex);
    for (Rule& rule : state().rules) {
      if (rule.hit_by(function)) {
        ++state().hits;
        code = code == 0 ? rule.code : code;
        delay += Delay(rule.delay_us);
      }
    }
  }
  if (code != 0) {
    std::this_thread::sleep_for(delay);
    fail(code, "injected fault");
  }
  pending_delay = delay;
}

CallScope::~CallScope() { std::this_thread::sleep_for(std::exchange(pending_delay, Delay{0})); }

Delay take_task_delay() {
  Delay delay = std::exchange(pending_delay, Delay{0});
  if (const int64_t longest = state().jitter_us; longest > 0) {
    const std::scoped_lock lock(state().mutex);
    delay += Delay(std::uniform_int_distribution<int64_t>(0, longest)(state().random));
  }
  return delay;
}

}  // namespace npu::sim::faults
