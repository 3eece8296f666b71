#include "storage/checkpoint.hpp"

#include <algorithm>
#include <cstring>
#include <set>

#include "core/error.hpp"
#include "core/parallel.hpp"
#include "storage/dcp_metadata.hpp"

namespace stillframe {
namespace {

constexpr uint64_t kWindowBytes = 4 * kBlockBytes;
constexpr size_t kReadThreads = 4;
constexpr size_t kMaxOpenFiles = 64;
constexpr uint64_t kMaxDcpMetadataBytes = 2 * kGiB;
constexpr uint64_t kLargestItemBytes = 16;

class ValueBytes final : public Destination {
 public:
  explicit ValueBytes(std::vector<ArchivedValue>& values) : values_(&values) {}

  void write(size_t target, const Box& box, const HostView& from) override {
    std::memcpy((*values_)[target].pickle.data() + box.offset[0], from.data, box.size[0]);
  }

 private:
  std::vector<ArchivedValue>* values_;
};

}  // namespace

/// The blocks of one stretch of a file that some reads need.
struct Checkpoint::Window {
  int32_t file = 0;
  uint64_t begin = UINT64_MAX;
  uint64_t end = 0;
  std::vector<const Read*> reads;
};

Checkpoint::Checkpoint(std::shared_ptr<const Store> store, std::string folder, const ItemBytesOf& item_bytes_of)
    : store_(std::move(store)), folder_(std::move(folder)) {
  const std::vector<std::string> names = store_->list(folder_);
  // A lost manifest must not turn our checkpoint into DCP's, which would be read without hashes.
  const bool ours =
      std::ranges::any_of(names, [](const std::string& name) { return name == kManifestName || is_rank_file(name); });
  if (!ours && std::ranges::find(names, kDcpMetadataName) == names.end())
    throw Error("there is no checkpoint at ", store_->locate(folder_));
  ours ? open_own(item_bytes_of) : open_dcp(item_bytes_of);
  for (const DataFile& file : contents_->files) check_size(file);
}

void Checkpoint::open_own(const ItemBytesOf& item_bytes_of) {
  const Manifest& manifest = manifest_.emplace(read_manifest(*store_, folder_));
  std::vector<RankIndex> indexes(manifest.indexes.size());
  run_in_parallel(indexes.size(), std::min(indexes.size() / 4, kReadThreads), [&](size_t rank, size_t) {
    indexes[rank] = read_index(*store_, join(folder_, index_name(manifest.save_id(), rank)), manifest.indexes[rank]);
  });
  contents_ = std::make_unique<Contents>(merge_indexes(manifest.save_id(), indexes));
  for (const Entry& entry : catalog().entries()) {
    if (entry.is_value() || item_bytes_of(entry.dtype) == entry.item_bytes) continue;
    throw Error("'", entry.name, "' has the dtype ", entry.dtype, " of ", entry.item_bytes,
                " bytes, which this torch does not have");
  }
}

void Checkpoint::open_dcp(const ItemBytesOf& item_bytes_of) {
  const std::string bytes = store_->read_all(join(folder_, kDcpMetadataName), kMaxDcpMetadataBytes);
  try {
    DcpContents dcp = parse_dcp_metadata(bytes, item_bytes_of);
    contents_ = std::make_unique<Contents>(Contents{Catalog({Contribution{0, &dcp.plan, 0, {}}}), {}});
    for (size_t i = 0; i < dcp.file_names.size(); ++i)
      contents_->files.push_back({dcp.file_names[i], dcp.plan.file_bytes[i], {}});
    archive_bytes_ = std::move(dcp.archive_bytes);
  } catch (const Damage& damage) {
    throw Damage(locate(kDcpMetadataName), ": ", damage.what());
  }
}

void Checkpoint::check_size(const DataFile& file) const {
  const auto status = store_->status(join(folder_, file.name));
  if (!status) throw Damage(locate(file.name), " is missing");
  if (status->bytes < file.bytes || (manifest_ && status->bytes != file.bytes)) {
    throw Damage(locate(file.name), " has ", status->bytes, " bytes and should have ", file.bytes);
  }
}

void Checkpoint::use_copy(const std::string& file_name, std::shared_ptr<const Reader> copy) {
  copies_[file_name] = std::move(copy);
}

std::shared_ptr<const Reader> Checkpoint::reader_of(int32_t file) {
  const std::string& name = contents_->files[file].name;
  if (const auto copy = copies_.find(name); copy != copies_.end()) return copy->second;
  const std::scoped_lock lock(readers_mutex_);
  if (readers_.size() > kMaxOpenFiles) readers_.clear();
  std::shared_ptr<const Reader>& reader = readers_[file];
  if (!reader) reader = store_->open(join(folder_, name));
  return reader;
}

void Checkpoint::read(const std::vector<Wanted>& wanted, Destination& destination, const std::atomic<bool>& cancelled) {
  std::vector<Read> reads = plan_reads(wanted);
  run_in_parallel(manifest_ ? 0 : reads.size(), kReadThreads, [&](size_t i, size_t) {
    locate_elements(*reader_of(reads[i].chunk->file), archive_of(*reads[i].chunk), reads[i]);
  });
  std::map<std::pair<int32_t, uint64_t>, Window> by_place;
  for (const Read& read : reads) {
    const auto [begin, end] = byte_range(read);
    for (uint64_t start = begin / kWindowBytes * kWindowBytes; start < end; start += kWindowBytes) {
      Window& window = by_place[{read.chunk->file, start}];
      window.file = read.chunk->file;
      window.begin = std::min(window.begin, std::max(start, begin / kBlockBytes * kBlockBytes));
      window.end = std::max(window.end, std::min(start + kWindowBytes, round_up(end, kBlockBytes)));
      window.reads.push_back(&read);
    }
  }
  std::vector<const Window*> windows;
  windows.reserve(by_place.size());
  for (const auto& [place, window] : by_place) windows.push_back(&window);
  std::vector<Scratch> scratch(kReadThreads);
  run_in_parallel(windows.size(), kReadThreads, [&](size_t i, size_t worker) {
    if (cancelled) throw Error("the read was cancelled");
    read_window(*windows[i], destination, scratch[worker]);
  });
}

void Checkpoint::read_window(const Window& window, Destination& destination, Scratch& scratch) {
  const DataFile& file = contents_->files[window.file];
  // In DCP's files an element can straddle the window's end.
  const uint64_t bytes = std::min(window.end + (manifest_ ? 0 : kLargestItemBytes), file.bytes) - window.begin;
  const auto reader = reader_of(window.file);
  const Bytes data = reader->read(window.begin, bytes, scratch);
  if (data.size() != bytes) throw Damage(locate(file.name), " is cut short");
  (copies_.contains(file.name) ? from_memory_ : from_storage_) += bytes;
  for (uint64_t at = 0; manifest_ && at < bytes; at += kBlockBytes) {
    const uint64_t block = window.begin + at;
    if (hash_of(data.subspan(at, std::min(kBlockBytes, bytes - at))) == file.block_hashes[block / kBlockBytes])
      continue;
    std::set<std::string> names;
    for (const Read* read : window.reads) {
      const auto [begin, end] = byte_range(*read);
      if (begin < block + kBlockBytes && end > block) names.insert("'" + read->wanted->entry->name + "'");
    }
    throw Damage(locate(file.name), " has a wrong hash in the block at byte ", block,
                 names.empty() ? "" : ", which holds ", format_list({names.begin(), names.end()}));
  }
  for (const Read* read : window.reads) deliver(*read, window.begin, window.end, data.data(), destination);
}

std::vector<ArchivedValue> Checkpoint::read_values(const std::vector<const Entry*>& entries) {
  std::vector<ArchivedValue> values(entries.size());
  std::vector<Wanted> wanted;
  for (size_t i = 0; i < entries.size(); ++i) {
    const Entry& entry = *entries[i];
    if (!entry.is_value()) throw Error("'", entry.name, "' is a tensor, not a value");
    if (manifest_) {
      values[i].pickle.resize(entry.shape[0]);
      wanted.push_back({&entry, whole(entry.shape), i});
    } else {
      values[i] = read_archived_value(*reader_of(entry.chunks.at(0).file), archive_of(entry.chunks.at(0)));
    }
  }
  ValueBytes destination(values);
  read(wanted, destination, false);
  return values;
}

}  // namespace stillframe
