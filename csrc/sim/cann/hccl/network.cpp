#include "sim/cann/hccl/network.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <sstream>
#include <string_view>
#include <system_error>
#include <tuple>
#include <utility>
#include <vector>

namespace npu::sim::hccl {
namespace {

constexpr int kHcclNotFound = 6;  // HCCL_E_NOT_FOUND
// HCCL tries for the whole of its connect timeout. The simulator gives the same answer sooner.
constexpr int kConnectMilliseconds = 8000;

std::string variable_text(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

const sockaddr* address_of(const Endpoint& endpoint) {
  return reinterpret_cast<const sockaddr*>(&endpoint.address);
}

socklen_t length_of(int family) {
  return family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
}

// Returns the IP address in its one spelling, without its port and its zone.
std::string numeric(const sockaddr* address) {
  std::array<char, NI_MAXHOST> name{};
  getnameinfo(address, length_of(address->sa_family), name.data(), name.size(), nullptr, 0,
              NI_NUMERICHOST);
  return {name.data(), std::strcspn(name.data(), "%")};
}

// Returns the same spelling for an address that a user wrote, or nothing if it is no address.
std::string numeric(const std::string& written) {
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST;
  addrinfo* parsed = nullptr;
  if (getaddrinfo(written.c_str(), nullptr, &hints, &parsed) != 0) {
    return "";
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(parsed, freeaddrinfo);
  return numeric(parsed->ai_addr);
}

std::string describe_endpoint(const Endpoint& endpoint) {
  return text(endpoint.interface.data(), " (", numeric(address_of(endpoint)), ")");
}

std::vector<Endpoint> host_endpoints() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) {
    return {};
  }
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<Endpoint> endpoints;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr == nullptr ? AF_UNSPEC : entry->ifa_addr->sa_family;
    if (family == AF_INET || family == AF_INET6) {
      Endpoint& endpoint = endpoints.emplace_back();
      std::string_view(entry->ifa_name).copy(endpoint.interface.data(), IFNAMSIZ - 1);
      std::memcpy(&endpoint.address, entry->ifa_addr, length_of(family));
    }
  }
  return endpoints;
}

// HCCL's pattern lists prefixes, or whole names after "=". A "^" before either negates it.
// HCCL compares a whole name only as far as the interface's own goes, so "=eth10" fits eth1 too.
bool matches_pattern(std::string_view interface, std::string_view pattern) {
  const bool is_negated = pattern.starts_with('^');
  pattern.remove_prefix(is_negated ? 1 : 0);
  const bool is_exact = pattern.starts_with('=');
  pattern.remove_prefix(is_exact ? 1 : 0);
  std::istringstream names{std::string(pattern)};
  for (std::string name; std::getline(names, name, ',');) {
    if (is_exact ? name.starts_with(interface) : interface.starts_with(name)) {
      return !is_negated;
    }
  }
  return is_negated;
}

using DefaultOrder = std::tuple<bool, bool, std::string_view>;

// Left alone, HCCL takes the first interface by name, but Docker's and then loopback come last.
DefaultOrder default_order(const Endpoint& endpoint) {
  const std::string_view name = endpoint.interface.data();
  return {name.starts_with("lo"), name.starts_with("docker"), name};
}

std::optional<Endpoint> pick_endpoint() {
  std::vector<Endpoint> endpoints = host_endpoints();
  bool by_default = false;
  if (const std::string address = variable_text("HCCL_IF_IP"); !address.empty()) {
    std::erase_if(endpoints, [wanted = numeric(address)](const Endpoint& endpoint) {
      return numeric(address_of(endpoint)) != wanted;
    });
  } else if (const std::string pattern = variable_text("HCCL_SOCKET_IFNAME"); !pattern.empty()) {
    std::erase_if(endpoints, [&](const Endpoint& endpoint) {
      return !matches_pattern(endpoint.interface.data(), pattern);
    });
  } else {
    by_default = true;
  }
  const int family = variable_text("HCCL_SOCKET_FAMILY") == "AF_INET6" ? AF_INET6 : AF_INET;
  const auto first = std::ranges::min_element(endpoints, {}, [&](const Endpoint& endpoint) {
    return std::pair(endpoint.address.ss_family != family,
                     by_default ? default_order(endpoint) : DefaultOrder());
  });
  return first == endpoints.end() ? std::nullopt : std::optional(*first);
}

int new_socket(const Endpoint& own) {
  return socket(own.address.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

// Connects from `own` to `root`, as HCCL does, and returns zero or the system's error number.
int connection_error(const Endpoint& own, const Endpoint& root) {
  const File connection(new_socket(own));
  const int descriptor = connection.descriptor();
  if (bind(descriptor, address_of(own), length_of(own.address.ss_family)) != 0) {
    return errno;
  }
  const int status = connect(descriptor, address_of(root), length_of(root.address.ss_family));
  if (status != 0 && errno != EINPROGRESS) {
    return errno;
  }
  pollfd watched{.fd = descriptor, .events = POLLOUT, .revents = 0};
  if (TEMP_FAILURE_RETRY(poll(&watched, 1, kConnectMilliseconds)) <= 0) {
    return ETIMEDOUT;
  }
  int error = 0;
  socklen_t size = sizeof error;
  getsockopt(descriptor, SOL_SOCKET, SO_ERROR, &error, &size);
  return error;
}

}  // namespace

uint64_t network_namespace() {
  struct stat status = {};
  return stat("/proc/self/ns/net", &status) == 0 ? status.st_ino : 0;
}

std::optional<Endpoint> picked_endpoint() {
  static std::mutex mutex;
  static std::optional<Endpoint> picked;
  const std::scoped_lock lock(mutex);
  if (!picked) {
    picked = pick_endpoint();
  }
  return picked;
}

Endpoint required_endpoint() {
  if (const std::optional<Endpoint> picked = picked_endpoint()) {
    return *picked;
  }
  for (const char* name : {"HCCL_IF_IP", "HCCL_SOCKET_IFNAME"}) {
    if (const std::string value = variable_text(name); !value.empty()) {
      fail(kHcclNotFound, name, "=", value, " fits no interface of its host");
    }
  }
  fail(kHcclNotFound, "a host has no interface with an address");
}

Listener::Listener(const Endpoint& own) : socket_(new_socket(own)), endpoint_(own) {
  const int descriptor = socket_.descriptor();
  socklen_t length = length_of(own.address.ss_family);
  // Nothing is accepted: the kernel completes a connection for each rank, and queues it.
  if (bind(descriptor, address_of(own), length) != 0 || listen(descriptor, kMaxRanks) != 0 ||
      getsockname(descriptor, reinterpret_cast<sockaddr*>(&endpoint_.address), &length) != 0) {
    const std::string reason = std::generic_category().message(errno);
    fail(kHcclUnavailable, "the root cannot listen on ", describe_endpoint(own), ": ", reason);
  }
}

void require_route(uint32_t rank, const Endpoint& own, const Endpoint& root) {
  if (const int error = connection_error(own, root)) {
    fail(kHcclTimeout, "rank ", rank, " uses ", describe_endpoint(own),
         ", which does not reach the root at ", describe_endpoint(root), ": ",
         std::generic_category().message(error),
         ". Set HCCL_SOCKET_IFNAME or HCCL_IF_IP to the network that joins the hosts");
  }
}

}  // namespace npu::sim::hccl
