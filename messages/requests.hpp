#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "core/device.hpp"
#include "core/history.hpp"
#include "core/reshard.hpp"
#include "core/transfers.hpp"

/// Every message between actors. A request names the type of its result.
namespace stillframe {

class Checkpoint;
class SharedBuffer;
struct EncodedPlan;
struct Snapshot;

struct Nothing {};

template <class T>
concept Request = requires { typename T::Result; };

/// Errors travel inside replies, since CAF ends an actor that throws or that receives an error.
template <Request R>
struct Reply {
  typename R::Result value{};
  std::exception_ptr error;

  /// Empty if the request succeeded.
  std::string error_text() const {
    try {
      if (error) std::rethrow_exception(error);
      return "";
    } catch (const std::exception& exception) {
      return exception.what();
    }
  }
};

struct ResolvedPlan {
  std::shared_ptr<const EncodedPlan> encoded;
  std::vector<Copy> copies;
  std::vector<Copy> replicas;
};

/// Python values, pickled. Item i belongs to entry i of the description.
struct Values {
  Description description;
  /// Each in parts, so that a large array is copied only once, into the snapshot.
  std::vector<std::vector<Bytes>> pickles;
  std::vector<std::shared_ptr<const void>> owners;
  std::vector<uint64_t> fingerprints;
};

/// The state of one rank at one call.
struct LiveState {
  /// The same object for as long as names and shapes stay the same.
  std::shared_ptr<const Description> description;
  std::shared_ptr<Tensors> tensors;
  std::shared_ptr<const Values> values;
};

struct Resolve {
  struct Result {
    std::shared_ptr<const ResolvedPlan> tensors;
    std::shared_ptr<const ResolvedPlan> values;
  };
  LiveState state;
  std::shared_ptr<const Ownership> ownership;
};

/// Allocates, touches and pins the buffers that have not been used yet.
struct Prepare {
  using Result = Nothing;
  size_t slots = 1;
  uint64_t bytes = 0;
  std::shared_ptr<const std::atomic<bool>> cancelled;
};

/// Takes a snapshot as far as the trainer has to wait. FinishCapture must follow if it succeeds.
struct Capture {
  struct Result {
    bool fenced = false;
    bool draining = false;
  };
  SaveInfo save;
  size_t slot = 0;
  LiveState state;
  Resolve::Result plans;
  Sampling sampling;
};

struct FinishCapture {
  using Result = Nothing;
  /// The optimizer may step again.
  std::function<void()> open_fence;
  /// Hands the finished snapshot to the keeper.
  std::function<void(const Snapshot&, const SharedBuffer&)> submit;
};

/// Streams boxes of a checkpoint into live tensors.
struct Fill {
  using Result = Nothing;
  std::shared_ptr<Checkpoint> checkpoint;
  std::shared_ptr<const std::vector<Wanted>> wanted;
  std::shared_ptr<Tensors> tensors;
  std::shared_ptr<const std::atomic<bool>> cancelled;
};

/// Gives every rank the boxes that it wants, from the ranks that hold them.
struct Redistribute {
  using Result = Nothing;
  std::shared_ptr<const Parts> parts;
  std::shared_ptr<Collective> collective;
  uint64_t bucket_bytes = 0;
};

struct Persist {
  using Result = Nothing;
  std::shared_ptr<const Snapshot> snapshot;
  std::shared_ptr<const SharedBuffer> buffer;
};

/// Tries to take the lease for a launch. Once it has, it finishes or clears what others left.
struct Lead {
  using Result = bool;
  std::string launch;
};

/// Commits a save if all its receipts are there.
struct TryCommit {
  using Result = std::optional<SaveFigures>;
  std::string save_id;
};

struct DiscardSave {
  using Result = Nothing;
  std::string save_id;
};

struct SetAside {
  using Result = std::string;
  int64_t step = 0;
};

/// The launch's trainers on this node are gone, but its writes may go on.
struct WindDown {
  using Result = Nothing;
};

/// The launch's writes have ended: commits what is complete, if the lease can be had, and lets go.
struct Sweep {
  using Result = Nothing;
  std::string launch;
  /// Every rank closed, so nothing that is incomplete will be completed.
  bool closed = false;
  bool standalone = false;
};

struct EmptyTrash {
  using Result = Nothing;
};

}  // namespace stillframe
