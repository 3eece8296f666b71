#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "storage/dcp_reader.hpp"
#include "storage/manifest.hpp"

namespace stillframe {

struct ReadTotals {
  uint64_t from_storage = 0;
  uint64_t from_memory = 0;
};

/// A committed checkpoint, stillframe's or stock DCP's, that is open for reading. Opening checks the
/// manifest, the indexes and the files' sizes. Reading checks every block that it touches.
class Checkpoint : Immovable {
 public:
  Checkpoint(std::shared_ptr<const Store> store, std::string folder, const ItemBytesOf& item_bytes_of);

  /// Nothing if stock DCP wrote it.
  const std::optional<Manifest>& manifest() const { return manifest_; }
  const Catalog& catalog() const { return contents_->catalog; }
  ReadTotals totals() const { return {from_storage_, from_memory_}; }

  /// Reads a data file from a copy in memory. It is checked against the same hashes.
  void use_copy(const std::string& file_name, std::shared_ptr<const Reader> copy);

  /// Streams the wanted boxes to `destination`, on several threads. Setting `cancelled` stops it.
  void read(const std::vector<Wanted>& wanted, Destination& destination, const std::atomic<bool>& cancelled);
  std::vector<ArchivedValue> read_values(const std::vector<const Entry*>& entries);

 private:
  struct Window;

  void open_own(const ItemBytesOf& item_bytes_of);
  void open_dcp(const ItemBytesOf& item_bytes_of);
  void check_size(const DataFile& file) const;
  std::string locate(const std::string& name) const { return store_->locate(join(folder_, name)); }
  std::shared_ptr<const Reader> reader_of(int32_t file);
  ByteRange archive_of(const Chunk& chunk) const {
    return {chunk.offset, archive_bytes_.at({chunk.file, chunk.offset})};
  }
  void read_window(const Window& window, Destination& destination, Scratch& scratch);

  std::shared_ptr<const Store> store_;
  std::string folder_;
  std::optional<Manifest> manifest_;
  std::unique_ptr<Contents> contents_;
  std::map<std::pair<int32_t, uint64_t>, uint64_t> archive_bytes_;
  std::map<std::string, std::shared_ptr<const Reader>> copies_;
  std::mutex readers_mutex_;
  std::map<int32_t, std::shared_ptr<const Reader>> readers_;
  std::atomic<uint64_t> from_storage_ = 0;
  std::atomic<uint64_t> from_memory_ = 0;
};

}  // namespace stillframe
