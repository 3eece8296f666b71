#pragma once

#include <string>
#include <vector>

#include "core/box.hpp"

namespace stillframe {

/// A box of a named global tensor that a rank has, or wants, as one of its live tensors.
struct Part {
  std::string name;
  Box box;
  size_t tensor = 0;
  std::string dtype;
  int64_t item_bytes = 1;
  STILLFRAME_FIELDS(name, box, tensor, dtype, item_bytes)
};

struct Parts {
  std::vector<Part> held;
  std::vector<Part> wanted;
  STILLFRAME_FIELDS(held, wanted)
};

/// A box of one of this rank's live tensors. It travels row-major, in the dtype of `source`.
struct Transfer {
  size_t tensor = 0;
  Box box;
  const Part* source = nullptr;
  /// Its place among the bytes that go to, or come from, one peer in one round.
  uint64_t offset = 0;
};

struct Bucket {
  std::vector<Transfer> transfers;
  uint64_t bytes = 0;
};

/// One rank's share of moving every wanted box from a rank that holds it.
struct TransferPlan {
  /// By peer, then by round.
  std::vector<std::vector<Bucket>> sends;
  std::vector<std::vector<Bucket>> receives;
  /// What this rank gives itself: from, to.
  std::vector<std::pair<Transfer, Transfer>> local;

  size_t rounds() const;
};

/// No bucket exceeds `bucket_bytes`. Throws if the ranks together do not hold all that `rank` wants.
TransferPlan plan_transfers(const std::vector<Parts>& by_rank, size_t rank, uint64_t bucket_bytes);

/// Moves bytes between the live tensors of all ranks. Every rank makes the same calls.
class Collective : Immovable {
 public:
  virtual ~Collective() = default;
  virtual size_t rank() const = 0;
  virtual std::vector<std::string> all_gather(const std::string& mine) = 0;
  virtual void copy_locally(const Transfer& from, const Transfer& to) = 0;
  /// Packs and starts a round. At most two rounds are unfinished at a time.
  virtual void start(const TransferPlan& plan, size_t round) = 0;
  /// Waits for a round and unpacks it.
  virtual void finish(const TransferPlan& plan, size_t round) = 0;
};

}  // namespace stillframe
