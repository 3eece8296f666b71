#include "core/catalog.hpp"

#include <algorithm>
#include <utility>

#include "core/error.hpp"

namespace stillframe {
namespace {

void check_tiling(const Entry& entry) {
  std::vector<const Box*> boxes;
  boxes.reserve(entry.chunks.size());
  for (const Chunk& chunk : entry.chunks) boxes.push_back(&chunk.box);
  if (!tiles(boxes, entry.shape)) {
    throw Error("the ranks' parts of '", entry.name, "' do not cover its shape ", format_dims(entry.shape),
                " exactly once. Every rank that holds a part must take part in the save");
  }
}

}  // namespace

Entry without_chunks(const Entry& entry) {
  return {entry.name,    entry.path,           entry.dtype,     entry.item_bytes, entry.shape,
          entry.sharing, entry.on_accelerator, entry.placement, entry.alias_of,   {}};
}

bool covers(const Entry& entry, const Box& box) {
  if (!fits_in(box, entry.shape)) return false;
  if (entry.chunks.size() == 1 && entry.chunks[0].box == box) return true;
  std::vector<Box> parts;
  for (const Chunk& chunk : entry.chunks) {
    if (auto part = intersect(chunk.box, box)) parts.push_back(relative_to(std::move(*part), box.offset));
  }
  std::vector<const Box*> boxes(parts.size());
  std::ranges::transform(parts, boxes.begin(), [](const Box& part) { return &part; });
  return tiles(boxes, box.size);
}

Catalog::Catalog(std::vector<Entry> entries) : entries_(std::move(entries)) {
  by_name_.reserve(entries_.size());
  for (const Entry& entry : entries_) {
    if (!by_name_.emplace(entry.name, by_name_.size()).second) throw Damage("two entries are named '", entry.name, "'");
  }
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

bool Catalog::owns(const Entry& entry) const {
  return !std::less()(&entry, entries_.data()) && std::less()(&entry, entries_.data() + entries_.size());
}

void Catalog::for_each_version(const std::function<void(const Entry&)>& visit) const {
  for (const Entry& entry : entries_) visit(entry);
  for (const auto& [key, variant] : variants_) visit(variant);
}

size_t Catalog::chunk_count() const {
  size_t count = 0;
  for (const Entry& entry : entries_) count += entry.chunks.size();
  return count;
}

void Catalog::drop_chunks() {
  for (Entry& entry : entries_) entry.chunks = std::vector<Chunk>();
  variants_.clear();
}

void Differences::add(const std::string& name, int rank, int other_rank) {
  names.insert("'" + name + "'");
  ranks.insert({rank, other_rank});
}

void Differences::throw_if_any() const {
  if (names.empty()) return;
  throw Error("state that must be the same on every rank differs on ", format_ranks({ranks.begin(), ranks.end()}), ": ",
              format_list({names.begin(), names.end()}), ". If it is meant to differ, pass it under per_rank");
}

void Replicas::compare(const Catalog& catalog, const std::vector<std::span<const uint64_t>>& fingerprints_by_rank,
                       Differences& differences) const {
  const auto fingerprint = [&](int32_t rank, uint32_t index) {
    if (index >= fingerprints_by_rank[rank].size()) throw Damage("rank ", rank, " sent too few fingerprints");
    return fingerprints_by_rank[rank][index];
  };
  for (const Pair& pair : pairs) {
    if (fingerprint(pair.rank, pair.fingerprint) != fingerprint(pair.other_rank, pair.other_fingerprint))
      differences.add(catalog.entries()[pair.entry].name, pair.rank, pair.other_rank);
  }
}

void CatalogBuilder::add(int rank, const Plan& plan, int32_t first_file) {
  replicas_.places.resize(rank + 1);
  std::vector<Place>& places = replicas_.places[rank];
  uint32_t fingerprints = 0;
  const auto hold = [&](const Entry& entry, std::vector<Held>& held) {
    for (const Chunk& chunk : entry.chunks) {
      held.push_back({chunk, rank, first_file, static_cast<uint32_t>(places.size()), fingerprints});
      if (!chunk.written()) places.emplace_back();
      if (chunk.fingerprinted) ++fingerprints;
    }
  };
  for (const Entry& entry : plan.entries) {
    if (!passed_over_.empty() && entry.name.starts_with(passed_over_)) continue;
    const auto [found, added] = catalog_.by_name_.try_emplace(entry.name, catalog_.entries_.size());
    const size_t i = found->second;
    if (added) {
      catalog_.entries_.push_back(without_chunks(entry));
      first_ranks_.push_back(rank);
      hold(entry, held_.emplace_back());
      continue;
    }
    Entry& known = catalog_.entries_[i];
    if (entry.sharing == Sharing::may_differ) {
      std::vector<Held> own;
      hold(entry, own);
      choose_chunks(i, catalog_.variants_[{i, rank}] = without_chunks(entry), std::move(own));
    } else if (entry.dtype != known.dtype || entry.item_bytes != known.item_bytes || entry.shape != known.shape) {
      differences_.add(entry.name, first_ranks_[i], rank);
    } else {
      if (entry.alias_of.empty()) known.alias_of.clear();  // A pipeline stage may hold only one of two tied names.
      hold(entry, held_[i]);
    }
  }
}

// Gives `entry` one written chunk for each distinct box that is held.
void CatalogBuilder::choose_chunks(size_t index, Entry& entry, std::vector<Held> held) {
  std::ranges::sort(held, {}, [](const Held& one) { return std::tie(one.chunk.box, one.rank); });
  for (auto rest = std::span(held); !rest.empty();) {
    const Held& first = rest.front();
    const std::span same(rest.begin(),
                         std::ranges::find_if(rest, [&](const Held& one) { return one.chunk.box != first.chunk.box; }));
    rest = rest.subspan(same.size());
    const auto writer = std::ranges::find_if(same, [](const Held& one) { return one.chunk.written(); });
    if (writer == same.end()) {
      differences_.add(entry.name, first.rank, first.rank);  // Its writer does not have it.
      continue;
    }
    for (const Held& other : same) {
      if (!other.chunk.written())
        replicas_.places[other.rank][other.place] = {writer->rank, writer->chunk.file, writer->chunk.offset};
      if (&other != &first && other.chunk.fingerprinted && first.chunk.fingerprinted) {
        replicas_.pairs.push_back(
            {static_cast<uint32_t>(index), first.rank, first.fingerprint, other.rank, other.fingerprint});
      }
    }
    entry.chunks.emplace_back(std::move(writer->chunk)).file += writer->first_file;
  }
}

Catalog CatalogBuilder::finish() {
  for (size_t i = 0; i < held_.size(); ++i) choose_chunks(i, catalog_.entries_[i], std::move(held_[i]));
  differences_.throw_if_any();
  for (const Entry& entry : catalog_.entries_) check_tiling(catalog_.holder(entry));
  for (const auto& [key, variant] : catalog_.variants_) check_tiling(catalog_.holder(variant, key.second));
  return std::move(catalog_);
}

Catalog catalog_of(const Plan& plan) {
  CatalogBuilder builder;
  builder.add(0, plan, 0);
  return builder.finish();
}

}  // namespace stillframe
