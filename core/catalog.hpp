#pragma once

#include <functional>
#include <map>
#include <set>
#include <span>
#include <unordered_map>

#include "core/entry.hpp"

namespace stillframe {

/// The entries of a checkpoint, by name.
class Catalog {
 public:
  Catalog() = default;
  /// Throws Damage if two entries share a name.
  explicit Catalog(std::vector<Entry> entries);

  /// Where ranks may differ, these are the lowest rank's.
  const std::vector<Entry>& entries() const { return entries_; }
  /// The entry as `rank` saved it, or else as the lowest rank did. Null if there is none.
  const Entry* find(const std::string& name, int rank = -1) const;
  /// The entry that has the bytes: `entry` itself, unless it is an alias.
  const Entry& holder(const Entry& entry, int rank = -1) const;
  /// Whether this very object is one of `entries()`.
  bool owns(const Entry& entry) const;
  /// Visits every rank's version of every entry.
  void for_each_version(const std::function<void(const Entry&)>& visit) const;
  size_t chunk_count() const;
  void drop_chunks();

 private:
  friend class CatalogBuilder;

  std::vector<Entry> entries_;
  std::unordered_map<std::string, size_t> by_name_;
  std::map<std::pair<size_t, int>, Entry> variants_;
};

/// Where another rank wrote a chunk. The file's number is that of the writer's plan.
struct Place {
  int32_t rank = 0;
  int32_t file = 0;
  uint64_t offset = 0;

  STILLFRAME_FIELDS(rank, file, offset)
};

/// Names that should be the same on every rank and are not.
struct Differences {
  std::set<std::string> names;
  std::set<int> ranks;

  void add(const std::string& name, int rank, int other_rank);
  void throw_if_any() const;
};

/// What ties the ranks' plans together. It holds for as long as the plans do.
struct Replicas {
  /// Positions in two ranks' lists of fingerprints that must hold the same value.
  struct Pair {
    uint32_t entry = 0;
    int32_t rank = 0;
    uint32_t fingerprint = 0;
    int32_t other_rank = 0;
    uint32_t other_fingerprint = 0;
  };

  /// By rank, one for each chunk that it holds and did not write, in the order of its plan.
  std::vector<std::vector<Place>> places;
  std::vector<Pair> pairs;

  void compare(const Catalog& catalog, const std::vector<std::span<const uint64_t>>& fingerprints_by_rank,
               Differences& differences) const;
};

/// Merges ranks' plans into a catalog in which written chunks tile each entry exactly once. It keeps
/// no plan, so that thousands can pass through it.
class CatalogBuilder {
 public:
  CatalogBuilder() = default;
  /// Leaves out the names that start with a non-empty prefix, which makes `replicas` useless.
  explicit CatalogBuilder(std::string passed_over) : passed_over_(std::move(passed_over)) {}

  /// In rank order. `first_file` is the catalog's number for the plan's first file.
  void add(int rank, const Plan& plan, int32_t first_file);
  /// Throws if ranks disagree or a part is missing.
  Catalog finish();
  /// Complete after `finish`.
  Replicas& replicas() { return replicas_; }

 private:
  struct Held {
    Chunk chunk;
    int32_t rank = 0;
    int32_t first_file = 0;
    uint32_t place = 0;
    uint32_t fingerprint = 0;
  };

  void choose_chunks(size_t index, Entry& entry, std::vector<Held> held);

  std::string passed_over_;
  Catalog catalog_;
  std::vector<std::vector<Held>> held_;
  std::vector<int> first_ranks_;
  Differences differences_;
  Replicas replicas_;
};

/// The catalog of a checkpoint that one plan describes.
Catalog catalog_of(const Plan& plan);
Entry without_chunks(const Entry& entry);
/// Whether the entry's chunks cover `box` exactly once.
bool covers(const Entry& entry, const Box& box);

}  // namespace stillframe
