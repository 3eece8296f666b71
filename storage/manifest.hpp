#pragma once

#include <string>
#include <vector>

#include "core/history.hpp"
#include "storage/store.hpp"

namespace stillframe {

constexpr int kFormatVersion = 1;
inline const std::string kManifestName = "manifest.json";

struct Manifest {
  Commit commit;
  /// Seconds since 1970.
  int64_t time = 0;
  /// The size of all data files.
  uint64_t bytes = 0;
  /// The hash of each rank's index. Their number is the world size.
  std::vector<std::string> indexes;

  std::string save_id() const { return commit.launch + "-" + std::to_string(commit.number); }
};

std::string render_manifest(const Manifest& manifest);
/// Throws Damage, which names `where`, or Error if a later release wrote it.
Manifest parse_manifest(std::string_view text, const std::string& where);
Manifest read_manifest(const Store& store, const std::string& folder);

}  // namespace stillframe
