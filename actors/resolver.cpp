#include "actors/resolver.hpp"

#include "messages/typed_actor.hpp"
#include "storage/dcp_item.hpp"
#include "storage/index.hpp"

namespace stillframe {
namespace {

std::shared_ptr<const ResolvedPlan> resolve(const Description& description, const Ownership& ownership) {
  CapturePlan plan = make_plan(description, ownership, item_margins);
  return std::make_shared<const ResolvedPlan>(
      ResolvedPlan{encode_plan(std::move(plan.plan)), std::move(plan.copies), std::move(plan.replicas)});
}

class ResolverState {
 public:
  explicit ResolverState(Log log) : log_(std::move(log)) {}

  Resolve::Result handle(const Resolve& request) {
    if (request.state.description != description_ || request.ownership != ownership_) {
      const auto start = Clock::now();
      plan_ = resolve(*request.state.description, *request.ownership);
      description_ = request.state.description;
      ownership_ = request.ownership;
      const uint64_t bytes = plan_->encoded->plan.total_bytes();
      log_.write({.kind = "planned",
                  .message = concat("planned ", description_->size(), " tensors, of which this rank writes ",
                                    format_bytes(bytes)),
                  .bytes = bytes,
                  .seconds = seconds_since(start)});
    }
    return {plan_, resolve(request.state.values->description, *ownership_)};
  }

 private:
  Log log_;
  std::shared_ptr<const Description> description_;
  std::shared_ptr<const Ownership> ownership_;
  std::shared_ptr<const ResolvedPlan> plan_;
};

}  // namespace

Resolver spawn_resolver(caf::actor_system& system, Log log) {
  Resolver resolver;
  start_actor(system, std::make_shared<ResolverState>(std::move(log)), resolver);
  return resolver;
}

}  // namespace stillframe
