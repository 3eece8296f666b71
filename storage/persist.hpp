#pragma once

#include "storage/index.hpp"

namespace stillframe {

/// One rank's captured state. Its files lie end to end at `image`, with only the chunks filled in.
struct Snapshot {
  SaveInfo save;
  int rank = 0;
  SharedPlan tensors;
  SharedPlan values;
  std::vector<uint64_t> tensor_fingerprints;
  std::vector<uint64_t> value_fingerprints;
  char* image = nullptr;
};

std::string pending_folder(const std::string& save_id);
std::string receipt_name(size_t rank);
constexpr std::string_view kReceiptSuffix = ".receipt";

/// Writes the data files, the index, and last the receipt. Returns the size of the data files.
uint64_t persist(Store& store, const Snapshot& snapshot);

}  // namespace stillframe
