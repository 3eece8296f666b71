#pragma once

#include "cli/commands.hpp"
#include "cli/output_file.hpp"

namespace stillframe {

/// What an export takes from a checkpoint.
struct Selection {
  /// Named as the plain model names them.
  std::vector<Exported> weights;
  /// Named as the checkpoint names them.
  std::vector<Exported> optimizer;
  /// The first part of the names of a folder's files of weights.
  std::string stem = "model";
  /// What else `from_pretrained` needs in that folder.
  std::map<std::string, std::string> companions;
};

Selection select_for_export(Checkpoint& checkpoint, const Arguments& arguments);

}  // namespace stillframe
