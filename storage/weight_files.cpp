#include "storage/weight_files.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.hpp"
#include "core/parallel.hpp"
#include "storage/json_file.hpp"

namespace stillframe {
namespace {

constexpr uint64_t kMaxShardIndexBytes = 256 * kMiB;

std::vector<std::string> shards_listed_in(const Store& store, const std::string& path) {
  const std::string where = store.locate(path);
  const auto index = parse_json(read_all(*store.open(path, FileKind::weights), kMaxShardIndexBytes, where), where);
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object() || map->empty()) throw Damage(where, " has no weight_map");
  std::set<std::string> shards;
  for (const auto& shard : *map) {
    if (!shard.is_string() || !is_plain_name(shard.get<std::string>()))
      throw Damage(where, " points outside its folder, at ", shard.dump());
    shards.insert(shard.get<std::string>());
  }
  return {shards.begin(), shards.end()};
}

std::vector<std::string> choose_files(const Store& store, const std::string& folder, std::vector<std::string> names) {
  const auto open = [&](const std::string& name) {
    return name.ends_with(".json") ? shards_listed_in(store, join(folder, name)) : std::vector{name};
  };
  // A folder may hold other variants of the weights, so the names that Hugging Face prefers come first.
  for (const char* name : {"model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors",
                           "pytorch_model.bin", "pytorch_model.bin.index.json"}) {
    if (std::ranges::count(names, name) > 0) return open(name);
  }
  std::ranges::sort(names);
  for (const char* ending : {".index.json", ".safetensors", ".pt", ".pth"}) {
    std::vector<std::string> matches;
    std::ranges::copy_if(names, std::back_inserter(matches), [&](const auto& name) { return name.ends_with(ending); });
    if (matches.size() == 1) return open(matches[0]);
    if (matches.empty()) continue;
    throw Error(store.locate(folder), " has several files of weights and no one index of them: ", format_list(matches),
                ". Name one");
  }
  throw Error("there is no checkpoint at ", store.locate(folder));
}

bool is_safetensors(const Reader& file) {
  Scratch scratch;
  const Bytes bytes = file.read(0, 9, scratch);
  const std::string_view start(bytes.data(), bytes.size());
  if (start.size() == 9 && start[8] == '{') return true;
  if (start.starts_with("PK\3\4")) return false;
  if (start.starts_with("version h")) throw Error("it is a Git LFS pointer, not the weights. Run `git lfs pull`");
  if (start.starts_with("\x80\x02\x8a"))
    throw Error("it has the format of torch.save before torch 1.6. Load it with torch.load and save it again");
  throw Error("it is neither a safetensors nor a torch.save file");
}

}  // namespace

WeightFiles read_weight_files(const Store& store, const std::string& path, const std::vector<std::string>& names) {
  const std::vector<std::string> files =
      names.empty() && store.status(path) ? std::vector<std::string>{""} : choose_files(store, path, names);
  WeightFiles weights{{.files = std::vector<DataFile>(files.size())}};
  std::vector<FileTensors> parsed(files.size());
  run_in_parallel(files.size(), store.pace().threads, [&](size_t i, size_t) {
    const std::string file_path = files[i].empty() ? path : join(path, files[i]);
    const auto file = store.open(file_path, FileKind::weights);
    weights.contents.files[i] = {files[i], file->size(), {}};
    try {
      const bool safetensors = is_safetensors(*file);
      if (i == 0) weights.is_safetensors = safetensors;
      parsed[i] = safetensors ? parse_safetensors(*file) : parse_torch_save(*file);
    } catch (const Damage& damage) {
      throw Damage(store.locate(file_path), ": ", damage.what());
    } catch (const IoError&) {
      throw;
    } catch (const Error& error) {
      throw Error("cannot read ", store.locate(file_path), ": ", error.what());
    }
  });
  std::vector<Entry> entries;
  for (int32_t file = 0; FileTensors& tensors : parsed) {
    for (Entry& entry : tensors.entries) {
      for (Chunk& chunk : entry.chunks) chunk.file = file;
      entries.push_back(std::move(entry));
    }
    weights.contents.strides.merge(tensors.strides);
    ++file;
  }
  weights.contents.catalog = Catalog(std::move(entries));
  return weights;
}

}  // namespace stillframe
