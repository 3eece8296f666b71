#pragma once

#include <unordered_map>
#include <vector>

#include "core/description.hpp"

namespace stillframe {

/// Something that a rank holds and that other ranks may hold too.
struct Holding {
  uint64_t id = 0;
  uint64_t bytes = 0;
  STILLFRAME_FIELDS(id, bytes)
};

enum class Duty : uint8_t {
  sole_holder,  ///< Write it. Nobody else has it.
  writer,       ///< Write it, and prove it equal to the replicas.
  witness,      ///< Only prove it equal.
};

std::vector<Holding> holdings_of(const Description& description);

/// Picks one writer for each id so that ranks write similar amounts. The result mirrors the input.
std::vector<std::vector<Duty>> share_out(const std::vector<std::vector<Holding>>& by_rank);

/// One rank's part of that agreement. What it does not cover is written by every rank that holds it,
/// which wastes bytes but loses none.
class Ownership {
 public:
  /// For a job of one rank.
  Ownership() = default;
  Ownership(const std::vector<Holding>& holdings, const std::vector<Duty>& duties);

  Duty duty(const Described& described, const Box& box) const;

 private:
  bool alone_ = true;
  std::unordered_map<uint64_t, Duty> duties_;
};

}  // namespace stillframe
