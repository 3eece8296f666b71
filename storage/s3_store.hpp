#pragma once

#include "storage/store.hpp"

namespace stillframe {

class S3Bucket;

/// The objects under one prefix of an S3 bucket.
class S3Store final : public Store {
 public:
  S3Store(const std::string& bucket, std::string prefix);

  std::string locate(const std::string& path) const override;
  Pace pace() const override;
  bool renames() const override { return false; }
  std::vector<std::string> list(const std::string& folder) const override;
  std::optional<FileStatus> status(const std::string& path) const override;
  std::unique_ptr<Reader> open(const std::string& path, FileKind kind) const override;
  std::string read_all(const std::string& path, uint64_t limit) const override;

  void make_folder(const std::string& /*folder*/) override {}
  bool create_marker(const std::string& path) override;
  void touch(const std::string& path) override;
  void write(const std::string& path, Bytes content) override;
  std::unique_ptr<Writer> create(const std::string& path, uint64_t bytes) override;
  bool share(const std::string& from, const std::string& to) override;
  void rename(const std::string& from, const std::string& to) override;
  void remove(const std::string& path) override;
  void remove_prefixed(const std::string& folder, const std::string& prefix) override;
  void sync_folder(const std::string& /*folder*/) override {}

 private:
  std::string key_of(const std::string& path) const { return path.empty() ? prefix_ : join(prefix_, path); }
  /// What the keys inside a folder start with.
  std::string inside(const std::string& folder) const { return join(key_of(folder), ""); }

  std::shared_ptr<const S3Bucket> bucket_;
  std::string prefix_;
};

}  // namespace stillframe
