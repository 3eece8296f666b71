#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/history.hpp"

namespace stillframe {

/// The settings of config/stillframe.yaml, with their defaults. Zero turns a trigger off.
struct Config {
  int64_t save_every_steps = 0;
  double save_every_minutes = 0;
  std::vector<int> save_on_signals;
  int64_t snapshot_every_steps = 0;
  KeepPolicy keep;
  /// Nothing means "auto".
  std::optional<uint64_t> device_bytes;
  double linger_seconds = 300;
  std::string log_level = "info";
  double timeout_seconds = 600;
};

/// Throws an Error that starts with `source`, and with the line if `show_lines` is set.
Config parse_config(const std::string& yaml, const std::string& source, bool show_lines = true);
Config load_config(const std::string& path);

/// Every setting as a `key: value` line. Equal settings give equal text.
std::string render_config(const Config& config);

}  // namespace stillframe
