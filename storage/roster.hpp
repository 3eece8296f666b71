#pragma once

#include "storage/index.hpp"

/// A checkpoint's roster lets a rank find all that it held, wherever it was written, with a number of
/// reads that does not depend on the world size.
namespace stillframe {

/// The entries that are not one rank's own, as two encoded plans without chunks.
struct SharedNames {
  std::string save_id;
  std::string tensors;
  std::string values;

  STILLFRAME_FIELDS(save_id, tensors, values)
};

struct RankRecord {
  std::string save_id;
  size_t rank = 0;
  IndexSummary index;
  /// The encoded Places of the chunks that its two plans do not write.
  std::string tensor_places;
  std::string value_places;

  STILLFRAME_FIELDS(save_id, rank, index, tensor_places, value_places)
};

std::string roster_name(const std::string& save_id);
/// The id of the save that a roster belongs to, or nothing if this is no roster's name.
std::optional<std::string> save_of_roster(const std::string& name);
std::string render_roster(const SharedNames& names, const std::vector<RankRecord>& ranks);

/// Reads records one by one. Each throws Damage unless it is whole and of this save.
class Roster {
 public:
  Roster(std::unique_ptr<Reader> file, std::string save_id, std::string where);
  Roster(const Store& store, const std::string& folder, const std::string& save_id);

  /// For a reader that will ask for every rank.
  void read_ahead();
  SharedNames names() const;
  RankRecord record(size_t rank) const;
  const std::string& where() const { return where_; }

 private:
  template <class Record>
  Record read(size_t slot) const;

  std::unique_ptr<Reader> file_;
  std::string save_id_;
  std::string where_;
};

}  // namespace stillframe
