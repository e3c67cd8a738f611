#include "core/memory/stacks.h"

#include "core/memory/arena.h"
#include "core/memory/sources.h"

namespace npu::core::memory {

Stack::Stack(Accounts& accounts, const Settings& settings) {
  push_source(accounts, settings.kind == Kind::kPlugin ? &settings.plugin : nullptr);
  if (settings.kind == Kind::kArena) {
    push<Arena>(accounts.device, top(), accounts.budget.limit / kGranule * kGranule,
                settings.headroom);
  }
  limited_ = &push<Limited>(top(), accounts.budget);
  if (settings.kind == Kind::kCaching) {
    caching_ = &push<Caching>(accounts.device, top(), accounts.statistics);
  }
}

Stack::Stack(Accounts& accounts, const Stack& main, const std::optional<Plugin>& plugin)
    : limited_(main.limited_) {
  if (plugin) {
    push_source(accounts, &*plugin);
    limited_ = &push<Limited>(top(), accounts.budget);
  }
  caching_ = &push<Caching>(accounts.device, *limited_, accounts.statistics);
}

void Stack::push_source(Accounts& accounts, const Plugin* plugin) {
  if (plugin == nullptr) {
    push<RuntimeSource>(accounts.device);
  } else {
    push<PluginSource>(accounts.device, *plugin, accounts.segments);
  }
  push<Traced>(top(), accounts.trace);
  push<Counted>(top(), accounts.statistics, accounts.segments);
}

std::vector<Extent> Stack::cached_segments() const {
  return caching_ == nullptr ? std::vector<Extent>{} : caching_->segments();
}

}  // namespace npu::core::memory
