#include <fnmatch.h>

#include "cli/commands.hpp"
#include "cli/plain_values.hpp"
#include "core/error.hpp"
#include "storage/checkpoint.hpp"

namespace stillframe {
namespace {

constexpr int64_t kLargestShownValueBytes = 4096;

}  // namespace

bool Arguments::selects(const std::string& name) const {
  if (!internal && name.starts_with(kReservedPrefix)) return false;
  return name.find(filter) != std::string::npos || ::fnmatch(filter.c_str(), name.c_str(), 0) == 0;
}

int run_inspect(const Arguments& arguments) {
  const auto checkpoint = open_checkpoint(arguments.path);
  const Catalog& catalog = checkpoint->everything().catalog;
  std::vector<const Entry*> selected;
  std::vector<const Entry*> small_values;
  const auto is_small_value = [](const Entry& entry) {
    return entry.is_value() && entry.shape[0] <= kLargestShownValueBytes;
  };
  for (const Entry& entry : catalog.entries()) {
    if (!arguments.selects(entry.name)) continue;
    selected.push_back(&entry);
    if (is_small_value(entry)) small_values.push_back(&catalog.holder(entry));
  }
  std::vector<ArchivedValue> values;
  try {
    if (!small_values.empty()) values = checkpoint->read_values(small_values);
  } catch (const Damage&) {
    values.clear();  // The names of a damaged checkpoint are still worth seeing.
  }

  Json records = Json::array();
  std::vector<Row> rows{{"NAME", "DTYPE", "SHAPE", "SIZE", ""}};
  uint64_t total = 0;
  for (auto value = values.begin(); const Entry* entry : selected) {
    const uint64_t bytes = entry->alias_of.empty() ? entry->bytes_of(whole(entry->shape)) : 0;
    total += bytes;
    Json record{{"name", entry->name}, {"kind", entry->is_value() ? "value" : "tensor"}, {"bytes", bytes}};
    Row row{entry->name, "value", "", format_bytes(bytes), ""};
    if (!entry->is_value()) {
      record["dtype"] = row[1] = entry->dtype;
      record["shape"] = entry->shape;
      record["chunks"] = entry->chunks.size();
      row[2] = format_dims(entry->shape);
    } else if (is_small_value(*entry) && value != values.end()) {
      const Pickle pickle((value++)->pickle);
      record["value"] = value_as_json(pickle.root());
      row[4] = summarise_value(pickle.root());
    }
    if (!entry->alias_of.empty()) {
      record["alias_of"] = entry->alias_of;
      row[4] = "alias of " + entry->alias_of;
    }
    arguments.json ? records.push_back(std::move(record)) : rows.push_back(std::move(row));
  }

  const auto& manifest = checkpoint->manifest();
  if (arguments.json) {
    print_json({{"path", checkpoint->locate()},
                {"format", checkpoint->format_name()},
                {"step", manifest ? Json(manifest->commit.step) : Json()},
                {"world_size", manifest ? Json(manifest->world_size) : Json()},
                {"bytes", total},
                {"entries", std::move(records)}});
    return EXIT_SUCCESS;
  }
  if (!selected.empty()) print_table(std::move(rows));
  print_line(concat(checkpoint->locate(), ": ", selected.size(), " entries, ", format_bytes(total)));
  return EXIT_SUCCESS;
}

}  // namespace stillframe
