#include "config/config.hpp"

#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <fstream>
#include <numeric>
#include <set>
#include <system_error>
#include <utility>

#include "config/schema.hpp"
#include "core/error.hpp"

namespace stillframe {
namespace {

constexpr size_t kMaxConfigBytes = 65536;

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replaced, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

std::string section_of(const std::string& key) { return key.substr(0, key.find('.')); }
std::string leaf_of(const std::string& key) { return key.substr(key.rfind('.') + 1); }

std::string nearest_key(const std::string& unknown) {
  const std::string key = lower_case(unknown.substr(0, 200));
  std::pair<size_t, std::string> best{SIZE_MAX, ""};
  for (const Setting& setting : settings()) {
    // The last candidate finds a right key in the wrong section.
    for (const auto& candidate :
         {std::pair(2 * edit_distance(key, setting.key), setting.key),
          std::pair(2 * edit_distance(key, section_of(setting.key)), section_of(setting.key)),
          std::pair((2 * edit_distance(leaf_of(key), leaf_of(setting.key))) + 1, setting.key)}) {
      if (candidate.first < best.first) best = candidate;
    }
  }
  return best.second;
}

// yaml-cpp's own words for these are "illegal map value" or "unknown token".
std::string likely_cause(const std::string& yaml) {
  const auto has = [&](std::string_view text) { return yaml.find(text) != std::string::npos; };
  if (has("\n\t")) return ". Indent with spaces, not tabs";
  if (has("\xc2\xa0")) return ". It has a non-breaking space, as text from a web page may";
  if (has("```")) return ". Remove the Markdown fence";
  return has("\r") && !has("\n") ? ". Its lines end with CR alone; save it with LF or CRLF" : "";
}

class Parser {
 public:
  Parser(std::string source, bool show_lines) : source_(std::move(source)), show_lines_(show_lines) {}

  Config parse(const std::string& yaml) {
    if (yaml.size() > kMaxConfigBytes)
      throw Error(source_, ": a configuration may have at most ", kMaxConfigBytes, " bytes");
    try {
      for (const YAML::Node& document : YAML::LoadAll(yaml)) read_section(document, "", document.Mark());
    } catch (const YAML::Exception& error) {
      fail(error.mark, "this is not valid YAML: " + error.msg + likely_cause(yaml));
    }
    return config_;
  }

 private:
  [[noreturn]] void fail(const YAML::Mark& mark, const std::string& problem) const {
    throw Error(source_, show_lines_ && !mark.is_null() ? concat(":", mark.line + 1) : "", ": ", problem);
  }

  void read_section(const YAML::Node& node, const std::string& prefix, const YAML::Mark& mark) {
    if (node.IsNull()) return;
    if (!node.IsMap()) {
      const auto example =
          std::ranges::find_if(settings(), [&](const Setting& s) { return s.key.starts_with(prefix); });
      fail(mark, concat(prefix.empty() ? "the configuration" : "'" + section_of(prefix) + "'",
                        " must be a mapping with keys such as '", example->key,
                        "' (write `key: value`, with a space after the colon)"));
    }
    for (const auto& item : node) read_key(prefix + item.first.Scalar(), item.second, item.first.Mark());
  }

  void read_key(const std::string& spelled, const YAML::Node& value, const YAML::Mark& mark) {
    const std::string key = lower_case(spelled);
    if (!seen_.insert(key).second) fail(mark, "'" + key + "' is given twice");
    const auto setting = std::ranges::find(settings(), key, &Setting::key);
    if (setting != settings().end()) {
      if (value.IsNull() || setting->read(value, config_)) return;
      fail(mark, concat("'", key, "' must be ", setting->expected, ", not ", spell(value)));
    }
    if (std::ranges::none_of(settings(), [&](const Setting& s) { return section_of(s.key) == key; })) {
      fail(mark, concat("unknown key '", spelled, "'. The nearest valid key is '", nearest_key(spelled), "'"));
    }
    read_section(value, key + ".", mark);
  }

  static std::string spell(const YAML::Node& value) {
    if (value.IsScalar()) return "'" + value.Scalar() + "'";
    if (value.IsMap()) return "a mapping";
    std::vector<std::string> items;
    for (const YAML::Node& item : value) items.push_back(item.IsScalar() ? item.Scalar() : "...");
    return "[" + format_list(items) + "]";
  }

  std::string source_;
  bool show_lines_;
  Config config_;
  std::set<std::string> seen_;
};

}  // namespace

Config parse_config(const std::string& yaml, const std::string& source, bool show_lines) {
  return Parser(source, show_lines).parse(yaml);
}

Config load_config(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string yaml(kMaxConfigBytes + 1, '\0');
  file.read(yaml.data(), std::ssize(yaml));
  if (!file.is_open() || file.bad())
    throw Error("cannot read the configuration ", path, ": ", std::generic_category().message(errno));
  yaml.resize(file.gcount());
  return parse_config(yaml, path);
}

std::string render_config(const Config& config) {
  std::string text;
  for (const Setting& setting : settings()) text += concat(setting.key, ": ", setting.show(config), "\n");
  return text;
}

}  // namespace stillframe
