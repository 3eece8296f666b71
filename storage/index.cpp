#include "storage/index.hpp"

#include "storage/codec.hpp"

namespace stillframe {
namespace {

struct StoredIndex {
  std::string_view tensors;
  std::string_view values;
  std::vector<std::vector<Hash>> block_hashes;
  STILLFRAME_FIELDS(tensors, values, block_hashes)
};

bool lies_in_its_file(const Plan& plan, const Entry& entry, const Chunk& chunk) {
  if (chunk.file < 0 || chunk.file >= std::ssize(plan.file_bytes)) return false;
  const uint64_t file_bytes = plan.file_bytes[chunk.file];
  return chunk.offset % entry.item_bytes == 0 && kBlockBytes % entry.item_bytes == 0 && chunk.offset <= file_bytes &&
         entry.bytes_of(chunk.box) <= file_bytes - chunk.offset;
}

void check_hash_counts(const std::vector<uint64_t>& file_bytes, const std::vector<std::vector<Hash>>& block_hashes,
                       const std::string& where) {
  const auto covers = [](uint64_t bytes, const std::vector<Hash>& hashes) {
    return bytes > 0 && hashes.size() == ((bytes - 1) / kBlockBytes) + 1;
  };
  if (!std::ranges::equal(file_bytes, block_hashes, covers)) throw Damage(where, " lacks a hash for every block");
}

SharedPlan share(Plan plan, std::string bytes) {
  const Hash hash = hash_of(bytes);
  return std::make_shared<const EncodedPlan>(EncodedPlan{std::move(plan), std::move(bytes), hash});
}

}  // namespace

// Chunks that overlapped in a file would let a small file ask for any amount of memory.
void validate(const Plan& plan, const std::string& where) {
  std::vector<uint64_t> unclaimed = plan.file_bytes;
  for (const Entry& entry : plan.entries) {
    validate(entry);
    for (const Chunk& chunk : entry.chunks) {
      if (!chunk.written()) continue;
      if (!lies_in_its_file(plan, entry, chunk) || entry.bytes_of(chunk.box) > unclaimed[chunk.file]) {
        throw Damage(where, " places '", entry.name, "' outside its file");
      }
      unclaimed[chunk.file] -= entry.bytes_of(chunk.box);
    }
  }
}

SharedPlan encode_plan(Plan plan) {
  constexpr uint64_t kMaxPlanBytes = kMaxIndexBytes / 4;
  std::string bytes = encode(plan);
  if (bytes.size() > kMaxPlanBytes) {
    throw Error("the names and shapes of ", plan.entries.size(), " entries take ", format_bytes(bytes.size()),
                ", over the limit of ", format_bytes(kMaxPlanBytes), " for one rank");
  }
  return share(std::move(plan), std::move(bytes));
}

SharedPlan decode_plan(std::string bytes, const std::string& where) {
  auto plan = decode<Plan>(bytes, where);
  validate(plan, where);
  return share(std::move(plan), std::move(bytes));
}

std::vector<uint64_t> RankIndex::file_bytes() const {
  std::vector<uint64_t> sizes = tensors->plan.file_bytes;
  sizes.insert(sizes.end(), values->plan.file_bytes.begin(), values->plan.file_bytes.end());
  return sizes;
}

std::string encode_index(const RankIndex& index) {
  return encode(StoredIndex{index.tensors->bytes, index.values->bytes, index.block_hashes});
}

RankIndex decode_index(std::string_view bytes, const std::string& where) {
  auto stored = decode<StoredIndex>(bytes, where);
  RankIndex index{decode_plan(std::string(stored.tensors), where), decode_plan(std::string(stored.values), where),
                  std::move(stored.block_hashes)};
  check_hash_counts(index.file_bytes(), index.block_hashes, where);
  return index;
}

RankIndex read_index(const Store& store, const std::string& path, const std::string& hash) {
  const std::string bytes = store.read_all(path, kMaxIndexBytes);
  if (hash_of(bytes).hex() != hash) throw Damage(store.locate(path), " does not match its hash");
  return decode_index(bytes, store.locate(path));
}

std::string encode_receipt(const Receipt& receipt) { return encode(receipt); }

Receipt read_receipt(const Store& store, const std::string& path) {
  return decode<Receipt>(store.read_all(path, kMaxIndexBytes), store.locate(path));
}

IndexSummary summarise(const RankIndex& index, std::string_view encoded) {
  const std::string hashes = encode(index.block_hashes);
  return {hash_of(encoded).hex(), index.file_bytes(), index.tensors->plan.file_bytes.size(),
          encoded.size() - hashes.size(), hash_of(hashes)};
}

std::vector<DataFile> data_files(const std::string& save_id, size_t rank, const std::vector<uint64_t>& file_bytes,
                                 std::vector<std::vector<Hash>> block_hashes) {
  std::vector<DataFile> files(file_bytes.size());
  for (size_t i = 0; i < files.size(); ++i)
    files[i] = {data_name(save_id, rank, i), file_bytes[i], std::move(block_hashes[i])};
  return files;
}

std::vector<DataFile> read_data_files(const Store& store, const std::string& folder, const std::string& save_id,
                                      size_t rank, const IndexSummary& index) {
  const std::string path = join(folder, index_name(save_id, rank));
  const std::string where = store.locate(path);
  Scratch scratch;
  const auto reader = store.open(path, FileKind::checkpoint);
  const Bytes bytes = reader->read(index.hashes_offset, kMaxIndexBytes, scratch);
  if (hash_of(bytes) != index.hashes_hash) throw Damage(where, " does not match its hash");
  auto hashes = decode<std::vector<std::vector<Hash>>>({bytes.data(), bytes.size()}, where);
  check_hash_counts(index.file_bytes, hashes, where);
  return data_files(save_id, rank, index.file_bytes, std::move(hashes));
}

std::vector<uint64_t> wrong_blocks(const DataFile& file, uint64_t offset, Bytes data) {
  std::vector<uint64_t> wrong;
  for (uint64_t at = 0; !file.block_hashes.empty() && at < data.size(); at += kBlockBytes) {
    const Bytes block = data.subspan(at, std::min(kBlockBytes, data.size() - at));
    if (hash_of(block) != file.block_hashes[(offset + at) / kBlockBytes]) wrong.push_back(offset + at);
  }
  return wrong;
}

std::string index_name(const std::string& save_id, size_t rank) { return concat(save_id, "-rank", rank, ".index"); }

std::string data_name(const std::string& save_id, size_t rank, size_t file) {
  return concat(save_id, "-rank", rank, "-", file, ".distcp");
}

bool is_rank_file(std::string_view name) {
  return name.find("-rank") != std::string_view::npos && (name.ends_with(".index") || name.ends_with(".distcp"));
}

}  // namespace stillframe
