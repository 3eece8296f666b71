#pragma once

#include <map>
#include <memory>
#include <optional>

#include "core/text.hpp"
#include "runtime/keeper/protocol.hpp"

namespace stillframe {

/// One save or snapshot, as this rank sees it.
struct Save {
  int64_t number = 0;
  int64_t step = 0;
  bool durable = true;
  Clock::time_point started;
  /// How long the trainer has waited for it, in the call and at the fence.
  double stall_seconds = 0;
  /// From the call until this rank's snapshot was in host memory, and until the outcome.
  double capture_seconds = 0;
  double total_seconds = 0;

  bool begun = false;
  bool capturing = false;
  bool fenced = false;
  /// The keeper is reading its buffer.
  bool writing = false;
  bool overdue = false;
  std::optional<bool> all_refused;
  /// Why this rank's capture failed.
  std::string capture_error;
  std::optional<protocol::Outcome> outcome;
  /// The whole message for the user, once it has failed.
  std::string failure;
  /// The user has seen its failure.
  bool reported = false;

  bool failed() const { return outcome && !outcome->error.empty(); }
  bool busy() const { return capturing || writing; }
};
using SavePtr = std::shared_ptr<Save>;

/// The saves that are not over yet, and the buffers that they occupy.
class Ledger {
 public:
  explicit Ledger(size_t slots) : slots_(slots) {}

  int64_t last_number() const { return last_number_; }
  /// The newest save that every rank has captured.
  int64_t agreed() const { return agreed_; }
  size_t slot_count() const { return slots_.size(); }

  SavePtr begin(int64_t step, bool durable, Clock::time_point now);
  /// Other ranks' news can come before this rank begins a save. Null if the save is long over.
  SavePtr find(int64_t number);
  /// The first outcome counts. Returns the save if this was it.
  SavePtr conclude(const protocol::Outcome& outcome);

  /// With several buffers, one is reused only when all ranks have a newer snapshot, so that a kill at
  /// any moment leaves a step that they all hold.
  std::optional<size_t> free_slot() const;
  void occupy(size_t slot, SavePtr save) { slots_[slot] = std::move(save); }

  /// Begun saves for which `condition` holds, oldest first.
  template <class Condition>
  std::vector<SavePtr> where(const Condition& condition) const {
    std::vector<SavePtr> found;
    for (const auto& [number, save] : saves_) {
      if (save->begun && condition(*save)) found.push_back(save);
    }
    return found;
  }

 private:
  std::map<int64_t, SavePtr> saves_;
  std::vector<SavePtr> slots_;
  int64_t last_number_ = 0;
  int64_t agreed_ = 0;
};

}  // namespace stillframe
