#pragma once

#include <atomic>
#include <filesystem>
#include <fstream>

#include "storage/file_store.hpp"

namespace stillframe {

/// A real folder whose use is counted. Data files are holes. One that `syncs` nothing stands for
/// thousands of ranks, whose syncs would not queue up behind one another.
class CountingStore final : public Store {
 public:
  CountingStore(const std::filesystem::path& root, bool syncs) : files_(root), syncs_(syncs) {}

  mutable std::atomic<uint64_t> calls = 0;
  mutable std::atomic<uint64_t> bytes_read = 0;

  std::string locate(const std::string& path) const override { return files_.locate(path); }
  std::vector<std::string> list(const std::string& folder) const override { return counted().list(folder); }
  std::optional<FileStatus> status(const std::string& path) const override { return counted().status(path); }
  std::unique_ptr<Reader> open(const std::string& path, FileKind kind) const override {
    return std::make_unique<CountingReader>(*this, files_.open(path, kind));
  }

  void make_folder(const std::string& folder) override { counted().make_folder(folder); }
  bool create_marker(const std::string& path) override { return counted().create_marker(path); }
  void touch(const std::string& path) override { files_.touch(path); }
  bool share(const std::string& from, const std::string& to) override { return counted().share(from, to); }
  void rename(const std::string& from, const std::string& to) override { counted().rename(from, to); }
  void remove(const std::string& path) override { counted().remove(path); }

  void sync_folder(const std::string& folder) override {
    ++calls;
    if (syncs_) files_.sync_folder(folder);
  }

  void write(const std::string& path, Bytes content) override {
    ++calls;
    if (syncs_) return files_.write(path, content);
    std::ofstream(locate(path)).write(content.data(), std::ssize(content));
  }

  std::unique_ptr<Writer> create(const std::string& path, uint64_t bytes) override {
    write(path, {});
    std::filesystem::resize_file(locate(path), bytes);
    return nullptr;
  }

 private:
  class CountingReader final : public Reader {
   public:
    CountingReader(const CountingStore& store, std::unique_ptr<Reader> file) : store_(&store), file_(std::move(file)) {}

    uint64_t size() const override { return file_->size(); }
    Bytes read(uint64_t offset, uint64_t bytes, Scratch& scratch) const override {
      const Bytes content = file_->read(offset, bytes, scratch);
      ++store_->calls;
      store_->bytes_read += content.size();
      return content;
    }

   private:
    const CountingStore* store_;
    std::unique_ptr<Reader> file_;
  };

  FileStore& counted() const {
    ++calls;
    return files_;
  }

  mutable FileStore files_;
  bool syncs_;
};

}  // namespace stillframe
