#pragma once

#include <string>
#include <vector>

#include "core/catalog.hpp"

namespace stillframe {

inline const std::string kDcpMetadataName = ".metadata";

/// DCP's index over the catalog's chunks, whose file numbers index `file_names`.
std::string dcp_metadata(const Catalog& catalog, const std::vector<std::string>& file_names);

}  // namespace stillframe
