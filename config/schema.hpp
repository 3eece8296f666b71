#pragma once

#include <yaml-cpp/yaml.h>

#include <functional>

#include "config/config.hpp"

namespace stillframe {

struct Setting {
  std::string key;
  /// Completes "'key' must be ...".
  std::string expected;
  /// False if the value is of the wrong type or impossible.
  std::function<bool(const YAML::Node&, Config&)> read;
  std::function<std::string(const Config&)> show;
};

const std::vector<Setting>& settings();

std::string lower_case(std::string text);

}  // namespace stillframe
