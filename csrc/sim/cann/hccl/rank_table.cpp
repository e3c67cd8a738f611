#include "sim/cann/hccl/rank_table.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <set>

#include "sim/cann/failure.h"
#include "sim/cann/hccl/json.h"

namespace npu::sim::hccl {
namespace {

uint32_t whole_number(const Json& value) {
  const char* end = value.scalar.data() + value.scalar.size();
  uint32_t number = 0;
  const auto result = std::from_chars(value.scalar.data(), end, number);
  if (result.ec != std::errc{} || result.ptr != end) {
    fail(kHcclBadParameter, "its ", value.key, " \"", value.scalar, "\" is not a whole number");
  }
  return number;
}

// Only the 950's layout may give a value as a number.
void require_quotes(const Json& value) {
  if (!value.is_string) {
    fail(kHcclBadParameter, "its ", value.key, " is not in quotes");
  }
}

RankTable::Entry entry_of(const Json& device, const std::string& server) {
  return {whole_number(device.at("rank_id")), whole_number(device.at("device_id")), server};
}

std::vector<RankTable::Entry> entries_by_server(const Json& table) {
  const std::vector<Json>& servers = table.at("server_list").children;
  const Json* count = table.find("server_count");
  if (count != nullptr) {
    require_quotes(*count);
  }
  if (count != nullptr && whole_number(*count) != servers.size()) {
    fail(kHcclBadParameter, "its server_count is ", count->scalar, ", but it lists ",
         servers.size());
  }
  std::vector<RankTable::Entry> entries;
  std::set<std::string> names;
  for (const Json& server : servers) {
    require_quotes(server.at("server_id"));
    const std::string& name = server.at("server_id").scalar;
    if (name.empty() || !names.insert(name).second) {
      fail(kHcclBadParameter, "its server_id \"", name, "\" is empty or repeated");
    }
    for (const Json& device : server.at("device").children) {
      require_quotes(device.at("rank_id"));
      require_quotes(device.at("device_id"));
      entries.push_back(entry_of(device, name));
    }
  }
  return entries;
}

std::vector<RankTable::Entry> entries_of(const Json& table, std::string_view path) {
  require_quotes(table.at("version"));
  const std::string& version = table.at("version").scalar;
  if (version == "2.0") {
    std::vector<RankTable::Entry> entries;
    for (const Json& device : table.at("rank_list").children) {
      entries.push_back(entry_of(device, ""));
    }
    return entries;
  }
  if (!path.ends_with(".json")) {
    fail(kHcclBadParameter, "its name does not end in .json");
  }
  if (version != "1.0" && version != "1.2") {
    fail(kHcclNotSupported, "its version is ", version, ", not 1.0, 1.2 or 2.0");
  }
  if (const std::string& status = table.at("status").scalar; status != "completed") {
    fail(kHcclUnavailable, "its status is \"", status, "\", not \"completed\"");
  }
  return entries_by_server(table);
}

}  // namespace

RankTable RankTable::read(const char* path) {
  try {
    const std::ifstream file(path);
    if (!file) {
      fail(kHcclBadParameter, "it cannot be read");
    }
    RankTable table{entries_of(Json::parse(text(file.rdbuf())), path)};
    std::ranges::sort(table.entries, {}, &Entry::rank);
    for (uint32_t rank = 0; rank < table.entries.size(); ++rank) {
      if (table.entries[rank].rank != rank) {
        fail(kHcclBadParameter, "its rank ids do not count from 0 without a gap or a repeat");
      }
    }
    return table;
  } catch (const Failure& failure) {
    fail(failure.code(), path, " is no rank table: ", failure.what());
  }
}

void RankTable::check(uint32_t rank, int device) const {
  if (rank >= entries.size()) {
    fail(kHcclBadParameter, "the rank table lists ", entries.size(), " ranks, so it has no rank ",
         rank);
  }
  if (entries[rank].device != static_cast<uint32_t>(device)) {
    fail(kHcclUnavailable, "the rank table puts rank ", rank, " on physical device ",
         entries[rank].device, ", but it uses device ", device);
  }
}

std::string RankTable::identity() const {
  // Jobs that are simulated side by side may have equal tables, but their masters' ports differ.
  const char* port = std::getenv("MASTER_PORT");
  std::string identity = port == nullptr ? "" : port;
  for (const Entry& entry : entries) {
    identity += text(' ', entry.server, '/', entry.device);
  }
  return identity;
}

}  // namespace npu::sim::hccl
