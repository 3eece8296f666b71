#pragma once

#include <map>
#include <mutex>

#include "tests/storage/crashing_store.hpp"

namespace stillframe {

/// Objects in memory, as S3 keeps them: each appears whole and lasts, and a rename is a copy and a
/// deletion. Its client dies at a chosen operation.
class CrashingObjects final : public Store {
 public:
  void cut_power_after(int operations) { countdown_ = operations; }
  void reboot(Dice& /*dice*/) { countdown_ = -1; }
  size_t size() const { return objects_.size(); }

  std::string locate(const std::string& path) const override { return path; }
  Pace pace() const override { return {.threads = 1}; }
  bool renames() const override { return false; }

  std::vector<std::string> list(const std::string& folder) const override {
    const std::string prefix = join(folder, "");
    std::set<std::string> names;
    for (const auto& [key, content] : objects_) {
      if (key.starts_with(prefix))
        names.insert(key.substr(prefix.size(), key.find('/', prefix.size()) - prefix.size()));
    }
    return {names.begin(), names.end()};
  }

  std::optional<FileStatus> status(const std::string& path) const override {
    return objects_.contains(path) ? std::optional(FileStatus{objects_.at(path).size()}) : std::nullopt;
  }

  std::unique_ptr<Reader> open(const std::string& path, FileKind /*kind*/) const override {
    if (!objects_.contains(path)) throw Damage(path, " is missing");
    return std::make_unique<MemoryReader>(objects_.at(path), nullptr);
  }

  void make_folder(const std::string& /*folder*/) override {}
  void touch(const std::string& /*path*/) override {}
  void sync_folder(const std::string& /*folder*/) override {}

  bool create_marker(const std::string& path) override {
    operate();
    return objects_.emplace(path, "").second;
  }

  void write(const std::string& path, Bytes content) override {
    operate();
    objects_[path].assign(content.data(), content.size());
  }

  std::unique_ptr<Writer> create(const std::string& path, uint64_t /*bytes*/) override {
    return std::make_unique<OneShotWriter>(*this, path);
  }

  bool share(const std::string& from, const std::string& to) override {
    write(to, objects_.at(from));
    return true;
  }

  void rename(const std::string& from, const std::string& to) override {
    share(from, to);
    remove(from);
  }

  void remove(const std::string& path) override {
    for (const std::string& name : list(path)) remove(join(path, name));
    operate();
    objects_.erase(path);
  }

 private:
  void operate() { count_down(countdown_); }

  std::map<std::string, std::string> objects_;
  int countdown_ = -1;
};

}  // namespace stillframe
