#pragma once

#include <map>
#include <memory>

#include "actors/shared_buffer.hpp"
#include "messages/interfaces.hpp"
#include "runtime/keeper/channel.hpp"
#include "runtime/keeper/protocol.hpp"
#include "storage/persist.hpp"

namespace stillframe {

/// A buffer of a trainer, and the snapshot that was last submitted in it.
struct Held {
  std::shared_ptr<SharedBuffer> buffer;
  std::shared_ptr<Snapshot> snapshot;
  /// It is written, or on its way.
  bool persisted = false;

  std::optional<Clock::time_point> writing_since;

  /// The trainer has not begun to overwrite it.
  bool intact() const { return snapshot && buffer->stamp() == snapshot->save.number; }
};

/// One rank, as its keeper knows it.
struct Trainer {
  std::unique_ptr<Channel> channel;
  /// Counts its messages. An answer names the one that it is for.
  int64_t heard = 0;
  bool greeted = false;
  bool gone = false;
  protocol::Hello hello;
  Persister persister;
  SharedPlan tensor_plan;
  std::map<size_t, Held> slots;
  int64_t last_number = 0;

  void tell(const protocol::ToRank& message, const std::vector<int>& descriptors = {}) const;
  Held& accept(protocol::Submit submit, Descriptor buffer);
  Held* find(int64_t number);
  protocol::TrainerReport report() const;
};

/// The trainers of one start of a job that are on this node.
struct Launch {
  enum class Phase : uint8_t { running, writing, sweeping, ended };

  protocol::Hello hello;
  std::vector<std::shared_ptr<Trainer>> trainers;
  Phase phase = Phase::running;
  bool died = false;
  bool leads = false;
  int writes = 0;
  int64_t agreed = 0;
  /// The save that rank 0 has written and that is not committed yet.
  std::optional<SaveInfo> awaited;
  bool commit_requested = false;
  bool new_receipts = false;

  bool has_every_rank() const { return std::ssize(trainers) == hello.world_size; }
  /// The lowest rank that is still here, which passes news on to the whole job. Null if there is none.
  const Trainer* spokesman() const;
  /// The snapshots to write once the trainers are dead, newest first.
  std::vector<int64_t> worth_rescuing() const;
  /// Adds the save's data files that are in memory.
  void lend(const std::string& save_id, std::vector<protocol::LentFile>& files, std::vector<int>& descriptors) const;
};

}  // namespace stillframe
