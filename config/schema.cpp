#include "config/schema.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <csignal>
#include <map>
#include <set>

#include "core/text.hpp"

namespace stillframe {
namespace {

constexpr double kMaxAmount = 1e7;

// The value in lower case, without the spacing and digit separators that people add.
std::string word_of(const YAML::Node& node) {
  std::string word = lower_case(node.IsScalar() ? node.Scalar() : "");
  std::erase_if(word, [](char c) { return c == '_' || c == ' '; });
  return word;
}

// A finite number that is not negative, and the unit that follows it.
std::optional<std::pair<double, std::string>> quantity_of(const YAML::Node& node) {
  const std::string word = word_of(node);
  double value = 0;
  const auto [rest, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  if (error != std::errc() || !std::isfinite(value) || value < 0) return std::nullopt;
  return std::pair(value, std::string(rest));
}

template <class Field>
Setting count(std::string key, Field field) {
  const auto read = [field](const YAML::Node& node, Config& config) {
    const auto quantity = quantity_of(node);
    // "1.000" is a thousand to half the world.
    if (!quantity || !quantity->second.empty() || word_of(node).ends_with(".000")) return false;
    const double value = quantity->first;
    if (value < 1 || value > 1e15 || value != std::floor(value)) return false;
    field(config) = static_cast<int64_t>(value);
    return true;
  };
  return {std::move(key), "a whole number of 1 or more, or null", read,
          [field](Config config) { return field(config) == 0 ? "null" : std::to_string(field(config)); }};
}

Setting amount(std::string key, double Config::* field, bool may_be_zero) {
  const auto read = [=](const YAML::Node& node, Config& config) {
    const auto quantity = quantity_of(node);
    if (!quantity || !quantity->second.empty() || quantity->first > kMaxAmount) return false;
    config.*field = quantity->first;
    return may_be_zero || quantity->first > 0;
  };
  return {std::move(key), concat("a number ", may_be_zero ? "from 0" : "above 0", " up to 10000000"), read,
          [=](const Config& config) { return config.*field == 0 && !may_be_zero ? "null" : concat(config.*field); }};
}

const std::map<std::string, int>& signal_numbers() {
  static const std::map<std::string, int> numbers{{"SIGTERM", SIGTERM}, {"SIGINT", SIGINT},   {"SIGHUP", SIGHUP},
                                                  {"SIGQUIT", SIGQUIT}, {"SIGUSR1", SIGUSR1}, {"SIGUSR2", SIGUSR2},
                                                  {"SIGXCPU", SIGXCPU}};
  return numbers;
}

bool read_signals(const YAML::Node& node, Config& config) {
  std::set<int> chosen;
  const auto add = [&](const YAML::Node& item) {
    const auto found = std::ranges::find_if(signal_numbers(), [&](const auto& known) {
      return lower_case(known.first) == word_of(item) || lower_case(known.first) == "sig" + word_of(item);
    });
    if (found != signal_numbers().end()) chosen.insert(found->second);
    return found != signal_numbers().end();
  };
  const bool valid =
      std::ranges::all_of(node.IsSequence() ? node.as<std::vector<YAML::Node>>() : std::vector{node}, add);
  config.save_on_signals.assign(chosen.begin(), chosen.end());
  return valid;
}

std::string show_signals(const Config& config) {
  std::vector<std::string> names;
  for (const auto& [name, number] : signal_numbers()) {
    if (std::ranges::count(config.save_on_signals, number) != 0) names.push_back(name);
  }
  return "[" + format_list(names) + "]";
}

bool read_device_memory(const YAML::Node& node, Config& config) {
  static const std::map<std::string, double> units{{"b", 1},        {"kb", 1e3},     {"mb", 1e6},
                                                   {"gb", 1e9},     {"tb", 1e12},    {"kib", 0x1p10},
                                                   {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
  if (word_of(node) == "auto") return true;
  const auto quantity = quantity_of(node);
  if (!quantity) return false;
  const auto& [value, unit_name] = *quantity;
  // A bare 4 is more likely gigabytes than bytes, so only zero needs no unit.
  const auto unit = units.find(value == 0 && unit_name.empty() ? "b" : unit_name);
  if (unit == units.end() || value * unit->second > 1e18) return false;
  config.device_bytes = static_cast<uint64_t>(value * unit->second);
  return true;
}

bool read_log_level(const YAML::Node& node, Config& config) {
  config.log_level = word_of(node);
  return std::set<std::string>{"debug", "info", "warning", "error"}.contains(config.log_level);
}

}  // namespace

std::string lower_case(std::string text) {
  for (char& c : text) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return text;
}

const std::vector<Setting>& settings() {
  static const std::vector<Setting> all{
      count("save.every_steps", [](Config& c) -> int64_t& { return c.save_every_steps; }),
      amount("save.every_minutes", &Config::save_every_minutes, false),
      {"save.on_signals", "a list from SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2 and SIGXCPU", read_signals,
       show_signals},
      count("snapshot.every_steps", [](Config& c) -> int64_t& { return c.snapshot_every_steps; }),
      count("keep.last", [](Config& c) -> int64_t& { return c.keep.last; }),
      count("keep.every_steps", [](Config& c) -> int64_t& { return c.keep.every_steps; }),
      {"memory.device", "auto, 0, or a size with a unit such as 4GiB", read_device_memory,
       [](const Config& c) { return c.device_bytes ? concat(*c.device_bytes, "B") : "auto"; }},
      amount("memory.linger_seconds", &Config::linger_seconds, true),
      {"log.level", "debug, info, warning or error", read_log_level, [](const Config& c) { return c.log_level; }},
      amount("timeout_seconds", &Config::timeout_seconds, false),
  };
  return all;
}

}  // namespace stillframe
