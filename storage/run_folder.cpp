#include "storage/run_folder.hpp"

#include <algorithm>
#include <mutex>

#include "core/error.hpp"
#include "core/parallel.hpp"
#include "storage/roster.hpp"

namespace stillframe {
namespace {

std::string id_folder() { return join(kControlFolder, "id"); }

}  // namespace

std::string step_folder(int64_t step) { return "step-" + std::to_string(step); }

std::optional<int64_t> step_of(std::string_view name) {
  const auto step = name.starts_with("step-") ? parse_count(name.substr(5)) : std::nullopt;
  return step && step_folder(*step) == name ? step : std::nullopt;
}

bool is_set_aside(const std::string& name) { return name.starts_with(kSetAsidePrefix + "step-"); }

std::vector<std::string> folder_ids(const Store& store) { return store.list(id_folder()); }

std::string folder_id(Store& store) {
  std::vector<std::string> ids = folder_ids(store);
  if (!ids.empty()) return std::ranges::min(ids);
  std::string id = random_id();
  store.make_folder(id_folder());
  store.create_marker(join(id_folder(), id));
  return id;
}

bool has_folder_id(const Store& store, const std::string& id) {
  if (store.renames()) store.list("");  // Listing makes a network file system drop what it remembers as missing.
  return std::ranges::count(folder_ids(store), id) > 0;
}

std::vector<int64_t> Survey::steps() const {
  std::vector<int64_t> result;
  for (const Commit& commit : history) {
    if (!commit.set_aside) result.push_back(commit.step);
  }
  return result;
}

// Where files are written in place, only the roster of a save that is no longer pending shows that it was
// committed.
std::vector<std::string> Surveyor::settled_names(const std::string& folder) const {
  std::vector<std::string> names = store_->list(folder);
  if (store_->renames() || std::ranges::count(names, kManifestName) > 0) return names;
  const std::vector<std::string> pending = store_->list(kPendingFolder);
  bool retired = false;
  std::erase_if(names, [&](const std::string& name) {
    const auto save = save_of_roster(name);
    if (!save || std::ranges::count(pending, *save) == 0) return !save && is_rank_file(name);
    retired |= store_->status(join(join(kPendingFolder, *save), kRetiredMarker)).has_value();
    return true;
  });
  return retired ? std::vector<std::string>() : names;
}

Survey Surveyor::survey() {
  std::vector<std::string> names = store_->list("");
  std::erase_if(names, [](const std::string& name) { return !step_of(name) && !is_set_aside(name); });
  std::erase_if(known_, [&, present = std::set(names.begin(), names.end())](const auto& known) {
    return !present.contains(known.first);
  });
  std::vector<std::string> unknown;
  std::ranges::copy_if(names, std::back_inserter(unknown), [&](const auto& name) { return !known_.contains(name); });

  Survey survey;
  std::mutex mutex;
  run_in_parallel(unknown.size(), store_->pace().threads, [&](size_t i, size_t) {
    const std::string& name = unknown[i];
    const auto step = step_of(name);
    try {
      Manifest manifest = read_manifest(*store_, name);
      if (step && manifest.commit.step != *step)
        throw Damage(store_->locate(join(name, kManifestName)), " belongs to step ", manifest.commit.step);
      manifest.commit.set_aside = !step;
      const std::scoped_lock lock(mutex);
      known_[name] = std::move(manifest);
    } catch (const Damage& damage) {
      if (!step) return;
      const std::vector<std::string> files = settled_names(name);
      if (files.empty() && !store_->renames()) return;
      const std::scoped_lock lock(mutex);
      survey.unreadable.push_back({*step, damage.what(), std::ranges::any_of(files, is_rank_file)});
    }
  });
  std::ranges::copy_if(names, std::back_inserter(survey.set_aside), is_set_aside);
  for (const auto& [name, manifest] : known_) survey.history.push_back(manifest.commit);
  std::ranges::sort(survey.history, {}, &Commit::sequence);
  std::ranges::sort(survey.unreadable, {}, &Unreadable::step);
  return survey;
}

std::vector<std::pair<std::string, Manifest>> named_checkpoints(const Store& store) {
  std::vector<std::pair<std::string, Manifest>> found;
  const std::vector<std::string> names = store.list("");
  if (std::ranges::count(names, kControlFolder) == 0) return found;
  for (const std::string& name : names) {
    if (step_of(name) || is_set_aside(name) || name.starts_with('.') || !store.status(join(name, kManifestName)))
      continue;
    try {
      found.emplace_back(name, read_manifest(store, name));
    } catch (const Damage&) {
      continue;  // The folder is shared with a trainer, so it may be anything.
    }
  }
  std::ranges::sort(found, {}, [](const auto& one) { return std::pair(one.second.time, one.second.commit.number); });
  return found;
}

std::string newest_folder(const Store& store) {
  if (store.status(kManifestName)) return "";
  Survey survey = Surveyor(store).survey();
  std::erase_if(survey.unreadable, [](const Unreadable& folder) { return !folder.ours; });
  const auto commit = newest(survey.history);
  if (!survey.unreadable.empty() && (!commit || survey.unreadable.back().step > commit->step))
    return step_folder(survey.unreadable.back().step);
  if (commit) return step_folder(commit->step);
  const auto named = named_checkpoints(store);
  return named.empty() ? "" : named.back().first;
}

}  // namespace stillframe
