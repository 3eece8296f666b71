#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/basics.hpp"

namespace stillframe {

struct FileStatus {
  uint64_t bytes = 0;
  int64_t modified_ns = 0;
  bool operator==(const FileStatus&) const = default;
};

/// Page-aligned memory that a read may fill.
class Scratch {
 public:
  char* reserve(size_t bytes);

 private:
  std::shared_ptr<void> memory_;
  size_t bytes_ = 0;
};

/// A file that is open for reading, from any number of threads.
class Reader : Immovable {
 public:
  virtual ~Reader() = default;
  virtual uint64_t size() const = 0;
  /// Up to `bytes` from `offset`; fewer only at the end of the file. Valid until `scratch` is reused.
  virtual Bytes read(uint64_t offset, uint64_t bytes, Scratch& scratch) const = 0;
};

/// A file's content that is already in memory, and whatever keeps it there.
class MemoryReader final : public Reader {
 public:
  MemoryReader(Bytes content, std::shared_ptr<const void> owner) : content_(content), owner_(std::move(owner)) {}

  uint64_t size() const override { return content_.size(); }
  Bytes read(uint64_t offset, uint64_t bytes, Scratch& scratch) const override;

 private:
  Bytes content_;
  std::shared_ptr<const void> owner_;
};

/// A tree of files, addressed relative to its root. Writes sync the file's content. A name lasts
/// through a power cut only after `sync_folder` on the folder that holds it.
class Store : Immovable {
 public:
  using OnPart = std::function<void(uint64_t offset, Bytes part)>;

  virtual ~Store() = default;

  /// How users know `path`.
  virtual std::string locate(const std::string& path) const = 0;
  /// The names in a folder; none if it is missing.
  virtual std::vector<std::string> list(const std::string& folder) const = 0;
  virtual std::optional<FileStatus> status(const std::string& path) const = 0;
  /// Throws Damage if there is no such file.
  virtual std::unique_ptr<Reader> open(const std::string& path) const = 0;

  /// Creates and syncs a folder and its parents.
  virtual void make_folder(const std::string& folder) = 0;
  /// Creates an empty file. False if it exists: of several callers, one wins.
  virtual bool create_marker(const std::string& path) = 0;
  virtual void touch(const std::string& path) = 0;
  virtual void write(const std::string& path, Bytes content) = 0;
  /// Writes whole, aligned pages at the device's rate. `on_part` sees each part, a multiple of a MiB
  /// unless it is the last, while the device is busy.
  virtual void write_pages(const std::string& path, Bytes content, const OnPart& on_part) = 0;
  virtual void rename(const std::string& from, const std::string& to) = 0;
  /// Removes a file or a whole folder, if it is there.
  virtual void remove(const std::string& path) = 0;
  virtual void sync_folder(const std::string& folder) = 0;

  /// A whole file. Throws Damage if it is missing or larger than `limit`.
  std::string read_all(const std::string& path, uint64_t limit) const;
  /// Readers see the old content or the new, never a mixture.
  void write_atomically(const std::string& path, Bytes content);
};

/// "folder/name", where an empty folder is the root.
std::string join(std::string_view folder, std::string_view name);

/// Whether a name from a file stays inside the folder that it is looked up in.
bool is_plain_name(std::string_view name);

}  // namespace stillframe
