#include "storage/persist.hpp"

#include "core/error.hpp"
#include "storage/dcp_item.hpp"
#include "storage/run_folder.hpp"

namespace stillframe {

std::string pending_folder(const std::string& save_id) { return join(kPendingFolder, save_id); }

std::string receipt_name(size_t rank) { return concat("rank", rank, kReceiptSuffix); }

uint64_t persist(Store& store, const Snapshot& snapshot) {
  frame_items(snapshot.tensors->plan, snapshot.image);
  frame_items(snapshot.values->plan, snapshot.image + snapshot.tensors->plan.total_bytes());
  const std::string id = snapshot.save.id();
  const std::string folder = pending_folder(id);
  store.make_folder(folder);

  RankIndex index{snapshot.tensors, snapshot.values, {}};
  uint64_t written = 0;
  for (const uint64_t bytes : index.file_bytes()) {
    const std::string path = join(folder, data_name(id, snapshot.rank, index.block_hashes.size()));
    std::vector<Hash>& hashes = index.block_hashes.emplace_back(round_up(bytes, kBlockBytes) / kBlockBytes);
    store.write_pages(path, {snapshot.image + written, bytes}, [&](uint64_t offset, Bytes part) {
      for (uint64_t at = 0; at < part.size(); at += kBlockBytes) {
        hashes[(offset + at) / kBlockBytes] = hash_of(part.subspan(at, std::min(kBlockBytes, part.size() - at)));
      }
    });
    written += bytes;
  }
  const std::string encoded = encode_index(index);
  store.write(join(folder, index_name(id, snapshot.rank)), encoded);
  store.sync_folder(folder);  // A receipt must never outlast the names that it vouches for.
  store.write_atomically(
      join(folder, receipt_name(snapshot.rank)),
      encode_receipt({snapshot.save, hash_of(encoded).hex(), snapshot.tensors->hash, snapshot.values->bytes,
                      snapshot.tensor_fingerprints, snapshot.value_fingerprints}));
  return written;
}

}  // namespace stillframe
