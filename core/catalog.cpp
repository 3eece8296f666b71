#include "core/catalog.hpp"

#include <algorithm>
#include <set>

#include "core/error.hpp"

namespace stillframe {
namespace {

struct Held {
  const Chunk* chunk = nullptr;
  const Contribution* by = nullptr;
  std::optional<uint64_t> fingerprint;
};

struct Differences {
  std::set<std::string> names;
  std::set<int> ranks;

  void add(const std::string& name, int rank, int other_rank) {
    names.insert("'" + name + "'");
    ranks.insert({rank, other_rank});
  }

  void throw_if_any() const {
    if (names.empty()) return;
    throw Error("state that must be the same on every rank differs on ", format_ranks({ranks.begin(), ranks.end()}),
                ": ", format_list({names.begin(), names.end()}), ". If it is meant to differ, pass it under per_rank");
  }
};

Entry without_chunks(const Entry& e) {
  return {e.name, e.path, e.dtype, e.item_bytes, e.shape, e.sharing, e.on_accelerator, e.placement, e.alias_of, {}};
}

// Gives `entry` one written chunk for each distinct box that is held.
void choose_chunks(Entry& entry, std::vector<Held> held, Differences& differences) {
  std::ranges::sort(held, {}, [](const Held& h) { return std::tie(h.chunk->box, h.by->rank); });
  for (auto first = held.begin(); first != held.end();) {
    const auto last = std::find_if(first, held.end(), [&](const Held& h) { return h.chunk->box != first->chunk->box; });
    for (auto other = first + 1; other != last; ++other) {
      if (other->fingerprint && first->fingerprint && other->fingerprint != first->fingerprint)
        differences.add(entry.name, first->by->rank, other->by->rank);
    }
    const auto writer = std::find_if(first, last, [](const Held& h) { return h.chunk->written(); });
    if (writer == last) {
      differences.add(entry.name, first->by->rank, first->by->rank);  // Its writer does not have it.
    } else {
      entry.chunks.emplace_back(*writer->chunk).file += writer->by->first_file;
    }
    first = last;
  }
}

void check_tiling(const Entry& entry) {
  std::vector<const Box*> boxes;
  boxes.reserve(entry.chunks.size());
  for (const Chunk& chunk : entry.chunks) boxes.push_back(&chunk.box);
  if (!tiles(boxes, entry.shape)) {
    throw Error("the ranks' parts of '", entry.name, "' do not cover its shape ", format_dims(entry.shape),
                " exactly once. Every rank that holds a part must take part in the save");
  }
}

std::vector<Held> held_chunks(const Entry& entry, const Contribution& by, size_t& next_fingerprint) {
  std::vector<Held> held;
  for (const Chunk& chunk : entry.chunks) {
    held.push_back({&chunk, &by, std::nullopt});
    if (!chunk.fingerprinted || by.fingerprints.empty()) continue;
    if (next_fingerprint == by.fingerprints.size()) throw Damage("rank ", by.rank, " sent too few fingerprints");
    held.back().fingerprint = by.fingerprints[next_fingerprint++];
  }
  return held;
}

}  // namespace

Catalog::Catalog(const std::vector<Contribution>& contributions) {
  Differences differences;
  std::vector<std::vector<Held>> held;
  std::vector<int> first_ranks;
  for (const Contribution& by : contributions) {
    size_t next_fingerprint = 0;
    for (const Entry& entry : by.plan->entries) {
      std::vector<Held> chunks = held_chunks(entry, by, next_fingerprint);
      const auto [found, added] = by_name_.try_emplace(entry.name, entries_.size());
      const size_t i = found->second;
      if (added) {
        entries_.push_back(without_chunks(entry));
        first_ranks.push_back(by.rank);
        held.push_back(std::move(chunks));
      } else if (entry.sharing == Sharing::may_differ) {
        Entry& variant = variants_[{i, by.rank}] = without_chunks(entry);
        choose_chunks(variant, std::move(chunks), differences);
      } else if (entry.dtype != entries_[i].dtype || entry.item_bytes != entries_[i].item_bytes ||
                 entry.shape != entries_[i].shape) {
        differences.add(entry.name, first_ranks[i], by.rank);
      } else {
        if (entry.alias_of.empty())
          entries_[i].alias_of.clear();  // A pipeline stage may hold only one of two tied names.
        held[i].insert(held[i].end(), chunks.begin(), chunks.end());
      }
    }
  }
  for (size_t i = 0; i < entries_.size(); ++i) choose_chunks(entries_[i], std::move(held[i]), differences);
  differences.throw_if_any();
  for (const Entry& entry : entries_) check_tiling(holder(entry));
  for (const auto& [key, variant] : variants_) check_tiling(holder(variant, key.second));
}

const Entry* Catalog::find(const std::string& name, int rank) const {
  const auto found = by_name_.find(name);
  if (found == by_name_.end()) return nullptr;
  const auto variant = variants_.find({found->second, rank});
  return variant == variants_.end() ? &entries_[found->second] : &variant->second;
}

const Entry& Catalog::holder(const Entry& entry, int rank) const {
  const Entry* target = entry.alias_of.empty() ? &entry : find(entry.alias_of, rank);
  if (target == nullptr || !target->alias_of.empty() || target->shape != entry.shape || target->dtype != entry.dtype) {
    throw Error("'", entry.name, "' is tied to '", entry.alias_of, "', which does not hold its bytes");
  }
  return *target;
}

}  // namespace stillframe
