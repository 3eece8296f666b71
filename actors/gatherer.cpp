#include "actors/gatherer.hpp"

#include "messages/typed_actor.hpp"
#include "storage/codec.hpp"

namespace stillframe {
namespace {

struct GathererState {
  Log log;

  Nothing handle(const Redistribute& request) const {
    const auto start = Clock::now();
    Collective& collective = *request.collective;
    std::vector<Parts> by_rank;
    for (const std::string& parts : collective.all_gather(encode(*request.parts)))
      by_rank.push_back(decode<Parts>(parts, "a rank's list of parts"));
    // Two rounds are under way at once, each with something to send and to receive: two buckets in all.
    const uint64_t per_peer = request.bucket_bytes / 2 / std::max<size_t>(by_rank.size() - 1, 1);
    const TransferPlan plan = plan_transfers(by_rank, collective.rank(), per_peer);
    size_t rounds = 0;
    for (const std::string& count : collective.all_gather(encode(plan.rounds())))
      rounds = std::max(rounds, decode<size_t>(count, "a rank's count of rounds"));

    if (rounds > 0) collective.start(plan, 0);
    for (const auto& [from, to] : plan.local) collective.copy_locally(from, to);
    for (size_t round = 0; round < rounds; ++round) {
      if (round + 1 < rounds) collective.start(plan, round + 1);
      collective.finish(plan, round);
    }
    uint64_t bytes = 0;
    for (const Part& part : request.parts->wanted) bytes += volume(part.box.size) * part.item_bytes;
    const double seconds = seconds_since(start);
    log.write({.kind = "gathered",
               .message = concat("gathered ", format_transfer(bytes, seconds), " in ", rounds, " rounds"),
               .bytes = bytes,
               .seconds = seconds});
    return {};
  }
};

}  // namespace

Gatherer spawn_gatherer(caf::actor_system& system, Log log) {
  Gatherer gatherer;
  start_actor(system, std::make_shared<GathererState>(GathererState{std::move(log)}), gatherer);
  return gatherer;
}

}  // namespace stillframe
