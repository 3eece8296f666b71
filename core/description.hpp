#pragma once

#include <string>
#include <vector>

#include "core/entry.hpp"

namespace stillframe {

/// One entry of the live state. Its chunks are the boxes that this rank holds. Counted through the
/// whole description, chunk i is backed by live tensor i.
struct Described {
  Entry entry;
  /// The name whose writer also writes this entry: optimizer state follows its parameter, so state
  /// that appears later needs no new agreement between ranks.
  std::string anchor;
  bool frozen = false;
  /// Nothing but an optimizer's step is expected to write it.
  bool fenceable = false;
  /// Replicas are taken to be equal without proof, as DCP takes them.
  bool unchecked = false;
};

using Description = std::vector<Described>;

}  // namespace stillframe
