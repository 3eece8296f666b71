#pragma once

#include <map>

#include "core/history.hpp"
#include "storage/store.hpp"

namespace stillframe {

constexpr int kFormatVersion = 2;
inline const std::string kManifestName = "manifest.json";

struct Manifest {
  Commit commit;
  /// Seconds since 1970.
  int64_t time = 0;
  /// The size of all data files.
  uint64_t bytes = 0;
  size_t world_size = 1;
  /// The hashes of DCP's metadata and of attachments, by name.
  std::map<std::string, std::string> files;
  /// Version 1 has no roster, and lists the hash of each rank's index here.
  std::vector<std::string> indexes;

  bool has_roster() const { return indexes.empty(); }
};

std::string render_manifest(const Manifest& manifest);
/// Throws Damage, which names `where`, or Error if a later release wrote it.
Manifest parse_manifest(std::string_view text, const std::string& where);
Manifest read_manifest(const Store& store, const std::string& folder);

}  // namespace stillframe
