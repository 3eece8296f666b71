#include "cli/log_reader.hpp"

#include <fstream>

#include "storage/file_store.hpp"
#include "storage/json_file.hpp"

namespace stillframe {
namespace {

std::optional<Logged> parse_line(const std::string& line) {
  constexpr int64_t kAbsent = -1;
  try {
    const nlohmann::json fields = parse_json(line, "a line");
    return Logged{fields.at("time"),
                  fields.at("actor"),
                  fields.at("event"),
                  fields.value("message", ""),
                  fields.value("rank", kAbsent),
                  fields.value("step", kAbsent),
                  fields.value("bytes", kAbsent),
                  fields.value("world_size", kAbsent),
                  fields.value("seconds", -1.0),
                  fields.value("waited", -1.0)};
  } catch (const Damage&) {
    return std::nullopt;
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  }
}

}  // namespace

std::vector<Logged> read_logs(const std::string& folder) {
  const FileStore store(folder);
  std::vector<Logged> events;
  for (const std::string& name : store.list("")) {
    std::error_code unknown;
    if (!name.ends_with(".jsonl") || !std::filesystem::is_regular_file(store.locate(name), unknown)) continue;
    std::ifstream file(store.locate(name));
    for (std::string line; std::getline(file, line);) {
      if (auto event = parse_line(line)) events.push_back(std::move(*event));
    }
  }
  std::ranges::stable_sort(events, {}, &Logged::time);
  return events;
}

}  // namespace stillframe
