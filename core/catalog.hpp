#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/entry.hpp"

namespace stillframe {

/// One rank's plan as a part of a checkpoint.
struct Contribution {
  int rank = 0;
  const Plan* plan = nullptr;
  /// The checkpoint-wide number of the plan's first file.
  int32_t first_file = 0;
  /// One per fingerprinted chunk, or none once a commit has compared them.
  std::span<const uint64_t> fingerprints;
};

/// All entries of a checkpoint, each with written chunks that tile it exactly once.
class Catalog {
 public:
  /// Merges contributions given in rank order. Throws if ranks disagree or a part is missing.
  explicit Catalog(const std::vector<Contribution>& contributions);

  /// Where ranks may differ, these are the lowest rank's.
  const std::vector<Entry>& entries() const { return entries_; }
  /// The entry as `rank` saved it, or else as the lowest rank did. Null if there is none.
  const Entry* find(const std::string& name, int rank = -1) const;
  /// The entry that has the bytes: `entry` itself, unless it is an alias.
  const Entry& holder(const Entry& entry, int rank = -1) const;

 private:
  std::vector<Entry> entries_;
  std::unordered_map<std::string, size_t> by_name_;
  std::map<std::pair<size_t, int>, Entry> variants_;
};

}  // namespace stillframe
