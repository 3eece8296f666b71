#include <cmath>
#include <iomanip>

#include "cli/commands.hpp"
#include "cli/comparison.hpp"
#include "cli/plain_values.hpp"

namespace stillframe {
namespace {

constexpr std::array<const char*, 2> kSides{"before", "after"};

/// A name and what holds its bytes on each side.
struct Pair {
  std::string name;
  std::array<const Entry*, 2> holders{};
  /// Positions in the list of comparisons, or of values.
  std::array<size_t, 2> results{};
};

// A file of weights lacks the "model." of the checkpoint that it was exported from.
std::string prefix_to_add(const Catalog& catalog, const Catalog& other) {
  const auto finds = [&](const std::string& prefix) {
    return std::ranges::count_if(catalog.entries(),
                                 [&](const Entry& entry) { return other.find(prefix + entry.name) != nullptr; });
  };
  return finds("") == 0 && finds("model.") > 0 ? "model." : "";
}

std::vector<Pair> pair_up(const std::array<const Catalog*, 2>& catalogs, const Arguments& arguments) {
  std::vector<Pair> pairs;
  std::unordered_map<std::string, size_t> positions;
  for (const size_t side : {0, 1}) {
    const Catalog& catalog = *catalogs.at(side);
    const std::string prefix = prefix_to_add(catalog, *catalogs.at(1 - side));
    for (const Entry& entry : catalog.entries()) {
      const std::string name = prefix + entry.name;
      if (!arguments.selects(name)) continue;
      const auto [found, added] = positions.try_emplace(name, pairs.size());
      if (added) pairs.push_back({name});
      pairs[found->second].holders.at(side) = &catalog.holder(entry);
    }
  }
  return pairs;
}

Dims index_of(int64_t position, const Dims& shape) { return boxes_of_range(shape, position, position + 1)[0].offset; }

std::string brief(double number) { return concat(std::setprecision(3), number); }

class Report {
 public:
  Report(const std::array<Checkpoint*, 2>& checkpoints, std::vector<Pair> pairs) {
    std::array<std::vector<const Entry*>, 2> wanted_values;
    for (Pair& pair : pairs) {
      const auto [before, after] = pair.holders;
      const bool paired = before != nullptr && after != nullptr && !before->is_value() && !after->is_value() &&
                          are_comparable(*before, *after);
      for (const size_t side : {0, 1}) {
        const Entry* holder = pair.holders.at(side);
        if (holder != nullptr && holder->is_value()) {
          pair.results.at(side) = wanted_values.at(side).size();
          wanted_values.at(side).push_back(holder);
        } else if (holder != nullptr) {
          if (!paired || side == 0) comparisons_.emplace_back();
          comparisons_.back().holders.at(side) = holder;
          pair.results.at(side) = comparisons_.size() - 1;
        }
      }
    }
    for (const size_t side : {0, 1}) values_.at(side) = checkpoints.at(side)->read_values(wanted_values.at(side));
    compare(checkpoints, comparisons_);
    for (const Pair& pair : pairs) add(pair);
  }

  Json as_json(const std::array<Checkpoint*, 2>& checkpoints) const {
    return {{"before", checkpoints[0]->locate()},
            {"after", checkpoints[1]->locate()},
            {"unchanged", unchanged_},
            {"changes", changes_},
            {"non_finite", non_finite_}};
  }

  void print() const {
    if (rows_.size() > 1) print_table(rows_);
    for (const std::string& line : warnings_) print_line(line);
    print_line(concat(changes_.size(), " entries differ and ", unchanged_, " are the same; ",
                      non_finite_.empty() ? "no NaN or Inf" : "see above for NaN or Inf"));
  }

