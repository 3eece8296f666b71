#pragma once

#include <string>

#include "core/basics.hpp"

/// Each command returns the process's exit status, or throws.
namespace stillframe {

struct Arguments {
  std::string path;
  bool json = false;

  // inspect and diff
  std::string other_path;
  std::string filter;
  bool internal = false;

  // export
  std::string to;
  std::string part;
  std::string dtype;
  uint64_t shard_bytes = 5'000'000'000;
  bool optimizer = false;
  bool all_weights = false;
  bool force = false;
  bool dcp_metadata = false;

  // status
  std::string trace;

  /// Whether `inspect` and `diff` show this name.
  bool selects(const std::string& name) const;
};

int run_list(const Arguments& arguments);
int run_inspect(const Arguments& arguments);
int run_verify(const Arguments& arguments);
int run_diff(const Arguments& arguments);
int run_export(const Arguments& arguments);
int run_status(const Arguments& arguments);

}  // namespace stillframe
