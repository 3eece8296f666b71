#include "core/history.hpp"

#include <algorithm>
#include <limits>

#include "core/error.hpp"

namespace stillframe {
namespace {

bool has_claim(const SaveInfo& save, const Commit& commit) {
  return save.restored_sequence != 0 || commit.launch == save.launch;
}

}  // namespace

Commit next_commit(const History& history, const SaveInfo& save) {
  Commit next{save.step, 1, save.restored_sequence, save.launch, save.number, save.rescued};
  for (const Commit& commit : history) {
    next.sequence = std::max(next.sequence, commit.sequence + 1);
    if (commit.set_aside) continue;
    if (commit.launch == save.launch && commit.number > save.restored_after)
      next.parent = std::max(next.parent, commit.sequence);
    if (commit.step == save.step && !has_claim(save, commit)) {
      throw Error("another run saved step ", save.step,
                  " in this folder, and this run did not restore from it. Call restore() first, or use another folder");
    }
  }
  return next;
}

std::optional<Commit> newest(const History& history) {
  int64_t ceiling = std::numeric_limits<int64_t>::max();
  while (true) {
    const Commit* best = nullptr;
    for (const Commit& commit : history) {
      if (commit.sequence <= ceiling && (best == nullptr || commit.sequence > best->sequence)) best = &commit;
    }
    if (best == nullptr) return std::nullopt;
    if (!best->set_aside) return *best;
    ceiling = std::min(best->parent, best->sequence - 1);
  }
}

std::optional<Commit> newest_survivor(History history, const SaveInfo& save) {
  std::erase_if(history, [&](const Commit& commit) { return commit.set_aside || commit.step == save.step; });
  History after = history;
  after.push_back(next_commit(history, save));
  const std::vector<int64_t> retired = steps_to_retire(std::move(after), save);
  std::erase_if(history, [&](const Commit& commit) { return std::ranges::count(retired, commit.step) > 0; });
  return newest(history);
}

std::vector<int64_t> steps_to_retire(History history, const SaveInfo& save) {
  const KeepPolicy& keep = save.keep;
  if (keep.last == 0 && keep.every_steps == 0) return {};
  std::erase_if(history, [&](const Commit& commit) { return commit.set_aside || !has_claim(save, commit); });
  std::ranges::sort(history, std::greater(), &Commit::sequence);
  const int64_t last = std::max<int64_t>(keep.last, 1);
  int64_t regular = 0;
  int64_t rescued = 0;
  std::vector<int64_t> steps;
  for (const Commit& commit : history) {
    // Rescued snapshots have a count of their own, so that a crash loop evicts only its own kind.
    const bool recent = regular < last && (!commit.rescued || rescued < last);
    ++(commit.rescued ? rescued : regular);
    const bool milestone = keep.every_steps != 0 && commit.step % keep.every_steps == 0;
    if (!recent && !milestone) steps.push_back(commit.step);
  }
  return steps;
}

}  // namespace stillframe
