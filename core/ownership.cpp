#include "core/ownership.hpp"

#include <algorithm>
#include <unordered_set>

namespace stillframe {
namespace {

// Less than this is not spread out. From one rank, a restore gets it all with one read and not hundreds.
constexpr uint64_t kSmallBytes = 64;

uint64_t anchor_id(const Described& described) {
  return std::hash<std::string>()(described.anchor.empty() ? described.entry.name : described.anchor);
}

uint64_t box_id(uint64_t anchor, const Dims& shape, const Box& box) {
  uint64_t id = mix(anchor, box.size.size());
  for (size_t d = 0; d < std::min(shape.size(), box.size.size()); ++d)
    id = mix(mix(mix(id, shape[d]), box.offset[d]), box.size[d]);
  return id;
}

}  // namespace

std::vector<Holding> holdings_of(const Description& description) {
  std::vector<Holding> holdings;
  std::unordered_set<uint64_t> seen;
  for (const Described& described : description) {
    if (described.entry.sharing != Sharing::replicated || !described.entry.alias_of.empty()) continue;
    const uint64_t anchor = anchor_id(described);
    for (const Chunk& chunk : described.entry.chunks) {
      const uint64_t bytes = described.entry.bytes_of(chunk.box);
      if (bytes == 0) continue;
      // The anchor itself decides who writes what all its holders have whole, such as Adam's step.
      if (seen.insert(anchor).second)
        holdings.push_back({anchor, chunk.box.size == described.entry.shape ? kSmallBytes : 0});
      const uint64_t id = box_id(anchor, described.entry.shape, chunk.box);
      if (!described.entry.is_value() && seen.insert(id).second) holdings.push_back({id, bytes});
    }
  }
  return holdings;
}

std::vector<std::vector<Duty>> share_out(const std::vector<std::vector<Holding>>& by_rank) {
  struct Candidates {
    uint64_t bytes = 0;
    std::vector<std::pair<size_t, size_t>> places;  // rank, and index in that rank's holdings
  };
  std::vector<Candidates> all;
  std::unordered_map<uint64_t, size_t> by_id;
  std::vector<std::vector<Duty>> duties;
  for (size_t rank = 0; rank < by_rank.size(); ++rank) {
    duties.emplace_back(by_rank[rank].size(), Duty::witness);
    for (size_t i = 0; i < by_rank[rank].size(); ++i) {
      const auto [found, added] = by_id.try_emplace(by_rank[rank][i].id, all.size());
      if (added) all.push_back({by_rank[rank][i].bytes, {}});
      all[found->second].places.emplace_back(rank, i);
    }
  }
  // What has no choice goes first, then the largest: the greedy order that balances best.
  std::ranges::stable_sort(all, std::greater(),
                           [](const Candidates& c) { return std::pair(c.places.size() == 1, c.bytes); });
  std::vector<uint64_t> load(by_rank.size());
  for (const Candidates& candidates : all) {
    const auto [rank, i] = *std::ranges::min_element(
        candidates.places, {}, [&](auto place) { return candidates.bytes < kSmallBytes ? 0 : load[place.first]; });
    load[rank] += candidates.bytes;
    duties[rank][i] = candidates.places.size() == 1 ? Duty::sole_holder : Duty::writer;
  }
  return duties;
}

Ownership::Ownership(const std::vector<Holding>& holdings, const std::vector<Duty>& duties) : alone_(false) {
  for (size_t i = 0; i < holdings.size(); ++i) duties_.emplace(holdings[i].id, duties.at(i));
}

Duty Ownership::duty(const Described& described, const Box& box) const {
  if (alone_ || described.entry.sharing != Sharing::replicated) return Duty::sole_holder;
  const uint64_t anchor = anchor_id(described);
  auto found = duties_.find(box_id(anchor, described.entry.shape, box));
  if (found == duties_.end() && box.size == described.entry.shape) found = duties_.find(anchor);
  return found == duties_.end() ? Duty::writer : found->second;
}

}  // namespace stillframe
