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
/// Names that users did not choose start with this, and those that are one rank's own with the next.
constexpr std::string_view kReservedPrefix = "_stillframe.";
constexpr std::string_view kRankPrefix = "_stillframe.rank";

/// A plan with its serialised form, so that one that does not change is encoded and hashed once.
struct EncodedPlan {
  Plan plan;
  std::string bytes;
  Hash hash;
};
using SharedPlan = std::shared_ptr<const EncodedPlan>;

SharedPlan encode_plan(Plan plan);
/// Throws Damage, which names `where`, unless every chunk has bytes of its own in its file.
void validate(const Plan& plan, const std::string& where);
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

/// What others need to know of a rank's index without parsing it.
struct IndexSummary {
  std::string hash;
  std::vector<uint64_t> file_bytes;
  size_t tensor_files = 0;
  /// The index ends with its block hashes, from this byte on.
  uint64_t hashes_offset = 0;
  Hash hashes_hash;

  STILLFRAME_FIELDS(hash, file_bytes, tensor_files, hashes_offset, hashes_hash)
};

IndexSummary summarise(const RankIndex& index, std::string_view encoded);

/// A rank's word that its files are synced.
struct Receipt {
  SaveInfo save;
  IndexSummary index;
  /// The committer opens the index only for a tensor plan that it has not seen.
  Hash tensor_plan;
  std::string value_plan;
  std::vector<uint64_t> tensor_fingerprints;
  std::vector<uint64_t> value_fingerprints;
  uint64_t written_bytes = 0;
  double seconds = 0;

  STILLFRAME_FIELDS(save, index, tensor_plan, value_plan, tensor_fingerprints, value_fingerprints, written_bytes,
                    seconds)
};

std::string encode_receipt(const Receipt& receipt);
Receipt read_receipt(const Store& store, const std::string& path);

struct DataFile {
  std::string name;
  uint64_t bytes = 0;
  /// Empty for a file of another format.
  std::vector<Hash> block_hashes;
};

std::vector<DataFile> data_files(const std::string& save_id, size_t rank, const std::vector<uint64_t>& file_bytes,
                                 std::vector<std::vector<Hash>> block_hashes);
/// A rank's files, from the end of its index alone.
std::vector<DataFile> read_data_files(const Store& store, const std::string& folder, const std::string& save_id,
                                      size_t rank, const IndexSummary& index);
/// The offsets of the blocks that fail their hashes, of `data` that was read from a block's `offset`.
std::vector<uint64_t> wrong_blocks(const DataFile& file, uint64_t offset, Bytes data);

std::string index_name(const std::string& save_id, size_t rank);
std::string data_name(const std::string& save_id, size_t rank, size_t file);
/// Whether `index_name`, `data_name` or `roster_name` could have made this name.
bool is_rank_file(std::string_view name);

}  // namespace stillframe
