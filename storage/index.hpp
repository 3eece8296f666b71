#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/catalog.hpp"
#include "core/history.hpp"
#include "storage/hash.hpp"
#include "storage/store.hpp"

namespace stillframe {

/// Data files are hashed in blocks of this size; the last may be shorter.
constexpr uint64_t kBlockBytes = kMiB;
constexpr uint64_t kMaxIndexBytes = 256 * kMiB;

/// A plan with its serialised form, so that one that does not change is encoded and hashed once.
struct EncodedPlan {
  Plan plan;
  std::string bytes;
  Hash hash;
};
using SharedPlan = std::shared_ptr<const EncodedPlan>;

SharedPlan encode_plan(Plan plan);
/// Throws Damage, which names `where`, unless the plan is well formed.
SharedPlan decode_plan(std::string bytes, const std::string& where);

/// One rank's part of a checkpoint. Its files are those of `tensors`, then those of `values`.
struct RankIndex {
  SharedPlan tensors;
  SharedPlan values;
  std::vector<std::vector<Hash>> block_hashes;

  std::vector<uint64_t> file_bytes() const;
};

std::string encode_index(const RankIndex& index);
RankIndex decode_index(std::string_view bytes, const std::string& where);
RankIndex read_index(const Store& store, const std::string& path, const std::string& hash);

/// A rank's word that its files are synced.
struct Receipt {
  SaveInfo save;
  std::string index_hash;
  /// The committer opens the index only for a tensor plan that it has not seen.
  Hash tensor_plan;
  std::string value_plan;
  std::vector<uint64_t> tensor_fingerprints;
  std::vector<uint64_t> value_fingerprints;
  STILLFRAME_FIELDS(save, index_hash, tensor_plan, value_plan, tensor_fingerprints, value_fingerprints)
};

std::string encode_receipt(const Receipt& receipt);
Receipt read_receipt(const Store& store, const std::string& path);

struct DataFile {
  std::string name;
  uint64_t bytes = 0;
  /// Empty for a file that DCP wrote.
  std::vector<Hash> block_hashes;
};

struct Contents {
  Catalog catalog;
  /// What the catalog's file numbers refer to.
  std::vector<DataFile> files;
};

/// Merges the ranks' indexes. With their receipts, it also compares replicas.
Contents merge_indexes(const std::string& save_id, const std::vector<RankIndex>& indexes,
                       const std::vector<Receipt>& receipts = {});

std::string index_name(const std::string& save_id, size_t rank);
std::string data_name(const std::string& save_id, size_t rank, size_t file);
/// Whether `index_name` or `data_name` could have made this name.
bool is_rank_file(std::string_view name);

}  // namespace stillframe
