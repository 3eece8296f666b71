#pragma once

#include <filesystem>

#include "storage/store.hpp"

namespace stillframe {

/// A folder on a local or network file system.
class FileStore final : public Store {
 public:
  explicit FileStore(std::filesystem::path root) : root_(std::move(root)) {}

  std::string locate(const std::string& path) const override;
  std::vector<std::string> list(const std::string& folder) const override;
  std::optional<FileStatus> status(const std::string& path) const override;
  std::unique_ptr<Reader> open(const std::string& path, FileKind kind) const override;

  void make_folder(const std::string& folder) override;
  bool create_marker(const std::string& path) override;
  void touch(const std::string& path) override;
  void write(const std::string& path, Bytes content) override;
  std::unique_ptr<Writer> create(const std::string& path, uint64_t bytes) override;
  bool share(const std::string& from, const std::string& to) override;
  void rename(const std::string& from, const std::string& to) override;
  void remove(const std::string& path) override;
  void make_way_for_folder(const std::string& path) override;
  void sync_folder(const std::string& folder) override;

 private:
  std::filesystem::path root_;
};

}  // namespace stillframe
