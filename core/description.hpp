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
  /// Entries that may well stay unchanged together have a shelf number other than 0. A shelf gets files
  /// of its own, so that later checkpoints can share them.
  uint32_t shelf = 0;
  /// Its shelf is worth a file however small it is.
  bool frozen = false;
  /// Nothing but an optimizer's step is expected to write it.
  bool fenceable = false;
  /// Replicas are taken to be equal without proof, as DCP takes them.
  bool unchecked = false;
};

using Description = std::vector<Described>;

}  // namespace stillframe
