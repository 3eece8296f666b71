#include "storage/run_folder.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "storage/index.hpp"

namespace stillframe {
namespace {

std::optional<int64_t> step_of(std::string_view name) {
  const auto step = name.starts_with("step-") ? parse_count(name.substr(5)) : std::nullopt;
  return step && step_folder(*step) == name ? step : std::nullopt;
}

std::string id_folder() { return join(kControlFolder, "id"); }

}  // namespace

std::string step_folder(int64_t step) { return "step-" + std::to_string(step); }

std::string folder_id(Store& store) {
  if (store.list(id_folder()).empty()) {
    // A folder cannot be renamed over one that has content, so of several racing jobs one wins.
    const std::string id = random_id();
    const std::string draft = id_folder() + "-" + id;
    store.make_folder(draft);
    store.create_marker(join(draft, id));
    try {
      store.rename(draft, id_folder());
    } catch (const Error&) {
      store.remove(draft);
      if (store.list(id_folder()).empty()) throw;
    }
  }
  return store.list(id_folder()).at(0);
}

bool has_folder_id(const Store& store, const std::string& id) {
  store.list("");  // Listing makes a network file system drop what it remembers as missing.
  return store.list(id_folder()) == std::vector{id};
}

std::vector<int64_t> Survey::steps() const {
  std::vector<int64_t> result;
  for (const Commit& commit : history) {
    if (!commit.set_aside) result.push_back(commit.step);
  }
  return result;
}

Survey Surveyor::survey() {
  Survey survey;
  std::map<std::string, Commit> present;
  for (const std::string& name : store_->list("")) {
    const bool set_aside = name.starts_with(kSetAsidePrefix + "step-");
    const auto step = step_of(name);
    if (!step && !set_aside) continue;
    if (set_aside) survey.set_aside.push_back(name);
    try {
      const auto known = known_.find(name);
      Commit commit = known != known_.end() ? known->second : read_manifest(*store_, name).commit;
      if (step && commit.step != *step)
        throw Damage(store_->locate(join(name, kManifestName)), " belongs to step ", commit.step);
      commit.set_aside = set_aside;
      survey.history.push_back(present[name] = commit);
    } catch (const Damage& damage) {
      if (step)
        survey.unreadable.push_back({*step, damage.what(), std::ranges::any_of(store_->list(name), is_rank_file)});
    }
  }
  known_ = std::move(present);
  std::ranges::sort(survey.history, {}, &Commit::sequence);
  return survey;
}

}  // namespace stillframe
