#include "storage/manifest.hpp"

#include <nlohmann/json.hpp>

#include "core/error.hpp"
#include "storage/hash.hpp"
#include "storage/json_file.hpp"

namespace stillframe {
namespace {

using nlohmann::json;

constexpr uint64_t kMaxManifestBytes = 16 * kMiB;
constexpr size_t kMaxWorldSize = size_t{1} << 22;
constexpr int64_t kMaxSequence = int64_t{1} << 53;

// Over the compact form with sorted keys, so that an editor's spacing or line ends do not matter.
std::string hash_of_fields(const json& fields) { return hash_of(fields.dump()).hex(); }

}  // namespace

std::string render_manifest(const Manifest& manifest) {
  const Commit& commit = manifest.commit;
  json fields{{"format", kFormatVersion},          {"step", commit.step},     {"sequence", commit.sequence},
              {"parent", commit.parent},           {"launch", commit.launch}, {"number", commit.number},
              {"rescued", commit.rescued},         {"time", manifest.time},   {"bytes", manifest.bytes},
              {"world_size", manifest.world_size}, {"files", manifest.files}};
  fields["hash"] = hash_of_fields(fields);
  return fields.dump(1) + "\n";
}

Manifest parse_manifest(std::string_view text, const std::string& where) {
  try {
    json fields = parse_json(text, where);
    const std::string hash = fields.at("hash");
    fields.erase("hash");
    if (hash != hash_of_fields(fields)) throw Damage(where, " does not match its hash");
    const json& format = fields.at("format");
    if (format != 1 && format != kFormatVersion) {
      throw Error(where, " has format version ", format.dump(), ", and this release reads up to version ",
                  kFormatVersion, ". Upgrade stillframe");
    }
    Manifest manifest{{fields.at("step"), fields.at("sequence"), fields.at("parent"), fields.at("launch"),
                       fields.at("number"), fields.at("rescued")},
                      fields.at("time"),
                      fields.at("bytes"),
                      fields.at("world_size")};
    if (format == 1) {
      fields.at("indexes").get_to(manifest.indexes);
    } else {
      fields.at("files").get_to(manifest.files);
    }
    const int64_t sequence = manifest.commit.sequence;
    const bool plain = is_plain_name(manifest.commit.save_id()) &&
                       std::ranges::all_of(manifest.files, [](const auto& file) { return is_plain_name(file.first); });
    const size_t ranks = manifest.world_size;
    if (!plain || sequence < 1 || sequence > kMaxSequence || ranks < 1 || ranks > kMaxWorldSize ||
        (format == 1 && manifest.indexes.size() != ranks)) {
      throw Damage(where, " is malformed");
    }
    return manifest;
  } catch (const json::exception&) {
    throw Damage(where, " is malformed");
  }
}

Manifest read_manifest(const Store& store, const std::string& folder) {
  const std::string path = join(folder, kManifestName);
  return parse_manifest(store.read_all(path, kMaxManifestBytes), store.locate(path));
}

}  // namespace stillframe