 private:
  void add(const Pair& pair) {
    std::array<std::optional<Pickle>, 2> pickles;
    Json record{{"name", pair.name}, {"change", "changed"}};
    std::array<std::string, 2> summaries{"nothing", "nothing"};
    for (const size_t side : {0, 1}) {
      const Entry* holder = pair.holders.at(side);
      if (holder == nullptr) {
        record["change"] = side == 0 ? "added" : "removed";
        continue;
      }
      if (holder->is_value()) {
        const Pickled& value = pickles.at(side).emplace(values_.at(side)[pair.results.at(side)].pickle).root();
        summaries.at(side) = summarise_value(value);
        if (holds_non_finite(value)) note_non_finite(pair, side, {}, summaries.at(side));
      } else {
        summaries.at(side) = holder->dtype + format_dims(holder->shape);
        note_tensor(pair, side);
      }
      record[kSides.at(side)] = summaries.at(side);
    }
    std::string detail = summaries[0] == summaries[1] ? "" : summaries[0] + " -> " + summaries[1] + " ";
    if (pickles[0] && pickles[1] ? same_values(pair, *pickles[0], *pickles[1]) : !add_figures(pair, record, detail)) {
      ++unchanged_;
      return;
    }
    rows_.push_back({pair.name, record["change"], detail});
    changes_.push_back(std::move(record));
  }

  bool same_values(const Pair& pair, const Pickle& before, const Pickle& after) const {
    return before.fingerprint() == after.fingerprint() &&
           values_[0][pair.results[0]].storages == values_[1][pair.results[1]].storages;
  }

  /// Returns whether the pair differs.
  bool add_figures(const Pair& pair, Json& record, std::string& detail) const {
    const auto is_tensor = [](const Entry* holder) { return holder != nullptr && !holder->is_value(); };
    if (!std::ranges::all_of(pair.holders, is_tensor) || pair.results[0] != pair.results[1]) return true;
    const Comparison& figures = comparisons_[pair.results[0]];
    const int64_t elements = volume(pair.holders[0]->shape);
    const double relative =
        figures.squared_change == 0 ? 0 : std::sqrt(figures.squared_change / figures.squared_before);
    record.update({{"elements", elements},
                   {"changed_elements", figures.changed},
                   {"max_abs_change", figures.largest_change},
                   {"relative_change", relative}});
    detail += concat(figures.changed, " of ", elements, " elements, by at most ", brief(figures.largest_change),
                     ", relative norm ", brief(relative));
    return figures.changed > 0 || pair.holders[0]->dtype != pair.holders[1]->dtype;
  }

  void note_tensor(const Pair& pair, size_t side) {
    const NonFinite& found = comparisons_[pair.results.at(side)].non_finite.at(side);
    if (found.nans + found.infinities == 0) return;
    const Dims first = index_of(found.first, pair.holders.at(side)->shape);
    note_non_finite(pair, side, {{"nan", found.nans}, {"inf", found.infinities}, {"first", first}},
                    concat(found.nans, " NaN and ", found.infinities, " Inf, first at ", format_dims(first)));
  }

  void note_non_finite(const Pair& pair, size_t side, Json record, const std::string& what) {
    record["name"] = pair.name;
    record["in"] = kSides.at(side);
    non_finite_.push_back(std::move(record));
    warnings_.push_back(concat(pair.name, " (", kSides.at(side), ") has ", what));
  }

  std::vector<Comparison> comparisons_;
  std::array<std::vector<ArchivedValue>, 2> values_;
  size_t unchanged_ = 0;
  Json changes_ = Json::array();
  Json non_finite_ = Json::array();
  std::vector<Row> rows_{{"NAME", "CHANGE", ""}};
  std::vector<std::string> warnings_;
};

}  // namespace

int run_diff(const Arguments& arguments) {
  const auto before = open_checkpoint(arguments.path);
  const auto after = open_checkpoint(arguments.other_path);
  const std::array checkpoints{before.get(), after.get()};
  const Report report(checkpoints, pair_up({&before->everything().catalog, &after->everything().catalog}, arguments));
  arguments.json ? print_json(report.as_json(checkpoints)) : report.print();
  return EXIT_SUCCESS;
}

}  // namespace stillframe
