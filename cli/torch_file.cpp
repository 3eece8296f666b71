#include <list>

#include "cli/output_file.hpp"
#include "cli/plain_values.hpp"
#include "core/error.hpp"
#include "storage/torch_writer.hpp"

namespace stillframe {
namespace {

// torch maps storages from a file only at such offsets.
constexpr uint64_t kStorageAlignment = 64;

struct Tree {
  Key key;
  const Exported* leaf = nullptr;
  std::list<Tree> children;
  std::unordered_map<std::string_view, Tree*> by_key;

  void insert(const Exported& item) {
    Tree* node = this;
    for (const Exported::OwnKey& next : item.keys) {
      if (node->leaf != nullptr) break;
      Tree*& child = node->by_key[next.text];
      if (child == nullptr) child = &node->children.emplace_back(Tree{{next.text, next.is_index}});
      node = child;
    }
    if (node->leaf != nullptr || !node->children.empty())
      throw Error("'", item.name, "' is also the name of a container");
    node->leaf = &item;
  }

  bool is_list() const {
    for (size_t i = 0; i < children.size(); ++i) {
      const auto child = by_key.find(std::to_string(i));
      if (child == by_key.end() || !child->second->key.is_index) return false;
    }
    return !children.empty();
  }
};

class TreePickler {
 public:
  void write(const Tree& node) {
    if (node.leaf != nullptr) {
      write(*node.leaf);
    } else if (node.is_list()) {
      out.empty_list().mark();
      for (size_t i = 0; i < node.children.size(); ++i) write(*node.by_key.at(std::to_string(i)));
      out.append_items();
    } else {
      out.empty_dict().mark();
      for (const Tree& child : node.children) {
        child.key.is_index ? out.integer(parse_count(child.key.text).value_or(0)) : out.text(child.key.text);
        write(child);
      }
      out.set_items();
    }
  }

  PickleWriter out;
  std::vector<const Exported*> storages;

 private:
  void write(const Exported& item) {
    if (item.holder->is_value()) return repickle(Pickle(item.pickle).root(), item.name, out);
    // Tied names share a storage, as they did in the model.
    const auto [number, added] = numbers_.try_emplace({item.holder, item.dtype}, storages.size());
    if (added) storages.push_back(&item);
    pickle_tensor(out, item.dtype, item.holder->shape, std::to_string(number->second), item.bytes());
  }

  std::map<std::pair<const Entry*, std::string>, size_t> numbers_;
};

}  // namespace

OutputFile torch_file(std::string name, const std::vector<const Exported*>& items) {
  Tree root;
  for (const Exported* item : items) root.insert(*item);
  TreePickler pickler;
  pickler.write(root);

  OutputFile file(std::move(name));
  ZipWriter zip;
  for (const auto& [member, text] : {std::pair<std::string, std::string>{"a/data.pkl", pickler.out.finish()},
                                     {"a/byteorder", "little"},
                                     {"a/version", "3\n"}}) {
    file.add(zip.member(member, text.size()) + text);
  }
  for (size_t i = 0; const Exported* tensor : pickler.storages)
    file.add(zip.member(concat("a/data/", i++), tensor->bytes(), kStorageAlignment)).add(*tensor);
  file.add(zip.end());
  return file;
}

}  // namespace stillframe
