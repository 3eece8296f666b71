#include "actors/host_memory.hpp"

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <string>

namespace stillframe {
namespace {

namespace fs = std::filesystem;

// The number after `key` in a file of "key number" lines, or with no key, the file's only number.
std::optional<uint64_t> number_in(const fs::path& path, std::string_view key = "") {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) file.ignore(256, '\n');
  uint64_t value = 0;
  return file >> value ? std::optional(value) : std::nullopt;
}

uint64_t left_in_group(const fs::path& group, bool version_2) {
  const auto limit = number_in(group / (version_2 ? "memory.max" : "memory.limit_in_bytes"));
  if (!limit) return std::numeric_limits<uint64_t>::max();
  const uint64_t used = number_in(group / (version_2 ? "memory.current" : "memory.usage_in_bytes")).value_or(0);
  const std::string prefix = version_2 ? "" : "total_";
  const uint64_t cache = number_in(group / "memory.stat", prefix + "inactive_file").value_or(0) +
                         number_in(group / "memory.stat", prefix + "active_file").value_or(0);
  return *limit - std::min(*limit, used - std::min(used, cache));
}

}  // namespace

uint64_t available_memory(const fs::path& root) {
  uint64_t least = number_in(root / "proc/meminfo", "MemAvailable:").value_or(uint64_t{1} << 50) * 1024;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controller, path;
       std::getline(groups, id, ':') && std::getline(groups, controller, ':') && std::getline(groups, path);) {
    if (!controller.empty() && controller != "memory") continue;
    for (fs::path group = fs::path(path).relative_path();; group = group.parent_path()) {
      least = std::min(least, left_in_group(root / "sys/fs/cgroup" / controller / group, controller.empty()));
      if (group.empty()) break;
    }
  }
  return least;
}

}  // namespace stillframe
