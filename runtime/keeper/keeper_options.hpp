#pragma once

#include <string>

namespace stillframe {

struct KeeperOptions {
  std::string folder;
  std::string folder_id;
  /// Empty for no log file.
  std::string log_level;
};

}  // namespace stillframe
