#pragma once

#include "core/catalog.hpp"

namespace stillframe {

inline const std::string kDcpMetadataName = ".metadata";
/// It takes over 100 bytes a chunk, so above this it is made only on demand.
constexpr size_t kMaxChunksForDcpMetadata = 500'000;

/// A catalog, and the names that its file numbers stand for.
struct NamedFiles {
  const Catalog* catalog = nullptr;
  std::vector<std::string> file_names;
};

/// DCP's index over the catalogs' chunks.
std::string dcp_metadata(const std::vector<NamedFiles>& parts);

}  // namespace stillframe
