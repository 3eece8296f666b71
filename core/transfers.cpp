#include "core/transfers.hpp"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "core/error.hpp"

namespace stillframe {
namespace {

constexpr uint64_t kAlignment = 16;

struct Holder {
  size_t rank = 0;
  const Part* part = nullptr;
};

void enqueue(std::vector<Bucket>& buckets, const Part& mine, const Part& source, const Box& overlap,
             uint64_t bucket_bytes) {
  for (Box& box : split(overlap, static_cast<int64_t>(bucket_bytes) / source.item_bytes)) {
    const uint64_t bytes = round_up(volume(box.size) * source.item_bytes, kAlignment);
    if (buckets.empty() || buckets.back().bytes + bytes > bucket_bytes) buckets.emplace_back();
    Bucket& bucket = buckets.back();
    bucket.transfers.push_back({mine.tensor, relative_to(std::move(box), mine.box.offset), &source, bucket.bytes});
    bucket.bytes += bytes;
  }
}

// A rank serves itself if it can. Otherwise replicas take turns.
const Holder& pick(const std::vector<Holder>& holders, size_t receiver) {
  const auto self = std::ranges::lower_bound(holders, receiver, {}, &Holder::rank);
  return self != holders.end() && self->rank == receiver ? *self : holders[receiver % holders.size()];
}

}  // namespace

size_t TransferPlan::rounds() const {
  size_t most = 0;
  for (size_t peer = 0; peer < sends.size(); ++peer) most = std::max({most, sends[peer].size(), receives[peer].size()});
  return most;
}

TransferPlan plan_transfers(const std::vector<Parts>& by_rank, size_t rank, uint64_t bucket_bytes) {
  bucket_bytes = std::max(bucket_bytes / kAlignment * kAlignment, kAlignment);
  std::unordered_map<std::string_view, std::map<Box, std::vector<Holder>>> sources;
  for (size_t holder = 0; holder < by_rank.size(); ++holder) {
    for (const Part& part : by_rank[holder].held) sources[part.name][part.box].push_back({holder, &part});
  }
  TransferPlan plan;
  plan.sends.resize(by_rank.size());
  plan.receives.resize(by_rank.size());
  const auto route = [&](size_t receiver, const Part& wanted, const Holder& from, const Box& overlap) {
    const Part& source = *from.part;
    if (from.rank == rank && receiver == rank) {
      plan.local.emplace_back(Transfer{source.tensor, relative_to(overlap, source.box.offset), &source},
                              Transfer{wanted.tensor, relative_to(overlap, wanted.box.offset), &source});
    } else if (from.rank == rank) {
      enqueue(plan.sends[receiver], source, source, overlap, bucket_bytes);
    } else if (receiver == rank) {
      enqueue(plan.receives[from.rank], wanted, source, overlap, bucket_bytes);
    }
  };
  for (size_t receiver = 0; receiver < by_rank.size(); ++receiver) {
    for (const Part& wanted : by_rank[receiver].wanted) {
      int64_t covered = 0;
      for (const auto& [box, holders] : sources[wanted.name]) {
        const auto overlap = box.size.size() == wanted.box.size.size() ? intersect(box, wanted.box) : std::nullopt;
        if (!overlap) continue;
        covered += volume(overlap->size);
        route(receiver, wanted, pick(holders, receiver), *overlap);
      }
      if (covered != volume(wanted.box.size))
        throw Error("the ranks' parts of '", wanted.name, "' do not cover it exactly once");
    }
  }
  return plan;
}

}  // namespace stillframe
