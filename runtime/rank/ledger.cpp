#include "runtime/rank/ledger.hpp"

namespace stillframe {

SavePtr Ledger::begin(int64_t step, bool durable, Clock::time_point now) {
  std::erase_if(saves_, [](const auto& entry) {
    const Save& save = *entry.second;
    return save.begun && save.outcome && !save.busy() && (!save.failed() || save.reported);
  });
  SavePtr save = find(last_number_ + 1);
  ++last_number_;
  save->step = step;
  save->durable = durable;
  save->started = now;
  save->begun = true;
  return save;
}

SavePtr Ledger::find(int64_t number) {
  if (number > last_number_) saves_.try_emplace(number, std::make_shared<Save>(Save{number}));
  const auto found = saves_.find(number);
  return found == saves_.end() ? nullptr : found->second;
}

SavePtr Ledger::conclude(const protocol::Outcome& outcome) {
  SavePtr save = find(outcome.number);
  if (!save || save->outcome) return nullptr;
  save->outcome = outcome;
  if (!save->failed()) agreed_ = std::max(agreed_, outcome.number);
  return save;
}

std::optional<size_t> Ledger::free_slot() const {
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    const SavePtr& save = slots_[slot];
    if (!save || (!save->busy() && (slots_.size() == 1 || save->failed() || save->number < agreed_))) return slot;
  }
  return std::nullopt;
}

}  // namespace stillframe
