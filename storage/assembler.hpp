#pragma once

#include "storage/manifest.hpp"
#include "storage/roster.hpp"

namespace stillframe {

/// Checks that the ranks' files add up to a checkpoint, and writes what describes the whole. While the
/// ranks' tensor plans stay the same, it reads and merges none of them again.
class Assembler {
 public:
  explicit Assembler(Store& store) : store_(&store) {}

  /// Writes the roster beside the ranks' files, and the manifest's `files` beside the receipts.
  Manifest assemble(const SaveInfo& save, SaveFigures& figures);

 private:
  struct Merged {
    Catalog catalog;
    bool has_chunks = true;
    std::string shared_names;
    std::vector<std::string> places;
    Replicas replicas;
    /// The rank and the number in its plan of each of the catalog's files.
    std::vector<std::pair<size_t, size_t>> files;
  };

  Merged merge(size_t ranks, const std::function<SharedPlan(size_t rank)>& plan_of) const;
  const Merged& merged_tensors(const SaveInfo& save, const std::vector<Receipt>& receipts);

  Store* store_;
  std::vector<Hash> tensor_plans_;
  Merged tensors_;
};

}  // namespace stillframe
