#include "storage/reuse.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "core/parallel.hpp"
#include "storage/roster.hpp"
#include "storage/staging.hpp"

namespace stillframe {
namespace {

constexpr size_t kCandidates = 3;
constexpr size_t kHashThreads = 4;

struct Stored {
  std::string path;
  const DataFile* file = nullptr;
  uint64_t identity = 0;
};

}  // namespace

HashedFile::HashedFile(Bytes bytes) : bytes_(bytes), hashes_(round_up(bytes.size(), kBlockBytes) / kBlockBytes) {}

void HashedFile::hash_range(uint64_t offset, uint64_t bytes) {
  for (uint64_t at = offset; at < offset + bytes; at += kBlockBytes) {
    Hash& hash = hashes_[at / kBlockBytes];
    if (hash == Hash()) hash = hash_of(bytes_.subspan(at, std::min(kBlockBytes, bytes_.size() - at)));
  }
}

bool HashedFile::resembles(const DataFile& file) {
  const auto matches = [&](size_t block) {
    hash_range(block * kBlockBytes, 1);
    return hashes_[block] == file.block_hashes[block];
  };
  return file.bytes == bytes_.size() && matches(0) && matches(hashes_.size() / 2) && matches(hashes_.size() - 1);
}

bool HashedFile::equals(const DataFile& file) {
  if (!resembles(file)) return false;
  run_in_parallel(hashes_.size(), std::min(kHashThreads, hashes_.size() / 16),
                  [&](size_t block, size_t) { hash_range(block * kBlockBytes, 1); });
  return hashes_ == file.block_hashes;
}

void Reuse::begin(const SaveInfo& save) {
  save_ = save;
  candidates_.reset();
}

void Reuse::remember(std::vector<DataFile> files) {
  const std::string folder = target_folder(save_);
  surveyor_.forget(save_.step);
  std::erase_if(remembered_, [&](const Earlier& earlier) { return earlier.folder == folder; });
  remembered_.push_front({folder, save_.id(), std::move(files)});
  if (remembered_.size() > kCandidates) remembered_.pop_back();
}

bool Reuse::share(HashedFile& content, const std::string& path, bool likely) {
  const auto resembles = [&](const DataFile& file) { return content.resembles(file); };
  if (save_.standalone || (!likely && (remembered_.empty() || std::ranges::none_of(remembered_[0].files, resembles))))
    return false;
  if (!candidates_) candidates_ = save_.in_history() ? earlier_steps() : earlier_named();

  std::vector<Stored> copies;
  std::optional<uint64_t> neighbours_copy;
  for (const Earlier& earlier : *candidates_) {
    const auto file = std::ranges::find_if(earlier.files, [&](const DataFile& one) { return content.equals(one); });
    if (file == earlier.files.end()) continue;
    const std::string source = join(earlier.folder, file->name);
    const auto status = store_->status(source);
    if (!status || status->bytes != file->bytes) continue;
    // A server's copy inherits its source's damage, so there it is the sources that alternate.
    copies.push_back({source, &*file, status->identity != 0 ? status->identity : std::hash<std::string>()(source)});
    if (earlier.neighbour) neighbours_copy = copies.back().identity;
  }
  // With no second copy to fall back on, damage must not be handed on for ever.
  return std::ranges::any_of(copies, [&](const Stored& copy) {
    return (neighbours_copy ? copy.identity != neighbours_copy : is_whole(copy.path, *copy.file)) &&
           store_->share(copy.path, path);
  });
}

bool Reuse::is_whole(const std::string& path, const DataFile& file) const {
  const Pace pace = store_->pace();
  std::vector<Scratch> scratch(pace.threads);
  try {
    const auto reader = store_->open(path, FileKind::checkpoint);
    run_in_parallel(round_up(file.bytes, pace.read_bytes) / pace.read_bytes, pace.threads,
                    [&](size_t i, size_t worker) {
                      const uint64_t at = i * pace.read_bytes;
                      const Bytes data = reader->read(at, std::min(pace.read_bytes, file.bytes - at), scratch[worker]);
                      if (!wrong_blocks(file, at, data).empty()) throw Damage(path);
                    });
  } catch (const Error&) {
    return false;
  }
  return true;
}

std::vector<Reuse::Earlier> Reuse::earlier_steps() {
  History history = surveyor_.survey().history;
  std::ranges::reverse(history);
  const auto neighbour = newest_survivor(history, save_);
  std::vector<Earlier> found;
  for (const Commit& commit : history) {
    if (commit.set_aside) break;  // Older checkpoints may share the damaged copy.
    const bool is_neighbour = neighbour && neighbour->sequence == commit.sequence;
    if (found.size() >= kCandidates && !is_neighbour) continue;
    Earlier& earlier = found.emplace_back(Earlier{step_folder(commit.step), commit.save_id(), {}, is_neighbour});
    earlier.files = files_of(earlier);
  }
  return found;
}

// Their owner deletes these as it sees fit. If it has left only the last, it will not keep that either.
std::vector<Reuse::Earlier> Reuse::earlier_named() const {
  std::vector<Earlier> found;
  for (const Earlier& earlier : remembered_) {
    if (store_->status(join(earlier.folder, roster_name(earlier.save_id)))) found.push_back(earlier);
  }
  const auto stays = std::ranges::find_if(found, [&](const Earlier& earlier) { return earlier.folder != save_.name; });
  if (stays != found.end()) stays->neighbour = found.size() > 1 || remembered_.size() == 1;
  return found;
}

std::vector<DataFile> Reuse::files_of(const Earlier& earlier) const {
  const auto known = std::ranges::find(remembered_, earlier.save_id, &Earlier::save_id);
  if (known != remembered_.end()) return known->files;
  try {
    const RankRecord record = Roster(*store_, earlier.folder, earlier.save_id).record(rank_);
    return read_data_files(*store_, earlier.folder, earlier.save_id, rank_, record.index);
  } catch (const Damage&) {
    return {};  // It is being deleted, or fewer ranks wrote it.
  }
}

}  // namespace stillframe
