#pragma once

#include <optional>
#include <string>
#include <thread>

#include "core/text.hpp"
#include "storage/store.hpp"

namespace stillframe {

/// The right to commit and delete in a run's folder. Each holder creates the next epoch's file and
/// keeps touching it. Others judge it by whether it changes, so clocks need not agree. Every file is
/// empty, so that a full disk does not stop a restore.
class Lease : Immovable {
 public:
  enum class Attempt : uint8_t {
    acquired,
    /// The holder is ending its writes, or may be dead. Try again.
    wait,
    /// The holder is alive, and so are its trainers.
    in_use,
  };

  /// Only one live process can have a given `holder` name, so a namesake's lease is taken at once.
  Lease(Store& store, std::string holder, Clock::duration expiry = std::chrono::seconds(10));

  Attempt try_acquire();
  bool held() const { return epoch_ != 0; }
  /// The holder that the last attempt found.
  const std::string& rival() const { return rival_; }
  /// Throws unless this is still the holder.
  void check() const;
  /// Tells others that the trainers are gone, and the lease will soon be free.
  void mark_finishing();
  void release();

 private:
  struct Record {
    int64_t epoch = 0;
    std::string holder;
    bool finishing = false;
    bool released = false;
  };
  struct Sighting {
    int64_t epoch = 0;
    std::optional<FileStatus> heartbeat;
    Clock::time_point changed;
    int beats = 0;
  };

  Record newest_record() const;
  Attempt take(int64_t epoch);

  Store* store_;
  std::string holder_;
  Clock::duration expiry_;
  int64_t epoch_ = 0;
  std::string rival_;
  Sighting sighting_;
  std::jthread heartbeat_;
};

}  // namespace stillframe
