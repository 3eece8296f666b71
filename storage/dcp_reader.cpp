#include "storage/dcp_reader.hpp"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "core/dtype.hpp"
#include "core/error.hpp"
#include "storage/torch_reader.hpp"
#include "storage/zip_reader.hpp"

namespace stillframe {
namespace {

using Kind = Pickled::Kind;

template <class Visit>
void for_each_item(const Pickled& dict, const Visit& visit) {
  if (dict.kind != Kind::dict) throw Damage("it does not have the structure of DCP's metadata");
  for (size_t i = 0; i < dict.items.size(); i += 2) visit(dict.at(i), dict.at(i + 1));
}

Entry describe(std::string_view name, const Pickled& record, const Pickled* path) {
  Entry entry;
  if (path == nullptr) append_key(entry, {name});
  for (size_t i = 0; path != nullptr && i < path->items.size(); ++i) {
    const Pickled& key = path->at(i);
    key.kind == Kind::integer ? append_key(entry, {std::to_string(key.integer), true})
                              : append_key(entry, {key.as_text()});
  }
  if (entry.name != name) throw Damage("'", name, "' has the path of '", entry.name, "'");
  if (record.global_name() == "BytesStorageMetadata") {
    entry.shape = {1};
    entry.chunks.push_back({whole(entry.shape)});
  } else {
    entry.dtype = record["properties"].at(Pickled::kState).at(0).global_name();
    const DType* dtype = find_dtype(entry.dtype);
    if (dtype == nullptr) throw Error("'", name, "' has the dtype ", entry.dtype, ", which is not supported");
    entry.item_bytes = dtype->bytes;
    entry.shape = record["size"].as_dims();
    for (const Pickled* chunk : record["chunks"].items) {
      Box box{(*chunk)["offsets"].as_dims(), (*chunk)["sizes"].as_dims()};
      if (std::ranges::count(box.size, 0) == 0) entry.chunks.push_back({std::move(box)});
    }
  }
  validate(entry);
  return entry;
}

struct Location {
  int32_t file = 0;
  ByteRange archive;
};

std::map<std::pair<std::string_view, Dims>, Location> locations_in(const Pickled& storage,
                                                                   std::vector<std::string>& file_names) {
  std::map<std::pair<std::string_view, Dims>, Location> locations;
  std::unordered_map<std::string_view, int32_t> files;
  for_each_item(storage, [&](const Pickled& index, const Pickled& place) {
    const std::string_view name = place["relative_path"].as_text();
    if (!is_plain_name(name)) throw Damage("it points outside its folder, at '", name, "'");
    const Pickled* transforms = place.find("transform_descriptors");
    if (transforms != nullptr && !transforms->items.empty())
      throw Error("DCP checkpoints with compression or other stream transforms are not supported");
    const auto [file, added] = files.try_emplace(name, static_cast<int32_t>(files.size()));
    if (added) file_names.emplace_back(name);
    const Pickled* offset = index.find("offset");
    locations[{index["fqn"].as_text(), offset != nullptr && offset->kind != Kind::none ? offset->as_dims() : Dims()}] =
        {file->second,
         {static_cast<uint64_t>(place["offset"].as_integer()), static_cast<uint64_t>(place["length"].as_integer())}};
  });
  return locations;
}

}  // namespace

Contents parse_dcp_metadata(std::string_view bytes) {
  const Pickle pickle(bytes);
  Contents contents;
  Plan plan;
  std::vector<std::string> file_names;
  const auto locations = locations_in(pickle.root()["storage_data"], file_names);
  std::unordered_map<std::string_view, const Pickled*> paths;
  if (const Pickled* planner = pickle.root().find("planner_data"); planner != nullptr && planner->kind == Kind::dict) {
    for_each_item(*planner, [&](const Pickled& name, const Pickled& path) { paths[name.as_text()] = &path; });
  }
  std::vector<uint64_t> file_bytes(file_names.size());
  std::vector<uint64_t> claimed(file_bytes.size());
  for_each_item(pickle.root()["state_dict_metadata"], [&](const Pickled& name, const Pickled& record) {
    Entry& entry = plan.entries.emplace_back(describe(name.as_text(), record, paths[name.as_text()]));
    for (Chunk& chunk : entry.chunks) {
      const auto found = locations.find({entry.name, entry.is_value() ? Dims() : chunk.box.offset});
      if (found == locations.end()) throw Damage("it does not say where '", entry.name, "' is");
      const auto& [file, archive] = found->second;
      if (std::max({archive.offset, archive.bytes, claimed[file]}) > kMaxTensorBytes ||
          entry.bytes_of(chunk.box) > archive.bytes) {
        throw Damage("it places '", entry.name, "' outside its file");
      }
      chunk.file = file;
      chunk.offset = archive.offset;
      // Items that share bytes would let a small file ask for any amount of memory. Only tied names may.
      const bool first_use = contents.archive_bytes.emplace(std::pair(file, archive.offset), archive.bytes).second;
      claimed[file] += first_use ? archive.bytes : archive.bytes / 64;
      file_bytes[file] = std::max({file_bytes[file], archive.offset + archive.bytes, claimed[file] / 2});
    }
  });
  contents.catalog = catalog_of(plan);
  for (size_t i = 0; i < file_names.size(); ++i) contents.files.push_back({file_names[i], file_bytes[i], {}});
  return contents;
}

void locate_elements(const Reader& file, ByteRange archive, Read& read) {
  ZipReader zip(file, archive.offset, archive.bytes);
  const std::string bytes = zip.read("data.pkl");
  const Pickle pickle(bytes);
  const Entry& entry = *read.wanted->entry;
  const auto tensor = as_tensor(pickle.root());
  const auto [start, size] = zip.locate(tensor ? tensor->storage_member : "");
  if (!tensor || tensor->shape != read.chunk->box.size || !lies_in_storage(*tensor, size / entry.item_bytes))
    throw Damage("the stored part of '", entry.name, "' does not match DCP's metadata");
  read.offset = start + (tensor->offset * entry.item_bytes);
  read.strides = tensor->strides;
}

ArchivedValue read_archived_value(const Reader& file, ByteRange archive) {
  ZipReader zip(file, archive.offset, archive.bytes);
  ArchivedValue value{zip.read("data.pkl"), {}};
  for (const std::string& name : zip.names()) {
    if (name.starts_with("data/")) value.storages[name.substr(5)] = zip.read(name);
  }
  return value;
}

}  // namespace stillframe
