#include "storage/contents.hpp"

#include "core/parallel.hpp"
#include "storage/codec.hpp"
#include "storage/roster.hpp"

namespace stillframe {
namespace {

constexpr size_t kIndexesAtOnce = 64;

/// Numbers the files that one rank's chunks lie in, its own first.
class FileTable {
 public:
  FileTable(std::vector<DataFile> own, size_t tensor_files) : files_(std::move(own)), tensor_files_(tensor_files) {}

  /// Points the chunks of one of the rank's plans at the table.
  void resolve(std::vector<Entry>& entries, const std::vector<Place>& places, bool values, const std::string& where) {
    auto place = places.begin();
    for (Entry& entry : entries) {
      for (Chunk& chunk : entry.chunks) {
        if (chunk.written()) {
          chunk.file += static_cast<int32_t>(values ? tensor_files_ : 0);
          continue;
        }
        if (place == places.end() || place->rank < 0 || place->file < 0) throw Damage(where, " is malformed");
        const auto [found, added] = wanted_[place->rank].try_emplace({values, place->file}, files_.size());
        if (added) files_.emplace_back();
        chunk.file = static_cast<int32_t>(found->second);
        chunk.offset = (place++)->offset;
      }
    }
  }

  std::vector<DataFile> finish(const Store& store, const std::string& folder, const Roster& roster) && {
    const std::vector<std::pair<int32_t, Wanted>> writers(wanted_.begin(), wanted_.end());
    run_in_parallel(writers.size(), store.pace().threads, [&](size_t i, size_t) {
      const RankRecord record = roster.record(writers[i].first);
      const std::vector<DataFile> files = read_data_files(store, folder, record.save_id, record.rank, record.index);
      for (const auto& [file, number] : writers[i].second) {
        const uint64_t position = file.second + (file.first ? record.index.tensor_files : 0);
        if (position >= files.size()) throw Damage(roster.where(), " is malformed");
        files_[number] = files[position];
      }
    });
    return std::move(files_);
  }

 private:
  /// From whether it holds values, and its number in that plan, to its number here.
  using Wanted = std::map<std::pair<bool, int32_t>, size_t>;

  std::vector<DataFile> files_;
  size_t tensor_files_;
  std::map<int32_t, Wanted> wanted_;
};

std::vector<Entry> with_shared_names(std::vector<Entry> own, const SharedNames& names, const std::string& where) {
  std::vector<Entry> entries;
  std::unordered_map<std::string, size_t> positions;
  for (const std::string* encoded : {&names.tensors, &names.values}) {
    for (Entry& entry : decode<Plan>(*encoded, where).entries) {
      entry.chunks.clear();
      validate(entry);
      if (positions.emplace(entry.name, entries.size()).second) entries.push_back(std::move(entry));
    }
  }
  for (Entry& entry : own) {
    const auto [found, added] = positions.try_emplace(entry.name, entries.size());
    if (added) {
      entries.push_back(std::move(entry));
      continue;
    }
    // A name that is an alias on this rank may have bytes of its own on another.
    Entry& shared = entries[found->second];
    if (entry.sharing != Sharing::replicated || entry.alias_of == shared.alias_of) shared = std::move(entry);
  }
  return entries;
}

}  // namespace

Contents merge_indexes(const std::string& save_id, size_t ranks, size_t threads,
                       const std::function<RankIndex(size_t)>& index_of, const std::string& passed_over) {
  Contents contents;
  CatalogBuilder builder(passed_over);
  for (size_t first = 0; first < ranks; first += kIndexesAtOnce) {
    std::vector<RankIndex> indexes(std::min(kIndexesAtOnce, ranks - first));
    run_in_parallel(indexes.size(), threads, [&](size_t i, size_t) { indexes[i] = index_of(first + i); });
    for (auto rank = static_cast<int>(first); RankIndex& index : indexes) {
      const auto first_file = static_cast<int32_t>(contents.files.size());
      builder.add(rank, index.tensors->plan, first_file);
      builder.add(rank, index.values->plan, first_file + static_cast<int32_t>(index.tensors->plan.file_bytes.size()));
      std::ranges::move(data_files(save_id, rank++, index.file_bytes(), std::move(index.block_hashes)),
                        std::back_inserter(contents.files));
    }
  }
  contents.catalog = builder.finish();
  return contents;
}

Contents read_all_ranks(const Store& store, const std::string& folder, const Manifest& manifest,
                        const std::string& passed_over) {
  const std::string id = manifest.commit.save_id();
  std::optional<Roster> roster;
  if (manifest.has_roster()) {
    roster.emplace(store, folder, id).read_ahead();
    roster->names();  // Damage anywhere in it counts, whoever reads it.
  }
  const auto index_of = [&](size_t rank) {
    return read_index(store, join(folder, index_name(id, rank)),
                      roster ? roster->record(rank).index.hash : manifest.indexes[rank]);
  };
  return merge_indexes(id, manifest.world_size, store.pace().threads, index_of, passed_over);
}

Contents read_one_rank(const Store& store, const std::string& folder, const Manifest& manifest, size_t rank) {
  const std::string id = manifest.commit.save_id();
  const Roster roster(store, folder, id);
  const RankRecord record = roster.record(rank);
  RankIndex index = read_index(store, join(folder, index_name(id, rank)), record.index.hash);
  FileTable table(data_files(id, rank, index.file_bytes(), std::move(index.block_hashes)),
                  index.tensors->plan.file_bytes.size());

  Plan held{index.tensors->plan.entries, {}};
  std::vector<Entry> values = index.values->plan.entries;
  table.resolve(held.entries, decode<std::vector<Place>>(record.tensor_places, roster.where()), false, roster.where());
  table.resolve(values, decode<std::vector<Place>>(record.value_places, roster.where()), true, roster.where());
  std::ranges::move(values, std::back_inserter(held.entries));

  Contents contents{.files = std::move(table).finish(store, folder, roster)};
  for (const DataFile& file : contents.files) held.file_bytes.push_back(file.bytes);
  validate(held, roster.where());
  contents.catalog = Catalog(with_shared_names(std::move(held.entries), roster.names(), roster.where()));
  return contents;
}

}  // namespace stillframe
