#pragma once

#include "storage/assembler.hpp"
#include "storage/run_folder.hpp"

namespace stillframe {

/// Orders the ids of one launch's saves by their numbers.
bool is_earlier(const std::string& save_id, const std::string& other);

/// Turns complete sets of receipts into checkpoints, and deletes checkpoints. It may be killed at
/// any point: a later `commit` of the same save goes on from there.
class Publisher {
 public:
  /// `check_lease` runs before each commit or deletion, and throws to forbid it.
  Publisher(Store& store, std::function<void()> check_lease)
      : store_(&store), check_lease_(std::move(check_lease)), surveyor_(store), assembler_(store) {}

  struct Published {
    SaveInfo save;
    SaveFigures figures;
  };

  /// The ids of the saves that are not committed or discarded, each launch's oldest first.
  std::vector<std::string> pending() const;
  bool is_complete(const std::string& save_id) const;
  /// Publishes a complete save.
  Published commit(const std::string& save_id);
  /// Applies the save's retention policy, and returns the steps that are gone.
  std::vector<int64_t> retire(const SaveInfo& save);
  /// Moves a damaged step out of retention's reach, and returns its new name.
  std::string set_aside(int64_t step);
  void discard(const std::string& save_id);
  /// Frees the space of what commits and retention have left behind.
  void empty_trash();
  /// Call it when another process may have changed the folder.
  void forget_history() { surveyor_ = Surveyor(*store_); }

 private:
  Commit place_in_history(const SaveInfo& save);
  void replace(const Manifest& manifest, const std::string& target);
  void remove_replaced_files(const Manifest& manifest, const std::string& target);
  void withdraw(const Commit& commit);
  void move_in_companions(const Manifest& manifest, const std::string& target);
  /// Whether the folder's manifest is this save's. A commit may have failed after it wrote that.
  bool finish_if_committed(const std::string& save_id, const std::string& folder);
  void remove_companions(const std::string& folder);
  void move_to_trash(const std::string& path);

  Store* store_;
  std::function<void()> check_lease_;
  Surveyor surveyor_;
  Assembler assembler_;
  /// Saves that are committed or retired, and still have files to clear.
  std::vector<std::string> to_discard_;
};

}  // namespace stillframe
