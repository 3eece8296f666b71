#pragma once

#include <map>

#include "storage/manifest.hpp"

namespace stillframe {

inline const std::string kControlFolder = ".stillframe";
inline const std::string kPendingFolder = kControlFolder + "/pending";
inline const std::string kTrashFolder = kControlFolder + "/trash";
/// Without a cheap rename, retention makes a save pending again, and puts this file in its pending folder.
inline const std::string kRetiredMarker = ".retired";
inline const std::string kSetAsidePrefix = "damaged-";

std::string step_folder(int64_t step);
/// The inverse of `step_folder`.
std::optional<int64_t> step_of(std::string_view name);
bool is_set_aside(const std::string& name);

/// The random id of a run's folder, which this creates if need be. A folder that is deleted and made
/// again gets another.
std::string folder_id(Store& store);
/// Jobs that found the folder at the same moment may each have given it one.
std::vector<std::string> folder_ids(const Store& store);
bool has_folder_id(const Store& store, const std::string& id);

/// A `step-N` folder without a usable manifest.
struct Unreadable {
  int64_t step = 0;
  std::string cause;
  /// stillframe wrote it. Otherwise it is another tool's, and is never moved or replaced.
  bool ours = false;
};

struct Survey {
  History history;
  std::vector<Unreadable> unreadable;
  std::vector<std::string> set_aside;

  /// The committed steps, oldest first.
  std::vector<int64_t> steps() const;
};

/// Reads what a run's folder holds. Manifests are read once, so the lease holder surveys cheaply.
class Surveyor {
 public:
  explicit Surveyor(const Store& store) : store_(&store) {}

  Survey survey();
  /// Call it before a step is replaced.
  void forget(int64_t step) { known_.erase(step_folder(step)); }
  /// What the last survey read, by folder.
  const std::map<std::string, Manifest>& manifests() const { return known_; }

 private:
  /// The names in a step's folder that stand for a committed checkpoint, or for another tool's files.
  std::vector<std::string> settled_names(const std::string& folder) const;

  const Store* store_;
  std::map<std::string, Manifest> known_;
};

/// The checkpoints that were saved under names of their own, oldest first.
std::vector<std::pair<std::string, Manifest>> named_checkpoints(const Store& store);
/// The folder of the newest checkpoint, or "" if the store holds no folders of checkpoints.
std::string newest_folder(const Store& store);

}  // namespace stillframe
