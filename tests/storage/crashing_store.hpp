#pragma once

#include <map>

#include "storage/store.hpp"
#include "tests/support.hpp"

namespace stillframe {

struct PowerCut {};

inline void count_down(int& operations) {
  if (operations == 0) throw PowerCut();  // NOLINT(bugprone-std-exception-baseclass): nothing may catch it.
  --operations;
}

/// For a file that is appended to once.
class OneShotWriter final : public Writer {
 public:
  OneShotWriter(Store& store, std::string path) : store_(&store), path_(std::move(path)) {}

  uint64_t unit() const override { return kMiB; }
  void append(Bytes content, const OnPart& on_part) override { on_part(0, content_ = content); }
  void finish() override { store_->write(path_, content_); }

 private:
  Store* store_;
  std::string path_;
  Bytes content_;
};

/// A file system in memory that loses power at a chosen operation. A file that was being written
/// keeps only some of its bytes, and each change of a name that was not synced is kept or dropped at
/// random. A rename is atomic, and lasts once the folder that it moves into is synced.
class CrashingStore final : public Store {
 public:
  void cut_power_after(int operations) { countdown_ = operations; }

  void reboot(Dice& dice) {
    countdown_ = -1;
    for (const Change& change : std::exchange(unsynced_, {})) {
      if (dice.between(0, 1) == 0) make_durable(change);
    }
    for (const NodePtr& node : nodes_) node->names = node->durable_names;
  }

  std::string locate(const std::string& path) const override { return path; }
  Pace pace() const override { return {.threads = 1}; }

  std::vector<std::string> list(const std::string& folder) const override {
    std::vector<std::string> names;
    if (const Node* node = find(folder)) {
      for (const auto& [name, child] : node->names) names.push_back(name);
    }
    return names;
  }

  std::optional<FileStatus> status(const std::string& path) const override {
    const Node* node = find(path);
    return node && node->names.empty() ? std::optional(FileStatus{node->content.size()}) : std::nullopt;
  }

  std::unique_ptr<Reader> open(const std::string& path, FileKind /*kind*/) const override {
    const Node* node = find(path);
    if (!node) throw Damage(path, " is missing");
    return std::make_unique<MemoryReader>(node->content, nullptr);
  }

  void make_folder(const std::string& folder) override {
    if (find(folder)) return;
    make_folder(parent_of(folder));
    create_marker(folder);
    sync_folder(parent_of(folder));
  }

  bool create_marker(const std::string& path) override {
    if (find(path)) return false;
    apply({nodes_.emplace_back(std::make_unique<Node>()).get(), {}, place_of(path)});
    return true;
  }

  void touch(const std::string& /*path*/) override {}

  void write(const std::string& path, Bytes content) override {
    create_marker(path);
    find(path)->content.assign(content.data(), content.size() / 2);
    operate();
    find(path)->content.assign(content.data(), content.size());
  }

  std::unique_ptr<Writer> create(const std::string& path, uint64_t /*bytes*/) override {
    return std::make_unique<OneShotWriter>(*this, path);
  }

  bool share(const std::string& from, const std::string& to) override {
    apply({find(from), {}, place_of(to)});
    return true;
  }

  void rename(const std::string& from, const std::string& to) override {
    apply({find(from), place_of(from), place_of(to)});
  }

  void remove(const std::string& path) override {
    for (const std::string& name : list(path)) remove(join(path, name));
    if (Node* node = find(path)) apply({node, place_of(path), {}});
  }

  void sync_folder(const std::string& folder) override {
    operate();
    std::erase_if(unsynced_, [this, node = find(folder)](const Change& change) {
      const bool here = (change.to.folder ? change.to.folder : change.from.folder) == node;
      if (here) make_durable(change);
      return here;
    });
  }

 private:
  struct Node {
    std::string content;
    std::map<std::string, Node*> names;
    std::map<std::string, Node*> durable_names;
  };
  using NodePtr = std::unique_ptr<Node>;
  struct Place {
    Node* folder = nullptr;
    std::string name;
  };
  struct Change {
    Node* node = nullptr;
    Place from;
    Place to;
  };

  static std::string parent_of(const std::string& path) { return std::filesystem::path(path).parent_path(); }
  Place place_of(const std::string& path) const {
    return {find(parent_of(path)), std::filesystem::path(path).filename()};
  }

  Node* find(const std::string& path) const {
    if (path.empty()) return nodes_.front().get();
    const Place place = place_of(path);
    return place.folder && place.folder->names.contains(place.name) ? place.folder->names.at(place.name) : nullptr;
  }

  void operate() { count_down(countdown_); }

  static void carry_out(const Change& change, std::map<std::string, Node*> Node::* names) {
    if (change.from.folder) (change.from.folder->*names).erase(change.from.name);
    if (change.to.folder) (change.to.folder->*names)[change.to.name] = change.node;
  }

  static void make_durable(const Change& change) { carry_out(change, &Node::durable_names); }

  void apply(const Change& change) {
    operate();
    carry_out(change, &Node::names);
    unsynced_.push_back(change);
  }

  static std::vector<NodePtr> root_only() {
    std::vector<NodePtr> nodes;
    nodes.push_back(std::make_unique<Node>());
    return nodes;
  }

  std::vector<NodePtr> nodes_ = root_only();
  std::vector<Change> unsynced_;
  int countdown_ = -1;
};

}  // namespace stillframe
